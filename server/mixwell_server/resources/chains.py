"""Chains that live between calls."""

import dataclasses
import time
from collections.abc import Generator, Iterator
from typing import Self

import torch

from mixwell_kernels.mcmc.chains import Chains, ChainState
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.recipe import Recipe
from mixwell_kernels.mcmc.samplers import Sampler
from mixwell_kernels.mcmc.trace import Trace
from mixwell_kernels.mcmc.warmup import warm_up, window_bytes
from mixwell_kernels.runtime import backend_for
from mixwell_server import metrics
from mixwell_server.memory import require_memory
from mixwell_server.resources.recipes import load_recipe, save_recipe
from mixwell_server.resources.resource import Resource, Snapshot

_PLAIN_FIELDS = ("seed", "team", "precision", "iteration", "warmed_up", "chosen_start")


class ChainSet(Resource):
    kind = "chains"

    def __init__(self, recipe: Recipe, chains: Chains, warmup_seconds: float = 0.0) -> None:
        super().__init__()
        self.recipe, self.chains, self.warmup_seconds = recipe, chains, warmup_seconds
        self.mirrored: list[torch.Tensor] = []

    def mirror(self) -> None:
        """Queue copies of the positions and acceptances into `mirrored`, which is pinned for speed."""
        sources = self.chains.state.positions, self.chains.accepted
        if not self.mirrored or self.mirrored[0].dtype != sources[0].dtype:
            self.mirrored = [torch.empty_like(x, device="cpu", pin_memory=x.is_cuda) for x in sources]
        for copy, source in zip(self.mirrored, sources, strict=True):
            copy.copy_(source, non_blocking=True)

    def advance(self, iterations: int, thin: int = 0, mirror: bool = False) -> Iterator[Trace]:
        for trace in self.chains.advance(iterations, thin, after_last_launch=self.mirror if mirror else None):
            self._count(trace)
            if trace.divergences:
                metrics.DIVERGENCES.inc(trace.divergences)
            yield trace

    def warm_up(self, iterations: int) -> Generator[Trace, None, None]:
        chains = self.chains
        chains.check_iterations("warmup", iterations)
        require_memory(
            chains.backend.device, window_bytes(chains, iterations), "the warm-up", "use fewer chains"
        )
        began = time.perf_counter()
        try:
            for trace in warm_up(chains, iterations):
                self._count(trace)
                yield trace
        finally:
            self.warmup_seconds += time.perf_counter() - began

    def _count(self, trace: Trace) -> None:
        metrics.DRAWS.inc(trace.iterations * self.chains.count)
        metrics.GRADIENTS.inc(trace.steps)

    def snapshot(self) -> Snapshot:
        state = self.chains.state
        fields = {name: getattr(state, name) for name in _PLAIN_FIELDS}
        fields |= {
            "sampler": dataclasses.asdict(state.sampler),
            "warnings": list(state.warnings),
            "warmup_seconds": self.warmup_seconds,
        }
        tensors = {
            "positions": state.positions,
            "step_sizes": state.step_sizes,
            "accepted": self.chains.accepted,
        }
        tensors |= {part.name: getattr(state.metric, part.name) for part in dataclasses.fields(Metric)}
        return save_recipe(self.recipe, fields, tensors)

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        recipe, tensors = load_recipe(snapshot, device)
        fields, backend = snapshot.fields, backend_for(device)
        state = ChainState(
            Sampler(**fields["sampler"]),
            positions=tensors["positions"],
            metric=Metric(tensors["scales"], tensors["directions"], tensors["stretches"]),
            step_sizes=tensors["step_sizes"],
            warnings=list(fields["warnings"]),
            **{name: fields[name] for name in _PLAIN_FIELDS},
        )
        state.team = state.team if backend.gpu else 1
        chains = Chains(recipe.build(), backend, state)
        chains.accepted = tensors["accepted"]
        return cls(recipe, chains, fields["warmup_seconds"])
