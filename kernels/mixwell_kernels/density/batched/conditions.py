"""Turns conditions on all rows at once into conditions on each, which need no pass of their own."""

import math

from mixwell_kernels.compiler import Node, Op

_ARRANGING = Op.RESHAPE, Op.TRANSPOSE, Op.BROADCAST, Op.CONCAT
_COUNTING = Op.SUM, Op.ADD
_PREDICATES = Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.LOGICAL_AND, Op.LOGICAL_OR
_MAX_NESTING = 4


def failures(conditions: list[Node]) -> list[Node]:
    """Counts that are all zero just when the conditions all hold, with every `all(...)` taken apart."""
    pending, counts = [(node, True) for node in conditions], []
    seen = set()
    while pending:
        node, holds = wanted = pending.pop()  # unless it must hold, it is a count that must be zero
        if wanted in seen:
            continue
        seen.add(wanted)
        negates = node.op is Op.EQUAL and node.inputs[1].literal == 0
        if node.op in (*_ARRANGING, *([Op.LOGICAL_AND] if holds else _COUNTING)):
            pending += [(source, holds) for source in node.inputs]
        elif negates and (not holds or _is_count(node.inputs[0])):
            pending.append((node.inputs[0], not holds))
        else:
            counts.append(node.apply(Op.LOGICAL_NOT) if holds else node)
    return counts


def _is_count(node: Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (node := pending.pop()).op in (*_ARRANGING, *_COUNTING):
            pending += [source for source in node.inputs if source not in seen]
            seen.update(node.inputs)
        elif node.op not in _PREDICATES:
            return False
    return True


def checked_by_row(term: Node, nesting: int = 0) -> Node:
    """The same total, for a term like `where(all(valid), density, -inf)`, or a choice between such terms."""
    if term.op is not Op.WHERE or term.inputs[0].core.size > 1 or nesting > _MAX_NESTING:
        return term
    condition, *branches = term.inputs
    if branches[1].literal == -math.inf:
        failed = term.graph.constant(0.0)
        for count in failures([condition.core]):
            failed += count if count.shape == term.shape else count.total()
        condition = failed.apply(Op.EQUAL, 0.0)
    chosen = condition.where(*(checked_by_row(branch, nesting + 1) for branch in branches))
    return chosen.broadcast(*term.shape)
