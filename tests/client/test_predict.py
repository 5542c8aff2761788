"""Predictions and prior draws, against closed forms and SciPy."""

import pickle

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import mixwell as mx

RANDOM = np.random.default_rng(0)
X, GROUP = RANDOM.normal(1, 1, 30), np.arange(30) % 3
Y = 1.5 * X + np.array([-4.0, 0, 4])[GROUP] + RANDOM.normal(size=30)
NEW = {"x": np.array([-3.0, 0, 30, 1]), "group": np.array([2, 0, 1, 1])}
LEVEL = 1e-4  # of each test of a distribution


def pymc_groups():
    with pm.Model(coords={"site": ["a", "b", "c"]}) as model:
        x, group = pm.Data("x", X, dims="row"), pm.Data("group", GROUP, dims="row")
        mean = pm.Normal("slope", 0, 2) * x + pm.Normal("level", 0, 3, dims="site")[group]
        pm.Normal("obs", pm.Deterministic("mean", mean), 1, observed=pm.Data("y", Y, dims="row"), dims="row")
    return mx.from_pymc(model)


def groups(x, group, y=None, sites=3):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    with numpyro.plate("site", sites):
        level = numpyro.sample("level", dist.Normal(0, 3))
    with numpyro.plate("row", len(x)):
        numpyro.sample("obs", dist.Normal(numpyro.deterministic("mean", slope * x + level[group]), 1), obs=y)


def numpyro_groups():
    return mx.from_numpyro(groups, X, GROUP, y=Y)


@pytest.fixture(scope="module")
def mw(servers):
    with mx.connect(servers("cpu").address) as connection:
        yield connection


@pytest.fixture(scope="module", params=[pymc_groups, pytest.param(numpyro_groups, marks=pytest.mark.long)])
def fit(request, mw):
    target = request.param()
    return target, mw.sample(target, 4, 1100, seed=1)  # more than one block of draws


def assert_follows(values, distribution):
    assert stats.kstest(np.ravel(values), distribution.cdf).pvalue > LEVEL


def test_predictions_on_new_rows_have_the_exact_distribution(fit):
    target, post = fit
    new = post.predict(target.with_data(**NEW), seed=1)  # y keeps its old length
    assert new.observed == ["obs"] and new["obs"].shape == (4, 1100, 4) and new.warnings == []
    mean = post["slope"][..., None] * NEW["x"] + post["level"][..., NEW["group"]]
    np.testing.assert_allclose(new["mean"], mean, rtol=1e-4, atol=1e-4)
    noise = (new["obs"] - mean).reshape(-1, 4)
    assert_follows(noise, stats.norm)
    assert len(np.unique(noise)) == noise.size

    design, rows = (np.column_stack([x, np.eye(3)[g]]) for x, g in ((X, GROUP), NEW.values()))
    covariance = np.linalg.inv(design.T @ design + np.diag([1 / 4, 1 / 9, 1 / 9, 1 / 9]))
    spread = np.sqrt(1 + np.diag(rows @ covariance @ rows.T))
    standard = (new["obs"].reshape(-1, 4) - rows @ covariance @ design.T @ Y) / spread
    assert np.abs([standard.mean(0), standard.std(0) - 1]).max() < 5 / post.min_ess**0.5


def test_a_seed_repeats_and_the_fitted_rows_are_the_default(fit):
    _, post = fit
    first = post.predict()
    assert first["obs"].shape == (4, 1100, 30)
    np.testing.assert_array_equal(first["obs"], post.predict(seed=first.seed)["obs"])
    assert not np.array_equal(first["obs"], post.predict()["obs"])


def test_the_prior_has_every_variable(mw, fit):
    prior = mw.sample_prior(fit[0], 3000, seed=1)
    assert prior.shapes == {"slope": (), "level": (3,), "mean": (30,), "obs": (30,)}
    assert_follows(prior["slope"], stats.norm(0, 2))
    assert_follows(prior["level"], stats.norm(0, 3))
    assert_follows(prior["obs"][0, :, 0], stats.norm(0, np.sqrt(4 * X[0] ** 2 + 10)))


def test_what_the_draws_lack_is_refused(mw, fit):
    target, post = fit
    with pytest.raises(mx.InvalidArgumentError, match=r"index 3 is out of bounds.*was not fitted"):
        post.predict(target.with_data(x=np.zeros(2), group=np.array([0, 3])))
    with pytest.raises(mx.PreconditionError, match=r"needs the draws of \['level'\]"):
        mw.sample(target, 2, 20, 20, variables=["slope"]).predict()
    stored = pickle.loads(pickle.dumps(post))
    with pytest.raises(mx.PreconditionError, match="pass it as target="):
        stored.predict()
    np.testing.assert_array_equal(stored.predict(target, 3)["obs"], post.predict(seed=3)["obs"])


