"""Tunes the change of variables that removes funnels, from a window of warm-up."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from mixwell_kernels.density.standardization import Effects, Standardization
from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter
from mixwell_kernels.mcmc.chains import Chains

_POINTS = 4096
_ELEMENTS = 1 << 22
_WORTHWHILE = 0.9  # of the earlier misfit


def fitted_chains(length: int, dim: int) -> int:
    """How many chains of a window are enough for the fit."""
    return max(1, min(_POINTS, _ELEMENTS // dim) // length)


class Change(NamedTuple):
    """Every tensor has a leading axis of data sets. Those that have not `changed` keep what they had."""

    changed: torch.Tensor
    tuned: torch.Tensor
    positions: torch.Tensor  # of the chains, in the inner coordinates
    scatter: Scatter


def standardize(chains: Chains, draws: torch.Tensor, gradients: torch.Tensor) -> Scatter | None:
    """The window in the new coordinates, or None if they stay. Its arguments are (chains, n, dim)."""
    standardization, state, density = chains.standardization, chains.state, chains.density(chains.dtype)
    assert standardization is not None
    count = fitted_chains(*draws.shape[1:])
    draws, gradients, inner = draws[None, :count], gradients[None, :count], state.inner.double()[None]
    tuned = draws.new_zeros(1, standardization.size) if state.tuned is None else state.tuned[None]
    points = chains.to_user(torch.cat([draws.flatten(1, 2), inner], 1))[0]
    effects = [Effects(*(part[None] for part in each)) for each in standardization.effects(points[0])]

    def slopes_at(inner: torch.Tensor, tuned: torch.Tensor) -> torch.Tensor:
        density.tune(tuned[0])
        return density.evaluate(inner[0])[1]

    change = fit_change(standardization, draws, gradients, inner, tuned, points, effects, slopes_at)
    if not change.changed:
        return None
    state.tuned, state.inner_positions = change.tuned[0], change.positions[0].to(chains.dtype)
    state.reparameterized = standardization.names(state.tuned)
    chains.update_positions()
    return change.scatter[0]


def fit_change(
    standardization: Standardization,
    draws: torch.Tensor,
    gradients: torch.Tensor,
    positions: torch.Tensor,
    tuned: torch.Tensor,
    points: torch.Tensor,
    effects: list[Effects],
    slopes_at: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> Change:
    """From a window (sets, chains, n, dim) and the chains' positions, in the inner coordinates of `tuned`.

    `points` and `effects` are of its draws and then of those positions, in the user's coordinates.
    """
    kept, before = draws.shape[1] * draws.shape[2], Scatter.of(draws, gradients)

    def under(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The points, the draws' gradients, and which hierarchies gain."""
        inner = standardization.to_inner(points, effects, values)
        slopes = slopes_at(inner[:, :kept], values).double().view_as(draws)
        after = Scatter.of(inner[:, :kept].view_as(draws), slopes)
        return inner, slopes, _gains(standardization, before, after) < _WORTHWHILE

    window = [Effects(*(part[:, :kept] for part in each)) for each in effects]
    inner, slopes, helps = under(fitted := standardization.fit(window, gradients.flatten(1, 2), tuned))
    if len(standardization.hierarchies) > 1 and (helps.any(1) & ~helps.all(1)).any():
        inner, slopes, still_helps = under(fitted := standardization.only(helps, fitted, tuned))
        helps = helps & still_helps
    changed = helps.any(1) & inner[:, kept:].isfinite().all(2).all(1)

    def chosen(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        return new.where(changed.view(-1, *[1] * (new.ndim - 1)), old)

    scatter = Scatter.of(chosen(inner[:, :kept].view_as(draws), draws), chosen(slopes, gradients))
    return Change(changed, chosen(fitted, tuned), chosen(inner[:, kept:], positions), scatter)


def _gains(standardization: Standardization, before: Scatter, after: Scatter) -> torch.Tensor:
    """For each hierarchy, the share that is left of the misfit of itself and of its parents.

    A coordinate's misfit is its variance over its conditional variance. A standard normal has the least, 1.
    """
    misfits = torch.stack([x.draw_variances.mean(1) * x.gradient_variances.mean(1) for x in (before, after)])
    totals = [
        torch.stack([misfits[..., slice(*span)].mean(2) for span in (each.span, *sorted(each.parents))]).sum(
            0
        )
        for each in standardization.hierarchies
    ]
    old, new = torch.stack(totals, 2)
    return new / old
