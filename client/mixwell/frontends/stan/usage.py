"""Which variables a loop reads and assigns."""

from dataclasses import dataclass

from mixwell.frontends.stan import syntax as s


@dataclass(frozen=True)
class Usage:
    """Of variables that are declared outside the loop."""

    read: frozenset[str]
    assigned: tuple[str, ...]  # and not only added to
    summed: tuple[str, ...]  # only added to, and never read
    is_random: bool
    adds_terms: bool


def usage_of(loop: s.For) -> Usage:
    read, assigned, summed, local = set[str](), set[str](), set[str](), {loop.name}
    is_random = adds_terms = False
    pending: list[s.Node] = [loop.body]
    while pending:
        node = pending.pop()
        if isinstance(node, s.Assignment):
            (summed if node.operator == "+=" else assigned).update(s.assigned_names(node.target))
            pending += [node.value, *_subscripts(node.target)]
            continue
        if isinstance(node, s.Name):
            read.add(node.name)
        elif isinstance(node, s.Declaration | s.For):
            local.add(node.name)
        is_random |= s.is_random(node)
        adds_terms |= uses_target(node)
        pending += s.children(node)
    if (flag := s.jump_flag("break", loop)) in loop.body.exits:
        read.add(flag)
        assigned.add(flag)
    both = summed & (read | assigned)
    ordered = (tuple(sorted(names - local)) for names in (assigned | both, summed - both))
    return Usage(frozenset((read | both) - local), next(ordered), next(ordered), is_random, adds_terms)


def uses_target(node: s.Node) -> bool:
    is_call = isinstance(node, s.Call) and (node.name == "target" or node.name.endswith(("_lp", "_jacobian")))
    return is_call or isinstance(node, s.Term)


def assignments_in(body: s.Statement) -> list[str]:
    """A variable's name, for each assignment to it."""
    targets = (x.target for x in s.descendants(body) if isinstance(x, s.Assignment))
    return [name for target in targets for name in s.assigned_names(target)]


def changes_in(body: s.Statement, expression: s.Expression) -> bool:
    changed = set(assignments_in(body))
    return any(
        (isinstance(x, s.Name) and x.name in changed) or s.is_random(x) for x in s.descendants(expression)
    )


def _subscripts(target: s.Expression) -> list[s.Node]:
    if isinstance(target, s.TupleOf):
        return [node for part in target.parts for node in _subscripts(part)]
    return list(target.subscripts) if isinstance(target, s.Index) else []
