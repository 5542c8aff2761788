"""The units that move one group of chains. A group goes out and comes back with each."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from mixwell_kernels.mcmc.adaptation.windowed import warm_up, window_bytes
from mixwell_kernels.mcmc.chains import Chains, ChainState
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.precision import SAMPLING_TOLERANCE
from mixwell_kernels.mcmc.trace import Trace
from mixwell_server.base.memory import require_memory
from mixwell_server.cluster.site import Site


@dataclass(frozen=True, eq=False)
class Moved:
    state: ChainState
    accepted: torch.Tensor
    trace: Trace
    rounding: list[str]  # warnings of too little precision
    seconds: float = 0.0  # of sampling, without building the density


def start_chains(site: Site, wanted: ChainState) -> ChainState:
    """The worker's device decides the path, the team and the precision."""
    with site.kept(lambda recipe: recipe.build()) as density:
        count, points = len(wanted.positions), wanted.positions.double()
        chains = Chains.create(
            density, site.backend, count, wanted.sampler, wanted.seed, points, wanted.precision
        )
        state = chains.state
        state.chosen_start, state.informed, state.warnings = wanted.chosen_start, wanted.informed, []
        if wanted.informed:
            state.metric = _on(wanted, site.backend.device).metric
            chains.choose_precision(SAMPLING_TOLERANCE)
        chains.compiled(chains.dtype).prepare(state.sampler.kind).result()
        return state


def warm_up_chains(site: Site, state: ChainState, iterations: int) -> Moved:
    with _chains(site, state) as chains:
        require_memory(
            site.backend.device, window_bytes(chains, iterations), "the warm-up", "use fewer chains"
        )
        counts = [
            Trace(t.iterations, t.steps, t.divergences, t.cut_short) for t in warm_up(chains, iterations)
        ]
        return Moved(chains.state, chains.accepted.clone(), _in_sequence(counts), [])


def advance_chains(site: Site, state: ChainState, iterations: int, thin: int, last: bool) -> Moved:
    with _chains(site, state) as chains:
        chains.compiled(chains.dtype).prepare(state.sampler.kind).result()
        began = time.perf_counter()
        trace = _in_sequence(list(chains.advance(iterations, thin)))
        seconds = time.perf_counter() - began
        rounding = chains.precision_warnings() if last else []
        return Moved(chains.state, chains.accepted.clone(), trace, rounding, seconds)


@contextlib.contextmanager
def _chains(site: Site, state: ChainState) -> Iterator[Chains]:
    backend, state = site.backend, _on(state, site.backend.device)
    state.team = state.team if backend.gpu else 1
    layout = len(state.positions), state.path, state.team
    with (
        site.kept(lambda recipe: recipe.build()) as density,
        site.kept(lambda _: Chains(density, backend, state), layout) as chains,
    ):
        chains.state = state
        yield chains


def _on(state: ChainState, device: torch.device) -> ChainState:
    metric = Metric(*(getattr(state.metric, part.name).to(device) for part in dataclasses.fields(Metric)))
    return dataclasses.replace(
        state, positions=state.positions.to(device), step_sizes=state.step_sizes.to(device), metric=metric
    )


def _in_sequence(traces: Sequence[Trace]) -> Trace:
    return joined(traces, sum(trace.iterations for trace in traces), axis=1)


def joined(traces: Sequence[Trace], iterations: int, axis: int) -> Trace:
    """Axis 0 joins groups, and axis 1 launches."""
    draws = [trace.draws for trace in traces if trace.draws is not None]
    statistics = [trace.statistics for trace in traces if trace.statistics is not None]
    return Trace(
        iterations,
        sum(trace.steps for trace in traces),
        sum(trace.divergences for trace in traces),
        sum(trace.cut_short for trace in traces),
        torch.cat(draws, axis) if draws else None,
        torch.cat(statistics, axis) if statistics else None,
    )
