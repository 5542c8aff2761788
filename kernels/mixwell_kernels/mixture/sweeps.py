"""Cuts rows into chunks for blocks, and plans the launches that sweep them."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.rows import Indices, Stack
from mixwell_kernels.mixture.tiling import Tiling
from mixwell_kernels.runtime import Backend, Kernel, Program

# A chunk's instructions: enough to pay for a block, and few enough that other work soon gets a turn.
_LEAST_WORK, _MOST_WORK = 2_000_000, 1_000_000_000
_INCOMPLETE_COST = 64  # of a row with missing cells, in complete rows
_PARTIAL_BYTES = 1 << 31


def chunk_rows(lengths: Indices, row_cost: int, slots: Indices | int, statistics: int) -> Indices:
    """Rows per chunk. It depends on a fit's own size alone, so its sums have one order in any company."""
    work = lengths * float(row_cost)
    chunks = np.minimum(np.ceil(work / _LEAST_WORK), slots * np.ceil(work / (slots * float(_MOST_WORK))))
    chunks = np.clip(chunks, 1, _PARTIAL_BYTES // (8 * statistics))
    return np.clip(np.ceil(lengths / chunks / 32).astype(np.int64) * 32, 32, 1 << 30)


def _tables(
    device: torch.device, start: Indices, end: Indices, row_cost: int, slots: Indices | int, statistics: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The chunks of layout.cuh, and each fit's first one."""
    rows = chunk_rows(end - start, row_cost, slots, statistics)
    counts = -(-(end - start) // rows)
    first_chunks = np.concatenate([[0], counts.cumsum()])
    fits = np.repeat(np.arange(len(start)), counts)
    begins = start[fits] + (np.arange(len(fits)) - first_chunks[fits]) * rows[fits]
    chunks = np.stack([fits, begins, np.minimum(rows[fits], end[fits] - begins)], 1)
    return torch.from_numpy(chunks).to(device), torch.from_numpy(first_chunks).to(device)


@functools.lru_cache(64)
def _lone_tables(
    device: torch.device, start: int, end: int, *sizes: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Making the tables takes longer than a small step does."""
    return _tables(device, np.array([start]), np.array([end]), *sizes)


@dataclass(frozen=True, eq=False)
class Sweep:
    """One launch: the complete rows of a piece of a stack, or its incomplete ones."""

    kernel: Kernel
    threads: int
    shared: int
    blocks: int
    chunks: torch.Tensor
    first_chunks: torch.Tensor


@functools.cache
def incomplete_program(stored: torch.dtype, diagonal: bool) -> Program:
    return Program.of("mixture/incomplete.cu", stored=stored, real=torch.float64, DIAGONAL=diagonal)


def plan_sweeps(
    backend: Backend,
    shape: Shape,
    tiling: Tiling,
    stack: Stack,
    sets: Indices,
    sharers: Indices | int,
    piece: tuple[int, int],
) -> list[Sweep]:
    """`sets` names each fit's data set, and `sharers` counts the fits of that set which run together."""
    firsts = stack.firsts[sets]
    gaps_start = firsts + stack.complete[sets]

    def sweep(
        program: Program, threads: int, shared: int, slots: int, cost: int, *bounds: Indices
    ) -> list[Sweep]:
        start, end = (np.minimum(np.maximum(bound, piece[0]), piece[1]) - piece[0] for bound in bounds)
        own_slots = -(-slots // sharers)
        if len(sets) == 1 and isinstance(own_slots, int):
            tables = _lone_tables(
                backend.device, int(start[0]), int(end[0]), cost, own_slots, shape.statistics
            )
        else:
            tables = _tables(backend.device, start, end, cost, own_slots, shape.statistics)
        blocks = tables[0].shape[0]
        return [Sweep(backend.kernel(program, "sweep"), threads, shared, blocks, *tables)] if blocks else []

    sweeps = sweep(
        tiling.program, tiling.threads, tiling.shared, tiling.slots, shape.row_cost, firsts, gaps_start
    )
    if stack.most_missing:
        program = incomplete_program(stack.values.dtype, shape.diagonal)
        shared = 8 * (shape.components + 4 * shape.dim + (0 if shape.diagonal else stack.most_missing**2))
        threads, slots = (32, 16 * backend.processors) if backend.gpu else (1, tiling.slots)
        cost, ends = _INCOMPLETE_COST * shape.row_cost, firsts + stack.lengths[sets]
        sweeps += sweep(program, threads, shared, slots, cost, gaps_start, ends)
    return sweeps
