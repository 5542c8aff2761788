import dataclasses

import numpy as np
import pytest
from scipy import stats

import mixwell as mx
from examples.eight_schools import model as SCHOOLS
from mixwell import export
from mixwell.wire import delivery
from tests.moments import assert_moments

EFFECT, ERROR = np.array(SCHOOLS.data["effect"]), np.array(SCHOOLS.data["error"])


def test_eight_schools_matches_quadrature(mw):
    mu, tau = np.meshgrid(np.linspace(-20, 30, 400), np.arange(0.025, 80, 0.05))
    likelihood = stats.norm.pdf(EFFECT, mu[..., None], np.hypot(tau[..., None], ERROR)).prod(-1)
    weights = likelihood * stats.norm.pdf(mu, 0, 5) * stats.cauchy.pdf(tau, 0, 5)
    mean, square = ([np.average(x**power, weights=weights) for x in (mu, tau)] for power in (1, 2))
    post = mw.sample(SCHOOLS, chains=16, seed=1)
    assert_moments(np.dstack([post["mu"], post["tau"]]), mean, np.sqrt(square - np.square(mean)))
    theta = post["mu"][..., None] + post["tau"][..., None] * post["offsets"]
    np.testing.assert_allclose(post["theta"], theta, atol=1e-4)
    summary = post.summary()
    assert list(summary.index[:3]) == ["mu", "tau", "offsets[0]"] and len(summary) == 18
    assert summary.loc["theta[7]", "q95"] == pytest.approx(np.quantile(post["theta"][..., 7], 0.95))
    assert post.divergences == post.stats["diverging"].sum()
    assert post.gradient_evaluations == post.stats["n_steps"].sum()


def test_new_data_of_the_same_shape_compile_nothing(mw, server):
    mw.sample(SCHOOLS, 16, 20, 20, precision="float64")
    compiles = server.metric("mixwell_compiles_total") + server.metric("mixwell_kernel_cache_hits_total")
    moved = dataclasses.replace(SCHOOLS, data={"effect": EFFECT[::-1] - 40, "error": ERROR / 3})
    assert mw.sample(moved, 16, 200, 200, precision="float64", seed=0)["theta"].mean() < -15
    assert (
        server.metric("mixwell_compiles_total") + server.metric("mixwell_kernel_cache_hits_total") == compiles
    )


def test_arviz_gets_draws_statistics_and_the_pointwise_likelihood(mw):
    arviz = pytest.importorskip("arviz")
    post = mw.sample(SCHOOLS, chains=16, draws=300, seed=2)
    data = post.to_arviz()
    assert list(data.log_likelihood.data_vars) == ["effect"]
    np.testing.assert_allclose(
        data.log_likelihood["effect"], stats.norm.logpdf(EFFECT, post["theta"], ERROR), 1e-4
    )
    loo, bfmi = arviz.loo(data), arviz.bfmi(data)
    p_loo, bfmi = (loo.p_loo, bfmi) if arviz.__version__.startswith("0.") else (loo.p, bfmi["energy"])
    assert p_loo == pytest.approx(0.9, abs=0.4) and bfmi.min() > 0.3
    assert float(arviz.ess(data)["tau"]) == pytest.approx(post.summary().loc["tau", "ess_bulk"])


def test_the_plot_has_a_row_for_each_element(mw):
    pytest.importorskip("matplotlib").use("agg")
    figure = mw.sample(SCHOOLS, 16, 50, 50).plot(["tau", "theta"], rows=4)
    assert [axis.get_ylabel() for axis in figure.axes[::2]] == ["tau", "theta[0]", "theta[1]", "theta[2]"]


def test_chosen_variables_are_all_that_is_kept(mw):
    everything, chosen = (
        mw.sample(SCHOOLS, 16, 50, 50, seed=3, variables=v) for v in (None, ["theta", "mu"])
    )
    assert list(chosen) == ["theta", "mu"] and not chosen.log_likelihood()
    for name in chosen:
        np.testing.assert_array_equal(chosen[name], everything[name])
    with pytest.raises(mx.NotFoundError, match="choose from"):
        chosen["tau"]


