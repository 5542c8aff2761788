"""Ends a warm-up with a search for modes that the chains have missed."""

from collections.abc import Generator

import numpy as np
import torch

from mixwell_kernels.density.modes.search import KNOWN_DRAWS, Known, MissedModes, weigh_modes
from mixwell_kernels.density.modes.starts import wide_starts
from mixwell_kernels.density.spread import spread_of
from mixwell_kernels.mcmc.adaptation.solver_steps import search_limit
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.trace import Trace, with_empty_traces

_SHARE_OF_WARM_UP = 0.1  # of its gradients
_FEWEST_DRAWS = 40
_TRIAL_STARTS = 64  # that show how many solver steps the search needs


def search_for_modes(
    chains: Chains, draws: torch.Tensor, log_densities: torch.Tensor, gradients_taken: int
) -> Generator[Trace, None, MissedModes | None]:
    """The draws are (chains, n, dim), in the coordinates of `chains.density`. It yields empty traces."""
    state, spread = chains.state, spread_of(chains.target)
    if log_densities.numel() < _FEWEST_DRAWS:
        return None
    if chains.standardization:
        spread = spread.standard_in(chains.standardization.spans(state.tuned))
    # Earlier draws come first, and each part has all chains.
    kept = torch.linspace(0, log_densities.numel() - 1, min(KNOWN_DRAWS, log_densities.numel())).long()
    places = kept % len(draws), kept // len(draws)
    parts = draws[places].double(), log_densities[places], state.metric.marginal_scales()
    points, heights, scales = (part.numpy(force=True) for part in parts)
    known = Known(points, heights, scales)
    density = chains.density(torch.float64)
    evaluations, limit = _SHARE_OF_WARM_UP * gradients_taken, None
    if chains.target.systems:
        starts = wide_starts(spread, points, scales, _TRIAL_STARTS, np.random.default_rng(state.seed))
        limit = search_limit(density, state.inner, torch.from_numpy(starts))
    with density.solver_limit(limit):
        state.modes, missed = yield from with_empty_traces(
            weigh_modes(density, spread, known, state.seed, evaluations)
        )
    return missed
