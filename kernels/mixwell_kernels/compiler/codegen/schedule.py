"""Orders scalar expressions into nested loops, fusing all that can share one.

A model that gathers by two different indices makes one pass over its rows for each.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from mixwell_kernels.compiler import limits
from mixwell_kernels.compiler.graph.deadline import check_deadline, with_deadline
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind
from mixwell_kernels.compiler.ops.elementwise import COSTS
from mixwell_kernels.errors import LimitError

LOOP_STATEMENTS = 15  # what a loop costs the compiler, besides its body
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
def schedule(roots: Iterable[Expr]) -> list[Statement]:
    """Statements that compute `roots`, each in the outermost place it can."""
    return _schedule(roots, frozenset(), set(), _Length())


@dataclass
class _Length:
    """Each loop computes again the elements that it needs, so statements can grow as the square of the loops.
    They are counted as they are made, to refuse such a graph early."""

    statements: int = 0

    def add(self, statements: int) -> None:
        self.statements += statements
        if self.statements > limits.MAX_STATEMENTS:
            raise LimitError(
                f"the model and its gradient unroll past the limit of {limits.MAX_STATEMENTS:,} statements "
                "that compile in good time; replace Python loops with tensor operations, or with mixwell.scan"
            )


def _schedule(
    roots: Iterable[Expr], variables: frozenset[Expr], known: set[Expr], length: _Length
) -> list[Statement]:
    """Inside loops over `variables`. `known` has what is in scope, and is left as it was found."""
    check_deadline()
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
                known.add(expr)
                release(expr)
        if waiting:
            # A long loop waits for as much of its work as it can, so that the data are read once.
            variable = min(waiting, key=lambda v: (len(waiting[v]) < unfinished[v], v.extent, v.number))
            results = _take_one_pass(waiting, variable)
            inner = [arg for result in results for arg in result.args]
            body = _schedule(inner, variables | {variable}, known, length)
            statements.append(Loop(variable, results, body))
            unfinished[variable] -= len(results)
            known.update(results)
            for result in results:
                release(result)
    known.difference_update(needed)
    length.add(sum(LOOP_STATEMENTS if isinstance(x, Loop) else 1 for x in statements))
    return statements


def _take_one_pass(waiting: dict[Expr, list[Expr]], variable: Expr) -> list[Expr]:
    """A pass has one order of rows, so it takes the group sums of one index only."""
    candidates = waiting.pop(variable)
    grouping = next((expr.detail for expr in candidates if expr.op is Kind.GROUP_SUMS), None)
    later = [expr for expr in candidates if expr.op is Kind.GROUP_SUMS and expr.detail != grouping]
    if later:
        waiting[variable] = later
    return [expr for expr in candidates if expr not in later]


def _reachable(roots: Iterable[Expr], known: set[Expr]) -> list[Expr]:
    found = set(roots) - known
    pending = list(found)
    while pending:
        for arg in pending.pop().args:
            if arg not in found and arg not in known:
                found.add(arg)
                pending.append(arg)
    return sorted(found)


def stores_last(statements: list[Statement]) -> list[Statement]:
    """Each store moved down to what may read it. A C++ compiler starts no load before an earlier store."""
    ordered: list[Statement] = []
    stores: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Loop) or statement.op in (Kind.BUFFER, Kind.ROUTINE):
            ordered += [*stores, statement]
            stores = []
        else:
            (stores if statement.op is Kind.STORE else ordered).append(statement)
    return ordered + stores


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
