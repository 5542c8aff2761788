"""The sampler seam. samplers/transition.cuh describes its other half, on the device."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from mixwell_kernels.density.base import StepCost
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.trace import Trace


class Adaptation(NamedTuple):
    """A warm-up strategy. Both functions take `Chains` and a number of iterations."""

    warm_up: Callable[[Any, int], Generator[Trace, None, None]]  # stopping at a yield leaves usable chains
    working_bytes: Callable[[Any, int], int]


@dataclass(frozen=True, kw_only=True)
class Sampler(ABC):
    """The fields are the user's settings. A subclass adds its own, named as in its wire message."""

    kind: ClassVar[str]  # its name on the wire and in saved state
    header: ClassVar[str]  # defines `Sampler` and `SamplerSettings` for the drivers
    adaptation: ClassVar[Adaptation]
    step_cost: ClassVar[StepCost]
    vectors: ClassVar[int]  # Sampler::VECTORS
    extra_statistics: ClassVar[tuple[str, ...]] = ()  # the fields that Sampler::Statistics adds
    jitter: ClassVar[float] = 0.0  # a tuned step size varies by up to this share between transitions
    halving_limit: ClassVar[int] = 0  # how often it can halve a step within a trajectory
    standardizes: ClassVar[bool] = False  # its warm-up changes the variables of hierarchies
    searches_for_modes: ClassVar[bool] = False
    least_chains: ClassVar[int] = 1  # of the default number
    takes_init: ClassVar[bool] = True
    saved_names: ClassVar[Mapping[str, str]] = {}  # of settings that are saved under another name

    step_size: float = 0.1  # until a warm-up replaces it
    target_accept: float = 0.8

    def __post_init__(self) -> None:
        if not 0 < self.step_size < math.inf:
            raise InputError(f"step_size is {self.step_size}; it must be positive and finite")
        if not 0 < self.target_accept < 1:
            raise InputError(f"target_accept is {self.target_accept}; it must lie between 0 and 1")

    @abstractmethod
    def device_settings(self) -> dict[str, float]:
        """The fields of SamplerSettings."""

    @property
    def stack_vectors(self) -> int:
        """The vectors of Sampler::Stack that these settings use."""
        return 0

    @property
    def fixed_steps(self) -> int | None:
        """The gradients of a transition, if all take the same. Sampler::FIXED_STEPS says so too."""
        return None

    @property
    def layout(self) -> tuple[Any, ...]:
        """What must be the same for two sets of chains to share their compiled densities."""
        return (self.kind,)

    @property
    def depth_limit(self) -> int:
        """The depth at which a tree is stopped, or 0 for a sampler that builds none."""
        return 0

    def with_depth_at_most(self, depth: int) -> Self:
        """Warm-up keeps trees shallow while the metric is poor."""
        return self

    def with_halvings(self, halvings: int) -> Self:
        """Warm-up decides how many of `halving_limit` are allowed."""
        return self

    def saved(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self)
        return {"kind": self.kind} | {self.saved_names.get(name, name): x for name, x in settings.items()}
