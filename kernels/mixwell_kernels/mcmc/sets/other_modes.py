"""Searches every data set of a cohort for modes that its chains have missed.

All sets climb at once. Only those in which a climb ends at another peak are weighed, each by itself.
"""

import numpy as np
import torch

from mixwell_kernels.density.modes.climb import climb_sets, is_same_peak
from mixwell_kernels.density.modes.search import (
    KNOWN_DRAWS,
    Findings,
    Known,
    finished,
    hopeless_height,
    weigh_modes,
)
from mixwell_kernels.density.modes.starts import wide_starts
from mixwell_kernels.density.spread import Array, Spread
from mixwell_kernels.mcmc.sets.cohort import Cohort
from mixwell_kernels.mcmc.trace import COLUMN, Trace

_STARTS, _TRIALS = 24, 60  # for each set, and for each start
_FEWEST_DRAWS = 40
_HIGHER = 1.0  # nats above the peak of the chains' own mode


def search_for_modes(cohort: Cohort, trace: Trace) -> list[Findings]:
    """From the kept draws, while they are in the inner coordinates."""
    plan, spread, sets, dim = cohort.plan, cohort.template.spread, cohort.sets, cohort.template.target.dim
    assert trace.draws is not None and trace.statistics is not None
    if not (
        plan.sampler.searches_for_modes and cohort.warmed_up and plan.chains * plan.draws >= _FEWEST_DRAWS
    ):
        return [Findings(0)] * sets
    every = -(-plan.chains * plan.draws // KNOWN_DRAWS)
    draws, heights = (
        x[:, ::every].unflatten(0, (sets, plan.chains)).transpose(1, 2).flatten(1, 2)
        for x in (trace.draws, trace.statistics[..., COLUMN["lp"]])
    )
    widths = (draws.amax(1) - draws.amin(1)).double().clamp(min=1e-30) / 6  # unlike a sum, it has no order
    last, scales, usual = (
        x.numpy(force=True) for x in (draws[:, -1].double(), widths, heights.median(1).values)
    )
    starts = _starts(spread, last, scales, plan.seed)
    search = climb_sets(cohort.exact_density(), starts, last, scales, _TRIALS * starts[..., 0].size)
    ends = finished(search, cohort.check_cancelled)
    with np.errstate(all="ignore"):  # the first climb began at a draw
        is_apart = ends.reached & ~is_same_peak(ends.points, ends.points[:, :1], scales[:, None])
        is_other = (is_apart | (ends.heights > ends.heights[:, :1] + _HIGHER)) & (
            ends.heights > hopeless_height(usual, dim)[:, None]
        )
    findings = [Findings(1)] * sets
    for at in np.flatnonzero(is_other.any(1)).tolist():
        known = Known(
            draws[at].to(torch.float64).numpy(force=True), heights[at].numpy(force=True), scales[at]
        )
        findings[at] = finished(
            weigh_modes(cohort.exact_density(at), spread, known, plan.seed, 0), cohort.check_cancelled
        )
    return findings


def _starts(spread: Spread, points: Array, scales: Array, seed: int) -> Array:
    """For the same random numbers, a start is linear in the known point and in the scales."""
    zeros, ones = np.zeros(points.shape[1]), np.ones(points.shape[1])
    base, by_point, by_scale = (
        wide_starts(spread, point[None], scale, _STARTS, np.random.default_rng(seed))
        for point, scale in [(zeros, zeros), (ones, zeros), (zeros, ones)]
    )
    return base + (by_point - base) * points[:, None] + (by_scale - base) * scales[:, None]
