"""How far a fit can be trusted, judged on draws that had no part in it (Yao et al. 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.importance.pareto import trusted_k
from mixwell_kernels.importance.proposal import Proposal
from mixwell_kernels.importance.smoothed import Pause, no_pause, psis, rows_between_pauses
from mixwell_kernels.importance.tally import batch_rows
from mixwell_kernels.vi.fit import Fit

# k-hat's own standard error is about 0.13 with the fewest draws, and 0.06 with the most.
_FEWEST_DRAWS, _MOST_DRAWS = 1 << 12, 1 << 16
_PAUSES = 4  # launches' worth of work, within those bounds
_OWN_SEED = 0x9E3779B97F4A7C15  # so that a sample with the fit's seed is independent of its assessment
_MISSED = 0.25  # standard deviations


@dataclass(frozen=True)
class Assessment:
    elbo: float
    elbo_error: float
    pareto_k: float
    warnings: list[str]


def draw_batches(
    fit: Fit, n: int, seed: int, pause: Pause = no_pause
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Independent draws from the fit, with the target's log density at them and the fit's own."""
    compiled = fit.compiled
    proposal = Proposal(fit.state.approximation.mixture(), compiled.backend)
    rows = min(batch_rows(compiled.backend, 16 * fit.density.dim), rows_between_pauses(compiled))
    for begin in range(0, n, rows):
        pause()
        points, log_q = proposal.draw(seed, begin, min(rows, n - begin))
        yield points, compiled.evaluate(points)[0], log_q


def assess(fit: Fit, pause: Pause = no_pause) -> Assessment:
    n = min(max(_PAUSES * rows_between_pauses(fit.compiled), _FEWEST_DRAWS), _MOST_DRAWS)
    batches = draw_batches(fit, n, fit.state.seed ^ _OWN_SEED, pause)
    log_weights, failing = [], None
    for points, log_p, log_q in batches:
        log_weights.append(log_p - log_q)
        if failing is None and len(failed := (~log_p.isfinite()).nonzero()):
            failing = points[failed[0, 0]]
    ratios = torch.cat(log_weights)
    finite = ratios[ratios.isfinite()]
    pareto_k = psis(ratios.nan_to_num(-math.inf, -math.inf, -math.inf)).pareto_k if len(finite) else math.inf
    warnings = fit.state.warnings + _status_warnings(fit)
    elbo, error = (
        (float(finite.mean()), float(finite.std()) / n**0.5) if len(finite) > 1 else (math.nan, math.nan)
    )
    if not math.isfinite(elbo + error):
        elbo = fit.state.trace[-1]
    if failing is not None:
        warnings.append(
            f"The density is not finite at {n - len(finite):,} of {n:,} draws of the fit, which the "
            f"ELBO leaves out: {fit.density.model.explain(failing)}. Declare each parameter's true support."
        )
    if not pareto_k <= trusted_k(n):
        warnings.append(
            f"k-hat is {pareto_k:.2f}, above {trusted_k(n):.2f}: the fit misses part of the posterior "
            f"and is probably too narrow, so do not trust its spread. {_remedy(fit)}"
        )
    return Assessment(elbo, error, pareto_k, warnings + _moment_warnings(fit))


def _remedy(fit: Fit) -> str:
    richer = "family='mixture' or more components" if fit.state.options.dense else "family='fullrank'"
    return f"Try {richer}, reparameterise the model, or sample it with init=fit."


def _status_warnings(fit: Fit) -> list[str]:
    state = fit.state
    runaway = fit.density.model.coordinate_name(state.approximation.runaway() or 0)
    reason = {
        "running": "Call resume() on it, or raise max_steps.",
        "not_finite": "The density or its gradient was NaN or infinite at some of its draws, so this is "
        "the last finite fit. Declare each parameter's true support, and check the model for overflow.",
        "unbounded": f"The ELBO keeps rising as {runaway} runs away, so the posterior is probably improper. "
        "Give it a proper prior.",
        "stalled": "No step along the gradient raises the ELBO. The density may have jumps, or too few "
        "digits for parameters of this scale: smooth it, or centre the data.",
        "noisy": f"It still depends on the draws, with {fit.draws:,} of them, the most that it may use. The "
        "gradient may have heavy tails: reparameterise the model.",
    }.get(state.status)
    return [f"The fit has not converged after {state.steps:,} steps. {reason}"] if reason else []


def _moment_warnings(fit: Fit) -> list[str]:
    """Against a target's exact mean. A mode that the draws never reach leaves no trace in k-hat."""
    if fit.density.moments is None or fit.state.status != "converged":
        return []
    (mean, deviations), q = (moment.numpy() for moment in fit.density.moments), fit.state.approximation
    miss = float(np.abs((q.weights @ q.means - mean) / deviations).max())
    if miss <= _MISSED:
        return []
    return [
        f"The fit's mean is {miss:.2g} standard deviations from the target's exact one: it misses a mode. "
        "Use family='mixture' with enough components."
    ]
