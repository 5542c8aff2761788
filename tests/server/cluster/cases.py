"""What it means for a cluster's results to be right."""

import numpy as np
import pytest

import mixwell as mx
from tests.moments import covariance

PARAMETERS = "weights", "means", "covariances"


def assert_same_bits(found, exact):
    for one, other in zip(found, exact, strict=True):
        if isinstance(other, mx.MixwellError):
            assert (type(one), str(one)) == (type(other), str(other))
            continue
        for name in *PARAMETERS, "log_likelihood", "iterations", "warnings":
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name), name)


def assert_close(found, exact):
    assert found.log_likelihood == pytest.approx(exact.log_likelihood, rel=1e-6)
    for name in PARAMETERS:
        np.testing.assert_allclose(getattr(found, name), getattr(exact, name), 1e-6, 1e-6, err_msg=name)


def assert_sampled(post):
    """Of `workloads.GAUSSIAN`."""
    draws, deviations = post["x"].astype(float), np.sqrt(np.diag(covariance(3, 4)))
    assert len(np.unique(draws[:, -1], axis=0)) == post.num_chains
    error = 4.5 / np.sqrt(min(post.min_ess, draws[..., 0].size / 2))
    assert np.abs((draws.mean((0, 1)) - [1.0, -20.0, 3.0]) / deviations).max() < error < 0.25
    assert np.abs(draws.std((0, 1)) / deviations - 1).max() < error
