"""The default sampler: NUTS that removes funnels in warm-up, and halves its steps where they are too long."""

import dataclasses
from dataclasses import dataclass
from typing import Self

from mixwell_kernels.checks import check_range
from mixwell_kernels.mcmc.samplers.nuts import Nuts

MAX_HALVINGS = 8
ENERGY_TOLERANCE = 3.0  # over one stride. A tuned step rarely exceeds it, and an unstable one does at once.


@dataclass(frozen=True)
class AdaptiveNuts(Nuts):
    kind = "adaptive_nuts"
    header = "mcmc/samplers/adaptive_nuts.cuh"
    vectors = Nuts.vectors + 3
    extra_statistics = ("step_halvings",)
    halving_limit = MAX_HALVINGS
    standardizes = True
    searches_for_modes = True

    max_halvings: int = 0  # a warm-up sets it: without a metric, nearly every step would be halved

    def __post_init__(self) -> None:
        check_range("max_halvings", self.max_halvings, 0, MAX_HALVINGS)
        super().__post_init__()

    def device_settings(self) -> dict[str, float]:
        return super().device_settings() | {
            "max_halvings": self.max_halvings,
            "energy_tolerance": ENERGY_TOLERANCE,
        }

    def with_halvings(self, halvings: int) -> Self:
        return dataclasses.replace(self, max_halvings=halvings)
