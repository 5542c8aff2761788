"""Whether float32 is good enough for a density, where its chains are."""

import math

import numpy as np
import torch

from mixwell_kernels.density.fused.density import Evaluator
from mixwell_kernels.mcmc.metric import Metric

# An error of this size in the log density moves a mean by about as many standard deviations.
SAMPLING_TOLERANCE = 0.005
# Far from the posterior, chains need only accept and reject sensibly.
APPROACH_TOLERANCE = 0.5
# Rounding can make a false peak, which holds a chain for good. One chain misjudged by this much is too many.
CHAIN_TOLERANCE = 0.5
_POINTS = 64


def float32_error(
    single: Evaluator, double: Evaluator, positions: torch.Tensor, metric: Metric, seed: int
) -> float:
    """How far float32 energy differences are from float64 ones, in nats, at nine points in ten.

    The points are float64 neighbours of the chains, so that rounding a position counts as an error too.
    """
    chains = positions[:_POINTS].double()
    shape = len(chains), -(-_POINTS // len(chains)), chains.shape[1]
    noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(chains.device)
    points = (chains[:, None] + metric.displace(noise / math.sqrt(shape[2]))).flatten(0, 1)
    (rough, gradients), (exact, _) = single.evaluate(points), double.evaluate(points)
    # Zero times a gradient is NaN just where the gradient overflowed.
    rough, exact = torch.stack([rough + (gradients * 0).sum(1), exact]).cpu().numpy()
    errors = rough[np.isfinite(exact)] - exact[np.isfinite(exact)]
    if not len(errors) or not np.isfinite(errors).all():
        return math.inf
    return float(np.quantile(np.abs(errors - np.median(errors)), 0.9))


def chain_errors(single: Evaluator, double: Evaluator, positions: torch.Tensor) -> torch.Tensor:
    """How much float32 overrates the log density at each chain's point, less the median of that."""
    errors = (single.evaluate(positions)[0] - double.evaluate(positions)[0]).nan_to_num(1e30, 1e30, -1e30)
    return errors - errors.median()
