"""Turns conditions on all rows at once into conditions on each, which need no pass of their own."""

import math

from mixwell_kernels.compiler.graph import Node

_ARRANGING = "reshape", "transpose", "broadcast", "concat"
_COUNTING = "sum", "add"
_TESTS = "less", "less_equal", "equal", "logical_and", "logical_or"
_MAX_NESTING = 4


def failures(conditions: list[Node]) -> list[Node]:
    """Counts that are all zero just when the conditions all hold, with every `all(...)` taken apart."""
    pending, counts = [(node, True) for node in conditions], []
    seen = set()
    while pending:
        node, holds = wanted = pending.pop()  # otherwise it is a count, and must be zero
        if wanted in seen:
            continue
        seen.add(wanted)
        negates = node.op == "equal" and node.inputs[1].literal == 0
        if node.op in (*_ARRANGING, *(["logical_and"] if holds else _COUNTING)):
            pending += [(source, holds) for source in node.inputs]
        elif negates and (not holds or _is_count(node.inputs[0])):
            pending.append((node.inputs[0], not holds))
        else:
            counts.append(node.apply("logical_not") if holds else node)
    return counts


def _is_count(node: Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (node := pending.pop()).op in (*_ARRANGING, *_COUNTING):
            pending += [source for source in node.inputs if source not in seen]
            seen.update(node.inputs)
        elif node.op not in _TESTS:
            return False
    return True


def checked_by_row(term: Node, nesting: int = 0) -> Node:
    """The same total, for a term like `where(all(valid), density, -inf)`, or a choice between such terms."""
    if term.op != "where" or term.inputs[0].core.size > 1 or nesting > _MAX_NESTING:
        return term
    condition, *branches = term.inputs
    if branches[1].literal == -math.inf:
        failed = term.graph.constant(0.0)
        for count in failures([condition.core]):
            failed += count if count.shape == term.shape else count.total()
        condition = failed.apply("equal", 0.0)
    return condition.where(*(checked_by_row(branch, nesting + 1) for branch in branches)).broadcast(
        *term.shape
    )
