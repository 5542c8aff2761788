"""Launches kernels that give each row to one team (see rows.cuh)."""

import threading
from dataclasses import dataclass
from typing import Any

import torch

from mixwell_kernels.runtime import Backend, Kernel, Program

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
        team = min(32, 1 << (-(-dim // 8) - 1).bit_length())
        return cls(team, 128, 4, dim % 4 == 0)

    def program(self, source: str, dtype: torch.dtype, **constants: int) -> Program:
        layout = {"TEAM": self.team, "THREADS": self.threads, "WIDTH": self.width, "WHOLE": self.whole}
        return Program.of(source, "", real=dtype, **layout, **constants)


@dataclass(frozen=True)
class RowKernel:
    kernel: Kernel
    threads: int
    rows_per_block: int

    @classmethod
    def load(
        cls, backend: Backend, layout: RowLayout, program: Program, name: str, row_values: int
    ) -> "RowKernel":
        rows = layout.threads // layout.team if backend.gpu else max(1, _CPU_BLOCK_VALUES // row_values)
        return cls(backend.kernel(program, name), layout.threads, rows)

    def __call__(self, rows: int, **arguments: Any) -> None:
        self.kernel(-(-rows // self.rows_per_block), self.threads, rows=rows, **arguments)


class _Faults(threading.local):
    """One word a thread and device, which kernels set when a result is not finite.

    It is zero between calls, so a call pays for one read and no launch to clear it.
    """

    def __init__(self) -> None:
        self._words: dict[torch.device, torch.Tensor] = {}

    def word(self, device: torch.device) -> torch.Tensor:
        if device not in self._words:
            self._words[device] = torch.tensor(0, dtype=torch.int32, device=device)
        return self._words[device]

    def raised(self, device: torch.device, result: torch.Tensor) -> bool:
        """Wait for the device, and say whether `result` holds a value that is not finite."""
        if not self._words[device].item():
            return False
        del self._words[device]
        return not result.isfinite().all()  # an interrupted call may have left the word set


faults = _Faults()
