"""The state of a set of chains, and of their step sizes during a warm-up."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.trace import STATISTICS, TRACE_BYTES


@dataclass(frozen=True)
class Population:
    """The particles of SMC at the posterior, and how to move them again. The first group is the pilot."""

    particles: torch.Tensor  # (groups + 1, particles, dim), in the user's coordinates
    statistics: torch.Tensor  # of each one's last move
    metric: Metric
    step_size: float  # the longest that is accepted often enough
    duration: float  # of a move
    moves: int  # that have been made
    first_iteration: int  # at which the groups began to hand these particles out
    log_evidences: list[float]  # of each group but the pilot
    standardizing: torch.Tensor | None = None  # the tuned values of a change of variables

    def on(self, device: torch.device) -> "Population":
        particles, statistics = self.particles.to(device), self.statistics.to(device)
        return replace(self, particles=particles, statistics=statistics, metric=self.metric.on(device))


@dataclass
class ChainState:
    """Everything that decides the next draws, besides the target."""

    sampler: Sampler
    seed: int
    team: int
    precision: str  # as it was asked for; the positions have the dtype in use
    positions: torch.Tensor  # in the user's coordinates
    metric: Metric  # float64, in the inner coordinates
    step_sizes: torch.Tensor  # float64, (chains)
    iteration: int = 0
    warmed_up: bool = False
    chosen_start: bool = False  # the user gave the initial points
    warnings: list[str] = field(default_factory=list)
    informed: bool = False  # the points and the metric came from a variational fit
    path: str = "fused"  # or "batched"; like the team, it is fixed at creation
    # Once a warm-up has changed the variables: the tuned values of the change, and the positions under it.
    tuned: torch.Tensor | None = None
    inner_positions: torch.Tensor | None = None
    reparameterized: list[str] = field(default_factory=list)  # the parameters that it changes
    population: Population | None = None
    modes: int = 0  # that the last search found, or 0 if there was none
    # Chains that run as independent groups, on other devices. The groups then decide the next draws, and
    # the fields above show them together.
    groups: tuple["ChainState", ...] = ()
    group_devices: str = ""  # where the groups last ran
    group_precision_warnings: tuple[str, ...] = ()

    def copy(self, device: torch.device | None = None) -> "ChainState":
        """One that shares nothing which changes in place; on `device`, if that is given."""
        metric, population = self.metric, self.population
        if device is not None:
            metric, population = metric.on(device), population and population.on(device)
        values = {part.name: getattr(self, part.name) for part in fields(self)}
        tensors: dict[str, Any] = {
            name: x.to(device, copy=True) for name, x in values.items() if isinstance(x, torch.Tensor)
        }
        return replace(self, metric=metric, population=population, warnings=[*self.warnings], **tensors)

    def set_dtype(self, dtype: torch.dtype) -> None:
        self.positions = self.positions.to(dtype)
        if self.inner_positions is not None:
            self.inner_positions = self.inner_positions.to(dtype)

    @property
    def inner(self) -> torch.Tensor:
        """The positions that a sampler moves. The user's follow from them."""
        return self.positions if self.inner_positions is None else self.inner_positions

    @property
    def log_evidences(self) -> list[float]:
        """Of each group of particles. Empty unless SMC has run."""
        states = self.groups or [self]
        return [x for state in states if state.population for x in state.population.log_evidences]

    @property
    def statistics_count(self) -> int:
        return len(STATISTICS) + len(self.sampler.extra_statistics)

    def longest_trace(self, thin: int) -> int:
        """The iterations whose kept draws fill one trace, or 0 if none are kept."""
        draw_bytes = self.positions.nbytes + 8 * len(self.positions) * self.statistics_count
        return max(1, TRACE_BYTES // draw_bytes) * thin


# StepSizeTuner in step_size.cuh. Tuners are a float32 tensor with one in each row.
TUNER_FIELDS = ("log_step", "log_average", "shortfall", "log_anchor", "count")


def new_tuners(step_sizes: torch.Tensor) -> torch.Tensor:
    log_steps = step_sizes.log().float()
    zeros = torch.zeros_like(log_steps)
    return torch.stack([log_steps if name.startswith("log_") else zeros for name in TUNER_FIELDS], 1)


def tuned_step_sizes(tuners: torch.Tensor) -> torch.Tensor:
    return tuners[:, TUNER_FIELDS.index("log_average")].double().exp()
