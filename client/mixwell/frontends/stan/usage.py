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
        adds_terms |= isinstance(node, s.Term) or (
            isinstance(node, s.Call) and node.name.endswith(("_lp", "_jacobian"))
        )
        pending += s.children(node)
    if (flag := s.jump_flag("break", loop)) in loop.body.exits:
        read.add(flag)
        assigned.add(flag)
    both = summed & (read | assigned)
    ordered = (tuple(sorted(names - local)) for names in (assigned | both, summed - both))
    return Usage(frozenset((read | both) - local), next(ordered), next(ordered), is_random, adds_terms)


def _subscripts(target: s.Expression) -> list[s.Node]:
    if isinstance(target, s.TupleOf):
        return [node for part in target.parts for node in _subscripts(part)]
    return list(target.subscripts) if isinstance(target, s.Index) else []
