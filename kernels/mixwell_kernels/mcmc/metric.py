"""The metric, as metric.cuh applies it."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import pad

GROUP = 4  # Metric::GROUP in metric.cuh


@dataclass(frozen=True)
class Metric:
    """A = diag(scales) (I + U' diag(stretches) U), with U's rows the directions; the inverse mass is A A'."""

    scales: torch.Tensor  # (dim), or (chains, dim) early in a warm-up
    directions: torch.Tensor  # (rank, dim)
    stretches: torch.Tensor  # (rank)

    @classmethod
    def diagonal(cls, scales: torch.Tensor) -> "Metric":
        return cls(scales, scales.new_zeros(0, scales.shape[-1]), scales.new_zeros(0))

    @classmethod
    def low_rank(cls, scales: torch.Tensor, directions: torch.Tensor, stretches: torch.Tensor) -> "Metric":
        """Pads the rank to whole groups, on the device of the scales."""
        extra, device = -len(stretches) % GROUP, scales.device
        directions = pad(directions, (0, 0, 0, extra)).to(device).contiguous()
        return cls(scales, directions, pad(stretches, (0, extra)).to(device))

    def to(self, dtype: torch.dtype) -> "Metric":
        """From float64, in which metrics are made."""
        return self if dtype == self.scales.dtype else self._float32

    def ranks(self) -> torch.Tensor:
        """In whole groups, if the directions have a leading axis of data sets. Those not in use come last."""
        return (self.directions.any(2).sum(1) + GROUP - 1) // GROUP * GROUP

    def on(self, device: torch.device) -> "Metric":
        return Metric(self.scales.to(device), self.directions.to(device), self.stretches.to(device))

    @functools.cached_property
    def _float32(self) -> "Metric":
        return Metric(self.scales.float(), self.directions.float(), self.stretches.float())

    def displace(self, white: torch.Tensor) -> torch.Tensor:
        """A times vectors shaped (chains, n, dim). Per-chain scales are read from the first chains."""
        return self._stretch(white, self.stretches) * self._scales(len(white))

    def points_near(self, positions: torch.Tensor, count: int, seed: int) -> torch.Tensor:
        """At least `count` float64 points, each about one whitened unit from one of the first positions."""
        centres = positions[:count].double()
        shape = len(centres), -(-count // len(centres)), centres.shape[1]
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(centres.device)
        return (centres[:, None] + self.displace(noise / math.sqrt(shape[2]))).flatten(0, 1)

    def unwhiten(self, gradients: torch.Tensor) -> torch.Tensor:
        """The model's own gradients, from the whitened ones that the sampler keeps."""
        return self._stretch(gradients, 1 / (1 + self.stretches) - 1) / self._scales(len(gradients))

    def whiten_offsets(self, offsets: torch.Tensor) -> torch.Tensor:
        """The inverse of `displace`."""
        return self._stretch(offsets / self._scales(len(offsets)), 1 / (1 + self.stretches) - 1)

    def marginal_scales(self) -> torch.Tensor:
        """The standard deviations of the normal that it suits."""
        scales = self.scales if self.scales.ndim == 1 else self.scales.median(0).values
        return (
            scales
            * (1 + ((1 + self.stretches).square() - 1) @ self.directions.square()).clamp(min=1e-12).sqrt()
        )

    def _scales(self, chains: int) -> torch.Tensor:
        return self.scales if self.scales.ndim == 1 else self.scales[:chains, None]

    def _stretch(self, vectors: torch.Tensor, stretches: torch.Tensor) -> torch.Tensor:
        if not stretches.shape[-1]:
            return vectors
        rows = vectors.reshape(
            *stretches.shape[:-1], -1, vectors.shape[-1]
        )  # by data set, if there are several
        along = rows @ self.directions.mT * stretches[..., None, :]
        return vectors + (along @ self.directions).view(vectors.shape)
