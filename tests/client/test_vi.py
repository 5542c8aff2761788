import runpy
from pathlib import Path

import numpy as np
import pytest
from torch.distributions import Normal

import mixwell as mx
from tests.conjugate import conjugate_regression

MODEL, EXACT = conjugate_regression()


def test_a_fit_gives_draws_like_a_posteriors(mw, server):
    before = (
        server.metric("mixwell_vi_fits_total", status="converged"),
        server.metric("mixwell_vi_steps_total"),
    )
    fit = mw.fit_vi(MODEL, "fullrank", seed=0)
    assert (fit.converged, fit.warnings, fit.seed, fit.precision) == (True, [], 0, "float64")
    assert EXACT.log_evidence - 0.1 < fit.elbo < EXACT.log_evidence
    assert fit.elbo_trace[0] < fit.elbo_trace[-1] == pytest.approx(fit.elbo, abs=0.03)
    assert server.metric("mixwell_vi_fits_total", status="converged") - before[0] == 1
    assert server.metric("mixwell_vi_steps_total") - before[1] == fit.steps

    post = fit.sample(20_000, seed=1)
    assert (post["beta"].shape, post["variance"].shape, post.warnings) == ((1, 20_000, 3), (1, 20_000), [])
    table = post.summary()
    assert (abs(table["mean"] - EXACT.means) < 0.05 * EXACT.variances**0.5).all()
    assert table["sd"].to_numpy() == pytest.approx(EXACT.variances**0.5, rel=0.07)
    assert np.cov(post["beta"][0].T).diagonal() == pytest.approx(fit.cov.diagonal()[:3], rel=0.04)
    assert (post.stats["lp"] - post.stats["log_q"]).mean() == pytest.approx(fit.elbo, abs=0.02)
    assert post.log_likelihood()["y"].shape == (1, 20_000, 60)
    assert np.array_equal(fit.sample(5, seed=1)["beta"][0], post["beta"][0, :5])
    fit.delete()


def test_a_fits_draws_go_to_arviz(mw):
    pytest.importorskip("arviz")
    data = mw.fit_vi(MODEL, seed=0).sample(7).to_arviz()
    assert (data.posterior["beta"].shape, data.log_likelihood["y"].shape) == ((1, 7, 3), (1, 7, 60))


def test_a_short_budget_is_flagged_and_resumes_to_the_same_fit(mw):
    whole = mw.fit_vi(MODEL, "fullrank", seed=2)
    with pytest.warns(mx.MixwellWarning, match="not converged after 5 steps"):
        fit = mw.fit_vi(MODEL, "fullrank", max_steps=5, seed=2)
    assert (fit.converged, fit.status) == (False, "running")
    assert "not converged" in fit.sample(10).warnings[0]
    assert fit.step(2).steps == 7
    again = mw.vi_fit(fit.id).resume()
    assert np.array_equal(again.scales, whole.scales)
    assert (again.elbo, again.pareto_k, again.step().steps) == (whole.elbo, whole.pareto_k, whole.steps)
    assert fit.id in [resource.id for resource in mw.resources("vi")]
    fit.delete(), whole.delete()
    with pytest.raises(mx.NotFoundError):
        again.sample(1)


def test_the_centred_funnel_is_flagged(mw):
    def funnel(v, x):
        return Normal(0.0, 3.0).log_prob(v) + Normal(0.0, (v / 2).exp()).log_prob(x).sum()

    for family in "meanfield", "fullrank":
        with pytest.warns(mx.MixwellWarning, match="k-hat is"):
            fit = mw.fit_vi(mx.Model(funnel, {"v": mx.real(), "x": mx.real(9)}), family, seed=0)
        assert fit.converged
        assert fit.pareto_k > 0.7


def test_chains_start_from_a_fit_with_its_metric(mw):
    fit = mw.fit_vi(MODEL, "fullrank", seed=0)
    starts = mw.create_chains(MODEL, 2000, init=fit, seed=0).step(0).positions
    assert (abs(starts.mean(0) - fit.mean) < 4 * (fit.cov.diagonal() / 2000) ** 0.5).all()
    # With no warm-up, only the fit's metric lets so long a step work: the scales are from 0.01 to 0.7.
    cold, warm = (mw.sample(MODEL, 4, 500, n, mx.NUTS(step_size=0.6), init=fit, seed=0) for n in (0, 60))
    for post in cold, warm:
        table = post.summary()
        assert (post.divergences, post.warnings) == (0, [])
        assert (abs(table["mean"] - EXACT.means) < 4 * table["mcse_mean"]).all()
        assert post.stats["n_steps"].mean() < 10
    with pytest.raises(mx.InvalidArgumentError, match="init is a fit with 4 coordinates"):
        mw.sample(mx.Gaussian([0, 0]), init=fit)


def test_bad_input_is_refused_and_leaves_nothing(mw):
    before = len(mw.resources("vi"))
    for options, error, message in [
        ({"family": "flow"}, mx.InvalidArgumentError, "family is 'flow'"),
        ({"n_components": 2}, mx.InvalidArgumentError, "use family='mixture'"),
        ({"family": "mixture", "n_components": 0}, mx.InvalidArgumentError, "n_components is 0"),
        ({"family": "mixture", "n_components": 65}, mx.LimitError, "n_components is 65"),
        ({"family": "mixture", "covariance_type": "tied"}, mx.InvalidArgumentError, "'full' or 'diag'"),
        ({"max_steps": -1}, mx.InvalidArgumentError, "max_steps is -1"),
        ({"init": [0, 0]}, mx.InvalidArgumentError, r"init has shape \(2,\)"),
        ({"init": [0, 0, 0, np.nan]}, mx.InvalidArgumentError, r"init\[3\] is NaN"),
        ({"init": [0, 0, 0, -5000]}, mx.InvalidArgumentError, "finite ELBO"),
        ({"target": "model"}, mx.InvalidArgumentError, "target is a str"),
        ({"target": mx.Gaussian(np.zeros(1025)), "family": "fullrank"}, mx.LimitError, "meanfield"),
    ]:
        with pytest.raises(error, match=message):
            mw.fit_vi(**{"target": MODEL} | options)
    assert len(mw.resources("vi")) == before
    start = mw.fit_vi(MODEL, init={"beta": [1, 2, 3], "variance": 4}, max_steps=0)
    assert start.mean == pytest.approx([1, 2, 3, np.log(4)])


@pytest.mark.parametrize(
    "name", ["vi_families", "vi_chains", pytest.param("importance", marks=pytest.mark.long)]
)
def test_the_example_draws_its_picture(name, servers, monkeypatch, tmp_path):
    monkeypatch.setenv("MIXWELL_ADDRESS", servers("cpu").address)
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("matplotlib").use("agg")
    found = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    assert found["fit"].converged
