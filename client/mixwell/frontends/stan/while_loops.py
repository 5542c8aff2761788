"""Rewrites a `while` loop that counts to a fixed end as a `for` loop, which needs no unrolling."""

from typing import NamedTuple

from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.library import BUILTINS
from mixwell.frontends.stan.usage import assignments_in, changes_in, uses_target

_COMPARISONS = ("<", "<=", ">", ">=")


class _Counting(NamedTuple):
    condition: s.Call  # that compares the counter with the end
    counter: str
    end: s.Expression
    sign: int  # of the step, which is 1 or -1
    place: int  # of the step, among the body's statements


def as_for_loop(loop: s.While) -> s.For | None:
    """For a checked `while (k <= end && ...) { ...; k += 1; ... }`, or one that counts down.

    Its other conditions become breaks. The body reads the counter from the `for` loop's own variable, so the
    counter stays known where a break depends on a parameter.
    """
    at, conditions = loop.at, _conjuncts(loop.condition)
    body = loop.body if isinstance(loop.body, s.Block) else s.Block(at, [loop.body], exits=loop.body.exits)
    if s.jump_flag("continue", loop) in body.exits or any(map(uses_target, s.descendants(loop.condition))):
        return None
    if not (counting := next(filter(None, (_counting(x, body) for x in conditions)), None)):
        return None
    condition, counter, end, sign, place = counting

    def signed(x: s.Expression) -> s.Expression:
        return x if sign > 0 else _integer_call(at, "*", x, -1)

    flag, name = frozenset([s.jump_flag("break", loop)]), f"#count{at}"
    leave = s.Jump(at, "break", exits=flag)
    tests = [s.Branch(at, x, s.Block(at, []), leave, exits=flag) for x in conditions if x is not condition]
    statements: list[s.Statement] = []
    for steps, readers in enumerate([[*tests, *body.statements[:place]], body.statements[place + 1 :]]):
        copy = f"#counter{at}.{steps}"
        for node in (x for statement in readers for x in s.descendants(statement)):
            if isinstance(node, s.Name) and node.name == counter:
                node.name = copy
        value = signed(_integer_call(at, "+", s.Name(at, name, type=s.INT), steps))
        statements.append(s.Declaration(at, copy, s.Declared(at, s.INFERRED, [], {}), value, s.INT))
    last = signed(end) if condition.name.endswith("=") else _integer_call(at, "-", signed(end), 1)
    exits = body.exits | (flag if tests else frozenset())
    whole = s.Block(at, [*statements, *tests, *body.statements], exits=exits)
    first = signed(s.Name(at, counter, type=s.INT))
    return s.For(at, name, first, last, whole, was_while=True, exits=loop.exits)


def _integer_call(at: int, operator: str, x: s.Expression, number: int) -> s.Expression:
    return s.Call(at, operator, [x, s.Literal(at, number, type=s.INT)], BUILTINS[operator][0], type=s.INT)


def _counting(condition: s.Expression, body: s.Block) -> _Counting | None:
    if not isinstance(condition, s.Call) or condition.name not in _COMPARISONS:
        return None
    (left, right), direction = condition.arguments, 1 if condition.name.startswith("<") else -1
    for counter, end, sign in (left, right, direction), (right, left, -direction):
        if not isinstance(counter, s.Name) or not counter.type == end.type == s.INT:
            continue
        one = s.Literal(counter.at, 1)
        step = s.Assignment(counter.at, counter, one if sign > 0 else s.Call(counter.at, "-", [one]), "+=")
        is_only_change = assignments_in(body).count(counter.name) == 1 and step in body.statements
        if is_only_change and not changes_in(body, end):
            return _Counting(condition, counter.name, end, sign, body.statements.index(step))
    return None


def _conjuncts(condition: s.Expression) -> list[s.Expression]:
    """The checker writes `x && y` as `x ? y != 0 : 0`."""
    match condition:
        case s.Conditional(
            chosen=s.Call(name="!=", arguments=[second, s.Literal(value=0)]), otherwise=s.Literal(value=0)
        ):
            return [*_conjuncts(condition.condition), *_conjuncts(second)]
    return [condition]
