import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import interpolate, special

from tests.gallery import assert_recovers

pytestmark = pytest.mark.long


def test_penalized_spline(fit_pymc, random):
    x = np.linspace(0, 1, 120)
    curve = np.sin(7 * x) + x
    knots = np.r_[0, 0, 0, np.linspace(0, 1, 9), 1, 1, 1]
    basis = interpolate.BSpline.design_matrix(x, knots, 3).toarray()
    with pm.Model(coords={"basis": range(basis.shape[1])}) as model:
        roughness = pm.HalfNormal("roughness", 1)
        weights = pm.GaussianRandomWalk(
            "weights", sigma=roughness, init_dist=pm.Normal.dist(0, 2), dims="basis"
        )
        mu = pm.Deterministic("mu", pm.math.dot(np.asfortranarray(basis), weights))
        pm.Normal("y", mu, pm.Exponential("sigma", 1), observed=random.normal(curve, 0.3))
    post = fit_pymc(model)
    assert_recovers(post["mu"], curve, max_sd=0.25)
    assert_recovers(post["sigma"], 0.3, max_sd=0.05)


def test_ordered_probit_with_a_monotonic_effect(fit_pymc, random):
    schooling, cuts = random.integers(4, size=300), np.array([-0.3, 0.7, 1.6])
    rating = np.digitize(random.normal(1.5 * np.array([0, 0.6, 0.7, 1])[schooling]), cuts)
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        cutpoints = pm.Normal("cutpoints", [-1, 0, 1], 2, transform=ordered)
        shares = pt.concatenate([pt.zeros(1), pm.Dirichlet("steps", np.ones(3))]).cumsum()
        eta = pm.Normal("effect", 0, 2) * shares[schooling]
        pm.OrderedProbit("rating", eta=eta, cutpoints=cutpoints, observed=rating)
    post = fit_pymc(model)
    assert_recovers(post["cutpoints"], cuts, max_sd=0.3)
    assert_recovers(post["effect"], 1.5, max_sd=0.3)
    assert_recovers(post["steps"], [0.6, 0.1, 0.3], max_sd=0.16)


def test_overdispersed_multinomial_counts(fit_pymc, random):
    rain, slopes = random.normal(size=40), np.array([0.8, -0.1, -0.7])
    shares = special.softmax([0.5, 0, -0.5] + rain[:, None] * slopes, axis=1)
    counts = random.multinomial(50, [random.dirichlet(15 * row) for row in shares])
    with pm.Model(coords={"plot": range(40), "tree": ["oak", "ash", "elm"]}) as model:
        base, slope = (pm.ZeroSumNormal(name, 2, dims="tree") for name in ("base", "slope"))
        expected = pm.math.softmax(base + pm.Data("rain", rain, dims="plot")[:, None] * slope, axis=-1)
        a = pm.LogNormal("concentration", 2, 1.5) * expected
        pm.DirichletMultinomial("counts", n=50, a=a, observed=counts, dims=("plot", "tree"))
    post = fit_pymc(model)
    assert_recovers(post["slope"], slopes, max_sd=0.2)
    assert_recovers(post["concentration"], 15, max_sd=8)


def test_zero_inflated_counts_with_an_exposure(fit_pymc, random):
    x, hours = random.normal(size=300), random.uniform(1, 4, 300)
    caught = random.poisson(hours * np.exp(0.8 + 0.5 * x) * random.gamma(4, 1 / 4, 300))
    caught *= random.random(300) < 0.7
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 2, shape=2)
        mu = pm.math.exp(beta[0] + beta[1] * x + np.log(hours))
        psi, alpha = pm.Beta("psi", 1, 1), pm.Gamma("alpha", 2, 0.2)
        pm.ZeroInflatedNegativeBinomial("caught", psi=psi, mu=mu, alpha=alpha, observed=caught)
    post = fit_pymc(model)
    assert_recovers(post["beta"], [0.8, 0.5], max_sd=0.1)
    assert_recovers(post["psi"], 0.7, max_sd=0.06)


@pytest.mark.filterwarnings("ignore:Data in .* contains missing values")
def test_missing_predictors_and_missing_counts(fit_pymc, random):
    x = random.normal(1, 0.8, 100)
    counts = random.poisson(np.exp(2 + 0.7 * x))
    no_x, no_count = np.arange(100) % 10 == 0, np.arange(100) % 25 == 1
    with pm.Model() as model:
        filled = pm.Normal(
            "x", pm.Normal("centre"), pm.HalfNormal("spread"), observed=np.where(no_x, np.nan, x)
        )
        rate = pm.math.exp(pm.Normal("a", 0, 3) + pm.Normal("b") * filled)
        pm.Poisson("counts", rate, observed=np.ma.masked_array(counts, no_count))
    post = fit_pymc(model)
    assert_recovers(post["b"], 0.7, max_sd=0.06)
    assert_recovers(post["x_unobserved"], x[no_x], max_sd=0.55)
    assert_recovers(post["counts_unobserved"], counts[no_count], max_sd=1.5 * counts[no_count] ** 0.5 + 2)


def test_discrete_choice_with_named_axes(fit_pymc, random):
    pmd, xarray = pytest.importorskip("pymc.dims"), pytest.importorskip("xarray")
    prices, appeal = random.uniform(1, 3, (300, 3)), np.array([0.6, 0, -0.6])
    choices = (appeal - 1.2 * prices + random.gumbel(size=(300, 3))).argmax(1)
    with pm.Model(coords={"trip": range(300), "mode": ["car", "bus", "rail"]}) as model:
        price = pmd.Data("price", prices, dims=("trip", "mode"))
        utility = pmd.ZeroSumNormal("appeal", 2, core_dims="mode") + pmd.Normal("cost", 0, 2) * price
        chosen = xarray.DataArray(choices, dims="trip")
        pmd.Categorical("choice", p=pmd.math.softmax(utility, dim="mode"), core_dims="mode", observed=chosen)
    post = fit_pymc(model)
    assert_recovers(post["appeal"], appeal, max_sd=0.2)
    assert_recovers(post["cost"], -1.2, max_sd=0.3)
