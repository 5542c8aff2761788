"""Lets draws of a fit drift towards the posterior by HMC, to see how far off the fit is.

Importance weights see only where the fit's draws fall. Near k-hat's limit, a few draws decide.
"""

import math

import torch

from mixwell_kernels.density.base import Density
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.vi.family import Approximation

DRIFTING_DRAWS = 512
_TRANSITIONS, _STEPS = 32, 4
_TARGET_ACCEPT = 0.75


def drifted(
    density: Density, q: Approximation, points: torch.Tensor, seed: int, check_cancelled: CheckCancelled
) -> torch.Tensor:
    """The points after some transitions. The metric is the shape of q's heaviest component."""
    generator = torch.Generator(points.device).manual_seed(seed % 2**63)
    root = torch.from_numpy(q.scales[q.logits.argmax()]).to(points.device)
    values, slopes = density.evaluate(points)
    step = points.new_full((), points.shape[1] ** -0.25)

    def whitened(gradients: torch.Tensor) -> torch.Tensor:
        return gradients @ root if q.dense else gradients * root

    for _ in range(_TRANSITIONS):
        check_cancelled()
        momenta = torch.empty_like(points).normal_(generator=generator)
        jitters, chances = points.new_empty(2, len(points)).uniform_(generator=generator)
        steps = (step * (0.5 + jitters))[:, None]
        log_ratios, at, there = 0.5 * momenta.square().sum(1) - values, points, slopes
        for taken in range(_STEPS):
            momenta = momenta.addcmul(steps, whitened(there), value=1 if taken else 0.5)
            at = at.addcmul(steps, momenta @ root.T if q.dense else momenta * root)
            heights, there = density.evaluate(at)
        log_ratios += heights - 0.5 * momenta.addcmul(steps, whitened(there), value=0.5).square().sum(1)
        moves = chances.log() < log_ratios.nan_to_num(-math.inf, -math.inf)
        points, slopes = at.where(moves[:, None], points), there.where(moves[:, None], slopes)
        values, step = heights.where(moves, values), step * (moves.double().mean() - _TARGET_ACCEPT).exp()
    return points
