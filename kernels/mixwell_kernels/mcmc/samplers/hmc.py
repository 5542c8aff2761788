"""Hamiltonian Monte Carlo with a fixed number of leapfrog steps."""

from dataclasses import dataclass
from typing import ClassVar

from mixwell_kernels.checks import check_range
from mixwell_kernels.density.base import LEAPFROG_COST
from mixwell_kernels.mcmc.adaptation.windowed import WINDOWED
from mixwell_kernels.mcmc.sampler import Sampler

MAX_STEPS = 1 << 15


@dataclass(frozen=True)
class Hmc(Sampler):
    kind = "hmc"
    header = "mcmc/samplers/hmc.cuh"
    adaptation = WINDOWED
    step_cost = LEAPFROG_COST
    vectors = 2
    # Warm-up makes the target look like a standard normal, on which a trajectory of fixed length can
    # return to its start every time.
    jitter = 0.4
    saved_names: ClassVar = {"num_steps": "length"}

    num_steps: int = 10

    def __post_init__(self) -> None:
        check_range("num_steps", self.num_steps, 1, MAX_STEPS)
        super().__post_init__()

    def device_settings(self) -> dict[str, float]:
        return {"num_steps": self.num_steps}

    @property
    def fixed_steps(self) -> int:
        return self.num_steps
