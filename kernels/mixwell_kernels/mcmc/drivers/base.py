"""What the drivers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from mixwell_kernels.density.base import Density, KernelSpec
from mixwell_kernels.mcmc.cancel_flag import CancelFlag
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import Trace
from mixwell_kernels.runtime import Backend

# Between two traces, on a GPU and on the CPU. Short, so that cancelling and sharing the card stay prompt.
TRACE_SECONDS = {True: 0.03, False: 0.1}

PathDensity = TypeVar("PathDensity", bound=Density)


class Run(NamedTuple):
    """One call of `Chains.advance`."""

    state: ChainState  # updated in place, as are `accepted` and `tuners`
    accepted: torch.Tensor
    sampler: Sampler
    iterations: int
    thin: int
    tuners: torch.Tensor | None
    after_last_launch: Callable[[], None] | None
    set_seeds: torch.Tensor | None = None  # if the density has several data sets

    def arguments(self) -> dict[str, Any]:
        """ChainArgs in chain.cuh."""
        state = self.state
        metric = state.metric.to(state.positions.dtype)
        return self.sampler.device_settings() | {
            "positions": state.inner,
            "seed": state.seed,
            "first_iteration": state.iteration,
            "scales": metric.scales,
            "scale_stride": state.positions.shape[1] * (metric.scales.ndim - 1),
            "directions": metric.directions,
            "stretches": metric.stretches,
            "rank": metric.stretches.shape[-1],
            "step_sizes": state.step_sizes,
            "jitter": self.sampler.jitter if state.warmed_up or self.tuners is not None else 0.0,
            "tuners": self.tuners,
            "target_accept": self.sampler.target_accept,
        }


class Driver(ABC, Generic[PathDensity]):
    """Runs any sampler on one path."""

    source: ClassVar[str]

    def __init__(self, backend: Backend, cancel_flag: CancelFlag) -> None:
        self.backend, self.cancel_flag = backend, cancel_flag

    @classmethod
    def kernel(cls, sampler: Sampler) -> KernelSpec:
        return KernelSpec(cls.source, "sample", sampler.header)

    @abstractmethod
    def traces(self, density: PathDensity, run: Run) -> Iterator[Trace]:
        """At each yield, all chains are at `run.state.iteration`."""
