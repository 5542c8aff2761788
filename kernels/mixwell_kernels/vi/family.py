"""The approximating distribution, and the coordinates in which it moves."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.gaussians.parameters import Mixture

Array = NDArray[Any]  # float64
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
_LEAST_LOGIT = -25.0  # below the heaviest component's, so that dividing by a weight is safe
_RUNAWAY = 1e30


class Parts(NamedTuple):
    """Views of a move, or of a gradient. Each is shaped like the parameter of its name.

    Means and logits move by addition. A scale S moves to S (I + A), so that A has no units.
    """

    means: Array
    scales: Array
    logits: Array


@dataclass(frozen=True)
class Approximation:
    """A mixture of one or more Gaussians over unconstrained coordinates, on the host."""

    means: Array  # (components, dim)
    scales: Array  # deviations (components, dim), or lower Cholesky factors (components, dim, dim)
    logits: Array  # (components,), the largest of them 0

    @classmethod
    def around(cls, mean: Array, deviations: Array, dense: bool) -> "Approximation":
        return cls(mean[None], (np.diag(deviations) if dense else deviations)[None], np.zeros(1))

    @property
    def dense(self) -> bool:
        return self.scales.ndim == 3

    @functools.cached_property
    def weights(self) -> Array:
        unnormalised = np.exp(self.logits)
        return unnormalised / unnormalised.sum()

    @property
    def entropy(self) -> float:
        """Of a single Gaussian."""
        return np.log(self.diagonals(self.scales)).sum() + self.means.size * (0.5 + LOG_ROOT_2PI)

    @property
    def size(self) -> int:
        """The length of a move."""
        return self.means.size + self.scales.size + self.logits.size

    @property
    def free_parameters(self) -> int:
        count, dim = self.means.shape
        return count * (dim * (dim + 3) // 2 if self.dense else 2 * dim) + count - 1

    @property
    def deviations(self) -> Array:
        """Each component's marginal standard deviations."""
        return np.linalg.norm(self.scales, axis=2) if self.dense else self.scales

    def runaway(self) -> int | None:
        """A coordinate whose mean or scale has left all sensible bounds, as on an improper posterior."""
        deviations = self.diagonals(self.scales)
        sizes = np.maximum(np.abs(self.means), np.maximum(deviations, 1 / deviations)).max(0)
        return int(sizes.argmax()) if sizes.max() > _RUNAWAY else None

    def diagonals(self, scales: Array) -> Array:
        return scales.diagonal(0, 1, 2) if self.dense else scales

    def split(self, vector: Array) -> Parts:
        first, last = self.means.size, len(vector) - len(self.logits)
        means, scales = vector[:first], vector[first:last]
        return Parts(means.reshape(self.means.shape), scales.reshape(self.scales.shape), vector[last:])

    def moved(self, vector: Array) -> "Approximation":
        move = self.split(vector)
        scales = self.scales + (self.scales @ move.scales if self.dense else self.scales * move.scales)
        if len(self.logits) == 1:
            return Approximation(self.means + move.means, scales, self.logits)
        logits = self.logits + move.logits
        return Approximation(self.means + move.means, scales, np.maximum(logits - logits.max(), _LEAST_LOGIT))

    def mixture(self) -> Mixture:
        return Mixture.of_scales(*map(torch.tensor, (self.weights, self.means, self.scales)))


def joined(means: Array, scales: Array, logits: Array) -> Array:
    """The inverse of `Approximation.split`."""
    return np.concatenate([means, scales, logits], None)


def inverse_of_lower(factors: Array) -> Array:
    """As upper triangles, which need no pivoting: that would lose a badly scaled factor's small entries."""
    return np.linalg.inv(factors.swapaxes(-1, -2)).swapaxes(-1, -2)
