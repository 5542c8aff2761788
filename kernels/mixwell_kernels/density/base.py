"""The density seam: all that MCMC, variational fits and importance sampling need of compiled code."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from typing import ClassVar, NamedTuple

import torch

from mixwell_kernels.density.target import Target
from mixwell_kernels.errors import LimitError
from mixwell_kernels.runtime import Backend, Kernel, Program

_INSTRUCTIONS_BETWEEN_CHECKS = {True: 1 << 35, False: 1 << 30}  # tens of milliseconds, on a GPU and a CPU


class StepCost(NamedTuple):
    """The instructions that one member of a team executes for each gradient, besides the density's."""

    fixed: float
    per_coordinate: float  # that the member owns
    reductions: float  # sums over the team
    branching: float  # the slowdown when teams share a warp and take different branches
    max_coordinates: int  # that one member's registers hold

    def instructions(self, dim: int, team: int) -> float:
        owned = -(-dim // team)
        reduction = 4 * min(team.bit_length() - 1, 5) + (30 + team // 2 if team > 32 else 0)
        alone = self.fixed + self.per_coordinate * owned + self.reductions * reduction
        return alone if team >= 32 else alone * self.branching


LEAPFROG_COST = StepCost(fixed=20, per_coordinate=8, reductions=0.5, branching=1, max_coordinates=8)
TREE_COST = StepCost(fixed=150, per_coordinate=40, reductions=4, branching=1.6, max_coordinates=6)


class KernelSpec(NamedTuple):
    """A kernel that calls a density, and so is compiled together with it."""

    source: str
    entry: str
    header: str = ""  # included between the density and the source, as a sampler's is
    in_step: bool = False  # all teams of a warp take the same branches

    def prelude(self, density_code: str) -> str:
        return f'{density_code}\n#include "{self.header}"' if self.header else density_code


def usual_points(backend: Backend) -> int:
    """The number of points for which a density is laid out when it does not serve chains."""
    return 256 if backend.gpu else 64


class Density(ABC):
    """A target compiled for one device, path, team and precision."""

    path: ClassVar[str]
    evaluate_kernel: ClassVar[KernelSpec]
    least_points: int  # fewer would leave the device idle

    def __init__(self, target: Target, backend: Backend, team: int, dtype: torch.dtype) -> None:
        self.target = target
        self.backend = backend
        self.team = team  # threads that work on one point
        self.dtype = dtype
        self._kernels: dict[KernelSpec, Future[Kernel]] = {}
        self._tuned: torch.Tensor | None = None

    @abstractmethod
    def program(self, kernel: KernelSpec) -> Program: ...

    def source(self) -> str:
        """The generated code, for a user to read."""
        return self.program(self.evaluate_kernel).listing()

    def prepare(self, kernel: KernelSpec) -> Future[Kernel]:
        """Start compiling, so that several kernels can compile side by side."""
        earlier = self._kernels.get(kernel)
        if earlier is None or (earlier.done() and isinstance(earlier.exception(), LimitError)):  # of memory
            self._kernels[kernel] = self.backend.kernel_in_background(self.program(kernel), kernel.entry)
        return self._kernels[kernel]

    def tune(self, values: torch.Tensor | None) -> None:
        """Set the model's tuned values, or with None their initial ones. Do not change `values` later."""
        if values is not self._tuned:
            wanted = self.target.model.initial_tuned() if values is None else values
            for table in self._constant_tables():
                table[: len(wanted)] = wanted
            self._tuned = values

    @abstractmethod
    def _constant_tables(self) -> list[torch.Tensor]:
        """Those that generated code reads. Each begins with the tuned values."""

    def take_failed_solves(self) -> torch.Tensor:
        """How many solves of differential equations have failed since the last call, in each data set."""
        counters = [record[..., 0] for record in self._solver_records()] if self.target.systems else []
        # Two parts of the code may make the same solve.
        counts = torch.stack(counters).amax(0).cpu() if counters else torch.zeros((), dtype=torch.int32)
        for counter in counters:
            counter.zero_()
        return counts

    @contextlib.contextmanager
    def solver_limit(self, steps: int | None) -> Iterator[None]:
        """In the block, a solve that takes more `steps` fails. None leaves the model's own limits."""
        if steps is None:
            yield
            return
        limits = [record[..., 1] for record in self._solver_records()]
        try:
            for limit in limits:
                limit.fill_(steps)
            yield
        finally:
            for limit in limits:
                limit.zero_()

    @abstractmethod
    def _solver_records(self) -> list[torch.Tensor]:
        """Views of each `ode::Record` in the tables."""

    def evaluate(self, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Float64 log densities, and gradients, at each row."""
        positions = positions.to(self.backend.device, self.dtype).contiguous()
        values = positions.new_empty(len(positions), dtype=torch.float64)
        gradients = torch.empty_like(positions)
        self.evaluate_into(positions, values, gradients)
        return values, gradients

    @abstractmethod
    def evaluate_into(self, positions: torch.Tensor, values: torch.Tensor, gradients: torch.Tensor) -> None:
        """As `evaluate`, for contiguous tensors that are on the device already. It does not wait."""

    @abstractmethod
    def direction_cost(self, chains: int, step: StepCost) -> float:
        """What one direction of a low-rank metric adds to a leapfrog step, as a share of its time."""

    def require_memory(self, needed: int, what: str, remedy: str, share: float = 0.9) -> None:
        """Refuses more than `share` of what is free."""
        if needed > 1 << 24 and needed > share * (free := self.backend.memory().available):
            raise LimitError(
                f"{what} would take {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB is free; {remedy}"
            )

    @functools.cached_property
    def points_between_checks(self) -> int:
        """How many points a caller should evaluate before it checks for cancellation.

        It ignores the core count, so that sums over such batches have the same bits on any machine.
        """
        affordable = _INSTRUCTIONS_BETWEEN_CHECKS[self.backend.gpu] / (1 + self.target.instructions(1))
        return self.least_points * max(1, int(affordable / self.least_points))
