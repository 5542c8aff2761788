"""Where a model's graph says that its parameters may lie, before any data are weighed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mixwell_kernels.compiler import Model, Op, ancestors
from mixwell_kernels.compiler.rewrites.priors import Span, location_scales, span_of, unreshaped
from mixwell_kernels.density.target import Target

Array = NDArray[np.float64]

USUAL_SCALE = 2.0  # of an unconstrained coordinate, such as the logarithm of a scale
_LANDMARKS = 32  # of one block


@dataclass(frozen=True)
class Spread:
    centres: Array
    scales: Array
    is_stated: NDArray[np.bool_]  # the centre and the scale are those of a prior
    # Rows of values that the model subtracts from a block, such as the means of a mixture's components.
    landmarks: list[tuple[Span, Array]]

    def standard_in(self, spans: list[Span]) -> "Spread":
        """For coordinates in which these blocks are standard normal."""
        centres, scales, is_stated = self.centres.copy(), self.scales.copy(), self.is_stated.copy()
        for start, stop in spans:
            centres[start:stop], scales[start:stop], is_stated[start:stop] = 0, 1, True
        others = [each for each in self.landmarks if not any(map(each[0].overlaps, spans))]
        return Spread(centres, scales, is_stated, others)


def spread_of(target: Target) -> Spread:
    model = target.model
    centres = np.zeros(target.dim) if target.start is None else target.start.astype(float)
    scales, is_stated = np.full(target.dim, USUAL_SCALE), np.zeros(target.dim, bool)
    for prior in location_scales(model):
        is_fixed = not any(x.varies or x.per_set for x in (prior.location, prior.scale))
        if prior.term.role == "prior" and is_fixed and (own := span_of(prior.block)):
            span = slice(*own)
            location, scale = (model.host.fold(x).numpy().ravel() for x in (prior.location, prior.scale))
            new = np.isfinite(location + scale) & (scale != 0) & ~is_stated[span]
            centres[span][new], scales[span][new], is_stated[span][new] = location[new], abs(scale[new]), True
    return Spread(centres, scales, is_stated, target.analysed(_landmarks))


def _landmarks(model: Model) -> list[tuple[Span, Array]]:
    found: dict[Span, Array] = {}
    for node in ancestors(term.node for term in model.terms if term.role != "requirement"):
        for moving, fixed in (node.inputs, node.inputs[::-1]) if node.op is Op.ADD else ():
            if fixed.varies or fixed.per_set or fixed.literal is not None or not moving.varies:
                continue
            sign, core = -1, moving.core
            if subtracted := core.unnegated():
                sign, core = 1, subtracted.core
            span, shape = span_of(unreshaped(core)), [n for n in core.shape if n > 1]
            if span and [n for n in node.shape if n > 1][::-1][: len(shape)] == shape[::-1]:
                values = model.host.fold(fixed).expand(node.shape).reshape(-1, core.size)
                rows = sign * values[:: -(-len(values) // _LANDMARKS)].numpy()
                rows = np.vstack([found.get(span, rows[:0]), rows[np.isfinite(rows).all(1)]])
                found[span] = rows[:_LANDMARKS]
    return [(span, rows) for span, rows in found.items() if len(rows)]
