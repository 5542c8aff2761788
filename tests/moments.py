"""Checks of draws, scaled by their Monte Carlo error."""

import numpy as np
import torch

from mixwell_kernels.mcmc.diagnostics import COLUMNS, summarize

Z_LIMIT = 4.5


def z_scores(draws, mean, sd):
    """How many Monte Carlo errors the means, and the standard deviations, are from the truth."""
    draws = torch.as_tensor(draws)
    table = dict(zip(COLUMNS, summarize(draws.reshape(*draws.shape[:2], -1)).numpy().T, strict=True))
    assert table["ess_bulk"].min() > 100, "too few effective draws for the errors to mean anything"
    return np.abs(
        [
            (table["mean"] - np.ravel(mean)) / table["mcse_mean"],
            (table["sd"] - np.ravel(sd)) / table["mcse_sd"],
        ]
    )


def assert_moments(draws, mean, sd):
    assert z_scores(draws, mean, sd).max() < Z_LIMIT


def covariance(dim, seed, condition=100.0):
    """A random rotation of variances that span `condition`."""
    rotation = np.linalg.qr(np.random.default_rng(seed).standard_normal((dim, dim)))[0]
    return rotation * np.geomspace(1, condition, dim) @ rotation.T
