"""Which precision to run in: whether float32 is good enough for a density, at the points that matter."""

import math

import numpy as np
import torch

from mixwell_kernels.density.base import Density
from mixwell_kernels.errors import InputError
from mixwell_kernels.runtime import Backend

PRECISIONS = {"auto": None, "float32": torch.float32, "float64": torch.float64}
# An error of this size in the log density moves a mean by about as many standard deviations.
SAMPLING_TOLERANCE = 0.005
# Far from the posterior, chains need only accept and reject sensibly.
APPROACH_TOLERANCE = 0.5
# In the posterior, larger errors are often those of a failing factorisation, where chains stick. A metric
# that is learnt from stuck chains is of no use in either precision.
LEARNING_TOLERANCE = 0.05
# Rounding can make a false peak, which holds a chain for good. One chain misjudged by this much is too many.
CHAIN_TOLERANCE = 0.5


def likely_dtype(precision: str, backend: Backend) -> torch.dtype:
    if precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}; use one of {tuple(PRECISIONS)}")
    return PRECISIONS[precision] or (torch.float32 if backend.gpu else torch.float64)


def float32_error(single: Density, double: Density, points: torch.Tensor) -> float:
    """How far float32 energy differences are from float64 ones, in nats, at nine points in ten.

    The points are float64, so that rounding a position counts as an error too.
    """
    (rough, gradients), (exact, _) = single.evaluate(points), double.evaluate(points)
    # Zero times a gradient is NaN just where the gradient overflowed.
    rough, exact = torch.stack([rough + (gradients * 0).sum(1), exact]).cpu().numpy()
    errors = rough[np.isfinite(exact)] - exact[np.isfinite(exact)]
    if not len(errors) or not np.isfinite(errors).all():
        return math.inf
    return float(np.quantile(np.abs(errors - np.median(errors)), 0.9))


def point_errors(single: Density, double: Density, points: torch.Tensor) -> torch.Tensor:
    """How much float32 overrates the log density at each point, less the median of that."""
    errors = (single.evaluate(points)[0] - double.evaluate(points)[0]).nan_to_num(1e30, 1e30, -1e30)
    return errors - errors.median()
