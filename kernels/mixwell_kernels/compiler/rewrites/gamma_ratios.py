"""Finds lgamma(x + d) - lgamma(x) in a sum, where d is data, and keeps it accurate when x is large.

Each term grows as x log x and their difference only as d log x. Past about 1e13 the difference is rounding
noise, whose false peaks can hold a chain. Student's t and the negative binomial have this form.
"""

from collections import defaultdict

from mixwell_kernels.compiler.graph.nodes import Fold, Node
from mixwell_kernels.compiler.graph.op import Op

_LARGE = 1e4  # from here, two terms of Stirling's series are more accurate than the subtraction
_MAX_VISITS = 96  # of the nodes of one sum

Weights = dict[Node, float]  # a weighted sum of nodes


def gamma_ratios(nodes: list[Node], _: Fold) -> dict[Node, Node]:
    """A replacement for each sum that has such a pair."""
    sums: set[Node] = set()  # those that have an lgamma of a parameter among their terms
    for node in nodes:
        if node.varies and (node.op is Op.LGAMMA or any(x in sums for x, _ in _linear_inputs(node))):
            sums.add(node)
    joining = (x for x in nodes if x.op is Op.ADD and sums.issuperset(x.inputs))
    return {node: form for node in joining if (form := _paired(node, sums))}


def _linear_inputs(node: Node) -> list[tuple[Node, float]]:
    if node.op in (Op.ADD, Op.BROADCAST):
        return [(x, 1.0) for x in node.inputs]
    if node.op is Op.MUL:
        for x, factor in node.inputs, node.inputs[::-1]:
            if factor.literal is not None:
                return [(x, factor.literal)]
    return []


def _expanded(root: Node, within: set[Node] | None = None) -> Weights | None:
    """None if the sum is too long. Only nodes that vary are opened, and only those `within`, if given."""
    weights: Weights = defaultdict(float)
    pending = [(root, 1.0)]
    for _ in range(_MAX_VISITS):
        node, weight = pending.pop()
        if node.varies and (within is None or node in within) and (inputs := _linear_inputs(node)):
            pending += [(x, weight * factor) for x, factor in inputs]
        else:
            weights[node.core] += weight
        if not pending:
            return weights
    return None


def _total(weights: Weights, zero: Node) -> Node:
    """Small terms first, so that what the rows share is added once."""
    return sum((x * weights[x] for x in sorted(weights, key=lambda x: (x.size, x.number))), zero)


def _paired(root: Node, sums: set[Node]) -> Node | None:
    if not (terms := _expanded(root, sums)):
        return None
    zero, changed = root.graph.constant(0.0), False
    # Each lgamma waits under the varying part of its argument, and its weight.
    waiting: dict[tuple[frozenset[tuple[Node, float]], float], tuple[Node, Weights]] = {}
    for term, weight in list(terms.items()):
        if term.op is not Op.LGAMMA or not term.varies or not (argument := _expanded(term.inputs[0])):
            continue
        varying = frozenset((x, w) for x, w in argument.items() if x.varies)
        offset = {x: w for x, w in argument.items() if not x.varies}
        if not (partner := waiting.pop((varying, -weight), None)):
            waiting[varying, weight] = term, offset
            continue
        other, other_offset = partner
        gap = _total(offset, zero) - _total(other_offset, zero)
        del terms[term], terms[other]
        terms[_log_ratio(term, other, gap)], changed = weight, True
    return _total(terms, zero).broadcast(*root.shape) if changed else None


def _log_ratio(first: Node, second: Node, gap: Node) -> Node:
    """first - second, two lgammas whose arguments differ by `gap`."""
    x, y = first.inputs[0], second.inputs[0]
    share = gap / y
    stirling = (y - 0.5) * share.apply(Op.LOG1P) + gap * (x.apply(Op.LOG) - 1.0) - share / x * (1 / 12)
    large = (-x).apply(Op.LESS, -_LARGE).apply(Op.LOGICAL_AND, (-y).apply(Op.LESS, -_LARGE))
    return large.where(stirling, first - second)
