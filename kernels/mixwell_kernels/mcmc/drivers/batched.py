"""Moves chains on the batched path. Each round gives every chain one gradient."""

import time
from collections.abc import Iterator
from typing import Any

import torch

from mixwell_kernels.density.batched.density import PARKED_WORDS, BatchedDensity
from mixwell_kernels.density.choice import round_seconds
from mixwell_kernels.mcmc.trace import STATISTICS, Trace
from mixwell_kernels.runtime.mirror import Mirror

_RING_BYTES = 256 << 20
_RING_LENGTHS = 4, 256  # the least and the most
_REPLAY_SECONDS = 0.002  # between looks at the chains' progress
_MAX_ROUNDS = 32  # in a replay
_COLUMNS = {name: column for column, name in enumerate([*STATISTICS, "moved", "cut_short"])}
_COUNTED = [_COLUMNS[name] for name in ("n_steps", "diverging", "cut_short")]
_TUNER_FIELDS = 5


class Run:
    """Chains run ahead of the iteration that all have reached, and only that one is ever reported.

    `settings` are the arguments of sample.cu that describe the chains and their sampler.
    """

    def __init__(
        self, compiled: BatchedDensity, kind: str, iterations: int, settings: dict[str, Any]
    ) -> None:
        positions, tuned = settings["positions"], settings["tuning"] is not None
        chains, dim = positions.shape
        self._iterations, self._settings = iterations, settings
        iteration_bytes = positions.nbytes * (1 + tuned) + chains * 8 * (len(_COLUMNS) + 3)
        ring = min(max(_RING_BYTES // iteration_bytes, _RING_LENGTHS[0]), _RING_LENGTHS[1], iterations)
        # The spares, the scales and the momentum; then what the sampler keeps.
        space = compiled.workspace(chains, 5 + (9 + 3 * settings["length"] if kind == "nuts" else 2))
        compiled.require_memory(
            2 * ring * iteration_bytes, f"the latest draws of {chains:,} chains", "use fewer"
        )
        self._ring, self._draws = ring, positions.new_empty(chains, ring, dim)
        self._gradients = torch.empty_like(self._draws) if tuned else None
        self._tuners = (
            positions.new_empty(chains, ring, _TUNER_FIELDS, dtype=torch.float32) if tuned else None
        )
        self._statistics = positions.new_empty(chains, ring, len(_COLUMNS), dtype=torch.float64)
        self._done = positions.new_zeros(chains, dtype=torch.int32)
        self._limit = positions.new_full((1,), ring, dtype=torch.int32)
        step = compiled.prepare(kind).result().bind(
            *compiled.grid(chains), **space.arguments, **settings, active=space.active,
            parked=positions.new_zeros(chains, PARKED_WORDS, dtype=torch.int64), done=self._done,
            limit=self._limit, ring=ring, draws=self._draws, gradients=self._gradients, tuners=self._tuners,
            statistics=self._statistics,
        )  # fmt: skip
        self._mirror = Mirror(compiled.backend)
        self.launches = [*space.launches, step]
        seconds = round_seconds(compiled.split, chains, compiled.backend, compiled.code)
        rounds = min(max(int(_REPLAY_SECONDS / seconds), 1), _MAX_ROUNDS, 4 * iterations + 8)
        self._replay = compiled.backend.graph(self.launches * rounds)

    def traces(self, thin: int, accepted: torch.Tensor, seconds: float) -> Iterator[Trace]:
        """One about every `seconds`, even if empty. At each, the chains' tensors are brought up to date."""
        reported = 0
        while reported < self._iterations:
            due, enough = (
                time.perf_counter() + seconds,
                min(self._iterations, reported + max(self._ring // 2, 1)),
            )
            if self._ring == self._iterations:
                enough = self._iterations
            reached = reported
            while reached < enough:
                self._replay()
                reached = int(self._mirror.read(self._done).min())
                if time.perf_counter() >= due:
                    break
            yield self._take(reported, reached, thin, accepted) if reached > reported else Trace(0, 0, 0, 0)
            reported = reached
            self._limit.fill_(min(self._iterations, reported + self._ring))

    def _take(self, first: int, end: int, thin: int, accepted: torch.Tensor) -> Trace:
        places, last = torch.arange(first, end, device=accepted.device) % self._ring, (end - 1) % self._ring
        self._settings["positions"].copy_(self._draws[:, last])
        accepted.copy_(self._statistics[:, last, _COLUMNS["moved"]])
        if self._tuners is not None:
            self._settings["tuning"].copy_(self._tuners[:, last])
        kept = places[(-first - 1) % thin :: thin] if thin else places[:0]
        draws, statistics, gradients = (
            part.index_select(1, kept) if len(kept) and part is not None else None
            for part in (self._draws, self._statistics[..., : len(STATISTICS)], self._gradients)
        )
        totals = self._statistics.index_select(1, places).sum((0, 1)).tolist()
        steps, divergences, cut_short = (int(totals[column]) for column in _COUNTED)
        return Trace(end - first, steps, divergences, cut_short, draws, statistics, gradients)
