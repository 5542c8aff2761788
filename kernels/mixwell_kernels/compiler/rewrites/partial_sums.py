"""Finds differences of a short running sum, and adds up the elements between them instead.

PyMC computes the variances of its LKJ prior so. A variance that is small beside earlier ones would be lost.
"""

import torch

from mixwell_kernels.compiler.graph.nodes import Fold, Node
from mixwell_kernels.compiler.graph.op import Op

_MAX_ELEMENTS = 1024  # differences times the length of the sum


def partial_sums(nodes: list[Node], fold: Fold) -> dict[Node, Node]:
    """A replacement for each such difference."""
    found = {}
    for node in nodes:
        for later, negated in (node.inputs, node.inputs[::-1]) if node.op is Op.ADD and node.varies else ():
            if (earlier := negated.unnegated()) and (form := _between(earlier, later, fold)):
                found[node] = form
    return found


def _between(earlier: Node, later: Node, fold: Fold) -> Node | None:
    if (starts := _places(earlier, fold)) is None or (ends := _places(later, fold)) is None:
        return None
    running = later.inputs[0]
    if running is not earlier.inputs[0] or (ends < starts).any():
        return None
    positions = torch.arange(running.size)
    inside = (starts[:, None] < positions) & (positions <= ends[:, None])
    return (
        running.graph.add_data(inside).apply(Op.SELECT, running.inputs[0], 0.0).sum(1).reshape(*later.shape)
    )


def _places(node: Node, fold: Fold) -> torch.Tensor | None:
    """If the node has elements of a running sum of a vector."""
    if node.op not in (Op.SLICE, Op.GATHER):
        return None
    running = node.inputs[0]
    if running.op is not Op.CUMSUM or running.attributes != (0, 0) or len(running.shape) != 1:
        return None
    if node.size * running.size > _MAX_ELEMENTS:
        return None
    if node.op is Op.SLICE:
        return torch.arange(*node.attributes[1:])
    return None if node.inputs[1].varies or node.inputs[1].per_set else fold(node.inputs[1]).flatten()
