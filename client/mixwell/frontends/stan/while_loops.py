"""Rewrites a `while` loop that counts up to a fixed end as a `for` loop, which needs no unrolling."""

from dataclasses import replace

from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.library import BUILTINS
from mixwell.frontends.stan.usage import assignments_in, changes_in, uses_target


def as_for_loop(loop: s.While) -> s.For | None:
    """For a checked `while (k <= end && ...) { ...; k += 1; ... }`. Its other conditions become breaks."""
    at, body, conditions = loop.at, loop.body, _conjuncts(loop.condition)
    if not isinstance(body, s.Block) or s.jump_flag("continue", loop) in body.exits:
        return None
    if any(map(uses_target, s.descendants(loop.condition))):
        return None
    for condition in conditions:
        match condition:
            case s.Call(name="<" | "<=", arguments=[s.Name() as counter, end]) if (
                counter.type == end.type == s.INT
                and assignments_in(body).count(counter.name) == 1
                and (step := s.Assignment(at, counter, s.Literal(at, 1), "+=")) in body.statements
                and not changes_in(body, end)
            ):
                break
    else:
        return None
    first, name, flag = replace(counter), f"#count{at}", frozenset([s.jump_flag("break", loop)])
    leave = s.Jump(at, "break", exits=flag)
    tests = [s.Branch(at, x, s.Block(at, []), leave, exits=flag) for x in conditions if x is not condition]
    for statement in *tests, *body.statements[: body.statements.index(step)]:
        for node in s.descendants(statement):
            if isinstance(node, s.Name) and node.name == first.name:
                node.name = name
    if condition.name == "<":
        end = s.Call(at, "-", [end, s.Literal(at, 1, type=s.INT)], BUILTINS["-"][0], type=s.INT)
    whole = s.Block(at, [*tests, *body.statements], exits=body.exits | (flag if tests else frozenset()))
    return s.For(at, name, first, end, whole, was_while=True, exits=loop.exits)


def _conjuncts(condition: s.Expression) -> list[s.Expression]:
    """The checker writes `x && y` as `x ? y != 0 : 0`."""
    match condition:
        case s.Conditional(
            chosen=s.Call(name="!=", arguments=[second, s.Literal(value=0)]), otherwise=s.Literal(value=0)
        ):
            return [*_conjuncts(condition.condition), *_conjuncts(second)]
    return [condition]
