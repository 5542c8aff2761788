import numpy as np
import pytest
from scipy import special, stats

import mixwell as mx
from tests.conjugate import conjugate_regression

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
        ({"n": None, "samples": 1000}, mx.InvalidArgumentError, "pass n=1000"),
        ({"proposal": stats.norm()}, mx.InvalidArgumentError, "proposal is a .*pass log_weights"),
        ({"proposal": mx.Gaussian([0])}, mx.InvalidArgumentError, "must agree"),
        ({"target": mx.Regression([[1.0]], [1])}, mx.InvalidArgumentError, "must agree"),
        ({"proposal": mx.Regression([[1.0]], [1])}, mx.InvalidArgumentError, "proposal is regression"),
        ({"log_weights": [0.0]}, mx.InvalidArgumentError, "takes the place"),
        ({"variables": "y"}, mx.InvalidArgumentError, "only 'x'"),
        ({"diagnostics": False, "resample": 5}, mx.InvalidArgumentError, "diagnostics=False"),
        ({"resample": 2**40}, mx.LimitError, "resample is"),
        ({"n": 10**12, "return_weights": True}, mx.LimitError, "leave return_weights out"),
        ({"precision": "half"}, mx.InvalidArgumentError, "precision is 'half'"),
    ]:
        with pytest.raises(error, match=message):
            mw.importance(**{"target": TARGET, "proposal": PROPOSAL, "n": 10} | options)


def test_a_light_mode_that_the_proposal_misses_is_flagged(mw):
    target = mx.Mixture([0.999, 0.001], [[0.0], [1000.0]], [1.0, 1.0], "spherical")
    (warning,) = mw.importance(target, mx.Gaussian([0.0], [2.0]), n=100_000, seed=0).warnings
    assert "from the target's own" in warning


def test_without_diagnostics_the_same_draws_give_the_same_estimates(mw):
    full, quick = (mw.importance(TARGET, PROPOSAL, n=50_000, seed=3, diagnostics=on) for on in (True, False))
    assert (quick.pareto_k, quick.smoothed, quick.variance) == (None, None, None)
    assert full.pareto_k < 0.5
    assert [*quick.mean, quick.ess] == pytest.approx([*full.mean, full.ess], rel=1e-5)
    assert quick.log_evidence == pytest.approx(full.log_evidence, abs=1e-5)


def test_a_conjugate_regression_has_its_closed_form_evidence_and_moments(mw):
    model, exact = conjugate_regression()
    fit = mw.fit_vi(model, "fullrank", seed=0)
    gmm = mw.create_gmm([0.5, 0.5], [fit.mean, fit.mean], [fit.cov, 2 * fit.cov])
    for proposal in fit, gmm, mx.Gaussian(fit.mean, 1.5 * fit.cov):
        result = mw.importance(model, proposal, n=40_000, resample=5000, seed=1)
        assert (result.warnings, result.precision, result.path) == ([], "float64", "fused")
        for estimates in result, result.smoothed:
            assert abs(estimates.log_evidence - exact.log_evidence) < 4 * estimates.log_evidence_error < 0.02
            table = estimates.summary()
            assert list(table.index) == ["beta[0]", "beta[1]", "beta[2]", "variance"]
            assert (abs(table["mean"] - exact.means) < 4 * table["mean_error"]).all()
            assert (abs(table["variance"] - exact.variances) < 4 * table["variance_error"]).all()
            assert estimates.mean[:3] == pytest.approx(table["mean"][:3])
        assert result.draws["beta"].shape == (1, 5000, 3)
        error = (exact.variances[3] * (1 / 5000 + 1 / result.ess)) ** 0.5
        assert abs(result.draws["variance"].mean() - exact.means[3]) < 4 * error
    assert list(mw.importance(model, fit, n=1000, variables="variance").summary().index) == ["variance"]
    with pytest.warns(mx.MixwellWarning, match="k-hat is"):
        mw.importance(model, mx.Gaussian(fit.mean, 0.05 * fit.cov), n=40_000, seed=1)
    fit.delete(), gmm.delete()
    with pytest.raises(mx.NotFoundError):
        mw.importance(model, fit, n=10)


def test_an_exact_proposal_still_reports_an_error_that_covers(mw):
    exact = mx.Gaussian([2, 0], [6, 8])
    for target in exact, mx.Mixture([0.3, 0.7], [[2, 0]] * 2, [[6, 8]] * 2, "diag"):
        result = mw.importance(target, exact, n=5000, seed=0)
        assert abs(result.log_evidence) < result.log_evidence_error < 1e-5


def test_samples_from_another_proposal_and_undefined_variables_are_flagged(mw):
    model = mx.Model(lambda x: -x * x / 2, {"x": mx.real()}, derived=lambda x: {"root": x.sqrt()})
    exact = mw.importance(model, mx.Gaussian([0]), n=5000, variables="x", seed=0)
    assert abs(exact.log_evidence - np.log(2 * np.pi) / 2) < exact.log_evidence_error < 1e-6
    proposal, x = mx.Gaussian([0], [4]), np.random.default_rng(0).normal(0, 2, (5000, 1))
    assert mw.importance(model, proposal, x, variables="x").warnings == []
    for samples, cause in (x + 0.5, "column 0 is off"), (0.8 * x, "less widely"), (1.2 * x, "more widely"):
        with pytest.warns(mx.MixwellWarning, match=f"not independent draws from the proposal.*{cause}"):
            mw.importance(model, proposal, samples, variables="x")
    with pytest.warns(mx.MixwellWarning, match="root is NaN"):
        mw.importance(model, proposal, x)


def test_the_users_own_log_weights_are_smoothed(mw):
    x = np.random.default_rng(0).normal(size=(4000, 1))
    log_weights = stats.norm(0.5, 1.2).logpdf(x[:, 0]) - stats.norm.logpdf(x[:, 0]) - 900
    result, bare = (
        mw.importance(log_weights=log_weights, samples=x, resample=9),
        mw.importance(log_weights=log_weights),
    )
    assert result.mean == pytest.approx(special.softmax(log_weights) @ x)
    assert result.smoothed.mean == pytest.approx(np.exp(result.log_weights) @ x)
    assert result.log_evidence == pytest.approx(special.logsumexp(log_weights) - np.log(4000))
    assert np.array_equal(result.draws["x"][0], x[result.indices])
    assert mw.importance(log_weights=log_weights, samples=x[:, 0]).mean == result.mean
    assert (bare.pareto_k, bare.mean.shape, bare.seed) == (result.pareto_k, (0,), None)
    for options, message in [
        ({"log_weights": [0, np.nan]}, r"log_weights\[1\] is NaN"),
        ({"log_weights": [0, np.inf]}, r"log_weights\[1\] is inf"),
        ({"log_weights": [-np.inf] * 3}, "all -inf"),
        ({"log_weights": [[0.0]]}, "log_weights has shape"),
        ({"log_weights": []}, "no empty axis"),
        ({"log_weights": [0, 1], "samples": x}, "samples has shape"),
    ]:
        with pytest.raises(mx.InvalidArgumentError, match=message):
            mw.importance(**options)