@pytest.mark.long
def test_other_data_of_the_same_shape_compile_nothing(fit, monkeypatch):
    target, post = fit
    post.predict(target.with_data(**NEW))
    monkeypatch.setattr(pytensor.compile.mode, "get_mode", None)
    monkeypatch.setattr("mixwell.frontends.pymc.forward.function_of_data", None)
    monkeypatch.setattr(numpyro, "sample", None)
    other = post.predict(target.with_data(x=np.zeros(4), group=np.zeros(4, int)))
    np.testing.assert_allclose(other["mean"][..., 3], post["level"][..., 0], rtol=1e-6)


@pytest.mark.long
def test_a_pymc_model_is_left_alone_and_its_labels_are_checked(mw):
    target = pymc_groups()
    model, post = target._model, mw.sample(target, 2, 50, 50)
    generator = model["obs"].owner.inputs[0]
    state = generator.get_value().bit_generator.state
    post.predict(target.with_data(**NEW)), mw.sample_prior(target, 5)
    assert model["obs"].owner.inputs[0] is generator and generator.get_value().bit_generator.state == state
    np.testing.assert_array_equal(model["x"].get_value(), X)
    model.set_dim("site", 3, ["a", "c", "d"])
    with pytest.raises(mx.InvalidArgumentError, match="label c along the dim 'site' where the fit had b"):
        post.predict()
    model.set_dim("site", 4, list("abcd"))
    with pytest.raises(
        mx.InvalidArgumentError, match=r"'level' the shape \(4,\), but it was fitted with \(3,"
    ):
        post.predict()


@pytest.mark.long
@pytest.mark.parametrize("loop", [False, True], ids=["in blocks", "draw by draw"])
def test_compound_pymc_distributions(mw, loop):
    with pm.Model() as model:
        centre = pm.Normal("centre", 0, 1)
        pm.MvNormal("pair", np.zeros(2), [[1, 0.8], [0.8, 1]])
        pm.Dirichlet("shares", np.ones(3))
        pm.ZeroSumNormal("contrast", shape=4)
        pm.GaussianRandomWalk("walk", sigma=1, init_dist=pm.Normal.dist(), shape=4)
        pm.NormalMixture("mixed", [0.3, 0.7], [-20, 20], 1, observed=np.zeros(2))
        pm.Censored("censored", pm.Normal.dist(centre), 0, None, observed=np.ones(3))
        pm.Categorical("kind", [0.2, 0.8], observed=[0, 1])
        pm.Deterministic("soft", pm.math.log1pexp(centre))
        if loop:
            pm.AR("series", [0.5], 1, init_dist=pm.Normal.dist(), shape=3)
    target = mx.from_pymc(model)
    prior = mw.sample_prior(target, 600, seed=1).pooled()
    assert (target._source.forward(None)._many is None) == loop
    assert ("_one" in vars(target._source.forward(None))) == loop
    assert_follows(prior["pair"] @ [1, -1], stats.norm(0, 0.4**0.5))
    assert_follows(prior["shares"][:, 0], stats.beta(1, 2))
    assert_follows(prior["contrast"][:, 0], stats.norm(0, 0.75**0.5))
    assert_follows(prior["walk"][:, 3], stats.norm(0, 2))
    assert_follows(np.abs(prior["mixed"]), stats.norm(20))
    np.testing.assert_allclose(prior["soft"], np.logaddexp(0, prior["centre"]))
    for hits, chance in (prior["mixed"] > 0, 0.7), (prior["censored"][:, 0] == 0, 0.5), (prior["kind"], 0.8):
        assert stats.binomtest(int(hits.sum()), hits.size, chance).pvalue > LEVEL
    if loop:
        assert_follows(prior["series"][:, 1], stats.norm(0, 1.25**0.5))


@pytest.mark.long
def test_pymc_observations_that_fix_the_length_are_named(mw):
    with pm.Model() as model:
        pm.Normal("obs", pm.Normal("slope") * pm.Data("x", X), observed=pm.Data("y", Y))
    with pytest.raises(mx.InvalidArgumentError, match="placeholders for the observations"):
        mw.sample_prior(mx.from_pymc(model).with_data(x=X[:3]))


@pytest.mark.long
def test_what_a_pymc_prior_cannot_follow_is_named(mw):
    with pm.Model() as model:
        cuts = pm.Normal("cuts", [0, 1], transform=pm.distributions.transforms.ordered)
        pm.Potential("penalty", -(cuts.sum() ** 2))
        pm.Normal("obs", cuts, observed=[0.0, 1.0])
    with pytest.warns(mx.MixwellWarning):
        notes = mw.sample_prior(mx.from_pymc(model), 5).warnings
    assert "Potential 'penalty'" in notes[0] and "'ordered' of 'cuts'" in notes[1]
    with pytest.raises(mx.ModelError, match="ignores the Potential"):
        mw.calibrate(mx.from_pymc(model))
    with model:
        pm.Flat("free")
    with pytest.raises(mx.ModelError, match="'free' is flat"):
        mw.sample_prior(mx.from_pymc(model))


