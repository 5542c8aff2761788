"""Plain-language warnings about a set of draws."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from mixwell_kernels.compiler import Model, element_name
from mixwell_kernels.mcmc.diagnostics import COLUMNS, MIN_DRAWS, RunningMoments, energy_fraction

MIN_EFFECTIVE_SIZE = 400
MIN_ENERGY_FRACTION = 0.3
_ROUNDING = 1e-14
_NAMED = 5
_FAR_APART = 1.1  # an R-hat that slow mixing alone seldom gives
_DISAGREEMENT = "the chains disagree, so do not trust these draws. Warm up and sample for longer"
_CAUSES = (
    "; if it stays high, they may sit in different modes, which sampler=mx.SMC() weighs properly, or the "
    "posterior may be improper: flat in some direction, for want of a prior."
)
_GROUP_DISAGREEMENT = (
    "the groups of particles disagree, so do not trust these draws. Raise particles, target_ess or moves in "
    "mx.SMC(...)."
)


def r_hat_limit(draws: int) -> float:
    """Short chains have a larger R-hat even when they are stationary: about 1.05 at 100 draws."""
    return min(max(1 + 15 / draws, 1.01), 1.1)


def sampler_warnings(transitions: int, divergences: int, max_depth_hits: int, max_depth: int) -> list[str]:
    warnings = []
    if divergences:
        warnings.append(
            f"{divergences:,} of {transitions:,} transitions ({100 * divergences / transitions:.3g}%) "
            "diverged, so the draws may miss a narrow part of the posterior. Raise target_accept, or "
            "reparameterise (for a hierarchical model, use the non-centred form)."
        )
    if max_depth_hits > 0.01 * transitions:
        warnings.append(
            f"{max_depth_hits / transitions:.0%} of transitions stopped at max_depth={max_depth}. That is "
            "slow, not wrong: warm up for longer, raise max_depth, or look for parameters that the data do "
            "not pin down."
        )
    return warnings


def solver_warnings(failed_solves: int) -> list[str]:
    if not failed_solves:
        return []
    return [
        f"{failed_solves:,} solves of a differential equation failed or passed their step limit. The density "
        "was taken as zero there, so the draws may miss a part of the posterior. Raise the solver's step "
        "limit, choose a stiff method, or keep the priors from values at which the solution blows up."
    ]


def chain_warnings(log_densities: torch.Tensor, energies: torch.Tensor) -> list[str]:
    """From statistics shaped (chains, n)."""
    chains, draws = energies.shape
    if draws < 20:
        return []
    warnings = []
    if stuck := int((log_densities == log_densities[:, :1]).all(1).sum()):
        warnings.append(
            f"{stuck} of {chains} chains never moved, or the density is flat where they are. Run a warm-up, "
            "or use a smaller step size."
        )
    # Among many chains a few fall below by chance.
    low = int((energy_fraction(energies) < MIN_ENERGY_FRACTION).sum())
    if low > 0.2 * chains:
        warnings.append(
            f"E-BFMI is below {MIN_ENERGY_FRACTION} in {low} of {chains} chains: they move between energy "
            "levels slowly and may miss heavy tails. Reparameterise the model."
        )
    return warnings


def trial_points(dim: int) -> torch.Tensor:
    """A few positions, with a leading axis of one data set, for `varying_rows`."""
    return torch.randn(1, 4, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def varying_rows(model: Model, names: Sequence[str], variables: Sequence[torch.Tensor]) -> torch.Tensor:
    """From their values at `trial_points`. False for elements that may be constant in good draws: those that
    no position changes, like the zeros of a Cholesky factor, and discrete latents, which the data can
    settle."""
    pairs = zip(names, variables, strict=True)
    variables = [torch.zeros_like(x) if name in model.drawn else x for name, x in pairs]
    values = torch.cat([x.reshape(*x.shape[:2], x.shape[2:].numel()) for x in variables], 2)
    # The ones on a correlation matrix's diagonal differ by rounding.
    return ~values.isclose(values[:, :1], rtol=_ROUNDING, atol=0).all(1)


def row_names(shapes: Mapping[str, Sequence[int]]) -> Callable[[int], str]:
    """Names a row of the summary of these variables."""
    names, starts = list(shapes), [0, *itertools.accumulate(map(math.prod, shapes.values()))]

    def name(row: int) -> str:
        place = bisect.bisect_right(starts, row) - 1
        return element_name(names[place], tuple(shapes[names[place]]), row - starts[place])

    return name


def summary_warnings(
    table: torch.Tensor,
    varies: torch.Tensor,
    name: Callable[[int], str],
    draws: int,
    particles: bool = False,
    modes: int = 0,
) -> list[str]:
    """`varies` marks the rows of the summary that are not fixed by the model's own structure.

    `modes` is how many a search found, or 0.
    """
    if draws < MIN_DRAWS:
        return [f"{draws} draws in each chain are too few to judge convergence; take more."]
    column = dict(zip(COLUMNS, table.T, strict=True))
    r_hat, size = column["r_hat"], torch.fmin(column["ess_bulk"], column["ess_tail"])

    def listed(rows: torch.Tensor, badness: torch.Tensor) -> str:
        worst = sorted(rows.nonzero()[:, 0].tolist(), key=lambda row: -float(badness[row]))
        more = f" and {len(worst) - _NAMED:,} more" if len(worst) > _NAMED else ""
        return ", ".join(map(name, worst[:_NAMED])) + more

    warnings = []
    finite = column["mean"].isfinite()
    if not finite.all():
        warnings.append(
            f"Some draws of {listed(~finite, ~finite)} are NaN or infinite. Check how they are computed."
        )
    if (constant := finite & varies & r_hat.isnan()).any():
        warnings.append(
            f"The draws of {listed(constant, constant)} are constant, so R-hat and ESS are undefined. Unless "
            "that is meant, the chains are not moving: run a warm-up, or use a smaller step size."
        )
    if (apart := r_hat > r_hat_limit(draws)).any():
        is_explained = modes > 0 and r_hat[apart].max() < _FAR_APART
        meaning = _GROUP_DISAGREEMENT if particles else _DISAGREEMENT + ("." if is_explained else _CAUSES)
        warnings.append(f"R-hat reaches {r_hat[apart].max():.3f} for {listed(apart, r_hat)}: {meaning}")
    if (few := size < MIN_EFFECTIVE_SIZE).any():
        remedy = (
            "Raise particles in mx.SMC(...), or chains."
            if particles
            else "Take more draws, or pass until_ess to sample."
        )
        warnings.append(
            f"The effective sample size is as low as {size[few].min():.0f} for {listed(few, -size)}; "
            f"estimates need about {MIN_EFFECTIVE_SIZE}. {remedy}"
        )
    if modes > 1 and not particles and (apart | few).any():
        warnings.append(
            f"The posterior has at least {modes} peaks. Chains that sit in different modes, or seldom cross, "
            "give them the wrong weights. Use sampler=mx.SMC(), which weighs them properly."
        )
    return warnings


def moment_warnings(table: torch.Tensor, mean: torch.Tensor, deviations: torch.Tensor) -> list[str]:
    """Against a target's exact moments. Chains that all miss one mode agree, so R-hat cannot see it."""
    column = dict(zip(COLUMNS, table.T, strict=True))
    errors = torch.stack([column["mcse_mean"], column["mcse_sd"]])
    misses = torch.stack([column["mean"] - mean, column["sd"] - deviations]).abs()
    if not (misses > 7 * errors + 0.01 * deviations).any():
        return []
    return [
        f"The draws' moments are up to {(misses / deviations).max():.2g} standard deviations from the "
        "target's exact ones: the chains miss a mode, or do not move between modes. Use more chains, and "
        "warm them up."
    ]


def stream_warnings(moments: RunningMoments) -> list[str]:
    if moments.count < 20 or not (r_hat := moments.largest_r_hat()) > r_hat_limit(moments.count):
        return []
    return [f"R-hat reaches {r_hat:.3f} in this stream: {_DISAGREEMENT}{_CAUSES}"]


def support_warnings(model: Model) -> list[str]:
    """For draws with divergences: a step out of the support counts as one, and needs another remedy."""
    points = torch.from_numpy(np.random.default_rng(0).uniform(-2, 2, (16, model.graph.dim)))
    if (failed := model.failed_requirement(points)) is None:
        return []
    return [
        f"For some values that the declared supports allow, {failed} fails. The density is zero there, even "
        "inside the untaken branch of a `where`, and steps that reach there count as divergences. Declare "
        "the true support, or pass validate_args=False if those values are meant."
    ]
