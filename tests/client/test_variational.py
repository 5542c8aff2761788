import numpy as np
import pytest
from scipy import special, stats

import mixwell as mx


@pytest.mark.parametrize("rows", [7, 5000], ids=["inline", "uploaded"])
def test_log_q_is_the_mixtures_density_at_z(mw, rows):
    random = np.random.default_rng(0)
    mu, log_var = random.normal([[[[2]]], [[[-1]]]], 0.1, (2, rows, 4, 64))
    logits = [0.5, -np.inf, 0, -1]
    draws = mw.reparameterize(mu, log_var.astype("f4"), logits)
    terms = stats.norm(mu, np.exp(log_var.astype("f4").astype("f8") / 2)).logpdf(draws.z[:, None]).sum(2)
    assert draws.log_q == pytest.approx(special.logsumexp(terms + special.log_softmax(logits), 1), rel=1e-10)
    assert 1 not in draws.components
    assert (draws.device, draws.precision, draws.path) == (mw.info().device, "float64", "fused")
    assert np.array_equal(mw.reparameterize(mu, log_var.astype("f4"), logits, seed=draws.seed).z, draws.z)


def test_a_single_gaussian_keeps_float32(mw):
    mu, log_var = np.full((2000, 13), 3, "f4"), np.full((2000, 13), np.log(4), "f4")
    draws = mw.reparameterize(mu, log_var, seed=1)
    assert (draws.z.dtype, draws.precision, draws.components) == (np.float32, "float32", None)
    assert stats.kstest(draws.z.ravel(), stats.norm(3, 2).cdf).pvalue > 1e-3
    assert draws.log_q == pytest.approx(stats.norm(3, 2).logpdf(draws.z).sum(1), rel=1e-4)


def test_bad_input_is_refused(mw):
    x = np.zeros((3, 4, 64))
    for arguments, error, message in [
        ((x, x[:2]), mx.InvalidArgumentError, "log_var has shape"),
        ((1.0, 1.0), mx.InvalidArgumentError, "mu has shape"),
        ((x, x + np.nan), mx.InvalidArgumentError, r"log_var\[0, 0, 0\] is NaN"),
        ((x, x, [0, 0, np.nan, 0]), mx.InvalidArgumentError, r"logits\[2\] is NaN"),
        ((x, x + 5000), mx.InvalidArgumentError, "overflows"),
        ((np.zeros((1, 1025, 1)),) * 2, mx.LimitError, "components"),
    ]:
        with pytest.raises(error, match=message):
            mw.reparameterize(*arguments)


def test_large_float64_logits_keep_their_gap_beside_float32_means(mw):
    zeros = np.zeros((20_000, 2, 1), np.float32)
    draws = mw.reparameterize(zeros, zeros, [-1e7, -1e7 + np.log(1.5)], seed=0)
    assert draws.components.mean() == pytest.approx(0.6, abs=0.016)
