"""The scales of a data set's columns, from which the defaults take their units.

The default floor under a covariance's Cholesky pivots is FLOOR_SHARE of a local variance, which is measured
from the gaps between a column's values.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.mixture.rows import Indices, Rows, Stack
from mixwell_kernels.runtime import Program, backend_for

FLOOR_SHARE = 1e-6  # of a column's local variance
GAP_ROWS = 512
_SCAN_ROWS = 1 << 22

Table = NDArray[np.float64]


@functools.cache
def starts_program(stored: torch.dtype) -> Program:
    return Program.of("mixture/starts.cu", stored=stored)


class Extent(NamedTuple):
    first_row: Indices
    rows: Indices


def stack_arguments(stack: Stack) -> dict[str, Any]:
    """How the kernels of starts.cu take the data sets."""
    extents = torch.from_numpy(np.stack(Extent(first_row=stack.firsts, rows=stack.lengths), 1))
    rows = {"x": stack.values, "row_weights": stack.weights, "dim": stack.values.shape[1]}
    return rows | {"extents": extents.to(stack.device)}


@dataclass(frozen=True, eq=False)
class Columns:
    """Each field is (data sets, columns). A constant column has scales of 1."""

    means: Table  # NaN where no cell is observed
    constant: NDArray[np.bool_]
    deviations: Table
    gaps: Table  # the median distance between neighbouring distinct values
    local_scales: Table  # about the width of a cluster, however far apart the clusters lie

    @classmethod
    def of(cls, sample: Stack, sets: Sequence[Rows]) -> "Columns":
        """`sample` holds each of `sets`, or rows that stand for it."""
        means, deviations = _moments(sample)
        for index, column in zip(*np.nonzero(~(deviations > 0)), strict=True):
            if len(sets[index]) > sample.lengths[index]:  # the sample may have missed its only other values
                least, most = _observed_range(sets[index].values[:, column])
                deviations[index, column] = (most - least) / math.sqrt(len(sets[index]))
                means[index, column] = least if np.isnan(means[index, column]) else means[index, column]
        constant = ~(deviations > 0)
        deviations[constant] = 1
        gaps, counts = _median_gaps(sample)
        # For one normal cluster, the gap times the count is about 2.5 deviations. The space between
        # clusters is only a few of the gaps, so it does not move their median.
        local_scales = np.fmin(deviations, gaps * counts / 2.5)
        return cls(means, constant, deviations, np.nan_to_num(gaps), local_scales)

    def floors(self, covariance_type: str) -> Table:
        with np.errstate(over="ignore"):  # the kernels report it
            return FLOOR_SHARE * self.for_type(self.local_scales, covariance_type) ** 2

    def for_type(self, scales: Table, covariance_type: str) -> Table:
        """Spherical fits have one scale: the root mean square over the columns that vary."""
        if covariance_type != "spherical":
            return scales
        varying = ~self.constant | self.constant.all(1, keepdims=True)
        common = np.hypot.reduce(scales * varying, 1, keepdims=True) / np.sqrt(varying.sum(1, keepdims=True))
        return np.repeat(common, scales.shape[1], 1)


def _moments(stack: Stack) -> tuple[Table, Table]:
    backend, dim = backend_for(stack.device), stack.values.shape[1]
    moments = torch.empty(2, len(stack.lengths), dim, dtype=torch.float64, device=stack.device)
    describe = backend.kernel(starts_program(stack.values.dtype), "describe_columns")
    grid = moments[0].numel(), 128 if backend.gpu else 1
    describe(*grid, **stack_arguments(stack), means=moments[0], deviations=moments[1])
    means, deviations = moments.cpu().numpy()
    return means, deviations


def _observed_range(column: torch.Tensor) -> tuple[float, float]:
    ranges = [
        [float(bound) for bound in torch.aminmax(observed)]
        for part in column.split(_SCAN_ROWS)
        if len(observed := part[~part.isnan()])
    ]
    return (min(map(min, ranges)), max(map(max, ranges))) if ranges else (math.nan, math.nan)


def _median_gaps(stack: Stack) -> tuple[Table, Table]:
    """The median gap, or NaN, and the number of gaps, over rows evenly spaced by weight. Nothing rounds."""
    rows = GAP_ROWS if stack.weights is not None else min(GAP_ROWS, max(2, int(stack.lengths.max())))
    # An irrational offset keeps places off the borders between rows, where rounding would decide.
    fractions = (np.arange(rows) + math.sqrt(0.2)) / rows
    if stack.weights is None:
        lengths = torch.from_numpy(stack.lengths[:, None]).to(stack.device)
        picked = (torch.from_numpy(fractions).to(stack.device) * lengths).long()
    else:
        own_weights = np.split(stack.weights.cpu().numpy(), stack.firsts[1:])
        found = [np.searchsorted(each.cumsum(), fractions * len(each), side="right") for each in own_weights]
        picked = torch.from_numpy(np.stack(found)).to(stack.device)
    picked += torch.from_numpy(stack.firsts[:, None]).to(stack.device)
    ordered = _sorted(stack.values[picked].mT.contiguous())
    gaps = ordered.double().diff()
    counts = (gaps > 0).sum(2)
    middle = (counts[..., None] - 1).clamp(min=0) // 2
    middles = _sorted(gaps.where(gaps > 0, math.nan)).gather(2, middle)
    return middles[..., 0].cpu().numpy(), counts.double().cpu().numpy()


def _sorted(values: torch.Tensor) -> torch.Tensor:
    """Along the last axis, with NaN last. On the CPU, NumPy's sort is many times as quick as torch's."""
    return torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
