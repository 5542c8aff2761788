"""How far a fit can be trusted, judged on draws that had no part in it (Yao et al. 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.density.modes.search import finished, weigh_modes
from mixwell_kernels.density.spread import spread_of
from mixwell_kernels.errors import CheckCancelled, never_cancelled
from mixwell_kernels.importance.moments import Estimates
from mixwell_kernels.importance.pareto import trusted_k
from mixwell_kernels.importance.proposal import Proposal
from mixwell_kernels.importance.tally import Tally, Wanted, batch_rows
from mixwell_kernels.vi.drift import DRIFTING_DRAWS, drifted
from mixwell_kernels.vi.fit import Fit
from mixwell_kernels.vi.starts import known_draws

# k-hat's own standard error is about 0.13 with the fewest draws, and 0.06 with the most.
_FEWEST_DRAWS, _MOST_DRAWS = 1 << 12, 1 << 16
_CHECKS = 4  # launches' worth of work, within those bounds
_ELEMENTS = {True: 1 << 28, False: 1 << 23}  # and random numbers, on a GPU and on the CPU
_OWN_SEED = 0x9E3779B97F4A7C15  # so that a sample with the fit's seed is independent of its assessment
_MISSED = 0.25  # standard deviations
_TOO_NARROW, _SUSPICIOUSLY_NARROW = 1.5, 1.4
_MISSED_MASS = 0.01
_NOISE = 4  # standard errors
_DOUBTFUL_K = 0.3  # above it, another seed's k-hat may well be above the limit
_DRIFTED_WIDER = 1.25


@dataclass(frozen=True)
class Assessment:
    elbo: float
    elbo_error: float
    pareto_k: float
    warnings: list[str]


def draw_batches(
    fit: Fit, n: int, seed: int, check_cancelled: CheckCancelled = never_cancelled
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Independent draws from the fit, with the target's log density at them and the fit's own."""
    density = fit.density
    proposal = Proposal(fit.state.approximation.mixture(), density.backend)
    rows = min(batch_rows(density.backend, 16 * fit.target.dim), density.points_between_checks)
    for begin in range(0, n, rows):
        check_cancelled()
        points, log_q = proposal.draw(seed, begin, min(rows, n - begin))
        yield points, density.evaluate(points)[0], log_q