@pytest.mark.long
def test_numpyro_with_no_observations_more_groups_or_a_gap(mw):
    target = numpyro_groups()
    post = mw.sample(target, 2, 50, 50)
    given, absent = (post.predict(target.with_data(**NEW, y=y), seed=1) for y in (np.zeros(4), None))
    assert absent.observed == ["obs"]
    np.testing.assert_array_equal(given["mean"], absent["mean"])
    assert_follows(absent["obs"] - absent["mean"], stats.norm)
    with pytest.raises(mx.InvalidArgumentError, match=r"'level' the shape \(5,\)"):
        post.predict(target.with_data(sites=5))
    assert "is NaN in places" in post.predict(target.with_data(x=X * np.nan)).warnings[0]


@pytest.mark.long
def test_numpyro_that_reads_its_data_and_has_no_plate(mw):
    def model(exposure, y):
        rate = numpyro.sample("rate", dist.Gamma(2, 1))
        numpyro.sample("count", dist.Poisson(rate * float(np.sum(exposure))), obs=y)
        numpyro.factor("penalty", -rate)

    target = mx.from_numpyro(model, np.ones(2), np.zeros(5, int))
    for total in 2, 50:
        prior = mw.sample_prior(target.with_data(exposure=np.full(2, total / 2)), 2000, seed=1)
        exact = stats.nbinom(2, 1 / (1 + total))
        assert prior["count"].shape == (1, 2000, 5)
        assert abs(prior["count"][..., 0].mean() - exact.mean()) < 4 * exact.std() / 2000**0.5
    assert prior.warnings == ["The simulation ignores the factor 'penalty'."]


@pytest.mark.long
def test_numpyro_with_a_loop(mw):
    def model(y):
        def step(level, value):
            level = numpyro.sample("level", dist.Normal(level, 1))
            numpyro.sample("obs", dist.Normal(level, 0.5), obs=value)
            return level, None

        scan(step, 0.0, y)

    target = mx.from_numpyro(model, np.arange(4.0))
    assert_follows(mw.sample_prior(target, seed=1)["level"][..., 3], stats.norm(0, 2))
    post = mw.sample(target, 2, 200, 100, seed=1)
    new = post.predict(seed=1)
    assert_follows(new["obs"] - post["level"], stats.norm(0, 0.5))
    assert "later in their loop" in new.warnings[0]


@pytest.mark.parametrize("family", ["normal", "bernoulli", "poisson"])
def test_a_regression_simulates_its_family(mw, family):
    rows = np.array([[1, 0.5], [1, -2.0]])
    prior = mw.sample_prior(mx.Regression(rows, [0, 1], family, 0.5, 3), 4000, seed=1).pooled()
    assert_follows(prior["beta"], stats.norm(0, 0.5))
    predictor = prior["beta"] @ rows.T
    if family == "normal":
        assert_follows(prior["sigma"], stats.halfnorm(0, 3))
        assert_follows((prior["y"] - predictor) / prior["sigma"][:, None], stats.norm)
    else:
        exact = stats.poisson(np.exp(predictor))
        exact = stats.bernoulli(special.expit(predictor)) if family == "bernoulli" else exact
        jitter = np.random.default_rng(0).uniform(size=predictor.shape)
        places = exact.cdf(prior["y"]) - jitter * exact.pmf(prior["y"])
        assert_follows(places[predictor > 0], stats.uniform)


def test_a_regression_predicts_from_x_alone(mw):
    target = mx.Regression(X[:, None], Y, "normal")
    post = mw.sample(target, 2, 300, 100, seed=1)
    new = post.predict(target.with_data(X=[[10.0]]), seed=1)["y"]
    assert_follows((new - 10 * post["beta"]) / post["sigma"][..., None], stats.norm)
    with pytest.raises(mx.InvalidArgumentError, match="give X the same columns"):
        post.predict(target.with_data(X=np.ones((3, 2))))
    with pytest.raises(mx.InvalidArgumentError, match=r"X\[0, 0\] is nan"):
        post.predict(target.with_data(X=[[np.nan]]))


