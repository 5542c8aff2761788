"""Models with discrete latents, and with values that are made after sampling, through a server."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import mixwell as mx
from mixwell.modeling.discrete import steps

pm, pt, numpyro, jax = map(pytest.importorskip, ["pymc", "pytensor.tensor", "numpyro", "jax"])
jnp, dist, sample = jax.numpy, numpyro.distributions, numpyro.sample
pytestmark = pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
long = pytest.mark.long
CENTRES, Y = np.array([-1.0, 2.0]), np.array([-1.3, 0.2, 0.6, 2.4, 1.1, -0.4, 40.0, 1.7, 0.9])
SHARES = np.linspace(0, 1, 2001)[1:-1, None]


def in_pymc():
    with pm.Model(coords={"row": list("abcdefghi")}) as model:
        share, y = pm.Beta("share", 1, 1), pm.Data("values", Y, dims="row")
        label = pm.Bernoulli("label", share, dims="row")
        centre = pm.Deterministic("centre", pm.math.constant(CENTRES)[label], dims="row")
        pm.Normal("y", centre, observed=y, dims="row")
        pm.Deterministic("twice", 2 * pm.Poisson("visits", 1 + 4 * label[2]))
    return mx.from_pymc(model)


def mixture(values):
    share = sample("share", dist.Beta(1, 1))
    with numpyro.plate("row", len(values)):
        label = sample("label", dist.Bernoulli(share))
        sample("y", dist.Normal(numpyro.deterministic("centre", jnp.asarray(CENTRES)[label])), obs=values)
    numpyro.deterministic("twice", 2 * sample("visits", dist.Poisson(1.0 + 4 * label[2])))


def in_numpyro():
    return mx.from_numpyro(mixture, Y)


def exact(y=Y):
    """Each label's mean, the log evidence, and each row's log density given the others."""
    low, high = np.log(1 - SHARES) + stats.norm.logpdf(y, -1), np.log(SHARES) + stats.norm.logpdf(y, 2)
    rows = np.logaddexp(low, high)
    total = rows.sum(1)
    without = special.logsumexp(total[:, None] - rows, 0)
    evidence = special.logsumexp(total)
    return special.softmax(total) @ np.exp(high - rows), evidence - np.log(2000), evidence - without


def assert_right(post, y=Y, slack=0.05):
    label, visits = post["label"], post["visits"]
    assert label.dtype.kind == visits.dtype.kind == "i"
    np.testing.assert_allclose(label.mean((0, 1)), exact(y)[0], atol=slack)
    np.testing.assert_array_equal(post["centre"], CENTRES[label])
    np.testing.assert_array_equal(post["twice"], 2 * visits)
    for value in 0, 1:
        own = visits[label[..., 2] == value]
        assert abs(own.mean() - (1 + 4 * value)) < 5 * np.sqrt((1 + 4 * value) / len(own))
    summary = post.summary(labels=False)["mean"]
    np.testing.assert_allclose(
        summary[["label[2]", "visits"]], [label[..., 2].mean(), visits.mean()], rtol=1e-5
    )


both = pytest.mark.parametrize("make", [in_pymc, pytest.param(in_numpyro, marks=long)])


@both
def test_a_result_has_the_latents_and_what_follows_from_them(mw, make, tmp_path):
    post = mw.sample(target := make(), chains=4, seed=0)
    assert list(target.layout) == ["share"] and "centre" not in post._values  # not yet computed
    assert not post.warnings  # although one label is certain
    post.save(tmp_path / "post")
    for each in post, mx.load(tmp_path / "post"), pickle.loads(pickle.dumps(post)):
        assert_right(each)
    np.testing.assert_allclose(post.loo().pointwise, exact()[2], atol=0.05)
    earlier = {name: post[name] for name in ("label", "visits")}
    assert_right(post.extend(100))
    for name, values in earlier.items():
        np.testing.assert_array_equal(post[name][:, :-100], values)


@long
@both
def test_exports_predictions_and_chosen_variables(mw, make):
    post = mw.sample(target := make(), chains=4, seed=0)
    exported = post.to_arviz()
    assert exported.posterior["label"].dims[2] == exported.log_likelihood["y"].dims[2] == "row"
    residuals = post.predict(seed=0)["y"] - post["centre"]
    assert abs(residuals.mean()) < 0.03 and abs(residuals.std() - 1) < 0.03
    with pytest.raises(mx.InvalidArgumentError, match="'label' the shape"):
        post.predict(target.with_data(values=Y[:5]))
    chosen = mw.sample(target, chains=4, seed=0, variables=["twice", "share"], init={"share": 0.5})
    assert "twice" in chosen and "visits" not in chosen and "centre" not in chosen
    assert abs(chosen["twice"].mean() - 2 * (1 + 4 * exact()[0][2])) < 0.5
    first, second = mw.create_chains(target, 4, seed=0).stream(100, block=50)
    assert first["label"].dtype.kind == "i" and (first["twice"] == 2 * first["visits"]).all()
    assert (first["visits"] != second["visits"]).any()
    np.testing.assert_array_equal(mw.draws(post.id)["label"], post["label"])


@long
@both
def test_other_methods(mw, make):
    post = mw.sample(target := make(), sampler=mx.SMC(), seed=0)
    assert_right(post)
    assert post.log_evidence == pytest.approx(exact()[1], abs=0.1)
    assert_right(mw.fit_vi(target, seed=0).sample(4000, seed=0), slack=0.08)


@long
@both
def test_a_batch(mw, make):
    sets = [Y, Y * 0.7, Y[:7]]
    job = mw.submit_sample_batch([make().with_data(values=y) for y in sets], seed=0)
    for post, y in zip(job.result(), sets, strict=True):
        assert_right(post, y)
        assert not post.warnings
    np.testing.assert_allclose(post.loo().pointwise, exact(y)[2], atol=0.05)
    assert (0, "label[2]") in job.summary().index


@long
def test_the_latents_outlast_the_connection(server):
    with mx.connect(server.address) as mw:
        post = mw.sample(in_numpyro(), chains=4, seed=0)
    assert_right(post)


@long
def test_the_probe_refuses_a_wrong_sum(mw, monkeypatch):
    total = steps._total
    monkeypatch.setattr(steps, "_total", lambda graph, pieces, shape: total(graph, pieces, shape) * 1.001)
    with pytest.raises(mx.InvalidArgumentError, match="summed over its discrete latents, gives"):
        mw.log_density(in_pymc(), [[0.0]])


def spectrum_in_pymc():
    with pm.Model() as model:
        x = pm.Normal("x", shape=(2, 2))
        pm.Deterministic("sum", x.sum())
        pm.Deterministic("norm", pt.linalg.svd(x, compute_uv=False)[0])
    return mx.from_pymc(model)


def spectrum_in_numpyro():
    def model():
        x = sample("x", dist.Normal().expand([2, 2]))
        numpyro.deterministic("sum", x.sum())
        numpyro.deterministic("norm", jnp.linalg.svd(x, compute_uv=False)[0])

    return mx.from_numpyro(model)


@long
@pytest.mark.parametrize("make", [spectrum_in_pymc, spectrum_in_numpyro])
def test_the_library_computes_a_deterministic_that_the_graph_cannot(mw, make):
    post = mw.sample(make(), chains=4, seed=0)
    np.testing.assert_allclose(post["norm"], np.linalg.norm(post["x"], 2, (2, 3)), rtol=1e-5)
    assert post.summary().loc["norm", "ess_bulk"] > 400 and not post.warnings


@long
@pytest.mark.parametrize("make", [spectrum_in_pymc, spectrum_in_numpyro])
def test_the_probe_refuses_a_wrong_deterministic(mw, make):
    target = make()
    variables = target._trace.graph._message.variables
    (wrong,) = (x for x in variables if x.name == "sum")
    target._trace.graph._message.nodes[wrong.node].op = "reduce_max"
    with pytest.raises(mx.InvalidArgumentError, match=r"function gives sum = .* but its graph gives"):
        mw.log_density(target, np.zeros((1, 4)))


@long
def test_missing_counts_follow_the_data_that_were_fitted(mw):
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, 1) * pm.Data("exposure", 1.0)
        pm.Poisson("y", rate, observed=np.ma.masked_equal([3, -1, 5, 4], -1))
        pm.Normal("height", pm.Poisson("next", rate), 0.1)
        pm.Normal("kept", rate)
    post = mw.sample(target := mx.from_pymc(model), chains=4, seed=0)
    assert list(target.layout) == ["rate", "kept"]  # a continuous one keeps its place in a position
    pm.set_data({"exposure": 50.0}, model)
    post.extend(1000)
    missing = post["y_unobserved"][..., 0]
    assert missing.mean() == pytest.approx(3.5, abs=0.12) and missing.var() == pytest.approx(
        3.5 * 1.25, abs=0.4
    )
    assert (post["y"] == np.stack(np.broadcast_arrays(3, missing, 5, 4), -1)).all()
    assert (post["height"] - post["next"]).std() == pytest.approx(0.1, abs=0.01)


@long
def test_a_masked_site_and_a_forecast_in_numpyro(mw):
    def model(y):
        rate = sample("rate", dist.Gamma(2, 1))
        with numpyro.plate("rows", 4):
            sample("y", dist.Poisson(rate), obs=y, obs_mask=np.array([True, False, True, True]))
        sample("forecast", dist.Poisson(rate))

    post = mw.sample(mx.from_numpyro(model, np.array([3, 0, 5, 4])), chains=4, draws=2000, seed=0)
    assert (post["y"][..., [0, 2, 3]] == [3, 5, 4]).all()
    assert [post["y"][..., 1].mean(), post["forecast"].mean()] == pytest.approx([3.5, 3.5], abs=0.12)
    loo = post.loo()
    assert loo.se == pytest.approx(np.sqrt(3 * loo.pointwise[[0, 2, 3]].var())) and "of 3 obs" in repr(loo)


@long
def test_missing_values_of_a_zero_inflated_count(mw):
    with pm.Model() as model:
        counts = np.ma.masked_equal([3, -1, 5, 4], -1)
        pm.ZeroInflatedPoisson("y", 0.6, pm.Gamma("rate", 2, 1), observed=counts)
    post = mw.sample(mx.from_pymc(model), chains=4, draws=2000, seed=0)
    # No count is zero, so the rate's posterior is Gamma(14, 4).
    assert [post["rate"].mean(), post["y"][..., 1].mean()] == pytest.approx([3.5, 0.6 * 3.5], abs=0.12)


@long
def test_the_sites_of_a_reversed_scan_keep_the_order_of_the_data(mw):
    from numpyro.contrib.control_flow import scan

    wanted = np.array([1, 1, 0, 0, 0])

    def step(level, y):
        level, state = (
            sample("level", dist.LogNormal(jnp.log(level), 3)),
            sample("state", dist.Bernoulli(0.5)),
        )
        sample("y", dist.Normal(jnp.stack([level, state]), 0.05), obs=y)
        sample("visits", dist.Poisson(50.0 * state + 1))
        return level, None

    target = mx.from_numpyro(lambda: scan(step, 1.0, np.c_[1.0 + wanted, wanted], reverse=True))
    post = mw.sample(target, chains=2, draws=200, seed=0)
    assert (post["state"] == wanted).all()
    np.testing.assert_allclose(post["visits"].mean((0, 1)), 50 * wanted + 1, atol=2)
    np.testing.assert_allclose(post.predict()["y"].mean((0, 1)), np.c_[1 + wanted, wanted], atol=0.05)
    at_the_data, reversed_ = (target._unconstrain({"level": 1.0 + x}) for x in (wanted, wanted[::-1]))
    assert mw.log_density(target, at_the_data)[0] > mw.log_density(target, reversed_)[0] + 100


def mean_of_labels():
    pm.Normal("y", pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=150).mean(), observed=0.3)


def bounded_by_a_label():
    pm.Normal("y", pm.Uniform("x", 0, 1 + pm.Bernoulli("z", 0.5)), observed=0.3)


REFUSALS = {
    r"'z' takes 2\^150 \(about 10\^45\) combinations .*'y' ties 150": mean_of_labels,
    "'n' has no fixed, finite range.*pm.Truncated": lambda: pm.Binomial(
        "y", pm.Poisson("n", 9), pm.Beta("p", 1, 1), observed=3
    ),
    "bounds of 'x' depend on a discrete latent": bounded_by_a_label,
    "index 2, which is out of range for size 2": lambda: pm.Normal(
        "y",
        pm.Normal("mu", shape=(3, 2))[np.arange(3), pm.DiscreteUniform("z", 1, 2, shape=3)],
        observed=Y[:3],
    ),
    "every free variable is discrete": lambda: pm.Normal("y", pm.Bernoulli("z", 0.5), observed=0.3),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pm.Model() as model:
        REFUSALS[message]()
    with pytest.raises(mx.ModelError, match=message):
        mx.from_pymc(model)
