"""The built-in targets."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.checks import check_finite, check_range, check_shape
from mixwell_kernels.compiler import Graph, Model, Node, Op, Term
from mixwell_kernels.compiler.limits import MAX_DIM, MAX_NODE_ELEMENTS
from mixwell_kernels.density.target import DensityCode, Target
from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture

FAMILIES = ("bernoulli", "poisson", "normal")
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


class _MixtureTarget(Target):
    def __init__(self, mixture: Mixture) -> None:
        count, dim = mixture.components, mixture.dim
        check_range("the target's dimension", dim, 1, MAX_DIM)
        elements = count * dim ** (2 - mixture.diagonal)
        check_range("the target's number of elements", elements, 1, MAX_NODE_ELEMENTS)
        graph = Graph()
        x = graph.parameter(dim)
        offsets, whiteners = x - graph.add_data(mixture.means), graph.add_data(mixture.whiteners)
        if mixture.diagonal:
            white = whiteners * offsets
        else:
            white = (whiteners @ offsets.reshape(count, dim, 1)).reshape(count, dim)
        parts = graph.add_data(mixture.log_peaks) - (white * white).sum(1) * 0.5
        density = parts.apply(Op.LOGSUMEXP, attributes=[0])
        super().__init__(Model(graph, {"x": x}, [Term("x", density)], {"x": x}))
        self._mixture, self.moments = mixture, mixture.moments

    def initial_points(self, count: int, random: np.random.Generator) -> NDArray[Any]:
        """Spread over the components by weight. Chains that all start in one would hide the others."""
        mixture = self._mixture
        weights = mixture.weights.numpy()
        heaviest = np.argsort(-weights, kind="stable")[: min(count, int((weights > 1e-6).sum()))]
        rest = count - len(heaviest)
        by_weight = np.searchsorted(np.cumsum(weights)[:-1], (np.arange(rest) + 0.5) / max(rest, 1), "right")
        chosen = np.concatenate([heaviest, by_weight])
        points = super().initial_points(count, random)
        for component in np.unique(chosen):
            scale, rows = mixture.scales[component].numpy(), chosen == component
            spread = points[rows] * scale if mixture.diagonal else points[rows] @ scale.T
            points[rows] = mixture.means[component].numpy() + spread
        return points


class _DiagonalGaussianTarget(_MixtureTarget):
    def code(self, team: int, gpu: bool, scratch_limit: int | None = None) -> DensityCode:
        gaussian = self._mixture
        constants = torch.cat([gaussian.means[0], gaussian.whiteners[0].square(), gaussian.log_peaks])
        tables = constants, torch.zeros(1, dtype=torch.int32)
        return DensityCode('#include "density/fused/gaussian.cuh"', 0, constants.nbytes, lambda: tables)

    def instructions(self, team: int) -> float:
        return 2.0 * -(-self.dim // team)


def mixture_target(mixture: Mixture) -> Target:
    """A Gaussian or a mixture, over the variable "x"."""
    simple = mixture.diagonal and mixture.components == 1
    return _DiagonalGaussianTarget(mixture) if simple else _MixtureTarget(mixture)


def regression_target(
    x: torch.Tensor,
    y: torch.Tensor,
    family: str = "bernoulli",
    prior_scale: float = 5.0,
    sigma_scale: float = 5.0,
) -> Target:
    """A generalised linear model's posterior, over "beta" and, for the normal family, log "sigma"."""
    _check_regression(x, y, family, prior_scale=prior_scale, sigma_scale=sigma_scale)
    graph, (rows, columns) = Graph(), x.shape
    beta, response = graph.parameter(columns), graph.add_data(y)
    predictor = (graph.add_data(x) @ beta.reshape(columns, 1)).reshape(rows)
    model = Model(graph, {"beta": beta}, [], {"beta": beta})

    def normal(value: Node, scale: Node) -> Node:
        standard = value / scale
        return standard * standard * -0.5 - (scale.apply(Op.LOG) + _LOG_ROOT_2PI)

    def setting(value: float) -> Node:
        return graph.add_data(torch.tensor(value, dtype=torch.float64))

    if family == "bernoulli":
        likelihood = response * predictor - predictor.apply(Op.SOFTPLUS)
    elif family == "poisson":
        likelihood = response * predictor - predictor.apply(Op.EXP) - (response + 1.0).apply(Op.LGAMMA)
    else:
        log_sigma = model.parameters["sigma"] = graph.parameter()
        sigma = model.variables["sigma"] = log_sigma.apply(Op.EXP)
        likelihood = normal(response - predictor, sigma)
        prior = normal(sigma, setting(sigma_scale)) + math.log(2)
        model.terms += [Term("sigma", prior), Term("sigma", log_sigma, "jacobian")]
    model.terms += [Term("beta", normal(beta, setting(prior_scale))), Term("y", likelihood, "likelihood")]
    return Target(model)


def _check_regression(x: torch.Tensor, y: torch.Tensor, family: str, **scales: float) -> None:
    if family not in FAMILIES:
        raise InputError(f"family is {family!r}; use one of {FAMILIES}")
    check_shape("X", x, "rows", "columns")
    check_shape("y", y, len(x))
    check_range("the number of columns of X", x.shape[1], 1, MAX_DIM - 1)
    check_range("the number of elements of X", x.numel(), 1, MAX_NODE_ELEMENTS)
    check_finite("X", x)
    check_finite("y", y)
    for name, scale in scales.items():
        if not 0 < scale < math.inf:
            raise InputError(f"{name} is {scale}; it must be positive and finite")
    if family != "normal":
        counts, most = y.double(), 1 if family == "bernoulli" else math.inf
        wrong = (counts < 0) | (counts != counts.floor()) | (counts > most)
        if wrong.any():
            row = int(wrong.nonzero()[0])
            allowed = "0 or 1" if family == "bernoulli" else "whole numbers, at least 0"
            raise InputError(f"y[{row}] is {counts[row]:g}; the {family} family needs {allowed}")
