"""An `Adaptation`: windows of transitions, after each of which all chains are tuned together."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from mixwell_kernels.density.precision import APPROACH_TOLERANCE, SAMPLING_TOLERANCE
from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter, pooled_metric
from mixwell_kernels.mcmc.adaptation.stuck_chains import restart_stuck_chains
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Adaptation
from mixwell_kernels.mcmc.state import new_tuners, tuned_step_sizes
from mixwell_kernels.mcmc.trace import COLUMN, Trace, join_traces

_SHORTEST_WINDOW = 10
_POOLED_DRAWS = 16_384  # enough for any estimate; a window with more is thinned
_POOLED_ELEMENTS = 1 << 26  # bounds their memory where there are very many parameters
_EARLY_DEPTH = 6  # with a poor metric, long trajectories cost much and teach little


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
    return 96 * chains.count * longest * chains.target.dim


def _thinning(chains: Chains, window: Window) -> int:
    pooled = _POOLED_DRAWS
    if chains.state.path == "batched":
        pooled = min(pooled, _POOLED_ELEMENTS // chains.target.dim)
    return max(1, window.length // max(_SHORTEST_WINDOW, pooled // chains.count))


def warm_up(chains: Chains, iterations: int) -> Generator[Trace, None, None]:
    """Adapt the step size, the metric and the precision. Stopping early leaves usable chains."""
    state, windows = chains.state, schedule(iterations, chains.state.informed)
    if windows and state.informed and not state.warmed_up:
        state.step_sizes = torch.full_like(state.step_sizes, _initial_step_size(chains))
    if windows and windows[0].learns == "own" and not state.warmed_up:
        # With these scales, a first step moves each coordinate by about 1, however steep the start.
        _, gradients = chains.density(torch.float64).evaluate(state.positions)
        state.metric = Metric.diagonal(gradients.abs().nan_to_num(1.0).clamp(1, 1e30).rsqrt())
        state.step_sizes = torch.full_like(state.step_sizes, _initial_step_size(chains))
    depth = _EARLY_DEPTH if len(windows) > 2 else None
    for before, window in zip([None, *windows], windows, strict=False):
        if window.learns == "step":
            chains.choose_precision(SAMPLING_TOLERANCE, every_chain=before is not None)
        elif chains.dtype == torch.float64 or not before or before.learns != window.learns:
            chains.choose_precision(APPROACH_TOLERANCE)
        tuners, traces = new_tuners(state.step_sizes), []
        for trace in chains.advance(window.length, _thinning(chains, window), tuners, depth):
            traces.append(trace)
            yield trace
        kept, tuned = join_traces(traces), tuned_step_sizes(tuners)
        assert kept.draws is not None and kept.gradients is not None and kept.statistics is not None
        scatter = Scatter.of(kept.draws.double(), state.metric.unwhiten(kept.gradients.double()))
        settled = before is not None and before.learns == "pooled"
        if window.learns == "own":
            scales = scatter.own_scales()
            unknown = scales.isnan()
            state.metric = Metric.diagonal(torch.where(unknown, state.metric.scales, scales))
            state.step_sizes = torch.where(unknown.all(1), tuned, _initial_step_size(chains))
        elif window.learns == "pooled":
            cost = chains.density(chains.dtype).direction_cost(chains.count, state.sampler.step_cost)
            state.metric = pooled_metric(scatter, state.metric, cost)
            afresh = torch.full_like(tuned, _initial_step_size(chains))
            state.step_sizes = tuned.clamp(min=tuned.median()) if settled else afresh
            # The next window waits for its slowest chain, so no tree may be much deeper than is usual.
            usual_steps = np.quantile(kept.statistics[..., COLUMN["n_steps"]].mean(1).numpy(force=True), 0.9)
            depth = max(_EARLY_DEPTH, math.ceil(math.log2(usual_steps + 1)) + 1)
        else:
            # The median is far less noisy than one chain's figure, but a chain in a tight spot needs its own.
            state.step_sizes, state.warmed_up = torch.minimum(tuned.median(), 2 * tuned), True
        if settled and not state.chosen_start:
            log_densities = kept.statistics[..., COLUMN["lp"]]
            restart_stuck_chains(chains, scatter, log_densities, tuned if window.learns == "step" else None)
    if windows:
        chains.choose_precision(SAMPLING_TOLERANCE, every_chain=True)


def _initial_step_size(chains: Chains) -> float:
    """A step size that suits a standard normal."""
    return chains.target.dim**-0.25


WINDOWED = Adaptation(warm_up, working_bytes)
