"""A density compiled into the kernel that calls it, and the choice of how many threads work on a chain."""

import functools
from typing import Any

import torch

from mixwell_kernels.density.base import Density, KernelSpec, StepCost, usual_points
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend, Program, round_up

_SMALL_TEAM_BLOCK = 64
_WORKSPACE_SHARE = 1 / 8  # of the device's memory
_EVALUATE_INSTRUCTIONS = 1 << 33  # in one launch, over all points
_COSTLY_INSTRUCTIONS = 2000  # beside a gradient this long, a kernel's own bookkeeping costs nothing


TEAMS = tuple(1 << power for power in range(10))
_SCHEDULERS = 4  # in a multiprocessor, each issuing one warp's instruction per cycle
_LONE_WARP_CYCLES = 3.0  # for each instruction, when no other warp hides its latency
_SCRATCH_PER_THREAD = 96  # reals of shared memory


def step_cycles(target: Target, chains: int, backend: Backend, step: StepCost, team: int) -> float:
    instructions = target.instructions(team) + step.instructions(target.dim, team)
    return instructions * max(_LONE_WARP_CYCLES, chains * team / 32 / (_SCHEDULERS * backend.processors))


def choose_team(target: Target, chains: int, backend: Backend, step: StepCost) -> int:
    """The team with the least estimated time for a step of all chains."""
    if not backend.gpu:
        return 1
    for_scratch = target.code(32, True).scratch / _SCRATCH_PER_THREAD
    if for_scratch > 32 and 2 * target.instructions(TEAMS[-1]) > target.instructions(32):
        for_scratch = 32  # the work is mostly a scan's serial steps, during which more warps would idle
    least = min(max(target.dim / step.max_coordinates, for_scratch), TEAMS[-1])
    teams = (team for team in TEAMS if team >= least)
    return min(teams, key=lambda team: step_cycles(target, chains, backend, step, team))


class FusedDensity(Density):
    path = "fused"
    evaluate_kernel = KernelSpec("density/fused/evaluate.cu", "evaluate")
    has_sets = False

    def __init__(self, target: Target, backend: Backend, team: int, dtype: torch.dtype) -> None:
        super().__init__(target, backend, team, dtype)
        self.least_points = usual_points(backend) // 2
        self.instructions = target.instructions(team)  # of one member, for one gradient
        self.is_costly = self.instructions >= _COSTLY_INSTRUCTIONS
        self._block = max(team, _SMALL_TEAM_BLOCK) if backend.gpu else 1
        self._teams = self._block // team
        # Half of the shared memory is left to the cache, or to a second block.
        room = backend.shared_limit // 2 // (self._teams * dtype.itemsize) - 32
        self._code = target.code(team, backend.gpu, room if backend.gpu else None)
        # Teams in one warp start on different banks of shared memory.
        self._scratch = self._code.scratch and self._code.scratch + (team - self._code.scratch) % 32
        self._workspace = round_up(self._code.workspace, 32)

    def program(self, kernel: KernelSpec) -> Program:
        return Program.of(
            kernel.source,
            kernel.prelude(self._code.text),
            real=self.dtype,
            DIM=self.target.dim,
            TEAM=self.team,
            BLOCK=self._block,
            IN_STEP=kernel.in_step,
            COSTLY=self.is_costly,
            SETS=self.has_sets,
        ).with_values(self._code.loaded)

    def direction_cost(self, chains: int, step: StepCost) -> float:
        dim, team = self.target.dim, self.team
        direction = 2 * (4 * -(-dim // team) + 2 * min(team.bit_length() - 1, 5) + 20 * (team > 32))
        return direction / (self.instructions + step.instructions(dim, team))

    @functools.cached_property
    def _tables(self) -> dict[str, Any]:
        self.require_memory(self._code.table_bytes, "the model's data", "use less data", share=0.5)
        constants, indices = self._code.pack()
        device = self.backend.device
        tables = {"constants": constants.to(self.dtype).to(device), "indices": indices.to(device)}
        return tables | dict.fromkeys(["set_size", "constants_stride", "indices_stride"], 0)

    def _constant_tables(self) -> list[torch.Tensor]:
        return [self._tables["constants"]]

    def _solver_records(self) -> list[torch.Tensor]:
        place = self._code.tables.solver_record_at if self._code.tables else None
        return [] if place is None else [self._tables["indices"][..., place : place + 2]]

    @functools.cached_property
    def _device_bytes(self) -> int:
        return self.backend.memory().total

    @functools.cached_property
    def _points_per_launch(self) -> int:
        return max(self.backend.processors, int(_EVALUATE_INSTRUCTIONS / (1 + self.target.instructions(1))))

    def evaluate_into(self, positions: torch.Tensor, values: torch.Tensor, gradients: torch.Tensor) -> None:
        points, most = len(positions), self._points_per_launch
        if points > most:
            for part in zip(positions.split(most), values.split(most), gradients.split(most), strict=True):
                self.evaluate_into(*part)
            return
        tensors = {"positions": positions, "values": values, "gradients": gradients}
        self.launch(self.evaluate_kernel, points, points=points, **tensors)

    def launch(self, kernel: KernelSpec, items: int, extra_shared: int = 0, /, **arguments: Any) -> None:
        """Give a team to each of `items`. The arguments are the kernel's, less those of DensityArgs.

        `extra_shared` is the bytes of shared memory that the kernel wants after the density's scratch.
        """
        backend = self.backend
        blocks = min(-(-items // self._teams), backend.processors * (128 if backend.gpu else 16))
        memory: dict[str, Any] = {
            "scratch_size": self._scratch,
            "workspace_size": self._workspace,
            "workspace": None,
        }
        block_bytes = self._teams * self.dtype.itemsize
        if self._workspace:
            affordable = int(_WORKSPACE_SHARE * self._device_bytes) // (block_bytes * self._workspace)
            blocks = min(blocks, backend.processors * 4, max(1, affordable))
            size = blocks * self._teams * self._workspace
            memory["workspace"] = torch.empty(size, dtype=self.dtype, device=backend.device)
        compiled, shared = self.prepare(kernel).result(), block_bytes * self._scratch + extra_shared
        compiled(blocks, self._block, shared, **self._tables, **memory, **arguments)
