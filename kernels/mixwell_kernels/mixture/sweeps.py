"""Cuts rows into chunks for blocks, and plans the launches that sweep them."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.mixture.layout import Chunk, Shape
from mixwell_kernels.mixture.rows import Indices, Stack
from mixwell_kernels.mixture.tiling import Tiling
from mixwell_kernels.runtime import Kernel, Program, backend_for

# A chunk's instructions: enough to pay for a block, and few enough that other work soon gets a turn.
_LEAST_WORK, _MOST_WORK = 2_000_000, 1_000_000_000
_INCOMPLETE_COST = 64  # of a row with missing cells, in complete rows
_PARTIAL_BYTES = 1 << 31
_LEAST_ROWS = 32
_MOST_SLOTS = 1024  # about as many blocks as any device runs at once


class Chunks(NamedTuple):
    table: torch.Tensor  # a Chunk for each block
    firsts: torch.Tensor  # the number of each fit's first chunk, and one past the last


class _Chunking(NamedTuple):
    row_cost: int
    least_rows: int
    slots: int  # blocks that fill the device
    statistics: int

    def chunk_rows(self, lengths: Indices, fits_per_set: Indices | int) -> Indices:
        """This depends on a fit's own size alone, so its sums have one order whichever fits run beside it."""
        work, slots = lengths * float(self.row_cost), -(-self.slots // fits_per_set)
        chunks = np.minimum(np.ceil(work / _LEAST_WORK), slots * np.ceil(work / (slots * float(_MOST_WORK))))
        chunks = np.clip(chunks, 1, _PARTIAL_BYTES // (8 * self.statistics))
        rows = np.ceil(lengths / chunks / _LEAST_ROWS).astype(np.int64) * _LEAST_ROWS
        return np.clip(rows, max(_LEAST_ROWS, self.least_rows), 1 << 30)

    def cut(self, device: torch.device, start: Indices, end: Indices, fits_per_set: Indices | int) -> Chunks:
        rows = self.chunk_rows(end - start, fits_per_set)
        counts = -(-(end - start) // rows)
        first_chunks = np.concatenate([[0], counts.cumsum()])
        fits = np.repeat(np.arange(len(start)), counts)
        begins = start[fits] + (np.arange(len(fits)) - first_chunks[fits]) * rows[fits]
        lengths = np.minimum(rows[fits], end[fits] - begins)
        table = np.stack(Chunk(fit=fits, first_row=begins, rows=lengths), 1)
        return Chunks(torch.from_numpy(table).to(device), torch.from_numpy(first_chunks).to(device))


@functools.lru_cache(64)
def _single_fit_chunks(chunking: _Chunking, device: torch.device, start: int, end: int) -> Chunks:
    """Cutting takes longer than a small step does."""
    return chunking.cut(device, np.array([start]), np.array([end]), 1)


def working_bytes(shape: Shape, rows: int, fits_per_set: int = 1) -> int:
    """Roughly the device memory that one fit needs beside its rows."""
    chunks = min(rows * shape.row_cost // _LEAST_WORK, rows // _LEAST_ROWS, _MOST_SLOTS // fits_per_set)
    return 40 * shape.components * shape.record + min(8 * shape.statistics * (chunks + 2), _PARTIAL_BYTES)


class Sweep(NamedTuple):
    """One launch: the complete rows of a segment of a stack, or its incomplete ones."""

    kernel: Kernel
    threads: int
    shared: int
    blocks: int
    chunks: Chunks


@functools.cache
def incomplete_program(stored: torch.dtype, diagonal: bool) -> Program:
    return Program.of("mixture/incomplete.cu", stored=stored, real=torch.float64, DIAGONAL=diagonal)


def plan_sweeps(
    shape: Shape, tiling: Tiling, stack: Stack, sets: Indices, fits_per_set: Indices | int, segment: slice
) -> list[Sweep]:
    """`sets` names each fit's data set, and `fits_per_set` counts the fits of that set which run together."""
    backend, firsts = backend_for(stack.device), stack.firsts[sets]
    first_incomplete, low, high = firsts + stack.complete[sets], segment.start, segment.stop

    def sweep(program: Program, threads: int, shared: int, plan: _Chunking, *rows: Indices) -> list[Sweep]:
        start, end = (np.minimum(np.maximum(row, low), high) - low for row in rows)
        if len(sets) == 1 and isinstance(fits_per_set, int) and fits_per_set == 1:
            chunks = _single_fit_chunks(plan, backend.device, int(start[0]), int(end[0]))
        else:
            chunks = plan.cut(backend.device, start, end, fits_per_set)
        blocks = chunks.table.shape[0]
        return [Sweep(backend.kernel(program, "sweep"), threads, shared, blocks, chunks)] if blocks else []

    chunking = _Chunking(shape.row_cost, tiling.tile, tiling.slots, shape.statistics)
    sweeps = sweep(tiling.program, tiling.threads, tiling.shared, chunking, firsts, first_incomplete)
    if stack.most_missing:
        program = incomplete_program(stack.values.dtype, shape.diagonal)
        shared = 8 * (shape.components + 4 * shape.dim + (0 if shape.diagonal else stack.most_missing**2))
        threads, slots = (32, 16 * backend.processors) if backend.gpu else (1, tiling.slots)
        chunking = _Chunking(_INCOMPLETE_COST * shape.row_cost, 1, slots, shape.statistics)
        sweeps += sweep(program, threads, shared, chunking, first_incomplete, firsts + stack.lengths[sets])
    return sweeps
