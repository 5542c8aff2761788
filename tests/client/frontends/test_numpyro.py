"""NumPyro models from end to end: draws, labels, precision and refusals."""

import dataclasses
import types

import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
import xarray

import mixwell as mx
from tests import references
from tests.densities import message_of

numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
jnp, dist, sample, plate = jax.numpy, numpyro.distributions, numpyro.sample, numpyro.plate
SITE_OF = np.arange(12) % 3
HEIGHTS = np.array([3.0, -1, 1])[SITE_OF] + np.sin(np.arange(12.0))
PRECISION = 1 / 4 + 4 / 0.25
LEVELS = (0.5 / 4 + np.bincount(SITE_OF, HEIGHTS) / 0.25) / PRECISION


def sites(site_of, height=None):
    with plate("site", 3):
        level = sample("level", dist.Normal(0.5, 2))
    numpyro.deterministic("gap", level[1:] - level[0])
    sample("bound", dist.Uniform(level[0], 9))
    with plate("tree", len(site_of)):
        sample("height", dist.Normal(level[site_of], 0.5), obs=height)


@pytest.fixture(scope="module")
def target():
    return mx.from_numpyro(sites, jnp.asarray(SITE_OF), height=jnp.asarray(HEIGHTS))


def test_draws_keep_their_labels_and_serve_arviz_and_numpyro(mw, target):
    az = pytest.importorskip("arviz")
    assert not jax.config.jax_enable_x64 and message_of(target).graph.probe.tolerance == 1e-7
    post = mw.sample(target, chains=4, draws=500, seed=1)
    assert list(post) == ["level", "gap", "bound"]
    summary = post.summary()
    wanted = [*LEVELS, *(LEVELS[1:] - LEVELS[0]), (LEVELS[0] + 9) / 2]
    assert (np.abs(summary["mean"] - wanted) < 5 * summary["mcse_mean"]).all()
    np.testing.assert_allclose(summary["sd"].iloc[:3], PRECISION**-0.5, rtol=0.1)
    idata = post.to_arviz(dims={"gap": "other"}, coords={"site": list("abc"), "other": list("bc")})
    np.testing.assert_array_equal(idata.posterior["level"].sel(site="b"), post["level"][..., 1])
    np.testing.assert_array_equal(idata.posterior["gap"].sel(other="c"), post["gap"][..., 1])
    np.testing.assert_allclose(idata.observed_data["height"], HEIGHTS, rtol=1e-6)
    assert idata.log_likelihood["height"].dims == ("chain", "draw", "tree")
    theirs = numpyro.infer.log_likelihood(sites, dict(post), SITE_OF, HEIGHTS, batch_ndims=2)
    np.testing.assert_allclose(idata.log_likelihood["height"], theirs["height"], atol=1e-4)
    assert np.isfinite(np.asarray(az.loo(idata, pointwise=True).pareto_k)).all()
    predicted = numpyro.infer.Predictive(sites, post.pooled())(jax.random.key(0), SITE_OF)
    np.testing.assert_allclose(predicted["height"].mean(0), LEVELS[SITE_OF], atol=0.1)
    with pytest.raises(mx.InvalidArgumentError, match="dims and coords do not fit posterior"):
        post.to_arviz(coords={"site": ["a", "b"]})


def test_init_follows_a_support_that_depends_on_another_site(mw, target):
    chains = mw.create_chains(target, init={"level": [[1.0, 0, 0], [5, 0, 0]] * 2, "bound": 7.0})
    np.testing.assert_allclose(chains.step(0).positions[:2], [[1, 0, 0, np.log(3)], [5, 0, 0, 0]], atol=1e-6)
    with pytest.raises(mx.InvalidArgumentError, match=r"init\['bound'\] is not strictly inside"):
        mw.create_chains(target, init={"level": [8.0, 0, 0], "bound": 7.0})


@pytest.mark.long
def test_vi_takes_the_model_and_changed_arrays_are_seen(mw):
    heights = np.zeros(12)
    target = mx.from_numpyro(sites, SITE_OF, heights)
    heights[:] = HEIGHTS
    draws = mw.fit_vi(target, seed=0).sample(2000, seed=1)
    np.testing.assert_allclose(draws["level"].mean((0, 1)), LEVELS, atol=0.05)


