"""The units that move one group of chains. A group goes out and comes back with each."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from mixwell_kernels.density.precision import SAMPLING_TOLERANCE
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import Trace, join_traces
from mixwell_server.base.memory import require_memory
from mixwell_server.cluster.context import UnitContext
from mixwell_server.cluster.pool import Unit


@dataclass(frozen=True, eq=False)
class Moved:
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
        chains = Chains.create(target, backend, count, sampler, wanted.seed, points, wanted.precision)
        state = chains.state
        state.chosen_start, state.informed, state.warnings = wanted.chosen_start, wanted.informed, []
        if wanted.informed:
            state.metric = _on(wanted, context.backend.device).metric
            chains.choose_precision(SAMPLING_TOLERANCE)
        chains.prepare().result()
        return state


def _warm_up(context: UnitContext, state: ChainState, iterations: int) -> Moved:
    with _chains(context, state) as chains:
        needed = chains.warm_up_bytes(iterations)
        require_memory(context.backend.device, needed, "the warm-up", "use fewer chains")
        traces = chains.warm_up(iterations)
        counts = [Trace(t.iterations, t.steps, t.divergences, t.max_depth_hits) for t in traces]
        return Moved(chains.state, chains.accepted.clone(), join_traces(counts), [])


def _advance(context: UnitContext, state: ChainState, iterations: int, thin: int, last: bool) -> Moved:
    with _chains(context, state) as chains:
        chains.prepare().result()
        began = time.perf_counter()
        trace = join_traces(list(chains.advance(iterations, thin)))
        seconds = time.perf_counter() - began
        warnings = chains.precision_warnings() if last else []
        return Moved(chains.state, chains.accepted.clone(), trace, warnings, seconds)


@contextlib.contextmanager
def _chains(context: UnitContext, state: ChainState) -> Iterator[Chains]:
    backend, state = context.backend, _on(state, context.backend.device)
    state.team = state.team if backend.gpu else 1
    layout = len(state.positions), state.path, state.team
    with (
        context.cached(lambda spec: spec.build()) as target,
        context.cached(lambda _: Chains(target, backend, state), layout) as chains,
    ):
        chains.state = state
        yield chains


def _on(state: ChainState, device: torch.device) -> ChainState:
    metric = Metric(*(getattr(state.metric, part.name).to(device) for part in dataclasses.fields(Metric)))
    positions, step_sizes = state.positions.to(device), state.step_sizes.to(device)
    return dataclasses.replace(state, positions=positions, step_sizes=step_sizes, metric=metric)


START = Unit("start_chains", _start)
WARM_UP = Unit("warm_up_chains", _warm_up)
ADVANCE = Unit("advance_chains", _advance)
