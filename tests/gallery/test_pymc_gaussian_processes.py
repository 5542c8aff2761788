import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from tests.gallery import assert_exact_mean, assert_recovers

pytestmark = pytest.mark.long


def squared_exponential(x, length):
    return np.exp(-0.5 * ((x[:, None] - x) / length) ** 2)


def test_hilbert_space_approximation_for_counts(fit_pymc, random):
    x = np.linspace(0, 10, 80)
    log_rate = 2 + np.sin(x)
    with pm.Model() as model:
        kernel = pm.HalfNormal("height", 2) ** 2 * pm.gp.cov.Matern52(1, ls=pm.InverseGamma("length", 6, 10))
        gp = pm.gp.HSGP(m=[16], c=1.5, cov_func=kernel, mean_func=pm.gp.mean.Constant(2))
        f = gp.prior("f", X=x[:, None])
        pm.Poisson("counts", pm.math.exp(f), observed=random.poisson(np.exp(log_rate)))
    assert_recovers(fit_pymc(model)["f"], log_rate, max_sd=0.4)


def test_kronecker_structure_on_a_grid(fit_pymc, random):
    """The length scale's posterior is found on a grid, with the whole covariance."""
    east, north = np.linspace(0, 5, 7), np.linspace(0, 3, 5)

    def covariance(length):
        return np.kron(squared_exponential(east, length), squared_exponential(north, 0.8)) + 0.04 * np.eye(35)

    heights = random.multivariate_normal(np.zeros(35), covariance(1.2))
    with pm.Model() as model:
        kernels = [pm.gp.cov.ExpQuad(1, ls=pm.Uniform("length", 0.3, 3)), pm.gp.cov.ExpQuad(1, ls=0.8)]
        gp = pm.gp.MarginalKron(cov_funcs=kernels)
        gp.marginal_likelihood("heights", Xs=[east[:, None], north[:, None]], y=heights, sigma=0.2)
    grid = np.linspace(0.3, 3, 200)
    weights = special.softmax([stats.multivariate_normal(cov=covariance(x)).logpdf(heights) for x in grid])
    assert_exact_mean(fit_pymc(model), "length", weights @ grid)


def test_inducing_points(fit_pymc, random):
    x = random.uniform(0, 10, 120)
    y = random.multivariate_normal(np.zeros(120), squared_exponential(x, 2) + 0.09 * np.eye(120))
    with pm.Model() as model:
        kernel = pm.HalfNormal("height", 2) ** 2 * pm.gp.cov.ExpQuad(1, ls=pm.Gamma("length", 2, 0.7))
        gp, inducing = pm.gp.MarginalApprox(cov_func=kernel, approx="FITC"), np.linspace(0, 10, 10)[:, None]
        gp.marginal_likelihood("y", X=x[:, None], Xu=inducing, y=y, sigma=pm.HalfNormal("sigma"))
    post = fit_pymc(model)
    assert_recovers(post["sigma"], 0.3, max_sd=0.04)
    assert_recovers(post["length"], 2, max_sd=1)


def test_two_outputs_by_coregionalization(fit_pymc, random):
    x, output = random.uniform(0, 12, 30), np.arange(30) % 2
    between = np.array([[1, -0.9], [-0.9, 1]])[np.ix_(output, output)]
    y = random.multivariate_normal(np.zeros(30), between * squared_exponential(x, 1.5) + 0.01 * np.eye(30))
    with pm.Model() as model:
        mixing, own = pm.Normal("mixing", shape=(2, 1)), pm.Gamma("own", 1.5, 4, shape=2)
        kernel = pm.gp.cov.ExpQuad(2, ls=pm.Gamma("length", 3, 1.5), active_dims=[0])
        kernel *= pm.gp.cov.Coregion(2, W=mixing, kappa=own, active_dims=[1])
        gp = pm.gp.Marginal(cov_func=kernel)
        gp.marginal_likelihood("y", X=np.c_[x, output], y=y, sigma=pm.HalfNormal("sigma"))
    post = fit_pymc(model)
    assert_recovers(post["length"], 1.5, max_sd=0.7)  # the posterior has 0.50, and the prior 1.15
    assert_recovers(post["sigma"], 0.1, max_sd=0.06)
