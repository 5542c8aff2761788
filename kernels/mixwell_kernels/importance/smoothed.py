"""Pareto-smoothed importance sampling: between two mixtures, for a model, or from log weights."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from mixwell_kernels.checks import check_finite, check_tensor
from mixwell_kernels.density.base import Density
from mixwell_kernels.errors import CheckCancelled, InputError, never_cancelled
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.importance import estimate
from mixwell_kernels.importance.estimate import FusedProblem, ImportanceEstimate, ess_warnings
from mixwell_kernels.importance.moments import Estimates
from mixwell_kernels.importance.pareto import trusted_k
from mixwell_kernels.importance.proposal import Proposal, SampleCheck
from mixwell_kernels.importance.tally import SmoothedEstimate, Tally, UnusableWeightsError, Wanted, batch_rows
from mixwell_kernels.runtime import backend_for, precision_name

_ESTIMATES_ONLY = Wanted()
_FINITE_VARIANCE = 0.5  # the k-hat below which the delta method's errors exist
_LEAST_ERROR = 1e-7  # nats; the variance of nearly equal weights has only half of float64's digits


def weigh_mixture(
    target: Mixture,
    proposal: Mixture,
    samples: torch.Tensor | None = None,
    n: int | None = None,
    *,
    wanted: Wanted = _ESTIMATES_ONLY,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    check_cancelled: CheckCancelled = never_cancelled,
) -> SmoothedEstimate:
    """Like `importance`, from the same draws, with everything else that the weights can tell."""
    problem = FusedProblem(target, proposal, samples, n, wanted.seed, device, dtype)
    backend, n, given = problem.backend, problem.n, problem.samples
    weigh = backend.kernel(problem.plan.layout.program, "weigh")
    # Samples that are given take no room in a batch, which can then be longer.
    row_bytes = target.dim * problem.dtype.itemsize
    rows = batch_rows(backend, row_bytes) if given is None else 4 * batch_rows(backend, 0)
    rows = min(n, rows, problem.divide(n)[1])
    log_weights = torch.empty(rows, dtype=torch.float64, device=backend.device)
    offsets = log_weights.new_empty(rows, target.dim, dtype=problem.dtype) if given is None else None
    tally, blocks = Tally(backend, n, wanted), problem.divide(rows)[0]
    try:
        for begin in range(0, n, rows):
            check_cancelled()
            end = min(n, begin + rows)
            problem.launch(weigh, blocks, begin, end, log_weights=log_weights, offsets=offsets)
            values = given[begin:end] if given is not None else offsets[: end - begin]  # type: ignore[index]
            tally.add(values, log_weights[: end - begin])
        result = tally.finish()
    except UnusableWeightsError:
        raise problem.overflow() from None
    origin = problem.target.centre[: target.dim].double() * (given is None)

    def moved(estimates: Estimates) -> Estimates:
        mean, log_evidence = estimates.mean + origin.cpu(), estimates.log_evidence + problem.log_constant
        return replace(estimates, mean=mean, log_evidence=log_evidence)

    raw, resampled = moved(result.raw), None if result.resampled is None else result.resampled + origin
    checked = ImportanceEstimate(raw.mean, raw.ess, raw.log_evidence, n, problem.precision, None, target)
    warnings = checked.warnings + _tail_warnings(result)
    result = replace(result, raw=raw, smoothed=moved(result.smoothed), resampled=resampled, warnings=warnings)
    return _allow_for_rounding(result, problem.dtype, target.dim)


def weigh_model(
    density: Density,
    proposal: Mixture,
    samples: torch.Tensor | None = None,
    n: int | None = None,
    *,
    variables: Sequence[str] = (),
    wanted: Wanted = _ESTIMATES_ONLY,
    check_cancelled: CheckCancelled = never_cancelled,
) -> SmoothedEstimate:
    """The proposal is over unconstrained coordinates. The estimates' columns are those, then `variables`."""
    target, backend = density.target, density.backend
    estimate.check_same_dimension(target.dim, proposal.dim)
    n = estimate.resolve_source(target.dim, samples, n, wanted.seed, backend.device)[0]
    sizes = [target.model.variables[name].size for name in variables]
    rows = min(batch_rows(backend, 16 * (target.dim + sum(sizes))), density.points_between_checks)
    source, tally = Proposal(proposal, backend), Tally(backend, n, wanted)
    undefined = torch.zeros((), dtype=torch.int64, device=backend.device)
    check = SampleCheck(proposal, backend)
    try:
        for begin in range(0, n, rows):
            check_cancelled()
            if samples is None:
                points, log_q = source.draw(wanted.seed, begin, min(rows, n - begin))
            else:
                points = samples[begin : begin + rows].double().contiguous()
                log_q = source.log_density(points)
                check.add(points, log_q)
            log_p = density.evaluate(points)[0]
            if variables:
                outputs = (output.reshape(len(points), -1) for output in target.outputs(variables, points))
                points = torch.cat([points, *outputs], 1)
            undefined += log_p.isnan().sum()
            tally.add(points, log_p.nan_to_num_(-math.inf, math.inf, -math.inf) - log_q)
        result = tally.finish()
    except UnusableWeightsError as error:
        where = points[(~log_p.isfinite()).byte().argmax(), : target.dim]
        cause = "the samples are too far from it" if log_p.isfinite().all() else target.model.explain(where)
        raise UnusableWeightsError(
            f"{error}: {cause}. Use a proposal that covers the target, in unconstrained coordinates"
        ) from None
    warnings = check.warnings(source) + ess_warnings(result.raw.ess, n) + _tail_warnings(result)
    if count := int(undefined):
        warnings.append(f"the target's log density is NaN at {count:,} of {n:,} samples, which got no weight")
    for name, variances in zip(variables, result.raw.variance[target.dim :].split(sizes), strict=True):
        if not variances.isfinite().all():
            warnings.append(f"{name} is NaN or overflows at some samples, so its estimates are not finite")
    return _allow_for_rounding(replace(result, warnings=warnings), density.dtype, target.dim)


