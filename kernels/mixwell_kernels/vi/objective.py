"""The ELBO on a fixed set of draws: a deterministic function, with its exact gradient.

A mixture's ELBO is the weighted sum of its components' expectations, so no component is ever sampled.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.vi.evaluator import Evaluator, RoundTrip
from mixwell_kernels.vi.family import LOG_ROOT_2PI, Approximation, Array, inverse_of_lower, joined

MAX_CURVATURE_DIM = 512  # up to which diagonal families also estimate the whole Hessian
_MAX_MATCHED_DIM = 1024
_HOST_PRODUCT = 1 << 22  # multiply-adds that take the host less time than starting them on a GPU does


@dataclass(frozen=True)
class Evaluation:
    """Where the ELBO or its gradient is not finite, `value` is -inf."""

    approximation: Approximation
    value: float
    gradient: Array
    # Each component's expected Hessian of -log p, by Stein's identity, in the coordinates that its scale
    # whitens: (components, dim, dim), not symmetrised. At the optimum of a dense family it is the identity.
    curvature: Array | None
    peak: float  # the log density at a single Gaussian's mean


def matched_noise(random: np.random.Generator, count: int, dim: int) -> Array:
    """Half of `count` normal draws, whitened. With their opposites, they give a Gaussian's ELBO exactly."""
    half = random.standard_normal((count // 2, dim))
    if 2 * dim <= len(half) and dim <= _MAX_MATCHED_DIM:
        return half @ np.linalg.inv(np.linalg.cholesky(half.T @ half / len(half)).T)
    return half / np.sqrt(np.square(half).mean(0))


class Objective:
    """The draws are `noise` and its opposite. A single Gaussian's mean is evaluated after them."""

    def __init__(self, evaluator: Evaluator, noise: Array, dense: bool) -> None:
        self.evaluator, self._half, dim = evaluator, noise, evaluator.dim
        self.count, self.dense = 2 * len(noise), dense
        self._matrices = dense or (dim <= MAX_CURVATURE_DIM and 4 * dim <= self.count)
        self._identity = np.eye(dim) if self._matrices else np.ones(dim)
        self._lower = np.tri(dim) if dense else None
        small = self._matrices and self.count * dim * dim <= _HOST_PRODUCT and self.count < evaluator.rows
        small = small and evaluator.density.path == "fused"
        self._round_trip = RoundTrip(evaluator, self.count + 1) if small else None

    @functools.cached_property
    def _device_noise(self) -> torch.Tensor:
        half = self.evaluator.to_device(self._half)
        return torch.cat([half, -half, torch.zeros_like(half[:1])])

    def __call__(self, q: Approximation) -> Evaluation:
        if len(q.logits) > 1:
            (value, means, whitened, logits), peak = self._of_mixture(q), math.nan
        else:
            trip = self._round_trip
            total, peak, means, crossed = self._on_device(q) if trip is None else self._on_host(q, trip)
            value, means, logits = float(total / self.count + q.entropy), means / self.count, q.logits
            whitened = self._whitened(q, crossed[None] / self.count) + self._identity
        scales, curvature = whitened, None
        if self._matrices:
            scales = whitened.diagonal(0, 1, 2) if self._lower is None else whitened * self._lower
            each = whitened / q.weights[:, None, None] if len(logits) > 1 else whitened
            curvature = self._identity - each
        gradient = joined(means, scales, logits)
        finite = math.isfinite(value + gradient.sum() + (0 if curvature is None else curvature.sum()))
        return Evaluation(q, value if finite else -math.inf, gradient, curvature, peak)

    def _on_host(self, q: Approximation, trip: RoundTrip) -> tuple[float, float, Array, Array]:
        """The log densities' sum, that at the mean, the gradients' sum, and its product with the noise."""
        half, middle = self._half, len(self._half)
        offsets = half @ q.scales[0].T if q.dense else half * q.scales
        np.add(q.means, offsets, trip.points[:middle])
        np.subtract(q.means, offsets, trip.points[middle:-1])
        trip.points[-1] = q.means
        trip.evaluate()
        values, slopes = trip.values, trip.slopes[:-1]
        return values[:-1].sum(), values[-1], slopes.sum(0), (slopes[:middle] - slopes[middle:]).T @ half

    def _on_device(self, q: Approximation) -> tuple[float, float, Array, Array]:
        noise, dim = self._device_noise, self.evaluator.dim
        placing = self.evaluator.to_device(np.concatenate([q.means, q.scales[0].T if q.dense else q.scales]))
        points = (torch.addmm if q.dense else torch.addcmul)(placing[0], noise, placing[1:])
        values, slopes = self.evaluator(points)
        slopes, noise = slopes[:-1], noise[:-1]
        crossed = slopes.T @ noise if self._matrices else (slopes * noise).sum(0)
        sums = values[:-1].sum(0, True), values[-1:], slopes.sum(0), crossed.view(-1)
        flat = torch.cat(sums).cpu().numpy()
        return flat[0], flat[1], flat[2 : 2 + dim], flat[2 + dim :].reshape(crossed.shape)

    def _whitened(self, q: Approximation, crossed: Array) -> Array:
        if q.dense:
            return q.scales.transpose(0, 2, 1) @ crossed
        return crossed * (q.scales[:, :, None] if self._matrices else q.scales)

    def _of_mixture(self, q: Approximation) -> tuple[float, Array, Array, Array]:
        (count, dim), weights, noise = q.means.shape, q.weights, self._device_noise[:-1]
        peaks = np.log(weights) - np.log(q.diagonals(q.scales)).sum(1) - dim * LOG_ROOT_2PI
        inverses = inverse_of_lower(q.scales) if q.dense else 1 / q.scales
        means, scales, whiteners, log_peaks, shares = map(
            self.evaluator.to_device,
            (q.means, q.scales, inverses, peaks, np.repeat(weights / self.count, self.count)),
        )

        def times(vectors: torch.Tensor, factors: torch.Tensor, transposed: bool) -> torch.Tensor:
            if not q.dense:
                return vectors * factors[:, None]
            return vectors @ (factors.mT if transposed else factors)

        def outer_sums(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return left.mT @ right if self._matrices else (left * right).sum(1)

        points = (means[:, None] + times(noise, scales, True)).view(-1, dim)
        log_p, slopes = self.evaluator(points)
        white = times(points - means[:, None], whiteners, True)  # (components, points, dim)
        parts = log_peaks[:, None] - 0.5 * white.square().sum(2)
        log_q = parts.logsumexp(0)
        responsibilities = (parts - log_q).exp()
        pulls = times(white, whiteners, False)  # each component's gradient of -log density
        # The parameters act through the draws (the path), and through log q itself (the score).
        paths = (slopes + (responsibilities[..., None] * pulls).sum(0)) * shares[:, None]
        paths = paths.view(count, -1, dim)
        scores = (responsibilities * shares)[..., None]
        results = [
            (log_p - log_q).view(count, -1).mean(1),
            scores.sum((1, 2)),
            paths.sum(1) - (scores * pulls).sum(1),
            outer_sums(paths, noise),
            outer_sums(scores * white, white),
        ]
        flat = torch.cat([result.flatten() for result in results]).cpu().split([r.numel() for r in results])
        bounds, masses, mean_gradients, crossed, scatter = (
            part.view(result.shape).numpy() for part, result in zip(flat, results, strict=True)
        )
        value = float(weights @ bounds)
        whitened = self._whitened(q, crossed) - scatter + np.multiply.outer(masses, self._identity)
        return value, mean_gradients, whitened, weights * (bounds - value + 1) - masses
