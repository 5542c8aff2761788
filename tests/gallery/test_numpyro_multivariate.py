import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential
from scipy import stats

from tests.gallery import assert_recovers

pytestmark = pytest.mark.long


def test_copula_of_proportions(fit_numpyro, random):
    def model(shares):
        factor = numpyro.sample("factor", dist.LKJCholesky(2, 2.0))
        mean = numpyro.sample("mean", dist.Uniform().expand([2]).to_event(1))
        joint = dist.GaussianCopulaBeta(8 * mean, 8 * (1 - mean), correlation_cholesky=factor)
        with numpyro.plate("rows", len(shares)):
            numpyro.sample("shares", joint, obs=shares)

    ranks = stats.norm.cdf(random.multivariate_normal([0, 0], [[1, -0.6], [-0.6, 1]], 60))
    post = fit_numpyro(model, stats.beta.ppf(ranks, [2, 5], [6, 3]))
    assert_recovers(post["factor"][:, :, 1, 0], -0.6, max_sd=0.15)
    assert_recovers(post["mean"], [2 / 8, 5 / 8], max_sd=0.04)


def test_hilbert_space_process_with_heavy_tailed_noise(fit_numpyro, random):
    def model(x, y):
        height = numpyro.sample("height", dist.HalfNormal(2))
        length = numpyro.sample("length", dist.InverseGamma(5, 2))
        f = numpyro.deterministic("f", hsgp_squared_exponential(x, height, length, ell=1.6, m=10))
        numpyro.sample("y", dist.StudentT(4, f, numpyro.sample("sigma", dist.HalfNormal())), obs=y)

    x = np.linspace(-1, 1, 60)
    post = fit_numpyro(model, x, np.sin(4 * x) + 0.3 * random.standard_t(4, 60))
    assert_recovers(post["f"], np.sin(4 * x), max_sd=0.3)


def test_vector_autoregression(fit_numpyro, random):
    def model(y):
        lagged = numpyro.sample("lagged", dist.Normal().expand([2, 2]).to_event(2))
        sds = numpyro.sample("sds", dist.HalfNormal().expand([2]).to_event(1))
        factor = sds[:, None] * numpyro.sample("factor", dist.LKJCholesky(2))
        shocks = dist.MultivariateNormal(jnp.einsum("ij,tj->ti", lagged, y[:-1]), scale_tril=factor)
        numpyro.sample("y", shocks, obs=y[1:])

    lagged = np.array([[0.5, 0.3], [-0.4, 0.6]])
    y = random.multivariate_normal([0, 0], [[0.25, 0.2], [0.2, 0.64]], 150)
    for t in range(1, 150):
        y[t] += lagged @ y[t - 1]
    post = fit_numpyro(model, y)
    assert_recovers(post["lagged"], lagged, max_sd=0.15)
    assert_recovers(post["sds"], [0.5, 0.8], max_sd=0.08)
