"""The ELBO on a fixed set of draws: a deterministic function, with its exact gradient.

A mixture's ELBO is the weighted sum of its components' expectations, so no component is ever sampled.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.vi.evaluator import Evaluator, RoundTrip
from mixwell_kernels.vi.family import Approximation, Array, inverse_of_lower, joined

MAX_CURVATURE_DIM = 512  # up to which diagonal families also estimate the whole Hessian
_MAX_MATCHED_DIM = 1024
_HOST_PRODUCT = 1 << 22  # multiply-adds that take the host less time than starting them on a GPU does
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


@dataclass(frozen=True)
class Evaluation:
    """Where the ELBO or its gradient is not finite, `value` is -inf."""

    approximation: Approximation
    value: float
    gradient: Array
    # Each component's expected Hessian of -log p, by Stein's identity, in the coordinates that its scale
    # whitens: (components, dim, dim), not symmetrised. At the optimum of a dense family it is the identity.
    curvature: Array | None


def matched_noise(random: np.random.Generator, count: int, dim: int) -> Array:
    """Normal draws in opposite pairs, whitened. A Gaussian target's ELBO then has no error at all."""
    half = random.standard_normal((count // 2, dim))
    if 2 * dim <= len(half) and dim <= _MAX_MATCHED_DIM:
        factor = np.linalg.cholesky(half.T @ half / len(half))
        half = half @ (inverse_of_lower(factor) if dim > 32 else np.linalg.inv(factor)).T
    else:
        half /= np.sqrt(np.square(half).mean(0))
    return np.concatenate([half, -half])


class Objective:
    def __init__(self, evaluator: Evaluator, noise: Array, dense: bool) -> None:
        self.evaluator, (self.count, dim) = evaluator, noise.shape
        self._matrices = dense or (dim <= MAX_CURVATURE_DIM and 4 * dim <= self.count)
        self._identity = np.eye(dim) if self._matrices else np.ones(dim)
        self._lower = np.tri(dim) if dense else None
        # With a column of ones, one product gives the draws, and another all the gradient's moments.
        self._design = np.ones((self.count, 1 + dim))
        self._design[:, 1:] = noise
        small = self._matrices and self.count * dim * dim <= _HOST_PRODUCT and self.count <= evaluator.rows
        self._round_trip = RoundTrip(evaluator, self.count) if small else None

    @functools.cached_property
    def _device_design(self) -> torch.Tensor:
        return self.evaluator.to_device(self._design)

    def __call__(self, q: Approximation) -> Evaluation:
        value, means, whitened, logits = (self._of_gaussian if len(q.logits) == 1 else self._of_mixture)(q)
        scales, curvature = whitened, None
        if self._matrices:
            scales = whitened.diagonal(0, 1, 2) if self._lower is None else whitened * self._lower
            curvature = self._identity - whitened / q.weights[:, None, None]
        finite = math.isfinite(value + means.sum() + whitened.sum())
        return Evaluation(q, value if finite else -math.inf, joined(means, scales, logits), curvature)

    def _of_gaussian(self, q: Approximation) -> tuple[float, Array, Array, Array]:
        """The ELBO, and its gradients in the means, the whitened scales and the logits."""
        total, sums = self._on_device(q) if self._round_trip is None else self._on_host(q, self._round_trip)
        sums /= self.count
        entropy = np.log(q.diagonals(q.scales)).sum() + self.evaluator.dim * (0.5 + _LOG_ROOT_2PI)
        whitened = self._whitened(q, sums[1:].T[None] if self._matrices else sums[1:]) + self._identity
        return float(total / self.count + entropy), sums[:1], whitened, np.zeros(1)

    def _on_host(self, q: Approximation, trip: RoundTrip) -> tuple[float, Array]:
        """The sum of the log densities; the sum of their gradients, above its products with the noise."""
        if q.dense:
            np.matmul(self._design, np.concatenate([q.means, q.scales[0].T]), out=trip.points)
        else:
            np.add(self._design[:, 1:] * q.scales, q.means, out=trip.points)
        trip.evaluate()
        return trip.values.sum(), self._design.T @ trip.slopes

    def _on_device(self, q: Approximation) -> tuple[float, Array]:
        design, dim = self._device_design, self.evaluator.dim
        placing = self.evaluator.to_device(np.concatenate([q.means, q.scales[0].T if q.dense else q.scales]))
        points = design @ placing if q.dense else torch.addcmul(placing[0], design[:, 1:], placing[1])
        values, slopes = self.evaluator(points)
        sums = [design.T @ slopes] if self._matrices else [slopes.sum(0), slopes.mul_(design[:, 1:]).sum(0)]
        flat = torch.cat([*(part.view(-1) for part in sums), values.sum(0, keepdim=True)]).cpu().numpy()
        return flat[-1], flat[:-1].reshape(-1, dim)

    def _whitened(self, q: Approximation, crossed: Array) -> Array:
        if q.dense:
            return q.scales.transpose(0, 2, 1) @ crossed
        return crossed * (q.scales[:, :, None] if self._matrices else q.scales)

    def _of_mixture(self, q: Approximation) -> tuple[float, Array, Array, Array]:
        (count, dim), weights, noise = q.means.shape, q.weights, self._device_design[:, 1:]
        peaks = np.log(weights) - np.log(q.diagonals(q.scales)).sum(1) - dim * _LOG_ROOT_2PI
        inverses = inverse_of_lower(q.scales) if q.dense else 1 / q.scales
        means, scales, whiteners, log_peaks, shares = map(
            self.evaluator.to_device,
            (q.means, q.scales, inverses, peaks, np.repeat(weights / self.count, self.count)),
        )

        def times(vectors: torch.Tensor, factors: torch.Tensor, transposed: bool) -> torch.Tensor:
            return (
                vectors @ (factors.mT if transposed else factors) if q.dense else vectors * factors[:, None]
            )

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
        paths = ((slopes + (responsibilities[..., None] * pulls).sum(0)) * shares[:, None]).view(
            count, -1, dim
        )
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