def test_a_dict_argument_keeps_its_order():
    def model(scales):
        for name, scale in scales.items():
            sample(name, dist.Normal(0, scale))

    assert list(mx.from_numpyro(model, {"b": 1.0, "a": 2.0}).layout) == ["b", "a"]


def test_the_user_s_32_bit_runs_and_the_trace_do_not_break_each_other():
    def model_of(site_of):
        return lambda: sample("y", dist.Normal(sample("x", dist.Normal().expand([3]))[site_of]), obs=HEIGHTS)

    def in_32_bits(model):
        return jax.make_jaxpr(lambda x: numpyro.infer.util.potential_energy(model, (), {}, {"x": x}))

    traced_first, run_first = model_of(SITE_OF.copy()), model_of(SITE_OF.copy())
    targets = [mx.from_numpyro(traced_first)]
    programs = [in_32_bits(model)(jnp.zeros(3)) for model in (traced_first, run_first)]
    targets.append(mx.from_numpyro(run_first))
    assert not any("64" in str(x.dtype) for program in programs for x in program.consts)
    assert [message_of(target).graph.probe.tolerance for target in targets] == [1e-7, 1e-7]


def test_imputed_values_are_not_reported_as_observed():
    def model():
        filled = jnp.asarray(HEIGHTS).at[3].set(sample("gap", dist.Normal().mask(False)))
        sample("height", dist.Normal(0, 2), obs=filled)
        sample("weight", dist.Normal(filled), obs=HEIGHTS)

    assert list(mx.from_numpyro(model)._labels().observed) == ["weight"]


def test_a_changed_data_frame_is_seen():
    def model(frame):
        sample("y", dist.Normal(sample("x", dist.Normal())), obs=frame["y"].to_numpy())

    target = mx.from_numpyro(model, frame := pandas.DataFrame({"y": HEIGHTS, "site": list("abc") * 4}))
    before = message_of(target).graph.probe.values
    frame["y"] = -HEIGHTS
    assert message_of(target).graph.probe.values != before
    np.testing.assert_array_equal(target._labels().observed["y"], -HEIGHTS)


@dataclasses.dataclass
class Survey:
    y: np.ndarray


@pytest.mark.parametrize("as_global", [False, True])
@pytest.mark.parametrize(
    ("holder", "cells"),
    [
        (Survey, lambda x: x.y),
        (lambda y: types.SimpleNamespace(y=y), lambda x: x.y),
        (torch.from_numpy, lambda x: x.numpy()),
        (xarray.DataArray, lambda x: x.to_numpy()),
        (lambda y: xarray.Dataset({"y": ("tree", y)}), lambda x: x["y"].to_numpy()),
        (lambda y: scipy.sparse.csr_array(y[None]), lambda x: x.data),
    ],
)
def test_a_change_inside_any_holder_of_data_is_seen(holder, cells, as_global):
    def model(given):
        sample("y", dist.Normal(sample("x", dist.Normal())), obs=cells(given))

    data = holder(HEIGHTS.copy())
    target = mx.from_numpyro(lambda: model(data)) if as_global else mx.from_numpyro(model, data)
    before = message_of(target).graph.probe.values
    cells(data)[:] = -HEIGHTS
    assert message_of(target).graph.probe.values != before


def noisy():
    numpyro.deterministic("new", dist.Normal(sample("x", dist.Normal())).sample(numpyro.prng_key()))


def subsampled():
    with plate("tree", 12, subsample_size=4) as rows:
        sample("y", dist.Normal(0, 1), obs=HEIGHTS[rows])


def branching():
    if sample("x", dist.Normal()) > 0:
        numpyro.factor("f", 1.0)


def tilted(function):
    return lambda: numpyro.factor("tilt", function(sample("x", dist.Normal().expand([3]))).sum())


