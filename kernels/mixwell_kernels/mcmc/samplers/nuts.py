"""The No-U-Turn sampler."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

from mixwell_kernels.checks import check_range
from mixwell_kernels.density.base import TREE_COST
from mixwell_kernels.mcmc.adaptation.windowed import WINDOWED
from mixwell_kernels.mcmc.sampler import Sampler

MAX_DEPTH = 15  # as in nuts.cuh


@dataclass(frozen=True)
class Nuts(Sampler):
    kind = "nuts"
    header = "mcmc/samplers/nuts.cuh"
    adaptation = WINDOWED
    step_cost = TREE_COST
    vectors = 9
    saved_names: ClassVar = {"max_depth": "length"}

    max_depth: int = 10

    def __post_init__(self) -> None:
        check_range("max_depth", self.max_depth, 1, MAX_DEPTH)
        super().__post_init__()

    def device_settings(self) -> dict[str, float]:
        return {"max_depth": self.max_depth}

    @property
    def stack_vectors(self) -> int:
        return 3 * self.max_depth  # a Span for each level

    @property
    def depth_limit(self) -> int:
        return self.max_depth

    def with_depth_at_most(self, depth: int) -> Self:
        return dataclasses.replace(self, max_depth=min(depth, self.max_depth))
