"""What a batch asks of every data set, and what it gives back for each."""

from dataclasses import dataclass, field

import torch

from mixwell_kernels.checks import check_range
from mixwell_kernels.density.precision import PRECISIONS
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.chains import MAX_CHAINS, MAX_ITERATIONS
from mixwell_kernels.mcmc.sampler import Sampler


@dataclass(frozen=True)
class Plan:
    sampler: Sampler
    seed: int
    chains: int
    draws: int
    warmup: int
    precision: str = "auto"
    variables: tuple[str, ...] = ()  # to keep and to summarise; all if empty
    summaries_only: bool = False

    def __post_init__(self) -> None:
        check_range("chains", self.chains, 1, MAX_CHAINS)
        check_range("warmup", self.warmup, 0, MAX_ITERATIONS - 1)
        check_range("draws", self.draws, 1, MAX_ITERATIONS - self.warmup)
        if self.precision not in PRECISIONS:
            raise InputError(f"precision is {self.precision!r}; use one of {tuple(PRECISIONS)}")

    @property
    def keeps_statistics(self) -> bool:
        """They would outweigh a few chosen variables."""
        return not self.variables and not self.summaries_only


@dataclass(frozen=True)
class Fit:
    """One data set's result. Its tensors are on the host."""

    shapes: dict[str, list[int]]  # of the variables, in one draw
    likelihood_shapes: dict[str, list[int]]
    summary: torch.Tensor  # diagnostics.COLUMNS, with a row for each element of each variable
    chains: int
    draws: int
    seed: int
    precision: str
    path: str
    steps: int
    divergences: int
    warnings: list[str]
    reparameterized: list[str] = field(default_factory=list)
    log_evidences: list[float] = field(default_factory=list)
    values: dict[str, torch.Tensor] = field(default_factory=dict)  # each (chains, draws, ...)
    statistics: dict[str, torch.Tensor] = field(default_factory=dict)
    device: str = ""  # if it was not the server's own
