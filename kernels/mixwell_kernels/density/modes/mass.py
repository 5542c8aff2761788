"""How much mass lies around a peak, and how much where some draws are.

The first estimate errs low and the second high, so that their ratio rarely overstates a mode.
"""

import contextlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.density.base import Density
from mixwell_kernels.density.spread import Array

MAX_DENSE_DIM = 256
_DIFFERENCE_STEP = 1e-4  # of the scales
_LEAST_CURVATURE = 1e-4  # likewise, squared
_SAMPLES = 128
_CLIPPED_SHARE = 0.02  # of the weights: the largest, which could otherwise decide a mean alone


@dataclass(frozen=True)
class Gaussian:
    """A point is mean + scales * (axes @ (widths * z)), for standard normal z."""

    mean: Array
    scales: Array
    widths: Array
    axes: Array | None = None  # orthogonal, or None for the identity

    def place(self, noise: Array) -> Array:
        offsets = noise * self.widths
        return self.mean + self.scales * (offsets if self.axes is None else offsets @ self.axes.T)

    def squared_distances(self, points: Array) -> Array:
        offsets = (points - self.mean) / self.scales
        return np.square((offsets if self.axes is None else offsets @ self.axes) / self.widths).sum(1)

    @property
    def log_volume(self) -> float:
        return float(np.log(math.sqrt(2 * math.pi) * self.scales * self.widths).sum())

    def log_density(self, points: Array) -> Array:
        return -0.5 * self.squared_distances(points) - self.log_volume

    def holds(self, points: Array) -> NDArray[np.bool_]:
        """Whether each lies in an ellipsoid that has nearly all its mass."""
        dim = len(self.mean)
        return self.squared_distances(points) < dim + 3 * math.sqrt(2 * dim)


def _evaluate(density: Density, points: Array) -> list[Array]:
    return [result.cpu().numpy() for result in density.evaluate(torch.from_numpy(points))]


def laplace(density: Density, point: Array, scales: Array) -> Gaussian:
    """With the density's curvature at the point; or, failing that, with these scales."""
    if len(point) <= MAX_DENSE_DIM:
        _, slopes = _evaluate(density, np.vstack([point, point + np.diag(_DIFFERENCE_STEP * scales)]))
        curvature = (slopes[0] - slopes[1:]) * scales / _DIFFERENCE_STEP
        if np.isfinite(curvature).all():
            with contextlib.suppress(np.linalg.LinAlgError):
                values, axes = np.linalg.eigh((curvature + curvature.T) / 2)
                return Gaussian(point, scales, np.abs(values).clip(min=_LEAST_CURVATURE) ** -0.5, axes)
    return Gaussian(point, scales, np.ones_like(point))


def log_mass_within(density: Density, region: Gaussian, random: np.random.Generator) -> float:
    """Of its ellipsoid, by importance sampling."""
    noise = random.standard_normal((_SAMPLES // 2, len(region.mean)))
    points = region.place(np.vstack([noise, -noise]))
    log_weights = _evaluate(density, points)[0] - region.log_density(points)
    return _log_clipped_mean(np.where(region.holds(points), log_weights, -math.inf))


def log_mass_of_draws(density: Density, draws: Array, log_densities: Array, scales: Array) -> float:
    """Under the draws, q / density has a mean of at most 1 / mass, for any q (Gelfand and Dey 1994)."""
    half, dim = len(draws) // 2, draws.shape[1]
    mean = draws[:half].mean(0)
    fits, offsets = [laplace(density, mean, scales)], (draws[:half] - mean) / scales
    fits.append(Gaussian(mean, scales, offsets.std(0).clip(min=1e-6)))
    if dim <= min(MAX_DENSE_DIM, half / 2):
        variances, axes = np.linalg.eigh(offsets.T @ offsets / half)
        fits.append(Gaussian(mean, scales, variances.clip(min=1e-12) ** 0.5, axes))
    return -max(_log_clipped_mean(q.log_density(draws[half:]) - log_densities[half:]) for q in fits)


def _log_clipped_mean(log_values: Array) -> float:
    ordered = np.sort(np.nan_to_num(log_values, nan=-math.inf, posinf=-math.inf, neginf=-math.inf))
    ceiling = ordered[int(len(ordered) * (1 - _CLIPPED_SHARE)) - 1]
    if not math.isfinite(ceiling):
        return -math.inf
    return float(ceiling + np.log(np.exp(ordered.clip(max=ceiling) - ceiling).mean()))
