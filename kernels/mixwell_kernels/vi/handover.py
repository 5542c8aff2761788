"""Chains that begin where a fit is, with its shape as their first metric."""

import numpy as np
import torch

from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.density.precision import SAMPLING_TOLERANCE
from mixwell_kernels.density.start import is_usable, replace_unusable
from mixwell_kernels.density.target import Target
from mixwell_kernels.errors import InputError
from mixwell_kernels.importance.proposal import Proposal
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.runtime import Backend
from mixwell_kernels.vi.family import Approximation

_WORTH_CORRECTING = 1.5  # how much wider or narrower than the diagonal metric a direction must be
_MOST_DIRECTIONS = 64


def chains_from_fit(
    q: Approximation,
    target: Target,
    backend: Backend,
    count: int,
    sampler: Sampler,
    seed: int,
    precision: str,
) -> Chains:
    """Each chain starts at a draw from q. Those that fall outside the support share the others' points."""
    if q.means.shape[1] != target.dim:
        raise InputError(
            f"init is a fit with {q.means.shape[1]} coordinates, but the target has {target.dim}; pass "
            "a fit of this target"
        )
    draws = Proposal(q.mixture(), backend).draw(seed, 0, count)[0]
    replace_unusable(draws, is_usable(*compile_for_points(target, backend).evaluate(draws)))
    chains = Chains.create(target, backend, count, sampler, seed, draws, precision)
    state = chains.state
    state.metric, state.informed, state.chosen_start = first_metric(q, backend.device), True, False
    chains.choose_precision(SAMPLING_TOLERANCE)
    return chains


def first_metric(q: Approximation, device: torch.device) -> Metric:
    """From the covariance within components: a chain stays in one for many steps."""
    scales = np.sqrt(q.weights @ q.deviations**2)
    if not q.dense:
        return Metric.diagonal(torch.from_numpy(scales).to(device))
    root = np.concatenate(q.scales * np.sqrt(q.weights)[:, None, None], 1) / scales[:, None]
    vectors, widths, _ = np.linalg.svd(root, full_matrices=False)
    misfit = np.abs(np.log(widths.clip(min=1e-12)))
    count = min(_MOST_DIRECTIONS, (misfit > np.log(_WORTH_CORRECTING)).sum())
    chosen = np.argsort(-misfit, kind="stable")[:count]
    parts = scales, vectors.T[chosen], widths[chosen].clip(min=1e-12) - 1
    return Metric.low_rank(*(torch.from_numpy(part).to(device) for part in parts))
