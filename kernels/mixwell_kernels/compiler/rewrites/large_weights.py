"""Keeps a logarithm near zero accurate where a parameter multiplies it.

A negative binomial has the term c * log(1 + mean / c). As c grows, the logarithm rounds to zero, and the
density rises to a false peak that can hold a chain, or be reported as another mode.
"""

from collections.abc import Callable

from mixwell_kernels.compiler.graph.nodes import Fold, Node
from mixwell_kernels.compiler.graph.op import CHOICES, Op


def large_weights(nodes: list[Node], _: Fold) -> dict[Node, Node]:
    """A replacement for each such product, or sum of two."""
    return {x: form for x in nodes if x.varies and (form := _with_log1p(x) or _log_odds(x))}


def _weighted(node: Node, op: Op) -> tuple[Node, Node] | None:
    """w and x, if the node is w * op(x)."""
    for weight, log in (node.inputs, node.inputs[::-1]) if node.op is Op.MUL else ():
        if log.core.op is op:
            return weight, log.core.inputs[0]
    return None


def _with_log1p(node: Node) -> Node | None:
    """For w * log(1 + x)."""
    if not (parts := _weighted(node, Op.LOG)) or not parts[0].varies:
        return None
    excess = _excess(parts[1])
    return excess and parts[0] * excess.apply(Op.LOG1P)


def _excess(node: Node) -> Node | None:
    """x, if the node is 1 + x."""
    if node.core.op in CHOICES and node.core.inputs[2].literal == 1:  # the guard of xlogy
        condition, chosen, _ = node.core.inputs
        inner = None if chosen.core.op in CHOICES else _excess(chosen)
        return inner and condition.where(inner, 0.0)
    return _other_term(node, lambda x: x.literal == 1)


def _other_term(node: Node, is_known: Callable[[Node], bool]) -> Node | None:
    """x, if the node is x plus a term for which `is_known` holds."""
    pair = node.core.inputs
    for known, other in (pair, pair[::-1]) if node.core.op is Op.ADD else ():
        if is_known(known):
            return other
    return None


def _log_odds(node: Node) -> Node | None:
    """For rest + c * log(r) - (c + y) * log1p(r), in which the parts with c nearly cancel."""
    if node.op is not Op.ADD or not (last := node.inputs[1].unnegated()):
        return None
    if not (falling := _weighted(last, Op.LOG1P)) or (first := node.inputs[0]).op is not Op.ADD:
        return None
    rest, rising = first.inputs[0], _weighted(first.inputs[1], Op.LOG)
    if not rising or rising[1].core is not falling[1].core:
        return None
    (weight, ratio), total = rising, falling[0]
    count = _other_term(total, lambda x: x.core is weight.core) if weight.varies else total - weight
    if not count:
        return None
    form = rest - weight * ratio.apply(Op.RECIPROCAL).apply(Op.LOG1P) - count * ratio.apply(Op.LOG1P)
    return form.broadcast(*node.shape)