REFUSALS = {
    "every latent site is discrete": lambda: sample("k", dist.Bernoulli(0.3)),
    "'tree' subsamples 4 of 12.*remove subsample_size": subsampled,
    r"test_numpyro.py:\d+: TracerBoolConversionError.*jnp.where.*\n +if sample": branching,
    r"test_numpyro.py:\d+, the site 'tilt': index 3 is out of range for size 3": tilted(
        lambda x: x[SITE_OF + 1]
    ),
    "index 5 is out of range": tilted(lambda x: x[5]),
    "'tilt'.*'svd'.*Use eigh": tilted(lambda x: jnp.linalg.svdvals(jnp.diag(x))),
    "'tilt'.*complete QR.*reduced": tilted(lambda x: jnp.linalg.qr(x[:, None], "complete")[0]),
    "'tilt'.*'while'.*lax.scan": tilted(lambda x: jax.lax.while_loop(lambda x: x[0] > 1, jnp.sqrt, x)),
    r"test_numpyro.py:\d+: .*prng_key.*Predictive": noisy,
    r"test_numpyro.py:\d+: .*pandas data as arrays": lambda: numpyro.factor(
        "f", pandas.Series(HEIGHTS) * sample("x", dist.Normal().expand([12]))
    ),
    "'parts' is a dict": lambda: numpyro.deterministic("parts", {"x": sample("x", dist.Normal())}),
    "no latent sample site": lambda: sample("y", dist.Normal(), obs=1.0),
    "'x' is a Delta": lambda: sample("x", dist.Delta(1.0)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause_and_a_remedy(message):
    with pytest.raises(mx.ModelError, match=message):
        mx.from_numpyro(REFUSALS[message])


def handled(frame):
    from numpyro.contrib.hsgp.approximation import hsgp_matern
    from numpyro.handlers import mask, reparam, scale, scope
    from numpyro.infer.reparam import TransformReparam

    with scope(prefix="trend"):
        trend = hsgp_matern(frame["x"].to_numpy(), 2.5, 1.0, sample("length", dist.LogNormal()), 2.0, 5)
    with reparam(config={"level": TransformReparam()}), plate("year", 2, dim=-2), plate("site", 3):
        level = sample(
            "level", dist.TransformedDistribution(dist.Normal(), dist.transforms.AffineTransform(1, 2))
        )
    with plate("tree", 12), scale(scale=np.arange(1.0, 13)), mask(mask=SITE_OF != 2):
        sample(
            "y", dist.Normal(level[0, SITE_OF] + trend, numpyro.param("noise", 2.0)), obs=frame["y"].values
        )
    with plate("row", 12):
        sample("z", dist.Gamma(2, jnp.exp(trend)), obs=jnp.exp(HEIGHTS), obs_mask=SITE_OF > 0)


def filtered(frame):
    from numpyro.contrib.control_flow import cond, scan

    moves, noise = sample("moves", dist.Normal(0, 0.3).expand([2, 2])), sample("noise", dist.HalfNormal())

    def kalman(state, y):
        mean, cov = moves @ state[0], moves @ state[1] @ moves.T + jnp.eye(2)
        sample("y", dist.Normal(mean[0], jnp.sqrt(spread := cov[0, 0] + noise)), obs=y)
        gain = cov[0] / spread
        pushed = mean + gain * (y - mean[0]) + 0.1 * sample("push", dist.Exponential(1.0))
        return (pushed, cov - jnp.outer(gain, cov[0])), numpyro.deterministic("mean", mean)

    scan(kalman, (jnp.zeros(2), jnp.eye(2)), frame["y"].to_numpy())
    numpyro.factor("f", cond(noise > 1, lambda _: -noise, lambda _: -(noise**2), None))


@pytest.mark.long
@pytest.mark.parametrize("model", [handled, filtered])
def test_more_of_numpyro(model, mw):
    case = references.numpyro_case(model, pandas.DataFrame({"x": np.linspace(-1, 1, 12), "y": HEIGHTS}))
    assert references.errors(case, [0.1, 0.5, 1]).max() < 1e-8
    assert (
        mw.sample(case[0], chains=2, draws=20, warmup=50, seed=0).to_arviz().log_likelihood["y"].shape[2]
        == 12
    )


@pytest.mark.long
def test_a_loop_over_the_model_s_own_float32_arrays_is_traced_in_float32(mw):
    series = jnp.asarray(HEIGHTS, jnp.float32)

    def model():
        rate = sample("rate", dist.Beta(2, 2))
        _, smooth = jax.lax.scan(lambda level, y: (level + rate * (y - level), level), series[0], series)
        sample("y", dist.Normal(smooth, 2), obs=series)

    target = mx.from_numpyro(model)
    value, _ = mw.log_density(target, [0.3])
    np.testing.assert_allclose(
        -value, numpyro.infer.util.potential_energy(model, (), {}, {"rate": 0.3}), 1e-5
    )
