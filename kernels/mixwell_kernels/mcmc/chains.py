"""Many chains on one target."""

import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any

import torch

from mixwell_kernels.checks import check_finite, check_range
from mixwell_kernels.density import precision as precisions
from mixwell_kernels.density.base import Density
from mixwell_kernels.density.choice import Placement, choose_placement, compile_density
from mixwell_kernels.density.modes.climb import prepare_climb
from mixwell_kernels.density.precision import CHAIN_TOLERANCE, PRECISIONS, SAMPLING_TOLERANCE
from mixwell_kernels.density.standardization import Standardization, UserCoordinates
from mixwell_kernels.density.start import find_start
from mixwell_kernels.density.target import Target
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.cancel_flag import CancelFlag
from mixwell_kernels.mcmc.drivers.base import Driver, Run
from mixwell_kernels.mcmc.drivers.batched import BatchedDriver
from mixwell_kernels.mcmc.drivers.fused import FusedDriver
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import COLUMN, Trace
from mixwell_kernels.runtime import Backend, Kernel

MAX_CHAINS = 1 << 24
MAX_ITERATIONS = (1 << 31) - 1  # over the chains' whole life
_DRIVERS: dict[str, type[Driver[Any]]] = {"fused": FusedDriver, "batched": BatchedDriver}
_PRECISION_POINTS = 64
_SPARE_CORES = 6  # a sampler and a density in each precision then compile beside the server and a client


