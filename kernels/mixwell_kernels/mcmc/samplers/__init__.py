"""The samplers' settings."""

import math
from dataclasses import dataclass
from typing import Literal

from mixwell_kernels.checks import check_range
from mixwell_kernels.errors import InputError

MAX_DEPTH = 15
MAX_STEPS = 1 << MAX_DEPTH


@dataclass(frozen=True)
class Sampler:
    kind: Literal["hmc", "nuts"] = "nuts"
    length: int = 10  # HMC's leapfrog steps, or NUTS's greatest tree depth
    step_size: float = 0.1  # until a warm-up replaces it
    target_accept: float = 0.8

    def __post_init__(self) -> None:
        check_range(
            "max_depth" if self.nuts else "num_steps", self.length, 1, MAX_DEPTH if self.nuts else MAX_STEPS
        )
        if not 0 < self.step_size < math.inf:
            raise InputError(f"step_size is {self.step_size}; it must be positive and finite")
        if not 0 < self.target_accept < 1:
            raise InputError(f"target_accept is {self.target_accept}; it must lie between 0 and 1")

    @property
    def nuts(self) -> bool:
        return self.kind == "nuts"
