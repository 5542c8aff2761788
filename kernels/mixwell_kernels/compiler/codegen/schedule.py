"""Orders scalar expressions into nested loops, fusing all that can share one.

A model that gathers by two different indices makes one pass over its rows for each.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind
from mixwell_kernels.compiler.ops.elementwise import COSTS

_SYNC_INSTRUCTIONS = 20  # the wait for what other members have stored


@dataclass(frozen=True)
class Loop:
    variable: Expr
    results: list[Expr]  # what binds the variable: totals, reductions, stores, group sums, or a scan
    body: list["Expr | Loop"]

    @property
    def shared(self) -> bool:
        return self.variable.shared

    @property
    def serial(self) -> bool:
        return self.variable.depth < 0

    @property
    def collective(self) -> bool:
        """Whether the members of a team work together anywhere in it."""
        return self.shared or any(
            each.collective if isinstance(each, Loop) else each.op is Kind.ROUTINE for each in self.body
        )


Statement = Expr | Loop


@with_deadline
def schedule(
    roots: Iterable[Expr], variables: frozenset[Expr] = frozenset(), known: frozenset[Expr] = frozenset()
) -> list[Statement]:
    """Statements that compute `roots` inside loops over `variables`, each in the outermost place it can."""
    needed = _reachable(roots, known)
    missing = {expr: len({arg for arg in expr.args if arg not in known}) for expr in needed}
    users: dict[Expr, list[Expr]] = defaultdict(list)
    unfinished: dict[Expr, int] = defaultdict(int)  # results still to come, by loop variable
    for expr in needed:
        for arg in dict.fromkeys(expr.args):
            users[arg].append(expr)
        if expr.loop and expr.free <= variables:
            unfinished[expr.loop] += 1

    statements: list[Statement] = []
    done = set(known)
    ready = [expr for expr in needed if not missing[expr]]
    waiting: dict[Expr, list[Expr]] = defaultdict(list)

    def release(expr: Expr) -> None:
        for user in users[expr]:
            missing[user] -= 1
            if not missing[user]:
                heapq.heappush(ready, user)

    while ready or waiting:
        while ready:
            expr = heapq.heappop(ready)
            if not expr.free <= variables:
                release(expr)  # belongs to an inner loop, and has all that it needs from this one
            elif expr.loop:
                waiting[expr.loop].append(expr)
            else:
                statements.append(expr)
                done.add(expr)
                release(expr)
        if waiting:
            # A long loop waits for as much of its work as it can, so that the data are read once.
            variable = min(waiting, key=lambda v: (len(waiting[v]) < unfinished[v], v.extent, v.number))
            results = _take_one_pass(waiting, variable)
            inner = [arg for result in results for arg in result.args]
            body = schedule(inner, variables | {variable}, frozenset(done))
            statements.append(Loop(variable, results, body))
            unfinished[variable] -= len(results)
            done.update(results)
            for result in results:
                release(result)
    return statements


def _take_one_pass(waiting: dict[Expr, list[Expr]], variable: Expr) -> list[Expr]:
    """A pass has one order of rows, so it takes the group sums of one index only."""
    candidates = waiting.pop(variable)
    grouping = next((expr.detail for expr in candidates if expr.op is Kind.GROUP_SUMS), None)
    later = [expr for expr in candidates if expr.op is Kind.GROUP_SUMS and expr.detail != grouping]
    if later:
        waiting[variable] = later
    return [expr for expr in candidates if expr not in later]


def _reachable(roots: Iterable[Expr], known: frozenset[Expr]) -> list[Expr]:
    found = set(roots) - known
    pending = list(found)
    while pending:
        for arg in pending.pop().args:
            if arg not in found and arg not in known:
                found.add(arg)
                pending.append(arg)
    return sorted(found)


def is_stepwise(statements: list[Statement]) -> bool:
    """Whether they have a scan or a routine, which take many steps in turn."""
    return any(x.serial if isinstance(x, Loop) else x.op is Kind.ROUTINE for x in statements)


def instructions(statements: list[Statement], team: int) -> float:
    """Roughly what one member of a team executes. No team shortens a scan's run of steps."""
    count = 0.0
    for statement in statements:
        if isinstance(statement, Expr):
            count += COSTS.get(statement.op, statement.op is not Kind.LITERAL)
            if statement.op is Kind.ROUTINE:
                count += statement.detail.instructions(team)
            continue
        turns = -(-statement.variable.extent // team) if statement.shared else statement.variable.extent
        count += turns * (instructions(statement.body, team) + len(statement.results) + 1)
        count += turns * _SYNC_INSTRUCTIONS * (statement.serial and statement.collective)
        count += 2 * (team.bit_length() - 1) * sum(result.op is Kind.TOTAL for result in statement.results)
    return count