class Chains:
    """A seed gives the same bits however the iterations are split into calls and launches."""

    def __init__(self, target: Target, backend: Backend, state: ChainState) -> None:
        self.target = target
        self.backend = backend
        self.state = state
        self.count = len(state.positions)
        self.accepted = torch.zeros(self.count, dtype=torch.bool, device=backend.device)
        self.cancel_flag = CancelFlag(backend.device)
        self._densities: dict[torch.dtype, Density] = {}
        self.standardization = target.derived(Standardization.of) if state.sampler.standardizes else None

    @classmethod
    def create(
        cls,
        target: Target,
        backend: Backend,
        count: int,
        sampler: Sampler,
        seed: int,
        init: torch.Tensor | None = None,
        precision: str = "auto",
        team: int | None = None,
        path: str | None = None,
    ) -> "Chains":
        """`init` is unconstrained, (dim) or (count, dim). Without it, chains start at random."""
        check_range("chains", count, 1, MAX_CHAINS)
        likely = precisions.likely_dtype(precision, backend)
        if init is not None:
            if init.shape not in ((target.dim,), (count, target.dim)):
                raise InputError(
                    f"init has shape {tuple(init.shape)}; it must have shape ({count}, {target.dim}), one "
                    f"unconstrained point for each chain, or ({target.dim},) for all"
                )
            check_finite("init", init)
        ones = torch.ones(target.dim, dtype=torch.float64, device=backend.device)
        state = ChainState(
            sampler,
            seed,
            1,
            precision,
            positions=ones.expand(count, -1),
            metric=Metric.diagonal(ones),
            step_sizes=ones.new_full((count,), sampler.step_size),
            chosen_start=init is not None,
        )
        chains = cls(target, backend, state)
        chains._lay_out(team, path)
        chains.prepare(likely)
        for dtype in likely, torch.float64:
            chains.density(dtype).prepare(chains.density(dtype).evaluate_kernel)
        if precision == "auto" and len(os.sched_getaffinity(0)) >= _SPARE_CORES:
            chains.prepare(torch.float64)  # a warm-up often needs it at first, and should not wait
        if chains.standardization:
            chains._user_coordinates.prepare()
        if sampler.searches_for_modes:
            prepare_climb(backend)
        state.positions, state.warnings = find_start(chains.density(torch.float64), count, seed, init)
        chains.choose_precision(SAMPLING_TOLERANCE)
        chains.prepare()  # with few cores, float64 starts only now that it is known to be needed
        return chains

    def _lay_out(self, team: int | None, path: str | None) -> None:
        if not team:
            path, team = choose_placement(
                self.inner_target, self.count, self.backend, self.state.sampler.step_cost, path
            )
        self.state.path, self.state.team = path or "fused", team

    @property
    def dtype(self) -> torch.dtype:
        return self.state.positions.dtype

    @property
    def inner_target(self) -> Target:
        """What the sampler runs."""
        return self.standardization.inner if self.standardization else self.target

    def user_density(self) -> Density:
        """Float64, over the user's coordinates, until the next call of `density`."""
        density = self.density(torch.float64)
        density.tune(None)
        return density

    def density(self, dtype: torch.dtype) -> Density:
        """Over the inner coordinates, as they are now."""
        self._untuned_density(dtype).tune(self.state.tuned)
        return self._densities[dtype]

    def _untuned_density(self, dtype: torch.dtype) -> Density:
        if dtype not in self._densities:
            placement = Placement(self.state.path, self.state.team)
            self._densities[dtype] = compile_density(
                self.inner_target, self.backend, placement, self.count, dtype
            )

        return self._densities[dtype]

    @functools.cached_property
    def _user_coordinates(self) -> UserCoordinates:
        assert self.standardization is not None
        # The order in which a graph grows decides the order of its sums, so it is the same after a restart.
        self._untuned_density(self.dtype)
        return UserCoordinates(self.standardization, self.backend)

    def to_user(self, inner: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Points shaped (..., dim) in the user's coordinates, and the log Jacobians of the change."""
        if self.standardization is None or self.state.tuned is None:
            return inner, 0.0
        return self._user_coordinates(inner, self.state.tuned)

    def update_positions(self) -> None:
        if self.state.inner_positions is not None:
            self.state.positions.copy_(self.to_user(self.state.inner_positions)[0])

    def drop_stale_tuning(self, state: ChainState) -> None:
        """Of a saved state. Another release may find other hierarchies, and so misread the tuned values."""
        if state.tuned is None:
            return
        if self.standardization and self.standardization.size == len(state.tuned):
            mapped = self._user_coordinates(state.inner, state.tuned)[0]
            if torch.allclose(mapped, state.positions.to(mapped), rtol=1e-5, atol=1e-8):
                return
        state.tuned, state.inner_positions, state.reparameterized = None, None, []
        state.warnings.append(
            "These chains go on from where they were, but this release cannot use the change of variables "
            "that their warm-up chose. Warm them up again."
        )

    @functools.cached_property
    def _driver(self) -> Driver[Any]:
        return _DRIVERS[self.state.path](self.backend, self.cancel_flag)

    def prepare(self, dtype: torch.dtype | None = None) -> Future[Kernel]:
        """Start compiling the sampler, by default in the precision that is in use."""
        return self.density(dtype or self.dtype).prepare(self._driver.kernel(self.state.sampler))

    def check_iterations(self, name: str, iterations: int) -> None:
        check_range(name, iterations, 0, MAX_ITERATIONS - self.state.iteration)

    def advance(
        self,
        iterations: int,
        thin: int = 0,
        tuners: torch.Tensor | None = None,
        max_depth: int | None = None,
        after_last_launch: Callable[[], None] | None = None,
    ) -> Iterator[Trace]:
        """Move all chains, in launches of bounded length. At each yield they are at one iteration.

        Keeps every `thin`-th draw, or none. With `tuners`, adapts step sizes and keeps gradients too, and the
        traces stay in the inner coordinates.
        Copies that `after_last_launch` queues share the wait for that launch. A long transition that
        `cancel_flag.set()` interrupts is undone, and yields an empty trace.
        """
        sampler = self.state.sampler.with_depth_at_most(max_depth) if max_depth else self.state.sampler

        def finish() -> None:
            self.update_positions()
            if after_last_launch:
                after_last_launch()

        run = Run(self.state, self.accepted, sampler, iterations, thin, tuners, after_last_launch and finish)
        density, solves = self.density(self.dtype), bool(self.target.systems)
        if solves:
            density.take_failed_solves()  # those of searches and checks
        for trace in self._driver.traces(density, run):
            if solves:
                trace = dataclasses.replace(trace, failed_solves=int(density.take_failed_solves()))
            self.update_positions()
            if self.state.inner_positions is None or tuners is not None or trace.draws is None:
                yield trace
                continue
            assert trace.statistics is not None
            draws, log_jacobians = self.to_user(trace.draws)
            trace.statistics[..., COLUMN["lp"]] -= log_jacobians
            yield dataclasses.replace(trace, draws=draws)

    def warm_up(self, iterations: int) -> Generator[Trace, None, None]:
        return self.state.sampler.adaptation.warm_up(self, iterations)

    def warm_up_bytes(self, iterations: int) -> int:
        return self.state.sampler.adaptation.working_bytes(self, iterations)

    def float32_error(self) -> float:
        """At points near the chains."""
        state = self.state
        points = state.metric.points_near(state.inner, _PRECISION_POINTS, state.seed)
        return precisions.float32_error(self.density(torch.float32), self.density(torch.float64), points)

    def chain_errors(self) -> torch.Tensor:
        single, double = self.density(torch.float32), self.density(torch.float64)
        return precisions.point_errors(single, double, self.state.inner)

    def choose_precision(self, tolerance: float, every_chain: bool = False) -> None:
        """`every_chain` is for chains that have converged: before that, a few are always far out."""
        dtype = PRECISIONS[self.state.precision]
        if dtype is None:
            is_wanted = precisions.likely_dtype("auto", self.backend) == torch.float32
            enough = is_wanted and self.float32_error() <= tolerance
            enough = enough and not (every_chain and self.chain_errors().abs().max() > CHAIN_TOLERANCE)
            dtype = torch.float32 if enough else torch.float64
        self.state.set_dtype(dtype)

    def precision_warnings(self) -> list[str]:
        """Chains can reach places that the check at their start never saw."""
        if self.dtype == torch.float64:
            return []
        if (error := self.float32_error()) <= 10 * SAMPLING_TOLERANCE:
            error = self.chain_errors().abs().max().item() if self.state.iteration else 0.0
            if error <= 2 * CHAIN_TOLERANCE:
                return []
        return [
            f"float32 misjudges the log density by {error:.2g} where the chains now are, so the draws may be "
            "biased. Run a warm-up with precision='auto', or use precision='float64'."
        ]
