"""Finds Cholesky factors that are packed row by row with logarithms on the diagonal, as PyMC's LKJ prior is.

A row's other entries are then in the units of its diagonal entry, which makes a funnel.
"""

import math
from collections.abc import Iterator

from mixwell_kernels.compiler.graph.model import Model
from mixwell_kernels.compiler.graph.nodes import ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.rewrites.priors import LocationScale

_USUAL_RATIO = 0.5  # of an entry to its row's diagonal one, under an LKJ prior
_MAX_ORDER = 12


def packed_factor_priors(model: Model) -> Iterator[LocationScale]:
    """One for each row after the first, without its diagonal entry."""
    for term in model.terms:
        for node in ancestors([term.node]) if term.role == "prior" else ():
            if node.op is not Op.WHERE or len(node.shape) != 1:
                continue
            (mask, _, packed), order = node.inputs, math.isqrt(2 * node.size)
            if packed.op is not Op.PARAMETER or mask.varies or mask.per_set or order > _MAX_ORDER:
                continue
            if model.host.fold(mask).tolist() != [j == i for i in range(order) for j in range(i + 1)]:
                continue
            for row in range(1, order):
                diagonal = row * (row + 3) // 2
                block = packed.slice(0, diagonal - row, diagonal)
                scale = packed.slice(0, diagonal, diagonal + 1).apply(Op.EXP) * _USUAL_RATIO
                zeros = node.graph.constant(0.0, block.shape)
                yield LocationScale(block, zeros, scale.broadcast(row), block, 1, term)