def assess(fit: Fit, check_cancelled: CheckCancelled = never_cancelled) -> Assessment:
    backend = fit.density.backend
    affordable = min(_CHECKS * fit.density.points_between_checks, _ELEMENTS[backend.gpu] // fit.target.dim)
    n = min(max(affordable, _FEWEST_DRAWS), _MOST_DRAWS)
    tally, log_weights, failing = Tally(backend, n, Wanted()), [], None
    for points, log_p, log_q in draw_batches(fit, n, fit.state.seed ^ _OWN_SEED, check_cancelled):
        log_weights.append(log_p - log_q)
        tally.add(points, log_weights[-1].nan_to_num(-math.inf, -math.inf, -math.inf))
        if failing is None and len(failed := (~log_p.isfinite()).nonzero()):
            failing = points[failed[0, 0]]
    ratios = torch.cat(log_weights)
    finite = ratios[ratios.isfinite()]
    weighted = tally.finish() if len(finite) else None
    pareto_k = weighted.pareto_k if weighted else math.inf
    warnings = fit.state.warnings + _status_warnings(fit)
    elbo = float(finite.mean())
    error = float(finite.std()) / n**0.5 if len(finite) > 1 else math.nan
    if not math.isfinite(elbo + error):
        elbo = fit.state.trace[-1]
    if failing is not None:
        warnings.append(
            f"The density is not finite at {n - len(finite):,} of {n:,} draws of the fit, which the "
            f"ELBO leaves out: {fit.target.model.explain(failing)}. Declare each parameter's true support."
        )
    trusted = weighted if weighted and weighted.reliable else None
    if trusted:
        corrections = _correction_warnings(fit, trusted.smoothed, pareto_k)
        doubtful = pareto_k > _DOUBTFUL_K and not corrections and failing is None
        warnings += _drift_warnings(fit, check_cancelled) if doubtful else corrections
    else:
        richer = "family='mixture' or more components" if fit.state.options.dense else "family='fullrank'"
        warnings.append(
            f"k-hat is {pareto_k:.2f}, above {trusted_k(n):.2f}: the fit misses part of the posterior "
            f"and is probably too narrow, so do not trust its spread. Try {richer}, reparameterise the "
            "model, or sample it with init=fit."
        )
    if miss := _missed_mean(fit) or (trusted and _missed_mass(fit, trusted.raw)):
        warnings.append(f"{miss}: it misses a mode. Use family='mixture' with enough components.")
    elif fit.state.status == "converged" and weighted and not any(" modes" in x for x in warnings):
        warnings += _mode_warnings(fit, max(elbo, weighted.raw.log_evidence), check_cancelled)
    return Assessment(elbo, error, pareto_k, warnings)


def _own_draws(fit: Fit, n: int) -> torch.Tensor:
    return Proposal(fit.state.approximation.mixture(), fit.density.backend).draw(fit.state.seed, 0, n)[0]


def _drift_warnings(fit: Fit, check_cancelled: CheckCancelled) -> list[str]:
    before = _own_draws(fit, DRIFTING_DRAWS)
    after = drifted(fit.density, fit.state.approximation, before, fit.state.seed, check_cancelled)
    shifts, ratios = (after - before).mean(0).abs() / before.std(0), after.std(0) / before.std(0)
    errors = _NOISE * (1 + ratios.square()).sqrt() / math.sqrt(DRIFTING_DRAWS)
    excess = torch.maximum(shifts - errors - _MISSED, ratios - errors / 2 - _DRIFTED_WIDER)
    if not excess.max() > 0:
        return []
    worst = int(excess.argmax())
    name = fit.target.model.coordinate_name(worst)
    return [
        f"The fit is too narrow or off centre in {name}: a few steps of HMC from its draws move their mean "
        f"by {shifts[worst]:.2g} standard deviations, and multiply that deviation by {ratios[worst]:.2g}, "
        "unconstrained. Sample the model with init=fit."
    ]


def _mode_warnings(fit: Fit, log_mass: float, check_cancelled: CheckCancelled) -> list[str]:
    known = known_draws(fit.density, fit.state.approximation, fit.state.seed)._replace(log_mass=log_mass)
    search = weigh_modes(fit.density, spread_of(fit.target), known, fit.state.seed, 0)
    if not (missed := finished(search, check_cancelled).missed):
        return []
    return [
        f"A search from starts as wide as the prior found {missed}, which the fit has missed. Use "
        "family='mixture' with enough components, or sample the model with sampler=mx.SMC()."
    ]


def _correction_warnings(fit: Fit, corrected: Estimates, pareto_k: float) -> list[str]:
    """Where the weights can be trusted, they show how far off the fit's own moments are."""
    q = fit.state.approximation
    mean = q.weights @ q.means
    variance = q.weights @ (q.deviations**2 + (q.means - mean) ** 2)
    shifts = np.abs(corrected.mean.numpy() - mean) / np.sqrt(variance)
    ratios = corrected.variance.numpy() / variance
    shifted = shifts - _NOISE * corrected.mean_error.numpy() / np.sqrt(variance) > _MISSED
    widened = ratios - _NOISE * corrected.variance_error.numpy() / variance > _TOO_NARROW**2
    if pareto_k > 0.5:  # the errors do not exist, and the corrected variance is itself too small
        widened |= ratios > _SUSPICIOUSLY_NARROW**2
    if not (off := shifted | widened).any():
        return []
    worst = int(np.argmax(off * (shifts + ratios)))
    name = fit.target.model.coordinate_name(worst)
    return [
        f"Importance weights move the mean of {name} by {shifts[worst]:.2g} of the fit's standard "
        f"deviations, and multiply that deviation by {ratios[worst] ** 0.5:.2g}, unconstrained. Take "
        "moments from importance(target, fit), or sample the model with init=fit."
    ]


def _status_warnings(fit: Fit) -> list[str]:
    state = fit.state
    runaway = fit.target.model.coordinate_name(state.approximation.runaway() or 0)
    reason = {
        "running": "Call resume() on it, or raise max_steps.",
        "not_finite": "The density or its gradient was NaN or infinite at some of its draws, so this is "
        "the last finite fit. Declare each parameter's true support, and check the model for overflow.",
        "unbounded": f"The ELBO keeps rising as {runaway} runs away, so the posterior is probably improper. "
        "Give it a proper prior.",
        "stalled": "No step along the gradient raises the ELBO. The posterior may be improper, or the "
        "density may have jumps or too few digits: check the priors, smooth it, or centre the data.",
        "noisy": f"It still depends on the draws, with {fit.draws:,} of them, the most that it may use. The "
        "gradient may have heavy tails: reparameterise the model.",
    }.get(state.status)
    return [f"The fit has not converged after {state.steps:,} steps. {reason}"] if reason else []


def _missed_mean(fit: Fit) -> str | None:
    """Against a target's exact mean. A mode that the draws never reach leaves no trace in k-hat."""
    if fit.target.moments is None or fit.state.status != "converged":
        return None
    (mean, deviations), q = (moment.numpy() for moment in fit.target.moments), fit.state.approximation
    miss = float(np.abs((q.weights @ q.means - mean) / deviations).max())
    if miss <= _MISSED:
        return None
    return f"The fit's mean is {miss:.2g} standard deviations from the target's exact one"


def _missed_mass(fit: Fit, raw: Estimates) -> str | None:
    """A target whose moments are known is normalised, so the mean weight is the mass that the fit reaches."""
    if fit.target.moments is None or raw.log_evidence + 2 * _NOISE * raw.log_evidence_error > -_MISSED_MASS:
        return None
    return f"The fit's draws never reach about {-math.expm1(raw.log_evidence):.0%} of the target's mass"
