"""Moves chains on the batched path. Each round gives every chain one gradient; a CUDA graph holds many.

Chains write their transitions to a ring and run ahead of each other. Only the iterations that all have made
are reported, so a call can stop between any two rounds, and what lies beyond is dropped.
"""

import time
from collections.abc import Iterator

import torch

from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.mcmc.drivers.base import TRACE_SECONDS, Driver, Run
from mixwell_kernels.mcmc.trace import COLUMN, Trace
from mixwell_kernels.runtime import Mirror

_RING_BYTES = 256 << 20
_MIN_RING, _MAX_RING = 4, 256
_REPLAY_SECONDS = 0.002  # between looks at the chains' progress
_MAX_ROUNDS = 32  # in a replay
# These three are as in batched.cu.
_SAVED_WORDS = 96
_DRIVER_VECTORS = 5  # the spares, the scales and the momentum
_MOVED, _MAX_DEPTH_HIT = -2, -1  # the last fields of Transition


class BatchedDriver(Driver[BatchedDensity]):
    source = "mcmc/drivers/batched.cu"

    def traces(self, density: BatchedDensity, run: Run) -> Iterator[Trace]:
        """One about every TRACE_SECONDS, even if it is empty."""
        if not run.iterations:
            return
        ring, reported = _Ring(density, run), 0
        while reported < run.iterations:
            due = time.perf_counter() + TRACE_SECONDS[self.backend.gpu]
            enough = run.iterations
            if ring.length < run.iterations:
                enough = min(enough, reported + max(ring.length // 2, 1))
            reached = ring.advance()
            while reached < enough and time.perf_counter() < due:
                reached = ring.advance()
            trace = ring.take(reported, reached) if reached > reported else Trace()
            run.state.iteration += trace.iterations
            if run.after_last_launch and reached == run.iterations:
                run.after_last_launch()
                self.backend.synchronize()
            yield trace
            reported = reached
            ring.limit.fill_(min(run.iterations, reported + ring.length))


class _Ring:
    """The latest transitions of each chain, and the launches that add to them."""

    def __init__(self, density: BatchedDensity, run: Run) -> None:
        sampler, positions, tuners = run.sampler, run.state.positions, run.tuners
        chains, dim = positions.shape
        columns = run.state.statistics_count + 2
        iteration_bytes = positions.nbytes * (1 if tuners is None else 2) + chains * 8 * (columns + 3)
        self.length = min(max(_RING_BYTES // iteration_bytes, _MIN_RING), _MAX_RING, run.iterations)
        space = density.workspace(chains, _DRIVER_VECTORS + sampler.vectors + sampler.stack_vectors)
        needed = 2 * self.length * iteration_bytes
        density.require_memory(needed, f"the latest draws of {chains:,} chains", "use fewer")
        self.limit = positions.new_full((1,), self.length, dtype=torch.int32)
        self._run = run
        self._draws = positions.new_empty(chains, self.length, dim)
        self._gradients = None if tuners is None else torch.empty_like(self._draws)
        self._tuners = None if tuners is None else tuners.new_empty(chains, self.length, tuners.shape[1])
        self._transitions = positions.new_empty(chains, self.length, columns, dtype=torch.float64)
        self._done = positions.new_zeros(chains, dtype=torch.int32)
        self._host_done = Mirror(density.backend)
        kernel = density.prepare(BatchedDriver.kernel(sampler)).result()
        step = kernel.bind(
            *density.grid(chains),
            **space.arguments,
            **run.arguments(),
            active=space.active,
            saved=positions.new_zeros(chains, _SAVED_WORDS, dtype=torch.int64),
            done=self._done,
            limit=self.limit,
            ring=self.length,
            draws=self._draws,
            gradients=self._gradients,
            tuner_history=self._tuners,
            transitions=self._transitions,
        )
        rounds = max(int(_REPLAY_SECONDS / density.round_seconds(chains)), 1)
        rounds = min(rounds, _MAX_ROUNDS, 4 * run.iterations + 8)
        self._replay = density.backend.graph([*space.launches, step] * rounds)

    def advance(self) -> int:
        """Make some rounds. Returns the iterations that every chain has done."""
        self._replay()
        return int(self._host_done.read(self._done).min())

    def take(self, first: int, end: int) -> Trace:
        """These iterations. The run's own tensors are brought up to the last of them."""
        run, last = self._run, (end - 1) % self.length
        run.state.inner.copy_(self._draws[:, last])
        run.accepted.copy_(self._transitions[:, last, _MOVED])
        if run.tuners is not None and self._tuners is not None:
            run.tuners.copy_(self._tuners[:, last])
        places = torch.arange(first, end, device=run.accepted.device) % self.length
        kept = places[(-first - 1) % run.thin :: run.thin] if run.thin else places[:0]
        draws, statistics, gradients = (
            part.index_select(1, kept) if len(kept) and part is not None else None
            for part in (self._draws, self._transitions[..., :_MOVED], self._gradients)
        )
        totals = self._transitions.index_select(1, places).sum((0, 1)).tolist()
        columns = COLUMN["n_steps"], COLUMN["diverging"], _MAX_DEPTH_HIT
        steps, divergences, max_depth_hits = (int(totals[column]) for column in columns)
        return Trace(end - first, steps, divergences, max_depth_hits, draws, statistics, gradients)
