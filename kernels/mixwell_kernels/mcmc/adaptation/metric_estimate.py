"""Estimates the metric from draws and their gradients.

For a normal target with covariance S, the covariances of any set of draws and of their gradients
satisfy S Cg S = Cx, however badly the draws have mixed. Solving that is nutpie's estimate.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.mcmc.metric import GROUP, Metric
from mixwell_kernels.runtime import round_up

MAX_LOW_RANK_DIM = 512
_OUTLIER = 3.0  # a chain counts for at most this many typical ones
_MAX_GROWTH = 10.0  # a scale is at most this many of the window's standard deviations
_RIDGE = 1e-10
_MAX_JACOBI_DIM = 32  # up to which a GPU takes the eigenvalues of many matrices at once


@dataclass(frozen=True)
class Scatter:
    """A window's draws and gradients, (..., chains, n, dim), each about its own chain's mean."""

    draws: torch.Tensor
    gradients: torch.Tensor
    draw_variances: torch.Tensor
    gradient_variances: torch.Tensor

    @classmethod
    def of(cls, draws: torch.Tensor, gradients: torch.Tensor) -> "Scatter":
        draws, gradients = (x - x.mean(-2, keepdim=True) for x in (draws, gradients))
        return cls(draws, gradients, draws.square().mean(-2), gradients.square().mean(-2))

    def __getitem__(self, sets: int | None) -> "Scatter":
        """Drops a leading axis of data sets, or with None adds one."""
        return Scatter(*(part[sets] for part in vars(self).values()))

    def own_scales(self) -> torch.Tensor:
        """Each chain's estimate; NaN where it did not move."""
        return _scales(self.draw_variances, self.gradient_variances)


def _scales(draw_variances: torch.Tensor, gradient_variances: torch.Tensor) -> torch.Tensor:
    scales = torch.minimum((draw_variances / gradient_variances) ** 0.25, _MAX_GROWTH * draw_variances.sqrt())
    return torch.where((scales > 1e-30) & (scales < 1e30), scales, math.nan)


def pooled_metric(scatter: Scatter, previous: Metric, direction_cost: float) -> Metric:
    """One metric for all chains. `direction_cost` is one direction's share of a leapfrog step's time."""
    scales = previous.scales.reshape(-1, previous.scales.shape[-1]).median(0).values
    found = pooled_metrics(scatter[None], scales[None], direction_cost)
    return Metric(found.scales[0], found.directions[0], found.stretches[0])


def pooled_metrics(scatter: Scatter, previous_scales: torch.Tensor, direction_cost: float) -> Metric:
    """For each data set, along a leading axis. Those with fewer directions than the rest have zeros last."""
    both = torch.cat([scatter.draw_variances, scatter.gradient_variances], 2)
    spread = (both / both.nanmedian(1, keepdim=True).values).nan_to_num(1.0, 1.0).mean(2)
    shares = (_OUTLIER * spread.median(1, keepdim=True).values / spread).nan_to_num(1.0).clamp(max=1)
    weights = torch.where(both.isfinite().all(2), shares, 0.0)
    weights = weights / weights.sum(1, keepdim=True)
    scales = _scales(*(weights[..., None] * both.nan_to_num(0.0, 0.0)).sum(1).chunk(2, 1))
    scales = torch.where(scales.isnan(), previous_scales, scales)

    sets, chains, length, dim = scatter.draws.shape
    samples = chains * (length - 1)
    if not 1 < dim <= MAX_LOW_RANK_DIM or samples < 2 * dim + 10:
        return Metric(scales, scales.new_zeros(sets, 0, dim), scales.new_zeros(sets, 0))
    root, units = (weights / length).sqrt()[..., None, None], scales[:, None, None]
    scaled = torch.stack([scatter.draws * (root / units), scatter.gradients * (root * units)])
    scaled = scaled.nan_to_num_(0.0, 0.0, 0.0).flatten(2, 3)
    # For one long window a plain product is far quicker than a batch of two.
    covariances = torch.stack([x.mT @ x if sets > 1 else (x[0].T @ x[0])[None] for x in scaled])
    variances, vectors = _geometric_mean(
        covariances if sets > 1 and dim <= _MAX_JACOBI_DIM else covariances.cpu()
    )
    narrow, wide = _worth_correcting(variances.numpy(force=True), direction_cost, math.sqrt(dim / samples))
    places = np.arange(round_up(int((narrow + wide).max()), GROUP))
    is_used = torch.from_numpy(places < narrow + wide).to(vectors.device)
    order = np.where(places < narrow, places, dim - wide - narrow + places).clip(max=dim - 1)
    chosen = torch.from_numpy(order).to(vectors.device)
    directions = vectors.mT.take_along_dim(chosen[..., None], 1) * is_used[..., None]
    stretches = (variances.take_along_dim(chosen, 1).sqrt() - 1) * is_used
    return Metric(scales, directions.contiguous(), stretches).on(scales.device)


def _geometric_mean(covariances: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Ascending eigenvalues, and eigenvectors, of each S that solves S Cg S = Cx. Failing that, of I."""
    identity = torch.eye(covariances.shape[-1], dtype=covariances.dtype, device=covariances.device)
    draw_variances, gradient_variances = covariances.diagonal(dim1=2, dim2=3)
    # A coordinate with a constant gradient says nothing of the shape, and keeps its scale.
    informative = (gradient_variances > 1e-6 * draw_variances).double()[:, None]
    draws, gradients = covariances * informative * informative.mT + identity * (1 - informative + _RIDGE)
    factor, failed = torch.linalg.cholesky_ex(draws)
    whitened = factor.mT @ gradients @ factor
    usable = ((failed == 0) & whitened.isfinite().all(2).all(1))[:, None, None]
    values, vectors = torch.linalg.eigh(whitened.where(usable, identity))
    half = factor.where(usable, identity) @ vectors * values.clamp(min=_RIDGE**2).sqrt().rsqrt()[:, None]
    values, vectors = torch.linalg.eigh(half @ half.mT)
    return values.clamp(_RIDGE, 1 / _RIDGE), vectors


def _worth_correcting(
    variances: np.ndarray, direction_cost: float, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """How many of the narrowest and widest directions save more leapfrog steps than they cost, as columns.

    A trajectory must cross the widest direction that is left, in steps that go as
    (sum of variance^-2)^(-1/4) (Neal 2011, section 4.4).
    """
    (sets, dim), margin = variances.shape, math.exp(0.2 + 2 * noise)
    most_narrow, most_wide = ((x.sum(1)[:, None, None]) for x in (variances < 1 / margin, variances > margin))
    narrow, wide = np.arange(most_narrow.max() + 1)[:, None], np.arange(most_wide.max() + 1)[None]
    tails = np.pad(np.cumsum(variances[:, ::-1] ** -2.0, 1)[:, ::-1], [(0, 0), (0, 1)])
    stiffness = (tails[:, narrow] - tails[:, dim - wide]).clip(min=0) + narrow + wide
    widest = np.maximum(np.pad(variances, [(0, 0), (1, 0)])[:, dim - wide], 1)
    rank = -(-(narrow + wide) // GROUP) * GROUP
    cost = (1 + direction_cost * rank) * np.sqrt(widest * np.sqrt(stiffness))
    cost = np.where((narrow <= most_narrow) & (wide <= most_wide), cost, math.inf)
    return np.divmod(cost.reshape(sets, -1).argmin(1)[:, None], wide.size)
