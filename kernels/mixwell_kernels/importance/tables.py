"""Lays a mixture out for the kernels (see table.cuh), once for each device and precision."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.functional import pad

from mixwell_kernels.gaussians.parameters import Mixture

# Whitening loses about this factor to cancellation; past it, float32 weights are off by 1e-4.
_FLOAT32_CANCELLATION = 100.0
_FLOAT32_DIM = 256
_FLOAT32_RANGE = 1e12
T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    """Holds only the components that have some weight."""

    values: torch.Tensor
    cumulative_weights: torch.Tensor
    centre: torch.Tensor  # the mixture's mean, padded
    count: int
    log_peak: float  # the highest component's; `values` has the others relative to it


# What has been worked out for each mixture: its tables, and whether it suits float32.
_known: weakref.WeakKeyDictionary[Mixture, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _remembered(function: Callable[..., T]) -> Callable[..., T]:
    def call(mixture: Mixture, *arguments: Any) -> T:
        known, key = _known.setdefault(mixture, {}), (function, *arguments)
        return known[key] if key in known else known.setdefault(key, function(mixture, *arguments))

    return call


@_remembered
def suits_float32(mixture: Mixture) -> bool:
    """Whether float32 terms give this mixture's log density to about 1e-4."""
    parts = mixture.means, mixture.scales, mixture.whiteners
    if mixture.dim > _FLOAT32_DIM or max(values.abs().max() for values in parts) > _FLOAT32_RANGE:
        return False
    if mixture.diagonal:
        return True
    deviations = mixture.scales.norm(dim=2)
    return bool((mixture.whiteners * deviations[:, None]).norm(dim=2).max() <= _FLOAT32_CANCELLATION)


@_remembered
def table_of(mixture: Mixture, device: torch.device, dtype: torch.dtype, padded: int) -> Table:
    kept = mixture.weights > 0
    weights, means, log_peaks = mixture.weights[kept], mixture.means[kept], mixture.log_peaks[kept]
    whiteners, scales = mixture.whiteners[kept], mixture.scales[kept]
    rounded = means.to(dtype).double()
    remainders = means - rounded
    extra, highest = padded - mixture.dim, log_peaks.max()
    if mixture.diagonal:
        shifts = -whiteners * remainders
        matrices = [pad(matrix, (0, extra)) for matrix in (whiteners, scales)]
    else:
        shifts = -(whiteners * remainders[:, None]).sum(2)
        matrices = [pad(matrix.mT, (0, extra, 0, extra)).flatten(1) for matrix in (whiteners, scales)]
    vectors = [pad(vector, (0, extra)) for vector in (rounded, remainders, shifts)]
    values = torch.cat([pad((log_peaks - highest)[:, None], (0, 3)), *vectors, *matrices], dim=1)
    return Table(
        values=values.to(device, dtype),
        cumulative_weights=weights.cumsum(0).to(device),
        centre=pad(weights @ means, (0, extra)).to(device, dtype),
        count=len(weights),
        log_peak=float(highest),
    )
