"""Many chains on one density: their state, and the launches that move it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from mixwell_kernels.checks import check_finite, check_range
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.choice import batched_team, choose_path
from mixwell_kernels.density.fused.density import CompiledDensity
from mixwell_kernels.density.fused.teams import choose_team
from mixwell_kernels.density.start import find_start
from mixwell_kernels.density.target import Density
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.drivers.batched import Run
from mixwell_kernels.mcmc.drivers.cancel import Brake
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.precision import CHAIN_TOLERANCE, SAMPLING_TOLERANCE, chain_errors, float32_error
from mixwell_kernels.mcmc.samplers import Sampler
from mixwell_kernels.mcmc.trace import STATISTICS, Trace
from mixwell_kernels.runtime import Backend
from mixwell_kernels.runtime.mirror import Mirror

MAX_CHAINS = 1 << 24
MAX_ITERATIONS = (1 << 31) - 1  # over the chains' whole life
PRECISIONS = {"auto": None, "float32": torch.float32, "float64": torch.float64}
TRACE_BYTES = 256 << 20
_LAUNCH_SECONDS = {True: 0.03, False: 0.1}  # on a GPU, and on the CPU
# Warm-up makes the target look like a standard normal, on which a trajectory of fixed length can
# return to its start every time.
_HMC_JITTER = 0.4


def likely_dtype(precision: str, backend: Backend) -> torch.dtype:
    if precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}; use one of {tuple(PRECISIONS)}")
    return PRECISIONS[precision] or (torch.float32 if backend.gpu else torch.float64)


def compile_density(
    density: Density, backend: Backend, path: str, team: int, chains: int, dtype: torch.dtype
) -> CompiledDensity | BatchedDensity:
    if path == "batched":
        if backend.gpu and team == 1:  # the chains were saved on a CPU
            team = batched_team(density, chains, backend)
        return BatchedDensity(density, backend, team, dtype, chains)
    return CompiledDensity(density, backend, team, dtype)


@dataclass
class ChainState:
    """Everything that decides the next draws, besides the density."""

    sampler: Sampler
    seed: int
    team: int
    precision: str  # as it was asked for; the positions have the dtype in use
    positions: torch.Tensor
    metric: Metric  # float64
    step_sizes: torch.Tensor  # float64, (chains)
    iteration: int = 0
    warmed_up: bool = False
    chosen_start: bool = False  # the user gave the initial points
    warnings: list[str] = field(default_factory=list)
    informed: bool = False  # the points and the metric came from a variational fit
    path: str = "fused"  # or "batched"; like the team, it is fixed at creation


class Chains:
    """A seed gives the same bits however the iterations are split into calls and launches."""

    def __init__(self, density: Density, backend: Backend, state: ChainState) -> None:
        self.density, self.backend, self.state = density, backend, state
        self.count = len(state.positions)
        self.accepted = torch.zeros(self.count, dtype=torch.bool, device=backend.device)
        self._compiled: dict[torch.dtype, CompiledDensity | BatchedDensity] = {}
        self._totals = torch.zeros(3, dtype=torch.int64, device=backend.device)
        self._host_totals, self._counted = Mirror(backend), [0, 0, 0]
        self._launch_iterations = 1
        self.brake = Brake(backend.device)

    @classmethod
    def create(
        cls,
        density: Density,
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
        likely = likely_dtype(precision, backend)
        if init is not None:
            if init.shape not in ((density.dim,), (count, density.dim)):
                raise InputError(
                    f"init has shape {tuple(init.shape)}; it must have shape ({count}, {density.dim}), one "
                    f"unconstrained point for each chain, or ({density.dim},) for all"
                )
            check_finite("init", init)
        ones = torch.ones(density.dim, dtype=torch.float64, device=backend.device)
        if path == "batched":
            team = team or batched_team(density, count, backend)
        elif path or team:
            path, team = "fused", team or choose_team(density, count, backend, sampler.nuts)
        else:
            path, team = choose_path(density, count, backend, sampler.nuts)
        steps = ones.new_full((count,), sampler.step_size)
        state = ChainState(
            sampler, seed, team, precision, ones.expand(count, -1), Metric.diagonal(ones), steps
        )
        state.chosen_start, state.path = init is not None, path
        chains = cls(density, backend, state)
        chains.compiled(likely).prepare(sampler.kind)
        chains.compiled(likely).prepare("evaluate")
        start = find_start(chains.compiled(torch.float64), count, seed, init)
        state.positions, state.warnings = start.positions, start.warnings
        chains.choose_precision(SAMPLING_TOLERANCE)
        return chains

    @property
    def dtype(self) -> torch.dtype:
        return self.state.positions.dtype

    def compiled(self, dtype: torch.dtype) -> CompiledDensity | BatchedDensity:
        if dtype not in self._compiled:
            path, team = self.state.path, self.state.team
            self._compiled[dtype] = compile_density(self.density, self.backend, path, team, self.count, dtype)
        return self._compiled[dtype]

    def float32_error(self) -> float:
        state = self.state
        single, double = self.compiled(torch.float32), self.compiled(torch.float64)
        return float32_error(single, double, state.positions, state.metric, state.seed)

    def chain_errors(self) -> torch.Tensor:
        return chain_errors(self.compiled(torch.float32), self.compiled(torch.float64), self.state.positions)

    def choose_precision(self, tolerance: float, every_chain: bool = False) -> None:
        """`every_chain` is for chains that have arrived: on the way, a few are always somewhere wild."""
        dtype = PRECISIONS[self.state.precision]
        if dtype is None:
            enough = self.backend.gpu and self.float32_error() <= tolerance
            enough = enough and not (every_chain and self.chain_errors().abs().max() > CHAIN_TOLERANCE)
            dtype = torch.float32 if enough else torch.float64
        self.state.positions = self.state.positions.to(dtype)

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

    def check_iterations(self, name: str, iterations: int) -> None:
        check_range(name, iterations, 0, MAX_ITERATIONS - self.state.iteration)

    def advance(
        self,
        iterations: int,
        thin: int = 0,
        tuning: torch.Tensor | None = None,
        max_length: int | None = None,
        after_last_launch: Callable[[], None] | None = None,
    ) -> Iterator[Trace]:
        """Move all chains, in launches of bounded length. At each yield they are at one iteration.

        Keeps every `thin`-th draw, or none. With `tuning`, adapts step sizes and keeps gradients too.
        Copies that `after_last_launch` queues share the wait for that launch. A long transition that
        `brake.pull()` interrupts is undone, and yields a trace of no iterations.
        """
        state, dtype, device = self.state, self.dtype, self.backend.device
        sampler, compiled, metric = state.sampler, self.compiled(dtype), state.metric.to(dtype)
        compiled.prepare(sampler.kind).result()
        length = min(sampler.length, max_length or sampler.length)
        settings: dict[str, Any] = {
            "positions": state.positions, "seed": state.seed, "first_iteration": state.iteration,
            "length": length, "scales": metric.scales,
            "scale_stride": self.density.dim * (metric.scales.ndim - 1),
            "directions": metric.directions, "stretches": metric.stretches, "rank": len(metric.stretches),
            "step_sizes": state.step_sizes, "tuning": tuning, "target_accept": sampler.target_accept,
            "jitter": _HMC_JITTER * (not sampler.nuts and (state.warmed_up or tuning is not None)),
        }  # fmt: skip
        if isinstance(compiled, BatchedDensity):
            yield from self._advance_batched(compiled, iterations, thin, settings, after_last_launch)
            return
        most, done = self._longest_trace(thin) or iterations, 0
        while done < iterations:
            batch = min(self._launch_iterations, iterations - done, most)
            kept = (done + batch) // thin - done // thin if thin else 0
            draws = statistics = gradients = None
            if kept:
                draws = torch.empty(self.count, kept, self.density.dim, dtype=dtype, device=device)
                statistics = torch.empty(
                    self.count, kept, len(STATISTICS), dtype=torch.float64, device=device
                )
                gradients = None if tuning is None else torch.empty_like(draws)
            arguments = settings | {
                "chains": self.count, "accepted": self.accepted, "totals": self._totals,
                "first_iteration": state.iteration, "iterations": batch,
                "first_kept": (-done - 1) % (thin or 1), "thin": thin, "kept": kept,
                "draws": draws, "statistics": statistics, "gradients": gradients,
                "brake": 0, "brake_period": compiled.brake_period,
            }  # fmt: skip
            began = time.perf_counter()
            if self._launch_iterations > 1:
                compiled.launch(sampler.kind, self.count, **arguments)
            else:  # one transition is slow, or has never been timed
                with self.brake.armed(state.positions, self.accepted, self._totals, tuning):
                    compiled.launch(sampler.kind, self.count, **arguments | {"brake": self.brake.address})
                if self.brake.obeyed:
                    yield Trace(0, 0, 0, 0)
                    continue
            state.iteration += batch
            done += batch
            if after_last_launch and done == iterations:
                after_last_launch()
            totals = self._host_totals.read(self._totals).tolist()  # waits for the launch
            self._pace(batch, time.perf_counter() - began, _LAUNCH_SECONDS[self.backend.gpu])
            steps, divergences, cut_short = (
                now - before for now, before in zip(totals, self._counted, strict=True)
            )
            self._counted = totals
            steps = steps if sampler.nuts else self.count * batch * length
            yield Trace(batch, steps, divergences, cut_short, draws, statistics, gradients)

    def _advance_batched(
        self,
        compiled: BatchedDensity,
        iterations: int,
        thin: int,
        settings: dict[str, Any],
        after_last_launch: Callable[[], None] | None,
    ) -> Iterator[Trace]:
        if not iterations:
            return
        state, last = self.state, self.state.iteration + iterations
        run = Run(compiled, state.sampler.kind, iterations, settings)
        for trace in run.traces(thin, self.accepted, _LAUNCH_SECONDS[self.backend.gpu]):
            state.iteration += trace.iterations
            if after_last_launch and state.iteration == last:
                after_last_launch()
                self.backend.synchronize()
            yield trace

    def _longest_trace(self, thin: int) -> int:
        """The iterations whose kept draws fill one trace, or 0 if none are kept."""
        draw_bytes = self.count * (self.density.dim * self.dtype.itemsize + 8 * len(STATISTICS))
        return max(1, TRACE_BYTES // draw_bytes) * thin

    def _pace(self, iterations: int, seconds: float, wanted_seconds: float) -> None:
        fitting = int(iterations * wanted_seconds / max(seconds, 1e-6))
        self._launch_iterations = max(1, min(fitting, max(16 * iterations, self._launch_iterations)))
