"""Tunes the change of variables that removes funnels, from a window of warm-up."""

import torch

from mixwell_kernels.density.standardization import Standardization
from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter
from mixwell_kernels.mcmc.chains import Chains

_POINTS = 4096
_ELEMENTS = 1 << 22
_WORTHWHILE = 0.9  # of the earlier misfit


def fitted_chains(length: int, dim: int) -> int:
    """How many chains of a window are enough for the fit."""
    return max(1, min(_POINTS, _ELEMENTS // dim) // length)


def standardize(chains: Chains, draws: torch.Tensor, gradients: torch.Tensor) -> Scatter | None:
    """The window in the new coordinates, or None if they stay. Its arguments are (chains, n, dim)."""
    standardization, state = chains.standardization, chains.state
    assert standardization is not None
    _, length, dim = draws.shape
    count = fitted_chains(length, dim)
    draws, gradients = draws[:count], gradients[:count]
    before = _misfits(Scatter.of(draws, gradients))
    # The chains' own positions go along, to be changed together with the draws.
    points = chains.to_user(torch.cat([draws.flatten(0, 1), state.inner.double()]))[0]
    effects, kept = standardization.effects(points), len(draws) * length
    window = [type(each)(*(part[:kept] for part in each)) for each in effects]

    def in_coordinates(tuned: torch.Tensor) -> tuple[torch.Tensor, Scatter]:
        inner, density = standardization.to_inner(points, effects, tuned), chains.density(chains.dtype)
        density.tune(tuned)
        slopes = density.evaluate(inner[:kept])[1].double()
        return inner, Scatter.of(inner[:kept].view_as(draws), slopes.view_as(draws))

    inner, scatter = in_coordinates(
        tuned := standardization.fit(window, gradients.flatten(0, 1), state.tuned)
    )
    helps = [gain < _WORTHWHILE for gain in _gains(standardization, before, _misfits(scatter))]
    if any(helps) and not all(helps):
        inner, scatter = in_coordinates(tuned := standardization.only(helps, tuned, state.tuned))
        helps = [gain < _WORTHWHILE for gain in _gains(standardization, before, _misfits(scatter))]
    if not any(helps) or not inner[kept:].isfinite().all():
        return None
    state.tuned, state.inner_positions = tuned, inner[kept:].to(chains.dtype)
    state.reparameterized = standardization.names(tuned)
    chains.update_positions()
    return scatter


def _misfits(scatter: Scatter) -> torch.Tensor:
    """For each coordinate, its variance over its conditional variance. A standard normal has the least, 1."""
    return scatter.draw_variances.mean(0) * scatter.gradient_variances.mean(0)


def _gains(standardization: Standardization, before: torch.Tensor, after: torch.Tensor) -> list[float]:
    """For each hierarchy, the share that is left of the misfit of itself and of its parents."""
    both, gains = torch.stack([before, after]).cpu(), []
    for each in standardization.hierarchies:
        old, new = torch.stack([both[:, slice(*x)].mean(1) for x in (each.span, *sorted(each.parents))]).sum(
            0
        )
        gains.append(float(new / old))
    return gains
