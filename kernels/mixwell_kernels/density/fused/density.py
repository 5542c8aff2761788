"""A density compiled for one device, team and precision, and the launches of its kernels."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch

from mixwell_kernels.density.target import Density
from mixwell_kernels.errors import LimitError
from mixwell_kernels.mcmc.drivers.cancel import COSTLY_INSTRUCTIONS, brake_period
from mixwell_kernels.mcmc.samplers import MAX_DEPTH
from mixwell_kernels.runtime import Backend, Kernel, Program

_SMALL_TEAM_BLOCK = 64
_WORKSPACE_BYTES = 2 << 30
_EVALUATE_INSTRUCTIONS = 1 << 33  # in one launch, over all points

# The entry point, which is also the source file, of each kind of program.
_ENTRIES = {"evaluate": "evaluate", "nuts": "sample", "hmc": "sample", "plain_hmc": "hmc"}
_SOURCES = {
    "evaluate": "density/fused/evaluate.cu",
    "sample": "mcmc/drivers/fused.cu",
    "hmc": "mcmc/hmc_step.cu",
}


def compile_aside(backend: Backend, program: Program, name: str) -> Future[Kernel]:
    thread = ThreadPoolExecutor(1, "mixwell-compile")
    kernel = thread.submit(backend.kernel, program, name)
    thread.shutdown(wait=False)
    return kernel


class Evaluator(Protocol):
    """A density compiled for either path."""

    density: Density
    backend: Backend
    dtype: torch.dtype

    def evaluate(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]: ...


class CompiledDensity:
    path = "fused"

    def __init__(self, density: Density, backend: Backend, team: int, dtype: torch.dtype) -> None:
        self.density, self.backend, self.team, self.dtype = density, backend, team, dtype
        self._code = density.code(team, backend.gpu)
        self._block = max(team, _SMALL_TEAM_BLOCK) if backend.gpu else 1
        self._teams = self._block // team
        # Teams in one warp start on different banks of shared memory.
        self._scratch = self._code.scratch and self._code.scratch + (team - self._code.scratch) % 32
        self._shared = self._teams * self._scratch * dtype.itemsize
        self._scratch_is_shared = self._shared <= backend.shared_limit // 2 or not backend.gpu
        self._instructions = density.instructions(team)
        self.brake_period = brake_period(self._instructions)
        self._kernels: dict[str, Future[Kernel]] = {}

    def program(self, kind: str) -> Program:
        return Program.of(
            _SOURCES[_ENTRIES[kind]],
            self._code.text,
            real=self.dtype,
            DIM=self.density.dim,
            TEAM=self.team,
            BLOCK=self._block,
            SCRATCH=self._scratch,
            SCRATCH_IS_SHARED=self._scratch_is_shared,
            USE_NUTS=kind == "nuts",
            IN_STEP=kind == "plain_hmc",
            MAX_DEPTH=MAX_DEPTH,
            COSTLY=self._instructions >= COSTLY_INSTRUCTIONS,
        )

    def source(self) -> str:
        return self.program("evaluate").text()

    def prepare(self, kind: str) -> Future[Kernel]:
        """Start compiling, so that several programs can compile side by side."""
        if kind not in self._kernels:
            self._kernels[kind] = compile_aside(self.backend, self.program(kind), _ENTRIES[kind])
        return self._kernels[kind]

    @functools.cached_property
    def _tables(self) -> dict[str, torch.Tensor]:
        needed = self._code.table_bytes
        if needed > 1 << 24 and needed > (free := self.backend.memory()[0]) // 2:
            raise LimitError(
                f"the model's data would take {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB is free; "
                "use less data"
            )
        constants, indices = self._code.pack()
        device = self.backend.device
        return {"constants": constants.to(self.dtype).to(device), "indices": indices.to(device)}

    @functools.cached_property
    def _points_per_launch(self) -> int:
        return max(self.backend.processors, int(_EVALUATE_INSTRUCTIONS / (1 + self.density.instructions(1))))

    def evaluate(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Float64 log densities, and gradients, at each row."""
        positions = positions.to(self.backend.device, self.dtype).contiguous()
        values, gradients = (
            positions.new_empty(len(positions), dtype=torch.float64),
            torch.empty_like(positions),
        )
        rows = self._points_per_launch
        for at, value, gradient in zip(*(x.split(rows) for x in (positions, values, gradients)), strict=True):
            self.launch("evaluate", len(at), positions=at, values=value, gradients=gradient, points=len(at))
        return values, gradients

    def launch(self, kind: str, items: int, /, **arguments: Any) -> None:
        """Give a team to each of `items`. The arguments are the kernel's, less the density's own."""
        backend = self.backend
        blocks = min(-(-items // self._teams), backend.processors * (128 if backend.gpu else 16))
        shared, workspace = self._shared, None
        if not self._scratch_is_shared:
            blocks = min(blocks, backend.processors * 4, max(1, _WORKSPACE_BYTES // shared))
            workspace = torch.empty(
                blocks * self._teams, self._scratch, dtype=self.dtype, device=backend.device
            )
            shared = 0
        elif kind == "nuts" and not backend.gpu:
            shared += MAX_DEPTH * 3 * self.density.dim * self.dtype.itemsize
        self.prepare(kind).result()(
            blocks, self._block, shared, **self._tables, workspace=workspace, **arguments
        )
