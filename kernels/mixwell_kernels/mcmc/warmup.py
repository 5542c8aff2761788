"""Warm-up: a schedule of windows, and what the chains do when they meet at the end of each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric, Scatter, pooled_metric
from mixwell_kernels.mcmc.precision import APPROACH_TOLERANCE, SAMPLING_TOLERANCE
from mixwell_kernels.mcmc.teams import sampler_instructions
from mixwell_kernels.mcmc.trace import Trace

_SHORTEST_WINDOW = 10
_POOLED_DRAWS = 16_384  # enough for any estimate; a window with more is thinned
_EARLY_DEPTH = 6  # with a poor metric, long trajectories cost much and teach little


@dataclass(frozen=True)
class Window:
    """In an "own" window each chain learns its own scales, since the chains may be far apart."""

    length: int
    learns: Literal["own", "pooled", "step"]
    max_depth: int | None = None


def schedule(iterations: int) -> list[Window]:
    """A fifth to reach the posterior, doubling windows for the metric, and a tenth for the step size."""
    if iterations < 2 * _SHORTEST_WINDOW:
        return [Window(iterations, "step")] if iterations else []
    last = max(_SHORTEST_WINDOW, iterations // 10)
    early = iterations // 5 if iterations >= 5 * _SHORTEST_WINDOW else 0
    own = [Window(length, "own", _EARLY_DEPTH) for length in _growing(early, _SHORTEST_WINDOW, 1.3)]
    lengths = _growing(iterations - early - last, max(_SHORTEST_WINDOW, iterations // 20), 2.0)
    pooled = [Window(length, "pooled", _EARLY_DEPTH + 1 + index) for index, length in enumerate(lengths[:-1])]
    return [*own, *pooled, Window(lengths[-1], "pooled"), Window(last, "step")]


def _growing(total: int, first: int, ratio: float) -> list[int]:
    lengths: list[int] = []
    while total:
        length = round(first * ratio ** len(lengths))
        lengths.append(length if total >= length * (1 + ratio) else total)
        total -= lengths[-1]
    return lengths


def window_bytes(chains: Chains, iterations: int) -> int:
    """Memory that a warm-up needs: a window's draws and gradients, with float64 working copies."""
    longest = max((window.length // _thinning(chains, window) for window in schedule(iterations)), default=0)
    return 96 * chains.count * longest * chains.density.dim


def _thinning(chains: Chains, window: Window) -> int:
    return max(1, window.length // max(_SHORTEST_WINDOW, _POOLED_DRAWS // chains.count))


def warm_up(chains: Chains, iterations: int) -> Iterator[Trace]:
    """Adapt the step size, the metric and the precision. Stopping early leaves usable chains."""
    state, windows = chains.state, schedule(iterations)
    fresh_step = chains.density.dim**-0.25  # suits a standard normal
    if windows and windows[0].learns == "own" and not state.warmed_up:
        # With these scales, a first step moves each coordinate by about 1, however steep the start.
        _, gradients = chains.compiled(torch.float64).evaluate(state.positions)
        state.metric = Metric.diagonal(gradients.abs().nan_to_num(1.0).clamp(1, 1e30).rsqrt())
        state.step_sizes = torch.full_like(state.step_sizes, fresh_step)
    moved = 0
    for index, window in enumerate(windows):
        chains.choose_precision(SAMPLING_TOLERANCE if window.learns == "step" else APPROACH_TOLERANCE)
        tuning = torch.zeros(chains.count, 5, dtype=torch.float32, device=chains.backend.device)
        tuning[:, [0, 1, 3]] = state.step_sizes.log().float()[:, None]  # StepSizeTuner in step_size.cuh
        thin = 0 if window.learns == "step" else _thinning(chains, window)
        depth = window.max_depth if state.sampler.nuts else None
        traces = []
        for trace in chains.advance(window.length, thin, tuning, depth):
            traces.append(trace)
            yield trace
        tuned = tuning[:, 1].double().exp()
        if window.learns == "step":
            # The median is far less noisy than one chain's figure, but a chain in a tight spot needs its own.
            state.step_sizes = torch.minimum(tuned.median(), 2 * tuned)
            state.warmed_up = True
            chains.choose_precision(SAMPLING_TOLERANCE)
            continue
        draws, gradients, statistics = (
            torch.cat([getattr(trace, part) for trace in traces if trace.draws is not None], 1).double()
            for part in ("draws", "gradients", "statistics")
        )
        scatter = Scatter.of(draws, state.metric.unwhiten(gradients))
        if window.learns == "own":
            scales = scatter.own_scales()
            state.metric = Metric.diagonal(torch.where(scales.isnan(), state.metric.scales, scales))
            state.step_sizes = torch.where(scales.isnan().all(1), tuned, fresh_step)
            continue
        was_pooled = state.metric.scales.ndim == 1 and index > 0
        state.metric = pooled_metric(scatter, state.metric, _direction_cost(chains))
        state.step_sizes = (
            torch.maximum(tuned, tuned.median()) if was_pooled else torch.full_like(tuned, fresh_step)
        )
        if was_pooled and not state.chosen_start:
            moved += _move_stragglers(chains, scatter, statistics[..., 0])
    if moved:
        state.warnings.append(
            f"Warm-up restarted {moved} of {chains.count} chains that were stuck where the posterior has "
            "negligible mass, such as a minor local mode. Pass init to keep chains where they start."
        )


def _direction_cost(chains: Chains) -> float:
    density, team = chains.density, chains.state.team
    direction = 2 * (4 * -(-density.dim // team) + 2 * min(team.bit_length() - 1, 5) + 20 * (team > 32))
    step = density.instructions(team) + sampler_instructions(density.dim, team, chains.state.sampler.nuts)
    return direction / step


def _move_stragglers(chains: Chains, scatter: Scatter, log_densities: torch.Tensor) -> int:
    """Restart, from the others, chains around which there is next to no mass. Returns how many.

    Mass is density times volume, so a wide, low mode that matters keeps its chains.
    """
    volumes = scatter.own_scales().log()
    volumes = torch.where(volumes.isnan(), chains.state.metric.scales.log(), volumes)
    log_masses = log_densities[:, log_densities.shape[1] // 2 :].mean(1) + volumes.sum(1)
    reference = log_masses.kthvalue(math.ceil(0.75 * chains.count)).values
    lost = log_masses < reference - 25 - 5 * math.sqrt(chains.density.dim)
    stragglers, donors = lost.nonzero()[:, 0], (~lost).nonzero()[:, 0]
    positions = chains.state.positions
    positions[stragglers] = positions[donors[torch.arange(len(stragglers), device=lost.device) % len(donors)]]
    return len(stragglers)
