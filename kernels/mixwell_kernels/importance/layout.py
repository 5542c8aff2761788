"""Lays a problem out for importance.cu: the kernels' shape, and each mixture as a table (see table.cuh)."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.functional import pad

from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.runtime import Backend, Kernel, Program, ceil_div, next_power_of_two

_GPU_THREADS = 128
_CPU_ROWS = 64
_CPU_BLOCKS = 256  # not the core count, so that a result does not depend on it
# Whitening loses about this factor to cancellation; past it, float32 weights are off by 1e-4.
_FLOAT32_CANCELLATION = 100.0
_FLOAT32_DIM = 256
_FLOAT32_RANGE = 1e12
DType = torch.dtype
T = TypeVar("T")


class Layout(NamedTuple):
    program: Program
    threads: int
    shared: int  # bytes
    tile: int  # the samples that a block holds at once
    padded: int  # the values of each


class Plan(NamedTuple):
    layout: Layout
    accumulate: Kernel
    finish: Kernel
    most_blocks: int


@functools.lru_cache(128)
def plan_of(backend: Backend, dim: int, dense: tuple[bool, bool], dtype: DType, stored: DType | None) -> Plan:
    layout = choose_layout(backend.gpu, dim, *dense, dtype, stored)
    accumulate, finish = (backend.kernel(layout.program, name) for name in ("accumulate", "finish"))
    blocks = backend.processors * accumulate.resident_blocks(layout.threads) if backend.gpu else _CPU_BLOCKS
    return Plan(layout, accumulate, finish, blocks)


def choose_layout(
    gpu: bool, dim: int, target_dense: bool, proposal_dense: bool, dtype: DType, stored: DType | None
) -> Layout:
    """`dtype` is that of the terms. `stored` is that of the samples, or None if the kernel draws them."""
    quads = ceil_div(dim, 4)
    if gpu:
        # A team holds `rows` samples, and a member up to 16 values of each while the team fits a warp.
        team = min(32, next_power_of_two(ceil_div(quads, 4)))
        slots = 4 * ceil_div(quads, team)
        # More rows make each parameter load go further, until their copies crowd the registers.
        copies = 1 + (team > 1 and (target_dense or proposal_dense)) + (stored is None)
        registers = slots * copies * dtype.itemsize // 4
        threads, rows, padded, shared = _GPU_THREADS, min(8, max(1, 64 // registers)), slots * team, 0
    else:
        threads, team, rows, padded = 1, 1, _CPU_ROWS, 4 * quads
        shared = 3 * padded * rows * dtype.itemsize  # Tile in accumulate_cpu.cuh
    program = Program.of(
        "importance/importance.cu",
        real=dtype,
        stored=stored or dtype,
        DIM=dim,
        PADDED=padded,
        TARGET_DENSE=target_dense,
        PROPOSAL_DENSE=proposal_dense,
        DRAWN=stored is None,
        THREADS=threads,
        TEAM=team,
        ROWS=rows,
    )
    return Layout(program, threads, shared, rows * threads // team, padded)


@dataclass(frozen=True)
class Table:
    """Holds only the components that have some weight."""

    values: torch.Tensor
    cumulative_weights: torch.Tensor
    centre: torch.Tensor  # the mixture's mean, padded
    count: int
    log_peak: float  # the highest component's; `values` has the others relative to it


# What is known of each mixture: its table for each device and precision, and whether it suits float32.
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
