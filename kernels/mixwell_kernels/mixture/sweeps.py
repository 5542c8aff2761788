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
_LEAST_ROWS = 32
_MOST_SLOTS = 1024  # about as many blocks as any device runs at once

Tables = tuple[torch.Tensor, torch.Tensor]  # the chunks of layout.cuh, and each fit's first one


@dataclass(frozen=True)
class _Cutting:
    row_cost: int
    least_rows: int
    slots: int  # blocks that fill the device
    statistics: int

    def chunk_rows(self, lengths: Indices, sharers: Indices | int) -> Indices:
        """This depends on a fit's own size alone, so its sums have one order in any company."""
        work, slots = lengths * float(self.row_cost), -(-self.slots // sharers)
        chunks = np.minimum(np.ceil(work / _LEAST_WORK), slots * np.ceil(work / (slots * float(_MOST_WORK))))
        chunks = np.clip(chunks, 1, _PARTIAL_BYTES // (8 * self.statistics))
        rows = np.ceil(lengths / chunks / _LEAST_ROWS).astype(np.int64) * _LEAST_ROWS
        return np.clip(rows, max(_LEAST_ROWS, self.least_rows), 1 << 30)

    def tables(self, device: torch.device, start: Indices, end: Indices, sharers: Indices | int) -> Tables:
        rows = self.chunk_rows(end - start, sharers)
        counts = -(-(end - start) // rows)
        first_chunks = np.concatenate([[0], counts.cumsum()])
        fits = np.repeat(np.arange(len(start)), counts)
        begins = start[fits] + (np.arange(len(fits)) - first_chunks[fits]) * rows[fits]
        chunks = np.stack([fits, begins, np.minimum(rows[fits], end[fits] - begins)], 1)
        return torch.from_numpy(chunks).to(device), torch.from_numpy(first_chunks).to(device)


@functools.lru_cache(64)
def _lone_tables(cutting: _Cutting, device: torch.device, start: int, end: int) -> Tables:
    """Making the tables takes longer than a small step does."""
    return cutting.tables(device, np.array([start]), np.array([end]), 1)


def working_bytes(shape: Shape, rows: int, sharers: int = 1) -> int:
    """Roughly the device memory that one fit needs beside its rows."""
    chunks = min(rows * shape.row_cost // _LEAST_WORK, rows // _LEAST_ROWS, _MOST_SLOTS // sharers)
    return 24 * shape.components * shape.record + min(8 * shape.statistics * (chunks + 2), _PARTIAL_BYTES)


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
        program: Program, threads: int, shared: int, cutting: _Cutting, *bounds: Indices
    ) -> list[Sweep]:
        start, end = (np.minimum(np.maximum(bound, piece[0]), piece[1]) - piece[0] for bound in bounds)
        if len(sets) == 1 and isinstance(sharers, int) and sharers == 1:
            tables = _lone_tables(cutting, backend.device, int(start[0]), int(end[0]))
        else:
            tables = cutting.tables(backend.device, start, end, sharers)
        blocks = tables[0].shape[0]
        return [Sweep(backend.kernel(program, "sweep"), threads, shared, blocks, *tables)] if blocks else []

    cutting = _Cutting(shape.row_cost, tiling.tile, tiling.slots, shape.statistics)
    sweeps = sweep(tiling.program, tiling.threads, tiling.shared, cutting, firsts, gaps_start)
    if stack.most_missing:
        program = incomplete_program(stack.values.dtype, shape.diagonal)
        shared = 8 * (shape.components + 4 * shape.dim + (0 if shape.diagonal else stack.most_missing**2))
        threads, slots = (32, 16 * backend.processors) if backend.gpu else (1, tiling.slots)
        cutting = _Cutting(_INCOMPLETE_COST * shape.row_cost, 1, slots, shape.statistics)
        sweeps += sweep(program, threads, shared, cutting, gaps_start, firsts + stack.lengths[sets])
    return sweeps
