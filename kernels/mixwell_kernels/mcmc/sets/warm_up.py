"""The windows of adaptation/windowed.py, for every data set of a cohort at once."""

import dataclasses

import torch

from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.mcmc.adaptation.funnels import fit_change
from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter, pooled_metrics
from mixwell_kernels.mcmc.adaptation.windowed import EARLY_DEPTH, schedule, step_caution
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sets.cohort import Cohort
from mixwell_kernels.mcmc.state import new_tuners, tuned_step_sizes

_KEPT_BITS = 16


def _coarse(values: torch.Tensor) -> torch.Tensor:
    """Rounded, so that a last bit, which may depend on a set's place among the others, changes nothing."""
    mantissas, exponents = torch.frexp(values)
    return torch.ldexp((mantissas * 2**_KEPT_BITS).round(), (exponents - _KEPT_BITS).double())


def warm_up(cohort: Cohort) -> None:
    template, sampler, windows = cohort.template, cohort.plan.sampler, schedule(cohort.plan.warmup)
    room, chains, dim = cohort.positions.shape
    afresh = torch.full_like(cohort.step_sizes, dim**-0.25)
    if windows and windows[0].learns == "own":
        slopes = cohort.evaluate(cohort.positions, exact=True)[1].flatten(0, 1)
        scales = _coarse(slopes.abs().nan_to_num(1.0).clamp(1, 1e30).rsqrt())
        cohort.metric, cohort.step_sizes = dataclasses.replace(cohort.metric, scales=scales), afresh
    pooled = [number for number, window in enumerate(windows) if window.learns == "pooled"]
    cost = FusedDensity(template.inner, template.backend, template.team, cohort.dtype).direction_cost(
        chains, sampler.step_cost
    )
    for number, window in enumerate(windows):
        metrics_known = sum(earlier < number for earlier in pooled)
        settled = metrics_known or window.learns == "step"
        moves = sampler.with_halvings(sampler.halving_limit if settled else 0)
        if len(windows) > 2:  # a window waits for its slowest chain
            moves = moves.with_depth_at_most(EARLY_DEPTH + 2 * metrics_known)
        tuners = new_tuners(cohort.step_sizes[: cohort.sets].flatten())
        trace = cohort.advance(moves, window.length, tuners)
        assert trace.draws is not None and trace.gradients is not None
        tuned = _coarse(cohort.padded(tuned_step_sizes(tuners)))
        medians = tuned.median(1, keepdim=True).values
        if window.learns == "step":
            cohort.step_sizes, cohort.warmed_up = torch.minimum(medians, 2 * tuned), True
            if sampler.halving_limit:
                assert trace.statistics is not None
                cohort.step_sizes *= step_caution(cohort.padded(trace.statistics[..., -1]).flatten(1))
            continue
        draws = cohort.padded(trace.draws)
        gradients = cohort.metric.unwhiten(cohort.padded(trace.gradients).flatten(0, 1)).view_as(draws)
        scatter, earlier = Scatter.of(draws, gradients), cohort.metric.scales.view(room, chains, dim)
        if window.learns == "own":
            unknown = (scales := scatter.own_scales()).isnan()
            scales = _coarse(earlier.where(unknown, scales)).flatten(0, 1)
            cohort.metric = dataclasses.replace(cohort.metric, scales=scales)
            cohort.step_sizes = tuned.where(unknown.all(2), afresh)
            continue
        keeps_steps = torch.full_like(medians, bool(settled), dtype=torch.bool)
        if template.standardization and number in (pooled[:-1] or pooled):
            changed, scatter = _standardize(cohort, draws, gradients)
            keeps_steps &= ~changed[:, None]
        found = pooled_metrics(scatter, earlier.median(1).values, cost)
        directions = (found.directions * 2**_KEPT_BITS).round() / 2**_KEPT_BITS
        scales = _coarse(found.scales).repeat_interleave(chains, 0)
        cohort.metric = Metric(scales, directions, _coarse(found.stretches + 1) - 1)
        cohort.step_sizes = tuned.maximum(medians).where(keeps_steps, afresh)


def _standardize(
    cohort: Cohort, draws: torch.Tensor, gradients: torch.Tensor
) -> tuple[torch.Tensor, Scatter]:
    standardization = cohort.template.standardization
    assert standardization is not None
    points = cohort.to_user(torch.cat([draws.flatten(1, 2), cohort.positions], 1))[0]
    effects = standardization.effects(points, cohort.interpret)

    def slopes_at(inner: torch.Tensor, tuned: torch.Tensor) -> torch.Tensor:
        return cohort.evaluate(inner, tuned)[1]

    change = fit_change(
        standardization, draws, gradients, cohort.positions, cohort.tuned, points, effects, slopes_at
    )
    cohort.tuned, cohort.positions = change.tuned, change.positions
    return change.changed, change.scatter
