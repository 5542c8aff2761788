"""Launches kernels that give each row to one team (see rows.cuh)."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from mixwell_kernels.runtime import Backend, Program, next_power_of_two

_CPU_BLOCK_VALUES = 1 << 15  # enough work to be worth waking another core


@dataclass(frozen=True)
class RowLayout:
    """How a row is shared out: `team` threads take `width` values each in turn."""

    team: int
    threads: int
    width: int
    whole: bool  # rows are whole, aligned pieces

    @classmethod
    def choose(cls, gpu: bool, dim: int) -> "RowLayout":
        if not gpu:
            return cls(1, 1, 32 if dim > 16 else 8, False)
        if dim > 4096:
            return cls(256, 256, 4, dim % 4 == 0)
        # Two pieces a member halve the work that every member repeats, such as picking a component.
        team = min(32, next_power_of_two(-(-dim // 8)))
        return cls(team, 128, 4, dim % 4 == 0)

    def program(self, source: str, dtype: torch.dtype, **constants: int) -> Program:
        layout = {"TEAM": self.team, "THREADS": self.threads, "WIDTH": self.width, "WHOLE": self.whole}
        return Program.of(source, "", real=dtype, **layout, **constants)


class RowKernel:
    def __init__(self, backend: Backend, layout: RowLayout, program: Program, name: str, values: int) -> None:
        """`values` are those that the kernel reads for one row."""
        self._kernel, self._threads = backend.kernel(program, name), layout.threads
        cpu_rows = max(1, _CPU_BLOCK_VALUES // values)
        self._block_rows = layout.threads // layout.team if backend.gpu else cpu_rows

    def __call__(self, rows: int, **arguments: Any) -> None:
        self._kernel(-(-rows // self._block_rows), self._threads, rows=rows, **arguments)


@functools.lru_cache(512)
def row_kernel(backend: Backend, source: str, name: str, dtype: torch.dtype, dim: int) -> RowKernel:
    """For rows of `dim` values, in the usual layout."""
    layout = RowLayout.choose(backend.gpu, dim)
    return RowKernel(backend, layout, layout.program(source, dtype), name, dim)