def test_gaussians_and_mixtures_are_drawn_directly(mw):
    cov = np.array([[4, 1.8], [1.8, 1]])
    x = mw.sample_prior(mx.Gaussian([1, 2], cov), 3000, seed=1)["x"]
    assert_follows(x @ [1, -2], stats.norm(-3, 0.8**0.5))
    for kind, covariances in {
        "tied": cov,
        "diag": [[4, 1]] * 2,
        "spherical": [4, 4],
        "full": [cov] * 2,
    }.items():
        x = mw.sample_prior(mx.Mixture([1, 3], [[-50, 0], [50, 0]], covariances, kind), 3000, 1)["x"][0, :, 0]
        assert_follows(np.abs(x), stats.norm(50, 2))
        assert stats.binomtest(int((x > 0).sum()), 3000, 0.75).pvalue > LEVEL
    with pytest.raises(mx.InvalidArgumentError, match="positive definite"):
        mw.sample_prior(mx.Gaussian([0, 0], [[1, 2], [2, 1]]))


@pytest.mark.long
def test_a_torch_model_gives_its_derived_values_or_says_what_is_missing(mw):
    def log_prob(slope, x, y):
        return {"y": -0.5 * (y - slope * x) ** 2}

    arguments = log_prob, {"slope": mx.real()}, {"x": X, "y": Y}
    target = mx.Model(*arguments, derived=lambda slope, x: {"mean": slope * x})
    post = mw.sample(target, 2, 50, 50)
    new = post.predict(target.with_data(x=[2.0], y=[0.0]))
    np.testing.assert_allclose(new["mean"][..., 0], 2 * post["slope"], rtol=1e-6)
    with pytest.raises(mx.InvalidArgumentError, match="derived="):
        post.predict(mx.Model(*arguments))
    with pytest.raises(mx.InvalidArgumentError, match="only a log density"):
        mw.sample_prior(target)


@pytest.mark.long
def test_draws_that_belong_to_the_fitted_rows_are_not_silently_given_to_new_ones(mw):
    with pm.Model() as model:
        pm.Normal("obs", pm.Normal("effect", 10 * pm.Data("x", X), 0.1), 1, observed=10 * X)
    post = mw.sample(target := mx.from_pymc(model), 2, 100, 100, seed=1)
    assert not post.predict(target.with_data(x=X.copy())).warnings
    with pytest.warns(mx.MixwellWarning, match="'x' has other values.*kept the draws of 'effect'"):
        post.predict(target.with_data(x=-X))
    pm.set_data({"x": -X}, model)
    assert "kept the draws of 'effect'" in post.predict().warnings[0]


def test_as_many_new_rows_get_no_warning_if_no_parameter_goes_by_row(fit):
    target, post = fit
    assert not post.predict(target.with_data(x=-X)).warnings


def test_columns_in_another_order_and_data_in_place_of_a_target_are_pointed_out(mw):
    frame = pd.DataFrame({"x": X, "group": GROUP})
    post = mw.sample(target := mx.Regression(frame, Y, "normal"), 2, 20, 20, seed=1)
    assert not post.predict(target.with_data(X=frame[:3])).warnings
    with pytest.warns(mx.MixwellWarning, match=r"'X' has the columns \['group', 'x'\]"):
        post.predict(target.with_data(X=frame[["group", "x"]][:3]))
    for data in frame, {"X": frame}:
        with pytest.raises(mx.InvalidArgumentError, match=r"predict\(target.with_data"):
            post.predict(data)
    with pytest.raises(mx.MixwellError, match="no argument 'var_names'; use variables="):
        post.summary(var_names="beta")


@pytest.mark.long
def test_data_beyond_the_box_of_an_hsgp_get_a_warning(mw):
    def build(process, x):
        with pm.Model():
            f = process.prior("f", X=pm.Data("x", x)[:, None])
            pm.Normal("obs", f, 0.1, observed=pm.Data("y", np.sin(x / 2)), shape=f.shape)
            return mx.from_pymc()

    def is_warned(result):
        return any("'x' reaches beyond" in warning for warning in result.warnings)

    x = np.linspace(0, 10, 30)
    target = build(pm.gp.HSGP(m=[12], c=1.5, cov_func=pm.gp.cov.ExpQuad(1, 2.0)), x)
    within, beyond = (target.with_data(x=new, y=np.sin(new / 2)) for new in (x / 2, x * 3))
    with pytest.warns(mx.MixwellWarning, match="as in entry 1, 'x' reaches beyond"):
        good, bad = mw.submit_sample_batch([within, beyond], 2, 200, 200, seed=1).result()
    assert np.abs(good["f"].mean((0, 1)) - np.sin(x / 4)).max() < 0.1 and not is_warned(good)
    assert np.abs(bad["f"].mean((0, 1)) - np.sin(x * 1.5)).max() > 0.5 and is_warned(bad)
    assert is_warned(good.predict(beyond)) and is_warned(mw.sample(beyond, 2, 20, 20, seed=1))
    periodic = build(pm.gp.HSGPPeriodic(m=3, cov_func=pm.gp.cov.Periodic(1, period=4, ls=1.0)), x)
    assert not periodic.with_data(x=x * 3)._range_warnings()
