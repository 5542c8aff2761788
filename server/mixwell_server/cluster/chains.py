"""Chains in groups, each with a seed, a step size and a metric of its own.

The units at the end of this file run on the workers. A group goes out and comes back with each.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from mixwell_kernels.density.precision import SAMPLING_TOLERANCE
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.drivers.fused import next_launch_length
from mixwell_kernels.mcmc.kinds import chains_class
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import Trace, join_traces
from mixwell_server.base.memory import require_memory
from mixwell_server.cluster.context import UnitContext
from mixwell_server.cluster.pool import Pool, Shared, Unit, describe_devices

_ROUND_SECONDS = 1.0
_FIRST_ROUND = 8  # iterations
# Clients halve the default warm-up from 16 chains on, because a group pools what its chains learn.
_MANY_CHAINS, _LEAST_OF_MANY, _LEAST_OF_FEW = 16, 8, 2


class GroupedChains(Chains):
    """The server owns the state. While workers compute, it yields traces of no iterations."""

    def __init__(self, spec: TargetSpec, whole: Chains, pool: Pool) -> None:
        super().__init__(whole.target, whole.backend, dataclasses.replace(whole.state))
        self._spec = spec
        self._pool = pool
        self._shared_spec: Shared | None = None
        self._round_length = _FIRST_ROUND

    @classmethod
    def split(cls, spec: TargetSpec, whole: Chains, pool: Pool, check_cancelled: CheckCancelled) -> Self:
        """From new chains, whose starting points they keep."""
        state, chains = whole.state, cls(spec, whole, pool)
        least = _LEAST_OF_MANY if whole.count >= _MANY_CHAINS else _LEAST_OF_FEW
        count = max(1, min(pool.width(), whole.count // least))
        seeds = np.random.SeedSequence(state.seed).generate_state(count, np.uint64) >> np.uint64(1)
        parts = seeds.tolist(), state.positions.tensor_split(count), state.step_sizes.tensor_split(count)
        wanted = [
            (dataclasses.replace(state, seed=seed, positions=points, step_sizes=steps),)
            for seed, points, steps in zip(*parts, strict=True)
        ]
        answers = pool.wait(check_cancelled, _START, wanted, chains._targets(count))
        chains._adopt(answers.values, answers.devices)
        return chains

    def precision_warnings(self) -> list[str]:
        return list(self.state.group_precision_warnings)

    def warm_up_bytes(self, iterations: int) -> int:
        """Each worker checks its own memory."""
        return 0

    def warm_up(self, iterations: int) -> Generator[Trace, None, None]:
        """One unit for each group. If it is stopped, the chains are as they were."""
        if iterations:
            trace, _ = yield from self._move(_WARM_UP, iterations)
            yield trace

    def advance(
        self,
        iterations: int,
        thin: int = 0,
        tuners: torch.Tensor | None = None,
        max_depth: int | None = None,
        after_last_launch: Callable[[], None] | None = None,
    ) -> Iterator[Trace]:
        assert tuners is None and max_depth is None
        most, done = self.state.longest_trace(thin) or iterations, 0
        while done < iterations:
            length, kept_every = _next_round(min(self._round_length, iterations - done, most), done, thin)
            done += length
            trace, seconds = yield from self._move(_ADVANCE, length, kept_every, done == iterations)
            self._round_length = next_launch_length(self._round_length, length, seconds, _ROUND_SECONDS)
            if after_last_launch and done == iterations:
                after_last_launch()
                self.backend.synchronize()
            yield trace

    def _move(self, unit: Unit, *arguments: Any) -> Generator[Trace, None, tuple[Trace, float]]:
        """Also returns the slowest group's time. By the clock, rounds would shrink whenever units queue."""
        work = [(group, *arguments) for group in self.state.groups]
        with contextlib.closing(self._pool.run(unit, work, self._targets(len(work)))) as running:
            while (answers := next(running)) is None:
                yield Trace()
        moved: list[_Moved] = answers.values
        trace = join_traces([each.trace for each in moved], side_by_side=True)
        if trace.draws is not None and trace.statistics is not None:
            draws, statistics = (x.to(self.backend.device) for x in (trace.draws, trace.statistics))
            trace = dataclasses.replace(trace, draws=draws, statistics=statistics)
        self._adopt([each.state for each in moved], answers.devices)
        self.accepted.copy_(torch.cat([each.accepted for each in moved]))
        self.state.group_precision_warnings = tuple(x for each in moved for x in each.precision_warnings)[:1]
        return trace, max(each.seconds for each in moved)

    def _targets(self, count: int) -> list[Shared]:
        self._shared_spec = self._shared_spec or self._pool.share(self._spec)
        return [self._shared_spec] * count

    def _adopt(self, moved: Sequence[ChainState], devices: Sequence[str]) -> None:
        """If one group needs float64, all get it, so that a result has one precision."""
        state = self.state
        positions = torch.cat([group.positions for group in moved])
        if positions.dtype == state.positions.dtype:
            state.positions.copy_(positions)  # handlers hold on to it
        else:
            state.positions = positions.to(self.backend.device)
        state.step_sizes = torch.cat([group.step_sizes for group in moved]).to(self.backend.device)
        state.metric = max((group.metric for group in moved), key=lambda m: int(m.stretches.count_nonzero()))
        state.iteration, state.warmed_up, state.team = moved[0].iteration, moved[0].warmed_up, moved[0].team
        state.warnings = state.warnings + [
            f"In group {number} of {len(moved)}: {warning}"
            for number, group in enumerate(moved, 1)
            for warning in group.warnings
        ]
        state.path = "+".join(dict.fromkeys(group.path for group in moved)) + self._pool.suffix
        state.group_devices = describe_devices(devices)
        state.reparameterized = list(dict.fromkeys(name for group in moved for name in group.reparameterized))
        state.modes = max(group.modes for group in moved)
        state.groups = tuple(dataclasses.replace(group, warnings=[]) for group in moved)
        for group in state.groups:
            group.set_dtype(positions.dtype)


