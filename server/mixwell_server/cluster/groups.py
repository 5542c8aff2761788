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
    with site.kept(lambda spec: spec.build()) as target:
        count, points = len(wanted.positions), wanted.positions.double()
        chains = Chains.create(
            target, site.backend, count, wanted.sampler, wanted.seed, points, wanted.precision
        )
        state = chains.state
        state.chosen_start, state.informed, state.warnings = wanted.chosen_start, wanted.informed, []
        if wanted.informed:
            state.metric = _on(wanted, site.backend.device).metric
            chains.choose_precision(SAMPLING_TOLERANCE)
        chains.prepare().result()
        return state


def warm_up_chains(site: Site, state: ChainState, iterations: int) -> Moved:
    with _chains(site, state) as chains:
        require_memory(
            site.backend.device, chains.warm_up_bytes(iterations), "the warm-up", "use fewer chains"
        )
        counts = [
            Trace(t.iterations, t.steps, t.divergences, t.max_depth_hits) for t in chains.warm_up(iterations)
        ]
        return Moved(chains.state, chains.accepted.clone(), join_traces(counts), [])


def advance_chains(site: Site, state: ChainState, iterations: int, thin: int, last: bool) -> Moved:
    with _chains(site, state) as chains:
        chains.prepare().result()
        began = time.perf_counter()
        trace = join_traces(list(chains.advance(iterations, thin)))
        seconds = time.perf_counter() - began
        rounding = chains.precision_warnings() if last else []
        return Moved(chains.state, chains.accepted.clone(), trace, rounding, seconds)


@contextlib.contextmanager
def _chains(site: Site, state: ChainState) -> Iterator[Chains]:
    backend, state = site.backend, _on(state, site.backend.device)
    state.team = state.team if backend.gpu else 1
    layout = len(state.positions), state.path, state.team
    with (
        site.kept(lambda spec: spec.build()) as target,
        site.kept(lambda _: Chains(target, backend, state), layout) as chains,
    ):
        chains.state = state
        yield chains


def _on(state: ChainState, device: torch.device) -> ChainState:
    metric = Metric(*(getattr(state.metric, part.name).to(device) for part in dataclasses.fields(Metric)))
    return dataclasses.replace(
        state, positions=state.positions.to(device), step_sizes=state.step_sizes.to(device), metric=metric
    )
