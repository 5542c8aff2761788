"""Lets float32 pass a library's check that two values are equal up to float64 rounding.

NumPyro requires, for one, that the rows of a correlation factor have lengths within 1e-14 of 1.
"""

from mixwell_kernels.compiler.graph.nodes import Fold, Node, ancestors
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.graph.recurrence import substituted

_MONOTONE = VIEWS | {Op.CONCAT, Op.SUM, Op.ADD, Op.LOGICAL_AND, Op.LOGICAL_OR}
_ROUNDING = 1e-12  # a tolerance below this can be meant for nothing else


def with_tolerances_scaled(conditions: list[Node], fold: Fold) -> list[Node]:
    """Only a comparison that must itself hold is widened. One that chooses a value keeps its meaning."""
    asserted: set[Node] = set()
    others: list[Node] = []
    pending = [(condition, True) for condition in conditions]  # each with whether more of it is better
    seen = set(pending)
    while pending:
        node, wanted = pending.pop()
        if node.op in _MONOTONE:
            inner = {(source, wanted) for source in node.inputs}
        elif node.op is Op.EQUAL and node.inputs[1].literal == 0:
            inner = {(node.inputs[0], not wanted)}
        elif wanted and _is_rounding_check(node, fold):
            asserted.add(node)
            others += node.inputs
            continue
        else:
            others.append(node)
            continue
        pending += inner - seen
        seen |= inner
    if asserted:
        asserted -= set(ancestors(others))
    ordered = sorted(asserted, key=lambda node: node.number)
    replacements = {node: node.inputs[0].apply(Op.WITHIN_ROUNDING, node.inputs[1]) for node in ordered}
    return substituted(conditions, replacements) if replacements else conditions


def _is_rounding_check(node: Node, fold: Fold) -> bool:
    if node.op is not Op.LESS_EQUAL or node.inputs[0].op is not Op.ABS:
        return False
    tolerance = node.inputs[1].core
    return (
        not tolerance.varies
        and not tolerance.per_set
        and tolerance.size == 1
        and 0 < fold(tolerance).item() < _ROUNDING
    )