def test_until_ess_samples_until_the_answer_is_good_enough(mw):
    post = mw.sample(SCHOOLS, chains=16, draws=100, until_ess=9000, seed=4)
    assert 9000 <= post.summary()[["ess_bulk", "ess_tail"]].min(axis=None) < 30_000
    with pytest.warns(mx.MixwellWarning, match="short of until_ess"):
        assert mw.sample(SCHOOLS, chains=16, until_ess=1e6, max_draws=1500).num_draws == 1500


@pytest.mark.filterwarnings("ignore::mixwell.MixwellWarning")
def test_default_draws_go_on_while_a_few_more_would_be_enough(mw):
    """One short step for each transition is a random walk, whose ESS goes as the square of the step."""

    def run(step_size, **options):
        sampler = mx.HMC(step_size=step_size, num_steps=1)
        return mw.sample(mx.Gaussian([1.0]), 4, warmup=0, sampler=sampler, init=[1.0], seed=3, **options)

    asked, left = run(0.55, draws=1000), run(0.55)
    assert asked.num_draws == 1000 and asked.min_ess < 600 <= left.min_ess and left.num_draws < 4000
    assert (left["x"][:, :1000] == asked["x"]).all()
    assert run(0.05).num_draws == run(1.4).num_draws == 1000


def test_large_draws_travel_only_when_they_are_read(mw, server, monkeypatch):
    monkeypatch.setattr(delivery, "WHOLE_BYTES", 1000)

    def reads():
        return [server.metric("mixwell_rpc_calls_total", method=x) for x in ("ReadDraws", "FollowDraws")]

    before = reads()
    post = mw.sample(SCHOOLS, 16, 50, 50)
    assert len(post.summary()) == 18 and reads() == before
    assert post["mu"].shape == (16, 50)
    mw.close()
    assert post["mu"].shape == (16, 50)
    with pytest.raises(mx.UnavailableError, match=r"load\(\)"):
        post["tau"]


def test_a_private_server_hands_over_its_draws_before_it_ends(monkeypatch):
    monkeypatch.setattr(delivery, "WHOLE_BYTES", 60_000)
    with mx.connect(device="cpu") as mw:
        post = mw.sample(SCHOOLS, 16, 50, 50)
        assert not post._values
    assert mw._server.process.poll() == 0
    assert post["theta"].shape == post.log_likelihood()["effect"].shape == (16, 50, 8)


def test_a_variable_named_like_an_arviz_axis_survives_and_model_warnings_arrive(mw):
    pytest.importorskip("arviz")
    graph = mx.Graph()
    graph.term("draw", -(graph.parameter("draw", mx.real()) ** 2))
    graph.warn("a doubt")
    post = mw.sample(graph, 4, 20, 20)
    with pytest.warns(mx.MixwellWarning, match="draw_"):
        np.testing.assert_array_equal(post.to_arviz().posterior["draw_"], post["draw"])
    assert post.warnings[0] == "a doubt"


def test_names_that_arviz_cannot_hold_are_changed_and_none_is_lost(tmp_path):
    arviz = pytest.importorskip("arviz")
    called = {"a/x": "a.x_", "a.x": "a.x", "a/y": "a.y", "draw": "draw__", "draw_": "draw_"}
    draws = dict(zip(called, np.random.default_rng(0).normal(size=(5, 2, 4, 3)), strict=True))
    coords = {"a/site": [7, 8, 9], "a/y_dim_0": [4, 5, 6]}
    labels = export.Labels({"a/x": ["a/site"]}, coords, {"a/seen": np.ones(2)})
    with pytest.warns(mx.MixwellWarning, match="'a/x' is called 'a.x_'"):
        export.to_arviz({"posterior": draws}, {}, labels).to_netcdf(tmp_path / "draws.nc")
    data = arviz.from_netcdf(tmp_path / "draws.nc")
    for name, new in called.items():
        np.testing.assert_array_equal(data.posterior[new], draws[name])
    assert data.posterior["a.x_"]["a.site"].values.tolist() == [7, 8, 9] and "a.seen" in data.observed_data
    assert data.posterior["a.y"]["a.y_dim_0"].values.tolist() == [4, 5, 6]
