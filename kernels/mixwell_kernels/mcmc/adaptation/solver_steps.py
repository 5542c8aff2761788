"""Keeps a warm-up out of regions where a model's differential equations take very many steps.

Far from the posterior a system is often stiff, and a gradient there costs a hundred times the usual. Every
window waits for its slowest chain. So warm-up lowers the solvers' step limit to a few times what the
promising chains need. Its last window, and all kept draws, have the model's own limit.
"""

import bisect

import torch

from mixwell_kernels.density.base import Density
from mixwell_kernels.density.modes.search import hopeless_height
from mixwell_kernels.density.start import is_usable
from mixwell_kernels.mcmc.chains import Chains

_LIMITS = [round(16 * 1.5**k) for k in range(24)]
_WINDOW_MARGIN, _SEARCH_MARGIN, _LOOK_MARGIN = 2, 8, 256  # multiples of the steps that chains need


def needed_steps(density: Density, points: torch.Tensor) -> int:
    """A step limit within which all these points are solved."""

    def is_enough(limit: int) -> bool:
        with density.solver_limit(limit):
            return bool(is_usable(*density.evaluate(points)).all())

    return _LIMITS[bisect.bisect_left(_LIMITS, True, hi=len(_LIMITS) - 1, key=is_enough)]


def step_limit(density: Density, points: torch.Tensor) -> int | None:
    """For a window of chains at these points. None if there is nothing to solve."""
    return _WINDOW_MARGIN * needed_steps(density, points) if density.target.systems else None


def search_limit(density: Density, points: torch.Tensor, starts: torch.Tensor) -> int:
    """For a search around chains at `points`. Another mode may be stiffer than theirs, so the limit also
    admits the higher half of some wide `starts`."""
    needed = needed_steps(density, points)
    with density.solver_limit(_LOOK_MARGIN * needed):
        heights, slopes = density.evaluate(starts)
    usable = is_usable(heights, slopes)
    higher = heights[usable].argsort(descending=True)[: len(starts) // 2]
    promising = starts.to(heights)[usable][higher]
    return max(
        _SEARCH_MARGIN * needed, _WINDOW_MARGIN * needed_steps(density, promising) if len(promising) else 0
    )


def restart_costly_chains(chains: Chains) -> torch.Tensor:
    """Move chains that are both far below the others and much costlier. Returns whose place each now has."""
    state, sources = chains.state, torch.arange(chains.count, device=chains.backend.device)
    if not chains.target.systems or state.chosen_start:
        return sources
    density = chains.density(chains.dtype)
    heights = density.evaluate(state.inner)[0].nan_to_num(-torch.inf)
    usual = heights.kthvalue(3 * chains.count // 4 + 1).values
    # At least half of the chains stay, so that they remain spread over any modes.
    promising = sources[heights >= hopeless_height(usual, chains.target.dim).minimum(heights.median())]
    with density.solver_limit(step_limit(density, state.inner[promising])):
        costly = sources[~is_usable(*density.evaluate(state.inner))]
    sources[costly] = promising[torch.arange(len(costly)) % len(promising)]
    for tensor in state.positions, state.inner:
        tensor[costly] = tensor[sources[costly]]
    return sources
