"""Restarts chains that warm-up finds stuck."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter
from mixwell_kernels.mcmc.chains import Chains

_TIGHT_STEP = 0.25  # of the median step size; a chain that needs less would hold all the others up
_FEW_CHAINS = 0.03
_NEGLIGIBLE = 10  # the log of a ratio of masses
_SCALE_ERROR = 3.5  # the factor within which a chain that has crossed its mode knows each scale


def restart_stuck_chains(
    chains: Chains, scatter: Scatter, log_densities: torch.Tensor, final_steps: torch.Tensor | None
) -> NDArray[np.int64]:
    """Move chains that are stuck to where others are, and say so. Returns the chain whose place each now has.

    Mass is density times volume, so a wide, low mode that matters keeps its chains, and so does a
    narrow one that many chains found or that outweighs the rest.
    """
    state = chains.state
    scales = scatter.own_scales()
    # Correlations hide the volume. It lies between the products of the conditional and of the
    # marginal standard deviations, and a chain is lost only if it is so by the more favourable of the two.
    widths = torch.stack([scatter.gradient_variances.rsqrt(), scatter.draw_variances.sqrt()])
    crossed = (widths[0] < _SCALE_ERROR * widths[1]).all(1).numpy(force=True)
    widths = torch.stack([scales.minimum(widths[0]), scales, scales.maximum(widths[1])])
    log_volumes = torch.where(widths.isnan(), state.metric.scales, widths).log().sum(2)
    heights = log_densities[:, log_densities.shape[1] // 2 :].mean(1)
    if chains.dtype == torch.float32:
        heights = heights - chains.chain_errors()
    least, likely, most = (heights + log_volumes).numpy(force=True)
    noise = math.sqrt(chains.target.dim)
    cautious = 25 + 5 * noise
    margin = np.where(
        crossed, min(cautious, _NEGLIGIBLE + math.log(_SCALE_ERROR) * chains.target.dim), cautious
    )
    lost = most < np.quantile(least, 0.75, method="higher") - margin
    excess = likely - np.quantile(likely, 0.75, method="higher")
    tight = np.zeros_like(lost)
    if final_steps is not None:
        steps = final_steps.numpy(force=True)
        tight = (steps < _TIGHT_STEP * np.median(steps)) & (excess < 3 + 3 * noise) & ~lost
        tight &= tight.mean() <= _FEW_CHAINS
    stuck, donors = np.flatnonzero(lost | tight), np.flatnonzero(~(lost | tight))
    sources = np.arange(chains.count)
    if len(stuck):
        sources[stuck] = donors[np.arange(len(stuck)) % len(donors)]
        for tensor in state.positions, state.inner:
            tensor[stuck] = tensor[sources[stuck]]
    for moved, place in (
        (lost, "in another mode or on a plateau, whose mass it estimated to be negligible"),
        (tight, "in a funnel or a mode too narrow for the others' step size, which the draws may miss"),
    ):
        if moved.any():
            state.warnings.append(
                f"Warm-up restarted {moved.sum()} of {chains.count} chains that were stuck {place}. "
                "Pass init to leave chains where they are."
            )
    return sources
