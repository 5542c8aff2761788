"""An `Adaptation`: windows of transitions, after each of which all chains are tuned together."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from mixwell_kernels.density.modes.search import search_bytes
from mixwell_kernels.density.precision import APPROACH_TOLERANCE, LEARNING_TOLERANCE, SAMPLING_TOLERANCE
from mixwell_kernels.mcmc.adaptation.funnels import fitted_chains, standardize
from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter, pooled_metric
from mixwell_kernels.mcmc.adaptation.other_modes import search_for_modes
from mixwell_kernels.mcmc.adaptation.solver_steps import restart_costly_chains, step_limit
from mixwell_kernels.mcmc.adaptation.stuck_chains import restart_stuck_chains
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Adaptation
from mixwell_kernels.mcmc.state import new_tuners, tuned_step_sizes
from mixwell_kernels.mcmc.trace import COLUMN, Trace, join_traces

_SHORTEST_WINDOW = 10
_POOLED_DRAWS = 16_384  # enough for any estimate; a window with more is thinned
_POOLED_ELEMENTS = 1 << 26  # bounds their memory where there are very many parameters
_COSTLY_INSTRUCTIONS = 2000  # of a gradient
_WALL_SHARE = 0.02  # of a usual chain's transitions
_HALVING_SHARES, _MOST_CAUTION = (0.11, 0.16), 0.25  # between these, steps shrink by up to this much
EARLY_DEPTH = 6  # with a poor metric, long trajectories cost much and teach little


@dataclass(frozen=True)
class Window:
    """In an "own" window each chain learns its own scales, since the chains may be far apart."""

    length: int
    learns: Literal["own", "pooled", "step"]


def schedule(iterations: int, informed: bool = False) -> list[Window]:
    """A fifth to reach the posterior, doubling windows for the metric, and a tenth for the step size.

    `informed` chains are at the posterior already, and have a metric.
    """
    if iterations < 2 * _SHORTEST_WINDOW:
        return [Window(iterations, "step")] if iterations else []
    last = max(_SHORTEST_WINDOW, iterations // 10)
    early = iterations // 5 if iterations >= 5 * _SHORTEST_WINDOW and not informed else 0
    own = [Window(length, "own") for length in _growing(early, _SHORTEST_WINDOW, 1.3)]
    lengths = _growing(iterations - early - last, max(_SHORTEST_WINDOW, iterations // 20), 2.0)
    return [*own, *(Window(length, "pooled") for length in lengths), Window(last, "step")]


def _growing(total: int, first: int, ratio: float) -> list[int]:
    lengths: list[int] = []
    while total:
        length = round(first * ratio ** len(lengths))
        lengths.append(length if total >= length * (1 + ratio) else total)
        total -= lengths[-1]
    return lengths


def working_bytes(chains: Chains, iterations: int) -> int:
    """Memory that a warm-up needs: a window's draws and gradients, with float64 working copies."""
    windows = schedule(iterations, chains.state.informed)
    longest = max((window.length // _thinning(chains, window) for window in windows), default=0)
    search = search_bytes(chains.target.dim) * chains.state.sampler.searches_for_modes
    return max(96 * chains.count * longest * chains.target.dim, search)


def _thinning(chains: Chains, window: Window) -> int:
    pooled = _POOLED_DRAWS
    if chains.state.path == "batched":
        pooled = min(pooled, _POOLED_ELEMENTS // chains.target.dim)
    return max(1, window.length // max(_SHORTEST_WINDOW, pooled // chains.count))


def warm_up(chains: Chains, iterations: int) -> Generator[Trace, None, None]:
    """Adapt the step size, metric, variables and precision. Stopping early leaves usable chains."""
    state, windows = chains.state, schedule(iterations, chains.state.informed)
    if windows and state.informed and not state.warmed_up:
        state.step_sizes = torch.full_like(state.step_sizes, _initial_step_size(chains))
    if windows and windows[0].learns == "own" and not state.warmed_up:
        restart_costly_chains(chains)
        # With these scales, a first step moves each coordinate by about 1, however steep the start.
        _, gradients = chains.density(torch.float64).evaluate(state.inner)
        state.metric = Metric.diagonal(gradients.abs().nan_to_num(1.0).clamp(1, 1e30).rsqrt())
        state.step_sizes = torch.full_like(state.step_sizes, _initial_step_size(chains))
    gradients_taken = 0
    depth, halvings = EARLY_DEPTH if len(windows) > 2 else None, state.sampler.halving_limit
    standardizing = _standardizing_windows(chains, windows)
    for number, (before, window) in enumerate(zip([None, *windows], windows, strict=False)):
        settled = before is not None and before.learns == "pooled"
        if window.learns == "step":
            chains.choose_precision(SAMPLING_TOLERANCE, every_chain=before is not None)
        elif settled:
            chains.choose_precision(LEARNING_TOLERANCE)
        elif chains.dtype == torch.float64 or not before or before.learns != window.learns:
            chains.choose_precision(APPROACH_TOLERANCE)
        state.sampler = state.sampler.with_halvings(halvings if settled or window.learns == "step" else 0)
        tuners, traces = new_tuners(state.step_sizes), []
        density = chains.density(chains.dtype)
        with density.solver_limit(None if window.learns == "step" else step_limit(density, state.inner)):
            for trace in chains.advance(window.length, _thinning(chains, window), tuners, depth):
                traces.append(trace)
                yield trace
        kept, tuned = join_traces(traces), tuned_step_sizes(tuners)
        gradients_taken += kept.steps
        assert kept.draws is not None and kept.gradients is not None and kept.statistics is not None
        if halvings and settled and _meets_walls(kept.statistics[..., -1], halvings):
            state.sampler = state.sampler.with_halvings(halvings := 0)
        draws, gradients = kept.draws.double(), state.metric.unwhiten(kept.gradients.double())
        if chains.target.systems and window.learns == "own":
            sources = restart_costly_chains(chains)
            draws, gradients, tuned = draws[sources], gradients[sources], tuned[sources]
        scatter = Scatter.of(draws, gradients)
        # A chain in a false mode of a differential equation would make the next window many times as long.
        judged = settled or (window.learns == "pooled" and bool(chains.target.systems))
        if judged and not state.chosen_start:
            log_densities = kept.statistics[..., COLUMN["lp"]]
            donors = restart_stuck_chains(
                chains, scatter, log_densities, tuned if window.learns == "step" else None
            )
            tuned = tuned[donors]
        changed = number in standardizing and standardize(chains, draws, gradients)
        afresh = torch.full_like(tuned, _initial_step_size(chains))
        if window.learns == "own":
            scales = (changed or scatter).own_scales()
            unknown = scales.isnan()
            state.metric = Metric.diagonal(torch.where(unknown, state.metric.scales, scales))
            state.step_sizes = torch.where(unknown.all(1), tuned, afresh)
        elif window.learns == "pooled":
            cost = chains.density(chains.dtype).direction_cost(chains.count, state.sampler.step_cost)
            state.metric = pooled_metric(changed or scatter, state.metric, cost)
            state.step_sizes = tuned.clamp(min=tuned.median()) if settled and not changed else afresh
            # The next window waits for its slowest chain, so no tree may be much deeper than is usual.
            usual_steps = np.quantile(kept.statistics[..., COLUMN["n_steps"]].mean(1).numpy(force=True), 0.9)
            depth = max(EARLY_DEPTH, math.ceil(math.log2(usual_steps + 1)) + 1)
        else:
            # The median is far less noisy than one chain's figure, but a chain in a tight spot needs its own.
            state.step_sizes, state.warmed_up = torch.minimum(tuned.median(), 2 * tuned), True
            if halvings:
                state.step_sizes = state.step_sizes * step_caution(kept.statistics[..., -1].flatten())
    if windows:
        chains.choose_precision(SAMPLING_TOLERANCE, every_chain=True)
    if len(windows) > 1 and state.sampler.searches_for_modes:
        assert kept.draws is not None and kept.statistics is not None
        heights = kept.statistics[..., COLUMN["lp"]]
        if missed := (yield from search_for_modes(chains, kept.draws, heights, gradients_taken)):
            state.warnings.append(missed.chain_warning())


def _standardizing_windows(chains: Chains, windows: list[Window]) -> set[int]:
    """Those after which the variables may change. The last pooled one learns the metric for the result."""
    if not chains.standardization:
        return set()
    own, pooled = ([k for k, x in enumerate(windows) if x.learns == kind] for kind in ("own", "pooled"))
    # The sooner a funnel goes, the shorter the trajectories. But each chain then needs its own scales anew.
    is_costly = (
        chains.inner_target.instructions(1) >= _COSTLY_INSTRUCTIONS
    )  # otherwise a fit outlasts a window
    all_fitted = (k for k in own[2:-1] if fitted_chains(windows[k].length, chains.target.dim) >= chains.count)
    early = list(all_fitted) if is_costly else []
    return {*early, *(pooled[:-1] or pooled)}


def _meets_walls(step_halvings: torch.Tensor, limit: int) -> bool:
    """No halving smooths a jump in the density or an edge of its support, and a try is hundreds of steps."""
    return bool((step_halvings == limit).double().mean(1).median() > _WALL_SHARE)


def step_caution(step_halvings: torch.Tensor) -> torch.Tensor:
    """A factor for the tuned step size, from the transitions along the last axis.

    Where some region needs halved steps, trajectories in it end early and chains stick there. Shorter steps
    reduce that, at no cost in effective draws for each gradient. While the step size is being tuned, even a
    normal target has halvings in up to a tenth of its transitions.
    """
    (low, high), share = _HALVING_SHARES, (step_halvings > 0).double().mean(-1, keepdim=True)
    return 1 - _MOST_CAUTION * ((share - low) / (high - low)).clamp(0, 1)


def _initial_step_size(chains: Chains) -> float:
    """A step size that suits a standard normal."""
    return chains.target.dim**-0.25


WINDOWED = Adaptation(warm_up, working_bytes)
