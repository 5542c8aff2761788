"""Chains that live between calls."""

import contextlib
import time
from collections.abc import Generator, Hashable, Iterator
from typing import Any, ClassVar, Self

import torch

from mixwell_kernels.density.choice import choose_placement, compile_density
from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.kinds import chains_class
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.samplers import restore_sampler
from mixwell_kernels.mcmc.state import ChainState, Population
from mixwell_kernels.mcmc.trace import Trace
from mixwell_kernels.runtime import Mirror
from mixwell_server.base import metrics
from mixwell_server.base.memory import require_memory
from mixwell_server.cluster.chains import GroupedChains
from mixwell_server.cluster.pool import Hardware, LocalPool
from mixwell_server.resources.footprint import Footprint, target_footprint, tensor_bytes
from mixwell_server.resources.resource import TARGET_SPEC, Resource
from mixwell_server.store import forms
from mixwell_server.store.forms import DEVICE_TENSOR, JSON, Each, Form, Nested, Via, fields_of

_METRIC = fields_of(Metric, DEVICE_TENSOR)
_POPULATION = fields_of(
    Population,
    particles=DEVICE_TENSOR,
    statistics=DEVICE_TENSOR,
    metric=_METRIC,
    log_evidences=forms.LIST,
    standardizing=forms.Optional(forms.HOST_TENSOR),
)


def _state_form(groups: Form) -> Form:
    return fields_of(
        ChainState,
        sampler=Via(JSON, lambda sampler: sampler.saved(), restore_sampler),
        positions=DEVICE_TENSOR,
        metric=_METRIC,
        population=forms.Optional(Nested(_POPULATION, "population/")),
        step_sizes=DEVICE_TENSOR,
        warnings=forms.LIST,
        tuned=forms.Optional(DEVICE_TENSOR),
        inner_positions=forms.Optional(DEVICE_TENSOR),
        reparameterized=Via(forms.LIST, omit_empty=True),
        modes=Via(JSON, omit_empty=True),
        groups=Via(groups, omit_empty=True),
        group_devices=Via(JSON, key="device", omit_empty=True),
        group_precision_warnings=Via(forms.TUPLE, key="rounding", omit_empty=True),
    )


_STATE = _state_form(groups=Each(_state_form(groups=JSON), "group-{}/"))


class ChainSet(Resource):
    kind = "chains"
    form: ClassVar = {
        "spec": TARGET_SPEC,
        "chains.state": _STATE,
        "chains.accepted": DEVICE_TENSOR,
        "before_warm_up": Via(Nested(_STATE, "before/"), key="before", omit_empty=True),
        "warmup_seconds": JSON,
    }

    def __init__(self, spec: TargetSpec, chains: Chains, warmup_seconds: float = 0.0) -> None:
        self.spec, self.chains, self.warmup_seconds = spec, chains, warmup_seconds
        self.mirrored = Mirror(chains.backend)  # of the positions and the acceptances
        self.brief_iterations = 0  # of the last step, if that took next to no time
        # While the last thing that the chains did is part of a warm-up: their state before it.
        self.before_warm_up: ChainState | None = None
        self._footprint: tuple[Hashable, Footprint] | None = None  # with what it depends on

    def footprint(self) -> Footprint:
        """It is kept, since adding it up would be a large part of a short step's time."""
        state, before = self.chains.state, self.before_warm_up
        key = id(state.metric), id(state.population), state.positions.dtype, before is None
        if self._footprint is None or self._footprint[0] != key:
            own = Footprint.on_device(tensor_bytes([state, before, self.chains.accepted]))
            self._footprint = key, own.plus(target_footprint(self.spec, self.chains.target, compiled=True))
        return self._footprint[1]

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error puts the chains back where they were."""
        chains, before = self.chains, self.before_warm_up
        state, accepted = chains.state.copy(), chains.accepted.clone()
        try:
            yield
        except Exception:
            chains.state, chains.accepted, self.before_warm_up = state, accepted, before
            raise

    def verify(self, probe: Probe) -> None:
        chains = self.chains
        if not chains.state.groups:
            probe.verify(chains.user_density())
            return
        # Groups have their workers' paths and teams. This is the density that found their starting points.
        target, backend = chains.inner_target, chains.backend
        placement = choose_placement(target, chains.count, backend, chains.state.sampler.step_cost)
        probe.verify(compile_density(target, backend, placement, chains.count, torch.float64))

    def interrupt(self) -> None:
        self.chains.cancel_flag.set()

    def advance(self, iterations: int, thin: int = 0, mirror: bool = False) -> Iterator[Trace]:
        def to_host() -> None:
            self.mirrored.queue(self.chains.state.positions, self.chains.accepted)

        for trace in self.chains.advance(iterations, thin, after_last_launch=to_host if mirror else None):
            self._count(trace)
            self.before_warm_up = None
            if trace.divergences:
                metrics.DIVERGENCES.inc(trace.divergences)
            yield trace

    def warm_up(self, iterations: int, again: bool = False) -> Generator[Trace, None, None]:
        """With `again`, first undo the warm-up that was interrupted: it cannot go on from its middle."""
        chains = self.chains
        chains.check_iterations("warmup", iterations)
        needed = chains.warm_up_bytes(iterations)
        require_memory(chains.backend.device, needed, "the warm-up", "use fewer chains")
        traces = chains.warm_up(iterations)
        found, earlier, began = chains.state, self.before_warm_up, time.perf_counter()
        start = earlier if again and earlier else found
        chains.state, moved, self.brief_iterations = start.copy(), False, 0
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

    @classmethod
    def from_saved(cls, hardware: Hardware, spec: TargetSpec, state: ChainState, **saved: Any) -> Self:
        backend, before = hardware.backend, saved.get("before_warm_up")
        for own in filter(None, (state, before)):
            own.team = own.team if backend.gpu or own.groups else 1
        chains = chains_class(state.sampler)(spec.build(), backend, state)
        for own in filter(None, (state, before)):
            for each in own.groups or [own]:
                chains.drop_stale_tuning(each)
        if state.groups:
            chains = GroupedChains(spec, chains, hardware.cluster or LocalPool(backend))
        restored = cls(spec, chains, saved["warmup_seconds"])
        chains.accepted, restored.before_warm_up = saved["accepted"], before
        return restored
