"""Chains that live between calls."""

import contextlib
import dataclasses
import time
from collections.abc import Generator, Iterator
from typing import Any, Self

import torch

from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.samplers import restore_sampler
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import Trace
from mixwell_kernels.runtime import Backend, backend_for
from mixwell_kernels.runtime.mirror import Mirror
from mixwell_server.base import metrics
from mixwell_server.base.memory import require_memory
from mixwell_server.cluster.chains import GroupedChains, GroupedState
from mixwell_server.resources.recipes import load_recipe, save_recipe
from mixwell_server.resources.resource import Resource, Snapshot

_PLAIN_FIELDS = ("seed", "team", "precision", "iteration", "warmed_up", "chosen_start", "informed", "path")


class ChainSet(Resource):
    kind = "chains"

    def __init__(self, spec: TargetSpec, chains: Chains, warmup_seconds: float = 0.0) -> None:
        super().__init__()
        self.spec, self.chains, self.warmup_seconds = spec, chains, warmup_seconds
        self.mirrored = Mirror(chains.backend)  # of the positions and the acceptances
        self.brief_iterations = 0  # of the last step, if that took next to no time
        # While the last thing that the chains did is part of a warm-up: their state before it.
        self.before_warm_up: ChainState | None = None

    @property
    def device(self) -> str:
        """Where the chains last ran, if they do not run on the server's own."""
        return self.chains.state.device if isinstance(self.chains, GroupedChains) else ""

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error puts the chains back where they were."""
        chains, before = self.chains, self.before_warm_up
        state, accepted = _copy(chains.state), chains.accepted.clone()
        try:
            yield
        except Exception:
            chains.state, chains.accepted, self.before_warm_up = state, accepted, before
            raise

    def interrupt(self) -> None:
        self.chains.cancel_flag.set()

    def mirror(self) -> None:
        self.mirrored.queue(self.chains.state.positions, self.chains.accepted)

    def advance(self, iterations: int, thin: int = 0, mirror: bool = False) -> Iterator[Trace]:
        for trace in self.chains.advance(iterations, thin, after_last_launch=self.mirror if mirror else None):
            self._count(trace)
            self.before_warm_up = None
            if trace.divergences:
                metrics.DIVERGENCES.inc(trace.divergences)
            yield trace

    def warm_up(self, iterations: int, again: bool = False) -> Generator[Trace, None, None]:
        """With `again`, first undo the warm-up that was interrupted: it cannot go on from its middle."""
        chains = self.chains
        chains.check_iterations("warmup", iterations)
        require_memory(
            chains.backend.device, chains.warm_up_bytes(iterations), "the warm-up", "use fewer chains"
        )
        traces = chains.warm_up(iterations)
        found, earlier, began = chains.state, self.before_warm_up, time.perf_counter()
        start = earlier if again and earlier else found
        chains.state, moved, self.brief_iterations = _copy(start), False, 0
        try:
            with contextlib.closing(traces):
                for trace in traces:
                    self._count(trace)
                    self.before_warm_up, moved = start, True
                    yield trace
            self.before_warm_up = None
        except Exception:
            chains.state = chains.state if moved else found
            raise
        finally:
            self.warmup_seconds += time.perf_counter() - began

    def _count(self, trace: Trace) -> None:
        metrics.DRAWS.inc(trace.iterations * self.chains.count)
        metrics.GRADIENTS.inc(trace.steps)

    def snapshot(self) -> Snapshot:
        fields, tensors = _saved(self.chains.state)
        if self.before_warm_up:
            fields["before"], earlier = _saved(self.before_warm_up, "before/")
            tensors |= earlier
        fields["warmup_seconds"], tensors["accepted"] = self.warmup_seconds, self.chains.accepted
        return save_recipe(self.spec, fields, tensors)

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        spec, tensors = load_recipe(snapshot, device)
        fields, backend = snapshot.fields, backend_for(device)
        target, state = spec.build(), _restored(fields, tensors, backend)
        chains = (
            GroupedChains(spec, target, backend, state)
            if isinstance(state, GroupedState)
            else Chains(target, backend, state)
        )
        chains.accepted = tensors["accepted"]
        restored = cls(spec, chains, fields["warmup_seconds"])
        if "before" in fields:
            restored.before_warm_up = _restored(fields["before"], tensors, backend, "before/")
        return restored


def _copy(state: ChainState) -> ChainState:
    changing = {"positions": state.positions.clone(), "step_sizes": state.step_sizes.clone()}
    return dataclasses.replace(state, **changing, warnings=list(state.warnings))  # type: ignore[arg-type]


def _saved(state: ChainState, prefix: str = "") -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    fields = {name: getattr(state, name) for name in _PLAIN_FIELDS}
    fields |= {"sampler": state.sampler.saved(), "warnings": list(state.warnings)}
    tensors = {"positions": state.positions, "step_sizes": state.step_sizes}
    tensors |= {part.name: getattr(state.metric, part.name) for part in dataclasses.fields(Metric)}
    if isinstance(state, GroupedState):
        saved = [_saved(group, f"group-{index}/") for index, group in enumerate(state.groups)]
        fields |= {"groups": [own for own, _ in saved], "device": state.device, "rounding": state.rounding}
        tensors |= {name: tensor for _, own in saved for name, tensor in own.items()}
    return fields, {prefix + name: tensor for name, tensor in tensors.items()}


def _restored(
    fields: dict[str, Any], tensors: dict[str, torch.Tensor], backend: Backend | None, prefix: str = ""
) -> ChainState:
    """A group has no `backend` here: it runs on a worker's."""
    state = ChainState(
        restore_sampler(fields["sampler"]),
        positions=tensors[f"{prefix}positions"],
        metric=Metric(*(tensors[prefix + part.name] for part in dataclasses.fields(Metric))),
        step_sizes=tensors[f"{prefix}step_sizes"],
        warnings=list(fields["warnings"]),
        **{name: fields[name] for name in _PLAIN_FIELDS if name in fields},
    )
    if "groups" in fields:
        groups = tuple(
            _restored(own, tensors, None, f"{prefix}group-{index}/")
            for index, own in enumerate(fields["groups"])
        )
        return GroupedState(
            **vars(state), groups=groups, device=fields["device"], rounding=tuple(fields["rounding"])
        )
    state.team = 1 if backend and not backend.gpu else state.team
    return state