def psis(
    log_weights: torch.Tensor,
    samples: torch.Tensor | None = None,
    *,
    resample: int = 0,
    seed: int = 0,
    pause: CheckCancelled = never_cancelled,
) -> SmoothedEstimate:
    """Smooth `log_weights` (n,), and estimate the moments of `samples` (n, dim) if they are given.

    `resample` rows are drawn with replacement by the smoothed weights. `pause` may raise to stop a long call.
    """
    check_tensor("log_weights", log_weights, "n")
    check_finite("log_weights", log_weights.clamp(min=0))
    n, backend = len(log_weights), backend_for(log_weights.device)
    values = log_weights.new_zeros(n, 1) if samples is None else samples
    check_tensor("samples", values, n, "dim")
    check_finite("samples", values)
    if values.device != log_weights.device:
        raise InputError(f"samples is on {values.device}; move it to {log_weights.device}, like log_weights")
    tally, rows = Tally(backend, n, Wanted(resample, True, seed)), batch_rows(backend, values[0].nbytes)
    for part, weights in zip(values.detach().split(rows), log_weights.detach().split(rows), strict=True):
        pause()
        tally.add(part.contiguous(), weights.double())
    try:
        result = tally.finish()
    except UnusableWeightsError:
        raise InputError("log_weights are all -inf; at least one sample must have some weight") from None
    return replace(result, warnings=ess_warnings(result.raw.ess, n) + _tail_warnings(result))


def _allow_for_rounding(result: SmoothedEstimate, dtype: torch.dtype, dim: int) -> SmoothedEstimate:
    """An exact proposal leaves no sampling error, but the log densities are still rounded to `dtype`."""
    widened = []
    for estimates in result.raw, result.smoothed:
        least = _LEAST_ERROR + 4 * torch.finfo(dtype).eps * (abs(estimates.log_evidence) + dim)
        widened.append(replace(estimates, log_evidence_error=max(estimates.log_evidence_error, least)))
    return replace(result, raw=widened[0], smoothed=widened[1], precision=precision_name(dtype))


def _tail_warnings(result: SmoothedEstimate) -> list[str]:
    if result.reliable:
        # Nearly even weights can have such a shape too, in a tail too light to matter.
        if result.pareto_k <= _FINITE_VARIANCE or result.raw.ess > result.n / 2:
            return []
        return [
            f"the standard errors may be several times too small: the weights are uneven, and their tail "
            f"(shape {result.pareto_k:.2f}, above {_FINITE_VARIANCE}) has no variance. Use a wider proposal"
        ]
    if math.isinf(result.pareto_k):
        return ["k-hat is infinite: too few samples carry weight to fit the weights' tail. Use more samples"]
    return [
        f"k-hat is {result.pareto_k:.2f}, above {trusted_k(result.n):.2f}: a few weights dominate, so "
        "neither the estimates nor their errors can be trusted. Use a wider proposal, or a closer one"
    ]
