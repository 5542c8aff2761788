import numpy as np
import pytest
from scipy import special, stats

import mixwell as mx

MEANS, COV = np.array([[1.0, -2], [3, 0.5]]), np.array([[1, 0.6], [0.6, 2]])
TARGET, PROPOSAL = mx.Mixture([0.3, 0.7], MEANS, COV, "tied"), mx.Gaussian([2, 0], [6, 8])


def test_given_samples_match_scipy_and_are_counted(mw, server):
    proposal = stats.multivariate_normal([2, 0], [6, 8])
    x = proposal.rvs(100_000, random_state=0)
    first, second = (stats.multivariate_normal(mean, COV).pdf(x) for mean in MEANS)
    log_weights = np.log(0.3 * first + 0.7 * second) - proposal.logpdf(x)
    weights, before = special.softmax(log_weights), server.metric("mixwell_importance_samples_total")
    data = mw.upload(x)
    for samples in x, data:
        result = mw.importance(TARGET, PROPOSAL, samples)
        assert result.mean == pytest.approx(weights @ x, rel=1e-10)
        assert result.ess == pytest.approx(1 / (weights @ weights), rel=1e-10)
        assert result.log_evidence == pytest.approx(np.log(np.exp(log_weights).mean()), abs=1e-10)
        assert (result.n, result.seed, result.precision, result.warnings) == (100_000, None, "float64", [])
    data.delete()
    assert server.metric("mixwell_importance_samples_total") - before == 200_000


def test_the_servers_draws_reach_the_true_mean_and_repeat(mw):
    result = mw.importance(TARGET, PROPOSAL, n=1e6, seed=0)
    assert result.mean == pytest.approx([0.3, 0.7] @ MEANS, abs=4 * 2 / result.ess**0.5)
    assert (result.device, result.precision, result.warnings) == (mw.info().device, "float32", [])
    fresh = mw.importance(TARGET, PROPOSAL, n=5000)
    assert fresh.ess == mw.importance(TARGET, PROPOSAL, n=5000, seed=fresh.seed).ess


def test_a_poor_proposal_and_a_missed_mode_are_flagged(mw):
    with pytest.warns(mx.MixwellWarning, match="effective sample size"):
        mw.importance(TARGET, mx.Gaussian([30, 30]), n=10_000, seed=0)
    two_modes = mx.Mixture([0.9, 0.1], [[2, 0], [200, 0]], COV, "tied")
    with pytest.warns(mx.MixwellWarning, match="misses part of the target"):
        result = mw.importance(two_modes, PROPOSAL, n=100_000, seed=0)
    assert result.log_evidence == pytest.approx(np.log(0.9), abs=4 / result.ess**0.5)


def test_bad_input_is_refused(mw):
    for options, error, message in [
        ({"n": None}, mx.InvalidArgumentError, "exactly one"),
        ({"n": 2.5}, mx.InvalidArgumentError, "n is 2.5"),
        ({"n": 10**13}, mx.LimitError, "past the limit"),
        ({"n": None, "samples": [[0, np.nan]]}, mx.InvalidArgumentError, r"samples\[0, 1\] is NaN"),
        ({"n": None, "samples": [0, 1]}, mx.InvalidArgumentError, "samples has shape"),
        (
            {"proposal": mx.Gaussian([0, 0], [[1, 2], [2, 1]])},
            mx.InvalidArgumentError,
            "proposal: cov is not pos",
        ),
        ({"proposal": mx.Gaussian([0])}, mx.InvalidArgumentError, "must agree"),
        ({"target": mx.Regression([[1.0]], [1])}, mx.InvalidArgumentError, "target is regression"),
        ({"precision": "half"}, mx.InvalidArgumentError, "precision is 'half'"),
    ]:
        with pytest.raises(error, match=message):
            mw.importance(**{"target": TARGET, "proposal": PROPOSAL, "n": 10} | options)


def test_a_light_mode_that_the_proposal_misses_is_flagged(mw):
    target = mx.Mixture([0.999, 0.001], [[0.0], [1000.0]], [1.0, 1.0], "spherical")
    (warning,) = mw.importance(target, mx.Gaussian([0.0], [2.0]), n=100_000, seed=0).warnings
    assert "from the target's own" in warning
