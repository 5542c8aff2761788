"""Chooses the shape of the importance kernels for a problem."""

from dataclasses import dataclass

import torch

from mixwell_kernels.runtime import Program

DType = torch.dtype
_GPU_THREADS = 128
_CPU_ROWS = 64


@dataclass(frozen=True)
class Layout:
    """A team of threads holds `rows` samples at once, each padded to `padded` values."""

    program: Program
    threads: int
    team: int
    rows: int
    padded: int
    shared: int  # bytes

    @property
    def tile(self) -> int:
        """The samples that a block holds at once."""
        return self.rows * self.threads // self.team


def choose_layout(
    gpu: bool, dim: int, target_dense: bool, proposal_dense: bool, dtype: DType, stored: DType | None
) -> Layout:
    """`dtype` is that of the terms. `stored` is that of the samples, or None if the kernel draws them."""
    quads = -(-dim // 4)
    if gpu:
        # A member holds up to 16 values of a row while the team fits a warp.
        team = min(32, 1 << (-(-quads // 4) - 1).bit_length())
        slots = 4 * -(-quads // team)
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
    return Layout(program, threads, team, rows, padded, shared)
