"""The settings of sequential Monte Carlo. mcmc/smc/ runs it."""

from dataclasses import dataclass
from typing import Any

from mixwell_kernels.checks import check_range
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.samplers.hmc import Hmc

MIN_PARTICLES, MAX_PARTICLES = 32, 1 << 22
MAX_MOVES = 1000


@dataclass(frozen=True)
class Smc(Hmc):
    """Its moves are those of HMC. The tempering tunes `num_steps`."""

    kind = "smc"
    searches_for_modes = True
    jitter = 0.25
    takes_init = False
    least_chains = 16  # fewer would say little about the error

    particles: int | None = None  # in each group
    target_ess: float = 0.95
    moves: int = 1

    def __post_init__(self) -> None:
        if self.particles is not None:
            check_range("particles", self.particles, MIN_PARTICLES, MAX_PARTICLES)
        check_range("moves", self.moves, 1, MAX_MOVES)
        if not 0.1 <= self.target_ess <= 0.9999:
            raise InputError(f"target_ess is {self.target_ess}; it must lie between 0.1 and 0.9999")
        super().__post_init__()

    @property
    def layout(self) -> tuple[Any, ...]:
        return self.kind, self.particles
