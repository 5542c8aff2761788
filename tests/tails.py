"""Compares a density of one coordinate, and its slope, with mpmath."""

import mpmath as mp
import numpy as np
import torch

from tests.densities import interpreted

DIGITS = 60


def interval(cdf, low, high):
    """The probability of an interval under a symmetric distribution."""
    return cdf(high) - cdf(low) if low < 0 else cdf(-low) - cdf(-high)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def upper_gamma(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


def lower_gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def assert_exact(density, exact, places, evaluate=interpreted, tolerance=1e-9):
    values, slopes = evaluate(density, torch.tensor(places, dtype=torch.float64)[:, None])
    with mp.workdps(DIGITS):
        points, step = [mp.mpf(x) for x in places], mp.mpf(10) ** -20
        wanted = [float(exact(x)) for x in points]
        wanted_slopes = [float((exact(x + step) - exact(x - step)) / (2 * step)) for x in points]
    np.testing.assert_allclose(values, wanted, tolerance, tolerance, equal_nan=False)
    np.testing.assert_allclose(slopes[:, 0], wanted_slopes, 10 * tolerance, 10 * tolerance, equal_nan=False)
