"""Estimates the metric from draws and their gradients.

For a normal target with covariance S, the covariances of any set of draws and of their gradients
satisfy S Cg S = Cx, however badly the draws have mixed. Solving that is nutpie's estimate.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.mcmc.metric import GROUP, Metric

MAX_LOW_RANK_DIM = 512
_OUTLIER = 3.0  # a chain counts for at most this many typical ones
_MAX_GROWTH = 10.0  # a scale is at most this many of the window's standard deviations
_RIDGE = 1e-10


@dataclass(frozen=True)
class Scatter:
    """A window's draws and gradients, (chains, n, dim), each about its own chain's mean."""

    draws: torch.Tensor
    gradients: torch.Tensor
    draw_variances: torch.Tensor
    gradient_variances: torch.Tensor

    @classmethod
    def of(cls, draws: torch.Tensor, gradients: torch.Tensor) -> "Scatter":
        draws, gradients = (x - x.mean(1, keepdim=True) for x in (draws, gradients))
        return cls(draws, gradients, draws.square().mean(1), gradients.square().mean(1))

    def own_scales(self) -> torch.Tensor:
        """Each chain's estimate; NaN where it did not move."""
        return _scales(self.draw_variances, self.gradient_variances)


def _scales(draw_variances: torch.Tensor, gradient_variances: torch.Tensor) -> torch.Tensor:
    scales = torch.minimum((draw_variances / gradient_variances) ** 0.25, _MAX_GROWTH * draw_variances.sqrt())
    return torch.where((scales > 1e-30) & (scales < 1e30), scales, math.nan)


def pooled_metric(scatter: Scatter, previous: Metric, direction_cost: float) -> Metric:
    """One metric for all chains. `direction_cost` is one direction's share of a leapfrog step's time."""
    both = torch.cat([scatter.draw_variances, scatter.gradient_variances], 1)
    spread = (both / both.nanmedian(0).values).nan_to_num(1.0, 1.0).mean(1)
    usable = both.isfinite().all(1)
    weights = torch.where(usable, (_OUTLIER * spread.median() / spread).nan_to_num(1.0).clamp(max=1), 0.0)
    weights = weights / weights.sum()
    draw_variances, gradient_variances = (weights @ both.nan_to_num(0.0, 0.0)).chunk(2)
    scales = _scales(draw_variances, gradient_variances)
    scales = torch.where(scales.isnan(), previous.scales.reshape(-1, len(scales)).median(0).values, scales)

    chains, length, dim = scatter.draws.shape
    samples = chains * (length - 1)
    if not 1 < dim <= MAX_LOW_RANK_DIM or samples < 2 * dim + 10:
        return Metric.diagonal(scales)
    root = (weights / length).sqrt()[:, None, None]
    scaled = torch.stack([scatter.draws * (root / scales), scatter.gradients * (root * scales)])
    scaled = scaled.nan_to_num_(0.0, 0.0, 0.0).flatten(1, 2)
    draw_covariance, gradient_covariance = torch.stack([x.T @ x for x in scaled]).cpu()
    if not (draw_covariance.isfinite().all() and gradient_covariance.isfinite().all()):
        return Metric.diagonal(scales)
    # A coordinate with a constant gradient says nothing of the shape, and keeps its scale.
    informative = (gradient_covariance.diagonal() > 1e-6 * draw_covariance.diagonal()).double()
    ridge = torch.diag(1 - informative + _RIDGE)
    mask = informative[:, None] * informative
    variances, vectors = _geometric_mean(draw_covariance * mask + ridge, gradient_covariance * mask + ridge)
    chosen = _worth_correcting(variances.numpy(), direction_cost, noise=math.sqrt(dim / samples))
    return Metric.low_rank(scales, vectors.T[chosen], variances[chosen].sqrt() - 1)


def _geometric_mean(draws: torch.Tensor, gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Ascending eigenvalues, and eigenvectors, of the S that solves S Cg S = Cx."""
    factor, failed = torch.linalg.cholesky_ex(draws)
    if failed:
        return torch.ones(len(draws), dtype=draws.dtype), torch.eye(len(draws), dtype=draws.dtype)
    values, vectors = torch.linalg.eigh(factor.T @ gradients @ factor)
    half = factor @ vectors * values.clamp(min=_RIDGE**2) ** -0.25
    values, vectors = torch.linalg.eigh(half @ half.T)
    return values.clamp(_RIDGE, 1 / _RIDGE), vectors


def _worth_correcting(variances: np.ndarray, direction_cost: float, noise: float) -> list[int]:
    """The narrowest and widest directions whose correction saves more leapfrog steps than it costs.

    A trajectory must cross the widest direction that is left, in steps that go as
    (sum of variance^-2)^(-1/4) (Neal 2011, section 4.4).
    """
    dim, margin = len(variances), math.exp(0.2 + 2 * noise)
    narrow = np.arange((variances < 1 / margin).sum() + 1)[:, None]
    wide = np.arange((variances > margin).sum() + 1)
    tails = np.append(np.cumsum(variances[::-1] ** -2.0)[::-1], 0)
    stiffness = tails[narrow] - tails[dim - wide] + narrow + wide
    widest = np.maximum(np.append(1, variances)[dim - wide], 1)
    rank = -(-(narrow + wide) // GROUP) * GROUP
    cost = (1 + direction_cost * rank) * np.sqrt(widest) * stiffness**0.25
    best_narrow, best_wide = np.unravel_index(cost.argmin(), cost.shape)
    return [*range(best_narrow), *range(dim - best_wide, dim)]
