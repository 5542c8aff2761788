"""Finds gamma and beta priors whose shapes depend on other parameters, and gives each a location and a scale.

In an unconstrained coordinate u, the slope of the log density is a - b exp(u) for a gamma prior, and
a sigmoid(-u) - b sigmoid(u) for a beta prior. Two slopes give a and b, however the density is spelt. Both
peak at log(a / b), and are near to normal when the shapes are large, which is where they make a funnel.

There the density as written is a difference of huge terms, whose rounding errors would hold a chain. So a
form without that difference takes its place, wherever the two agree to within those errors.
"""

import itertools
import math
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.compiler.graph.gradient import gradients
from mixwell_kernels.compiler.graph.model import Model, Term
from mixwell_kernels.compiler.graph.nodes import Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.recurrence import substituted
from mixwell_kernels.compiler.rewrites.priors import LocationScale

# The slope at minus this is nearly all a, and that at plus this nearly all b. The first keeps them apart in
# float32 even if one is 1e17 times the other. The second is for spellings that overflow at the first.
_DISTANCES = 40.0, 10.0
_ROUNDING = 2.0**-47  # 64 roundings of float64
_MAX_TRIALS = 32
_TRIED_POINTS = 8
_LOG_2PI = math.log(2 * math.pi)


class _Peak(NamedTuple):
    """The log density is -log(2 pi / curvature) / 2 - fall - stirling_error."""

    curvature: Node
    fall: Node
    stirling_error: Node
    total_shape: Node


def _gamma(a: Node, b: Node, deviation: Node) -> _Peak:
    return _Peak(a, a * _above_tangent(deviation), _stirling_error(a), a)


def _beta(a: Node, b: Node, deviation: Node) -> _Peak:
    total = a + b
    p, q = a / total, b / total
    rise = q * _above_tangent(-p * deviation) + p * _above_tangent(q * deviation)
    errors = _stirling_error(a) + _stirling_error(b) - _stirling_error(total)
    return _Peak(a * q, total * rise.apply(Op.LOG1P), errors, total)


# With each family, the weights of a and of b in the slope at u.
_FAMILIES: dict[Callable[[Node, Node, Node], _Peak], Callable[[float], list[float]]] = {
    _gamma: lambda u: [1, -math.exp(u)],
    _beta: lambda u: [1 / (1 + math.exp(u)), -1 / (1 + math.exp(-u))],
}


def _above_tangent(x: Node) -> Node:
    """exp(x) - 1 - x."""
    series = x.graph.constant(1.0)
    for order in range(7, 2, -1):
        series = series * x * (1 / order) + 1.0
    return x.apply(Op.ABS).apply(Op.LESS, 0.02).where(series * x * x * 0.5, x.apply(Op.EXPM1) - x)


def _stirling_error(x: Node) -> Node:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2."""
    inverse = x.apply(Op.RECIPROCAL)
    series = x.graph.constant(0.0)
    for coefficient in 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12:
        series = series * inverse * inverse + coefficient
    direct = x.apply(Op.LGAMMA) - (x - 0.5) * x.apply(Op.LOG) + x - _LOG_2PI / 2
    return x.apply(Op.LESS, 15.0).where(direct, series * inverse)


def gamma_and_beta_priors(model: Model, known: Container[Node]) -> Iterator[LocationScale]:
    """Of the parameters that are not `known` to have another prior."""
    trials = [(term, x) for term in model.terms for x in _shaped_by_others(term) if x not in known]
    for term, block in trials[:_MAX_TRIALS]:
        if prior := _matching_prior(model, term, block):
            yield prior


def _parameters(roots: list[Node]) -> list[Node]:
    return [node for node in ancestors(roots) if node.op is Op.PARAMETER]


def _shaped_by_others(term: Term) -> list[Node]:
    """The parameters of a prior whose constant has gamma functions of other parameters."""
    nodes = ancestors([term.node]) if term.role == "prior" and not term.node.per_set else []
    shapes = _parameters([node for node in nodes if node.op is Op.LGAMMA])
    if not shapes or any(node.op in (Op.RECURRENCE, Op.ODE) for node in nodes):
        return []
    return [node for node in nodes if node.op is Op.PARAMETER and node not in shapes and node.size > 1]


def _matching_prior(model: Model, term: Term, block: Node) -> LocationScale | None:
    graph, written = block.graph, term.node.total()
    own = [x.node for x in model.terms if x.role == "jacobian" and _parameters([x.node]) == [block]]
    if any(node.per_set for node in own):
        return None
    jacobian = sum((node.total() for node in own), graph.constant(0.0))
    slopes = gradients(written + jacobian, [block], model.host)
    points = torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, (_TRIED_POINTS, graph.dim)))
    for distance, (family, weights) in itertools.product(_DISTANCES, _FAMILIES.items()):
        ends = -distance, distance
        low, high = (substituted(slopes, {block: graph.constant(u, block.shape)})[0] for u in ends)
        (low_a, low_b), (high_a, high_b) = map(weights, ends)
        determinant = low_a * high_b - low_b * high_a
        a = _shared(low * (high_b / determinant) - high * (low_b / determinant), model, points)
        b = _shared(high * (low_a / determinant) - low * (high_a / determinant), model, points)
        location = (a / b).apply(Op.LOG)
        deviation = block - location
        peak = family(a, b, deviation)
        heights = (peak.curvature.apply(Op.LOG) - _LOG_2PI) * 0.5 - peak.fall - peak.stirling_error
        accurate = heights.total() - jacobian
        gap = (accurate - written).apply(Op.ABS)
        gaps, values = model.host.evaluate([gap, written], points)
        misfits = gaps / (1e-6 * block.size + 1e-12 * values.abs())
        misfits = misfits[~misfits.isnan()]  # a shape that is not constrained is negative at some points
        if len(misfits) and misfits.max() < 1:
            logs = peak.total_shape.apply(Op.LOG).apply(Op.ABS) + location.apply(Op.ABS) + 1.0
            agrees = gap.apply(Op.WITHIN_ROUNDING, (peak.total_shape * logs).total() * _ROUNDING)
            scale = peak.curvature.apply(Op.POW, -0.5)
            return LocationScale(block, location, scale, deviation, 1, term, agrees.where(accurate, written))
    return None


def _shared(node: Node, model: Model, points: torch.Tensor) -> Node:
    """One element for all, if they are equal at the points, so that its gamma function is computed once."""
    values = model.host.evaluate([node], points)[0].flatten(1)
    if node.core.size == 1 or not (values == values[:, :1]).all():
        return node
    return node.reshape(node.size).slice(0, 0, 1).reshape().broadcast(*node.shape)
