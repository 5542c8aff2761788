"""PyMC models from end to end: draws, labels, initial values and refusals."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

import mixwell as mx
from mixwell import export
from mixwell.wire import codec
from tests import references
from tests.densities import density_of, interpreted, message_of

pm, az = pytest.importorskip("pymc"), pytest.importorskip("arviz")
pytensor, pt = pytest.importorskip("pytensor"), pytest.importorskip("pytensor.tensor")
SITES, SITE_OF = ["north", "south", "west"], np.arange(12) % 3
HEIGHTS = np.array([1003.0, 999, 1001])[SITE_OF] + np.sin(np.arange(12.0))


@pytest.fixture(autouse=True)
def without_compilers():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def sites():
    """Conjugate, and far from the origin."""
    with pm.Model(coords={"site": SITES, "tree": range(100, 112)}) as model:
        level = pm.Normal("level", 1000, 2, dims="site")
        pm.Deterministic("gap", level - level[0], dims="site")
        pm.Gamma("rate", 3, 2, initval=40)
        mean = level[pm.Data("site_of", SITE_OF, dims="tree")]
        pm.Normal("height", mean, 0.5, observed=pm.Data("measured", HEIGHTS, dims="tree"), dims="tree")
    return model


def exact_levels(heights):
    precision = 1 / 4 + 4 / 0.25
    return (1000 / 4 + np.bincount(SITE_OF, heights) / 0.25) / precision, precision**-0.5


def assert_levels(post, heights):
    summary, (means, deviation) = post.summary().iloc[:3], exact_levels(heights)
    assert (np.abs(summary["mean"] - means) < 5 * summary["mcse_mean"]).all()
    np.testing.assert_allclose(summary["sd"], deviation, rtol=0.1)


def test_draws_keep_their_labels_and_serve_arviz_and_pymc(mw):
    model = sites()
    post = mw.sample(mx.from_pymc(model), chains=4, draws=500, seed=1)
    assert list(post) == ["level", "rate", "gap"]
    assert_levels(post, HEIGHTS)
    assert abs(post["rate"].mean() - 1.5) < 5 * post.summary().loc["rate", "mcse_mean"]
    idata = post.to_arviz()
    gap = idata.posterior["gap"].sel(site="south")
    np.testing.assert_allclose(gap, post["level"][..., 1] - post["level"][..., 0], atol=1e-3)
    np.testing.assert_array_equal(idata.observed_data["height"].sel(tree=111), HEIGHTS[-1])
    np.testing.assert_array_equal(idata.constant_data["site_of"], SITE_OF)
    assert idata.log_likelihood["height"].dims == ("chain", "draw", "tree")
    exact = scipy.stats.norm.logpdf(HEIGHTS, post["level"][..., SITE_OF], 0.5)
    np.testing.assert_allclose(idata.log_likelihood["height"], exact, atol=1e-3)
    assert np.isfinite(np.asarray(az.loo(idata, pointwise=True).pareto_k)).all()
    predicted = pm.sample_posterior_predictive(idata, model=model, random_seed=0, progressbar=False)
    means = predicted.posterior_predictive["height"].mean(["chain", "draw"])
    np.testing.assert_allclose(means, exact_levels(HEIGHTS)[0][SITE_OF], atol=0.1)
    assert list(pickle.loads(pickle.dumps(post)).to_arviz().posterior["site"].values) == SITES


def test_new_data_are_seen_and_vi_takes_the_model(mw):
    with sites():
        target = mx.from_pymc()
        pm.set_data({"measured": HEIGHTS - 2})
    post = mw.sample(target, chains=4, draws=500, seed=2)
    assert_levels(post, HEIGHTS - 2)
    np.testing.assert_array_equal(post.to_arviz().observed_data["height"], HEIGHTS - 2)
    level = mw.fit_vi(target, seed=3).sample(2000, seed=4).to_arviz().posterior["level"]
    assert level.dims == ("chain", "draw", "site")
    np.testing.assert_allclose(level.mean(["chain", "draw"]), exact_levels(HEIGHTS - 2)[0], atol=0.05)


def test_chains_start_around_the_initial_values_or_at_init(mw):
    target = mx.from_pymc(sites())
    assert target.layout == {"level": (3,), "rate": ()}
    starts = mw.create_chains(target, chains=4, seed=0).step(0).positions
    assert np.abs(starts - [1000, 1000, 1000, np.log(40)]).max() <= 1
    assert len(np.unique(starts[:, 0])) == 4
    given = (
        mw.create_chains(target, init={"level": [998, 999, 997], "rate": [1.0, 2, 3, 4]}).step(0).positions
    )
    np.testing.assert_allclose(given, [[998, 999, 997, np.log(rate)] for rate in (1, 2, 3, 4)], rtol=1e-6)
    with pytest.raises(mx.InvalidArgumentError, match=r"init\['rate'\] is not strictly inside"):
        mw.create_chains(target, init={"level": [0, 0, 0], "rate": -1})
    with pytest.raises(mx.InvalidArgumentError, match=r"init\['level'\] has shape \(2,\)"):
        mw.create_chains(target, init={"level": [0, 0], "rate": 1})


def test_a_wrong_translation_is_caught_before_sampling(mw, monkeypatch):
    from mixwell.frontends.pymc import operations

    monkeypatch.setitem(operations.RULES, "AdvancedSubtensor1", lambda _, x, index: x.take(index[::-1]))
    monkeypatch.setitem(operations.RULES, "AdvancedSubtensor", operations.RULES["AdvancedSubtensor1"])
    with pytest.raises(mx.InvalidArgumentError, match="at a test point"):
        mw.sample(mx.from_pymc(sites()))


def test_a_model_is_traced_again_after_it_has_predicted():
    before = message_of(target := mx.from_pymc(model := sites())).graph.probe
    draws = {"level": np.full((1, 2, 3), 1000.0), "rate": np.ones((1, 2))}
    idata = export.to_arviz({"posterior": draws}, {}, target._labels())
    pm.sample_posterior_predictive(idata, model=model, progressbar=False)
    assert message_of(mx.from_pymc(model)).graph.probe == before


def test_a_model_with_no_density_at_its_start_is_still_verified(mw, monkeypatch):
    from mixwell.frontends.pymc import scalars

    with pm.Model() as model:
        x = pm.Normal("x")
        pm.Potential("beyond", pt.switch(x > 1.2, pt.sin(x), -np.inf))
    monkeypatch.setitem(scalars._RULES, "Sin", scalars._RULES["Cos"])
    with pytest.raises(mx.InvalidArgumentError, match="at a test point"):
        mw.log_density(mx.from_pymc(model), [2.0])


@pytest.mark.parametrize("order", [0, 2, 2.5, 40])
def test_bessel_functions_of_any_order(order):
    with pm.Model() as model:
        pm.Potential("log_bessel", pt.log(pt.ive(np.array([order, 3]), pm.Flat("x") ** 2 + 0.01))[0])
    roots = np.sqrt([0.0, 0.3, 7, 59.9, 60.1, 1e4])
    values, slopes = interpreted(density_of(mx.from_pymc(model)), torch.from_numpy(roots[:, None]))
    below, at, above = (scipy.special.ive(order + step, roots**2 + 0.01) for step in (-1, 0, 1))
    np.testing.assert_allclose(values, np.log(at), atol=1e-11)
    np.testing.assert_allclose(slopes[:, 0], 2 * roots * ((below + above) / (2 * at) - 1), atol=1e-9)


def test_a_failed_check_is_a_density_of_zero():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Normal("scale", 1), observed=[0.5, 1.0])
    values, _ = interpreted(density_of(mx.from_pymc(model)), torch.tensor([[-0.5], [0.5]]).double())
    assert values[0] == -np.inf < values[1]


def custom_operation():
    from pytensor.compile.ops import wrap_py

    pm.Potential("tilt", wrap_py([pt.dscalar], [pt.dscalar])(lambda x: x)(pm.Normal("x")))


def minibatch():
    pm.Normal("y", pm.Normal("x"), observed=pm.Minibatch(HEIGHTS, batch_size=3), total_size=12)


def until():
    from pytensor.scan.utils import until

    halves = pytensor.scan(
        lambda x: (x / 2, until(x < 1)), None, pm.Normal("x"), n_steps=9, return_updates=False
    )
    pm.Potential("last", halves[-1])


REFUSALS = {
    "'y' subsamples its data with pm.Minibatch": minibatch,
    "'tilt'.*'FromFunctionOp'.*runs no Python": custom_operation,
    "'last'.*until.*fixed number of steps": until,
    "'y'.*'SVD'.*Use eigh": lambda: pm.Potential("y", pt.linalg.svd(pm.Normal("x", shape=(2, 2)))[1]),
    "'y'.*'solve_discrete_are'.*scan": lambda: pm.Potential(
        "y", pt.linalg.solve_discrete_are(pm.Normal("x", shape=(2, 2)), *[np.eye(2)] * 3)
    ),
    "'y'.*mask.*pt.switch": lambda: pm.Potential("y", (x := pm.Normal("x", shape=3))[x > 0].sum()),
    "out of bounds.*start at 0": lambda: pm.Normal(
        "y", pm.Normal("x", shape=3)[SITE_OF + 1], observed=HEIGHTS
    ),
    "'y'.*random numbers": lambda: pm.Potential("y", pm.Normal.dist(pm.Normal("x"))),
    "no free variable": lambda: pm.Normal("y", observed=1.0),
    "'y' is a Simulator": lambda: pm.Simulator("y", lambda r, x, size: x, pm.Normal("x"), observed=1.0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals_name_the_cause_and_a_remedy(message):
    with pm.Model() as model:
        REFUSALS[message]()
    with pytest.raises(mx.ModelError, match=message):
        mx.from_pymc(model)


def test_only_a_model_is_taken():
    with pytest.raises(mx.InvalidArgumentError, match=r"pass a pymc\.Model"):
        mx.from_pymc()
    with pytest.raises(mx.InvalidArgumentError, match="from_pymc"):
        mx.targets.encode_target("target", sites(), None)


def imputed():
    y = np.where(SITE_OF == 1, np.nan, HEIGHTS / 1000).reshape(3, 4)
    pm.LogNormal("y", pm.Normal("mu", shape=4), pm.HalfNormal("sigma"), observed=y)


def processes():
    x = np.linspace(0, 3, 9)[:, None]
    cov = pm.gp.cov.Matern52(1, pm.InverseGamma("length", 5, 5))
    f = pm.gp.Latent(cov_func=cov + pm.gp.cov.Periodic(1, 2.0, 1.0)).prior("f", x)
    pm.Poisson("y", pt.exp(f + pm.gp.HSGP([6], c=2, cov_func=cov).prior("g", x)), observed=np.arange(9))


def derived_densities():
    def walk(phi, sigma, size):
        def step(x, phi, sigma):
            x = pm.Normal.dist(phi * pt.tanh(x), sigma)
            return x, pm.pytensorf.collect_default_updates([x])

        return pytensor.scan(step, None, pt.zeros(()), [phi, sigma], n_steps=6)[0]

    x = pm.CustomDist("x", pm.Normal("phi"), pm.HalfNormal("sigma"), dist=walk, shape=6)
    pm.CustomDist(
        "y", x, dist=lambda x, size: pt.exp(pm.Laplace.dist(x, 2, size=size)), observed=np.arange(1.0, 7)
    )


def named_axes():
    import pymc.dims as pmd

    pm.modelcontext(None).add_coords({"site": SITES, "year": range(4)})
    mean = pmd.ZeroSumNormal("a", core_dims="site") + pmd.Normal("b", dims="year") * pmd.HalfNormal("s")
    observed = pmd.as_xtensor(HEIGHTS.reshape(4, 3) - 1000, dims=("year", "site"))
    pmd.Normal("y", pmd.Deterministic("mean", mean, dims=("year", "site")), 1, observed=observed)


def unscaled():
    """The rate underflows at most points."""
    pm.Poisson(
        "y", pt.exp(pm.Normal("b", shape=2) @ np.array([[2e4, 3e4, 1e4], [9e3, -8e3, 1]])), observed=[1, 2, 3]
    )


def nested():
    with pm.Model("inner"):
        weights = pm.Dirichlet("w", np.ones((2, 3)))
        scale = pm.Gamma("scale", 2, 1, default_transform=None, initval=4)
    cuts = pm.Normal("cuts", [-1, 1], transform=pm.distributions.transforms.ordered)
    pm.OrderedProbit("y", weights[0, 0] * scale, cuts, observed=SITE_OF)
    pm.MvNormal("z", weights, tau=pt.eye(3) * scale + weights.T @ weights, observed=np.ones((2, 3)))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [imputed, processes, derived_densities, named_axes, nested])
def test_more_of_pymc(build, mw):
    with pm.Model() as model:
        build()
    case = references.pymc_case(model)
    assert references.errors(case, [0.1, 0.5, 1]).max() < 1e-8
    idata = mw.sample(case[0], chains=2, draws=20, warmup=50, seed=0).to_arviz()
    assert set(idata.posterior.data_vars) == {x.name for x in model.free_RVs + model.deterministics}
    assert set(idata.log_likelihood.data_vars) == {x.name for x in model.observed_RVs}


@pytest.mark.long
def test_a_model_that_overflows_far_from_its_start_is_accepted(mw):
    with pm.Model() as model:
        unscaled()
    value, _ = mw.log_density(mx.from_pymc(model), [0.0, 0.0])
    assert value == pytest.approx(-3 - np.log(12) - np.log(2 * np.pi))


@pytest.mark.long
def test_a_float32_model_is_held_to_float32(mw):
    with pytensor.config.change_flags(floatX="float32"):
        target = mx.from_pymc(sites())
    assert message_of(target).graph.probe.tolerance == 1e-3
    assert_levels(mw.sample(target, chains=4, draws=500, seed=1), HEIGHTS)


@pytest.mark.long
def test_the_front_ends_load_no_torch_and_leave_pytensor_as_it_was():
    script = """if True:
        import sys, mixwell as mx, numpyro, pymc
        with pymc.Model():
            pymc.Normal("y", [[1.0, 2], [3, 4]] @ pymc.HalfNormal("x", shape=2))
            mx.from_pymc()
        import pymc.dims, pytensor
        assert not hasattr(pytensor.config._config_var_dict["blas__ldflags"], "val")
        mx.from_numpyro(lambda: numpyro.sample("x", numpyro.distributions.HalfNormal()))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_gather_of_one_row_has_a_gradient(mw):
    with pm.Model() as model:
        pm.Normal("seen", pm.Normal("level", shape=3)[pm.Data("group", [2])], observed=pm.Data("y", [4.0]))
    target = mx.from_pymc(model)
    assert np.isfinite(codec.decode("", message_of(target).graph.probe.gradients)).all()
    np.testing.assert_allclose(mw.log_density(target, [[1.0, 0, 1]])[1], [[-1, 0, 2]], atol=1e-6)