def _next_round(most: int, done: int, thin: int) -> tuple[int, int]:
    """Its iterations, and the `thin` with which it keeps the draws that are due."""
    if not thin:
        return most, 0
    if done % thin == 0 and most >= thin:
        return most // thin * thin, thin
    to_next = thin - done % thin
    return (to_next, to_next) if most >= to_next else (most, 0)


@dataclass(frozen=True, eq=False)
class _Moved:
    state: ChainState
    accepted: torch.Tensor
    trace: Trace
    precision_warnings: list[str]
    seconds: float = 0.0  # of sampling, without building the density


def _start(context: UnitContext, wanted: ChainState) -> ChainState:
    """The worker's device decides the path, the team and the precision."""
    with context.cached(lambda spec: spec.build()) as target:
        count, points = len(wanted.positions), wanted.positions.double()
        backend, sampler = context.backend, wanted.sampler
        chains = chains_class(sampler).create(
            target, backend, count, sampler, wanted.seed, points, wanted.precision
        )
        state = chains.state
        state.chosen_start, state.informed, state.warnings = wanted.chosen_start, wanted.informed, []
        if wanted.informed:
            state.metric = wanted.copy(context.backend.device).metric
            chains.choose_precision(SAMPLING_TOLERANCE)
        chains.prepare().result()
        return state


def _warm_up(context: UnitContext, state: ChainState, iterations: int) -> _Moved:
    with _cached_chains(context, state) as chains:
        needed = chains.warm_up_bytes(iterations)
        require_memory(context.backend.device, needed, "the warm-up", "use fewer chains")
        traces = chains.warm_up(iterations)
        counts = [Trace(t.iterations, t.steps, t.divergences, t.max_depth_hits) for t in traces]
        return _Moved(chains.state, chains.accepted.clone(), join_traces(counts), [])


def _advance(context: UnitContext, state: ChainState, iterations: int, thin: int, last: bool) -> _Moved:
    with _cached_chains(context, state) as chains:
        chains.prepare().result()
        began = time.perf_counter()
        trace = join_traces(list(chains.advance(iterations, thin)))
        seconds = time.perf_counter() - began
        warnings = chains.precision_warnings() if last else []
        return _Moved(chains.state, chains.accepted.clone(), trace, warnings, seconds)


@contextlib.contextmanager
def _cached_chains(context: UnitContext, state: ChainState) -> Iterator[Chains]:
    backend, state = context.backend, state.copy(context.backend.device)
    state.team = state.team if backend.gpu else 1
    layout = len(state.positions), state.path, state.team, state.sampler.layout
    with (
        context.cached(lambda spec: spec.build()) as target,
        context.cached(lambda _: chains_class(state.sampler)(target, backend, state), layout) as chains,
    ):
        chains.state = state
        yield chains


_START = Unit("start_chains", _start)
_WARM_UP = Unit("warm_up_chains", _warm_up)
_ADVANCE = Unit("advance_chains", _advance)
