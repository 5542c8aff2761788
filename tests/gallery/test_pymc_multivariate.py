import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

from tests.gallery import assert_recovers

pytestmark = pytest.mark.long


def test_covariance_with_an_lkj_prior(fit_pymc, random):
    sds, correlations = np.array([0.5, 1, 2]), np.array([[1, 0.6, -0.3], [0.6, 1, 0.1], [-0.3, 0.1, 1]])
    rows = random.multivariate_normal([1, -2, 0], correlations * np.outer(sds, sds), 150)
    with pm.Model() as model:
        factor, _, _ = pm.LKJCholeskyCov("factor", n=3, eta=2, sd_dist=pm.Exponential.dist(0.5, shape=3))
        pm.MvNormal("rows", pm.Normal("mu", 0, 3, shape=3), chol=factor, observed=rows)
    post = fit_pymc(model)
    assert_recovers(post["factor_stds"], sds, max_sd=0.2)
    assert_recovers(post["factor_corr"][:, :, [0, 0, 1], [1, 2, 2]], [0.6, -0.3, 0.1], max_sd=0.12)


def test_gaussian_copula_with_unknown_margins(fit_pymc, random):
    ranks = stats.norm.cdf(random.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 150))
    waits, floods = stats.expon.ppf(ranks[:, 0], scale=2), stats.gumbel_r.ppf(ranks[:, 1], 1, 0.5)
    with pm.Model() as model:
        wait = pm.Exponential("wait", pm.Gamma("rate", 2, 2), observed=waits)
        flood = pm.Gumbel("flood", pm.Normal("mode", 0, 2), pm.Gamma("width", 4, 2), observed=floods)
        cumulative = pt.stack([pm.logcdf(wait, waits), pm.logcdf(flood, floods)], axis=1).exp()
        scores, rho = pm.math.probit(cumulative), pm.Uniform("rho", -1, 1)
        joint = pm.MvNormal.dist(np.zeros(2), pt.stacklists([[1.0, rho], [rho, 1.0]]))
        pm.Potential("copula", pm.logp(joint, scores) - pm.logp(pm.Normal.dist(), scores).sum(1))
    post = fit_pymc(model)
    assert_recovers(post["rho"], 0.7, max_sd=0.08)
    assert_recovers(post["rate"], 0.5, max_sd=0.08)
    assert_recovers(post["width"], 0.5, max_sd=0.08)


def test_factor_analysis(fit_pymc, random):
    loadings = np.array([[1, 0], [0.3, 1.1], [0.9, -0.6], [-0.7, 0.5], [0.2, 0.8]])
    scores = random.normal(random.normal(size=(150, 2)) @ loadings.T, 0.5)
    with pm.Model() as model:
        below = np.tril_indices(5, -1, 2)
        weights = pt.zeros((5, 2))[below].set(pm.Normal("below", shape=len(below[0])))
        weights = pt.set_subtensor(weights[[0, 1], [0, 1]], pm.Gamma("diagonal", 4, 4, shape=2))
        noise = pm.HalfNormal("sigma") ** 2 * pt.eye(5)
        covariance = pm.Deterministic("covariance", weights @ weights.T + noise)
        pm.MvNormal("scores", 0, covariance, observed=scores)
    post = fit_pymc(model)
    assert_recovers(post["covariance"], loadings @ loadings.T + 0.25 * np.eye(5), max_sd=0.3)
    assert_recovers(post["sigma"], 0.5, max_sd=0.04)


def test_disease_map_with_an_intrinsic_autoregression(fit_pymc, random):
    places = np.indices((5, 5)).reshape(2, -1).T
    neighbours = (np.abs(places[:, None] - places).sum(-1) == 1).astype(int)
    risks, expected = 0.5 * np.sin(places[:, 0]) + 0.2 * places[:, 1] - 0.3, random.uniform(30, 80, 25)
    with pm.Model() as model:
        spatial = pm.HalfNormal("sigma") * pm.ICAR("field", W=neighbours)
        risk = pm.Deterministic("risk", pm.Normal("base") + spatial)
        pm.Poisson("cases", expected * pm.math.exp(risk), observed=random.poisson(expected * np.exp(risks)))
    assert_recovers(fit_pymc(model)["risk"], risks, max_sd=0.25)
