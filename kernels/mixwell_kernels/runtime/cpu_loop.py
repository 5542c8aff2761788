"""Repeats a sequence of CPU launches whose blocks fall into independent groups.

A core takes one group through all the repeats, so its data stay in the cache, and no core waits for Python or
for another core in between. The compiled kernels are the same, so results have the bits of plain launches.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.runtime.backend import Backend, Launch
from mixwell_kernels.runtime.cpu import CpuKernel
from mixwell_kernels.runtime.program import Program


class Stage(NamedTuple):
    """Its kernel must use neither BLAS nor the number of blocks."""

    launch: Launch
    first_blocks: NDArray[np.int64]  # of each group, and one past the last


class CpuLoop:
    def __init__(self, backend: Backend, stages: Sequence[Stage]) -> None:
        self._kernel = backend.kernel(Program.of("runtime/cpu_loop.cpp"), "loop")
        self._launches = [stage.launch for stage in stages]  # keeps alive what the addresses point to
        self._stages = torch.tensor(
            [(cast(CpuKernel, x.kernel).address, _address(x.packed), x.shared) for x in self._launches]
        )
        self._first_blocks = torch.from_numpy(np.stack([stage.first_blocks for stage in stages], 1))

    def __call__(self, groups: NDArray[np.int64], repeats: int) -> None:
        self._kernel(
            len(groups),
            stages=self._stages,
            first_blocks=self._first_blocks,
            groups=torch.from_numpy(groups),
            stage_count=len(self._launches),
            repeats=repeats,
        )


def _address(content: bytes) -> int | None:
    return ctypes.cast(ctypes.c_char_p(content), ctypes.c_void_p).value
