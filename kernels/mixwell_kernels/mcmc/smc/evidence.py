"""The evidence and its error, from independent groups."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_TRUSTED_SCATTER = 0.7  # of the groups' log evidences
_LEAST_GAIN = 2.0  # in scatter. A closer choice would favour the estimate whose error is understated.
_MOST_ERRORS_APART = 5.0


class Evidence(NamedTuple):
    log_evidence: float
    log_evidence_error: float


def pooled_evidence(log_evidences: Sequence[float]) -> Evidence:
    """The log of the groups' mean. Two errors are as far as Student's t reaches in 95% of cases."""
    from scipy import special  # slow to import, so not at the server's start

    logs, count = np.array(log_evidences), len(log_evidences)
    ratios = np.exp(logs - logs.max())
    estimate = float(logs.max() + math.log(ratios.mean()))
    if count < 2:
        return Evidence(estimate, math.nan)
    # Where one group outweighs the others, the first of these stays near 1, however far apart they are.
    scatter = max(ratios.std(ddof=1) / ratios.mean(), logs.std(ddof=1))
    widening = special.stdtrit(count - 1, special.ndtr(2)) / 2
    return Evidence(estimate, float(widening * scatter / math.sqrt(count)))


def better_evidences(tempered: list[float], bridged: list[float]) -> list[float]:
    """The bridge's, if they scatter much less and agree with a tempering that can be trusted."""
    if evidence_warnings(tempered) or not np.isfinite(bridged).all():
        return tempered
    first, second = pooled_evidence(tempered), pooled_evidence(bridged)
    error = first.log_evidence_error
    agree = abs(first.log_evidence - second.log_evidence) < _MOST_ERRORS_APART * error
    return bridged if agree and _LEAST_GAIN * second.log_evidence_error < error else tempered


def evidence_warnings(log_evidences: Sequence[float]) -> list[str]:
    if len(log_evidences) < 2:
        return ["One group of particles cannot show its own error. Use several chains, such as 16."]
    if (scatter := float(np.std(log_evidences, ddof=1))) <= _TRUSTED_SCATTER:
        return []
    return [
        f"The groups' log evidences differ by {scatter:.2g} (one standard deviation), so the estimate "
        "is probably too low, by more than its error says, and modes may have the wrong weights. Raise "
        "particles, target_ess or moves in mx.SMC(...)."
    ]
