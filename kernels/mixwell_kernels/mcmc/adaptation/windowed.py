"""Warm-up: a schedule of windows, and what the chains do when they meet at the end of each."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.choice import direction_cost
from mixwell_kernels.density.fused.teams import sampler_instructions
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric, Scatter, pooled_metric
from mixwell_kernels.mcmc.precision import APPROACH_TOLERANCE, SAMPLING_TOLERANCE
from mixwell_kernels.mcmc.trace import Trace

_SHORTEST_WINDOW = 10
_POOLED_DRAWS = 16_384  # enough for any estimate; a window with more is thinned
_POOLED_ELEMENTS = 1 << 26  # bounds their memory where there are very many parameters
_EARLY_DEPTH = 6  # with a poor metric, long trajectories cost much and teach little
_TIGHT_STEP = 0.25  # of the median step size; a chain that needs less would hold all the others up
_FEW_CHAINS = 0.03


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


def window_bytes(chains: Chains, iterations: int) -> int:
    """Memory that a warm-up needs: a window's draws and gradients, with float64 working copies."""
    windows = schedule(iterations, chains.state.informed)
    longest = max((window.length // _thinning(chains, window) for window in windows), default=0)
    return 96 * chains.count * longest * chains.density.dim


def _thinning(chains: Chains, window: Window) -> int:
    pooled = _POOLED_DRAWS
    if chains.state.path == "batched":
        pooled = min(pooled, _POOLED_ELEMENTS // chains.density.dim)
    return max(1, window.length // max(_SHORTEST_WINDOW, pooled // chains.count))


def warm_up(chains: Chains, iterations: int) -> Generator[Trace, None, None]:
    """Adapt the step size, the metric and the precision. Stopping early leaves usable chains."""
    state, windows = chains.state, schedule(iterations, chains.state.informed)
    if windows and state.informed and not state.warmed_up:
        state.step_sizes = torch.full_like(state.step_sizes, _fresh_step(chains))
    if windows and windows[0].learns == "own" and not state.warmed_up:
        # With these scales, a first step moves each coordinate by about 1, however steep the start.
        _, gradients = chains.compiled(torch.float64).evaluate(state.positions)
        state.metric = Metric.diagonal(gradients.abs().nan_to_num(1.0).clamp(1, 1e30).rsqrt())
        state.step_sizes = torch.full_like(state.step_sizes, _fresh_step(chains))
    depth = _EARLY_DEPTH if len(windows) > 2 else state.sampler.length
    for before, window in zip([None, *windows], windows, strict=False):
        if window.learns == "step":
            chains.choose_precision(SAMPLING_TOLERANCE, every_chain=before is not None)
        elif chains.dtype == torch.float64 or not before or before.learns != window.learns:
            chains.choose_precision(APPROACH_TOLERANCE)
        log_steps = state.step_sizes.log().float()
        zeros = torch.zeros_like(log_steps)
        tuning = torch.stack([log_steps, log_steps, zeros, log_steps, zeros], 1)  # of StepSizeTuner
        traces = []
        for trace in chains.advance(
            window.length, _thinning(chains, window), tuning, depth if state.sampler.nuts else None
        ):
            traces.append(trace)
            yield trace
        draws, gradients, statistics = (
            torch.cat([getattr(trace, part) for trace in traces if trace.draws is not None], 1).double()
            for part in ("draws", "gradients", "statistics")
        )
        scatter, tuned = Scatter.of(draws, state.metric.unwhiten(gradients)), tuning[:, 1].double().exp()
        settled = before is not None and before.learns == "pooled"
        if window.learns == "own":
            scales = scatter.own_scales()
            unknown = scales.isnan()
            state.metric = Metric.diagonal(torch.where(unknown, state.metric.scales, scales))
            state.step_sizes = torch.where(unknown.all(1), tuned, _fresh_step(chains))
        elif window.learns == "pooled":
            state.metric = pooled_metric(scatter, state.metric, _direction_cost(chains))
            state.step_sizes = (
                tuned.clamp(min=tuned.median()) if settled else torch.full_like(tuned, _fresh_step(chains))
            )
            # The next window waits for its slowest chain, so no tree may be much deeper than is usual.
            usual_steps = np.quantile(statistics[..., 4].mean(1).numpy(force=True), 0.9)
            depth = max(_EARLY_DEPTH, math.ceil(math.log2(usual_steps + 1)) + 1)
        else:
            # The median is far less noisy than one chain's figure, but a chain in a tight spot needs its own.
            state.step_sizes, state.warmed_up = torch.minimum(tuned.median(), 2 * tuned), True
        if settled and not state.chosen_start:
            _restart_stragglers(
                chains, scatter, statistics[..., 0], tuned if window.learns == "step" else None
            )
    if windows:
        chains.choose_precision(SAMPLING_TOLERANCE, every_chain=True)


def _fresh_step(chains: Chains) -> float:
    """A step size that suits a standard normal."""
    return chains.density.dim**-0.25


def _direction_cost(chains: Chains) -> float:
    density, team = chains.density, chains.state.team
    if isinstance(compiled := chains.compiled(chains.dtype), BatchedDensity):
        return direction_cost(compiled.split, chains.count, chains.backend, compiled.code)
    direction = 2 * (4 * -(-density.dim // team) + 2 * min(team.bit_length() - 1, 5) + 20 * (team > 32))
    step = density.instructions(team) + sampler_instructions(density.dim, team, chains.state.sampler.nuts)
    return direction / step


def _restart_stragglers(
    chains: Chains, scatter: Scatter, log_densities: torch.Tensor, final_steps: torch.Tensor | None
) -> None:
    """Move chains that are stuck to where others are, and say so.

    Mass is density times volume, so a wide, low mode that matters keeps its chains, and so does a
    narrow one that many chains found or that outweighs the rest.
    """
    state = chains.state
    scales = scatter.own_scales()
    # Correlations hide the volume. It lies between the products of the conditional and of the
    # marginal standard deviations, and a chain is lost only if it is so by the kinder of the two.
    widths = torch.stack([scatter.gradient_variances.rsqrt(), scatter.draw_variances.sqrt()])
    widths = torch.stack([scales.minimum(widths[0]), scales, scales.maximum(widths[1])])
    log_volumes = torch.where(widths.isnan(), state.metric.scales, widths).log().sum(2)
    heights = log_densities[:, log_densities.shape[1] // 2 :].mean(1)
    if chains.dtype == torch.float32:
        heights = heights - chains.chain_errors()
    least, likely, most = (heights + log_volumes).numpy(force=True)
    noise = math.sqrt(chains.density.dim)
    lost = most < np.quantile(least, 0.75, method="higher") - 25 - 5 * noise
    excess = likely - np.quantile(likely, 0.75, method="higher")
    tight = np.zeros_like(lost)
    if final_steps is not None:
        steps = final_steps.numpy(force=True)
        tight = (steps < _TIGHT_STEP * np.median(steps)) & (excess < 3 + 3 * noise) & ~lost
        tight &= tight.mean() <= _FEW_CHAINS
    stuck, donors = np.flatnonzero(lost | tight), np.flatnonzero(~(lost | tight))
    if len(stuck):
        chosen = donors[np.arange(len(stuck)) % len(donors)]
        for tensor in state.positions, state.step_sizes:
            tensor[stuck] = tensor[chosen]
    for moved, place in (
        (lost, "in another mode or on a plateau, whose mass it estimated to be negligible"),
        (tight, "in a funnel or a mode too narrow for the others' step size, which the draws may miss"),
    ):
        if moved.any():
            state.warnings.append(
                f"Warm-up restarted {moved.sum()} of {chains.count} chains that were stuck {place}. "
                "Pass init to leave chains where they are."
            )
