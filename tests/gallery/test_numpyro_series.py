import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import signal

from tests.gallery import assert_recovers

pytestmark = pytest.mark.long


def test_seasonal_exponential_smoothing_with_a_forecast(fit_numpyro, random):
    def model(y):
        gain, sigma = numpyro.sample("gain", dist.Beta(1, 1)), numpyro.sample("sigma", dist.HalfNormal())
        seasons = numpyro.sample("seasons", dist.Normal(0, 2).expand([4]))

        def step(carry, t):
            level, seasons = carry
            value = numpyro.sample("y", dist.Normal(level + seasons[0], sigma))
            return (level + gain * (value - level - seasons[0]), jnp.roll(seasons, -1)), value

        with numpyro.handlers.condition(data={"y": y}):
            (level, seasons), _ = scan(step, (0.0, seasons), jnp.arange(len(y)))
        numpyro.sample("next", dist.Normal(level + seasons[0], sigma))

    shocks, seasons = random.normal(0, 0.3, 101), np.array([1, 0.2, -0.4, -0.8])
    y = np.resize(seasons, 101) + shocks + 0.4 * (shocks.cumsum() - shocks)
    post = fit_numpyro(model, jnp.asarray(y[:100]))
    assert_recovers(post["gain"], 0.4, max_sd=0.15)
    assert_recovers(post["next"], y[100], max_sd=0.4)


def test_stochastic_volatility_that_reverts_to_a_mean(fit_numpyro, random):
    def model(returns):
        mean, memory = numpyro.sample("mean", dist.Normal(0, 5)), numpyro.sample("memory", dist.Beta(10, 2))
        sigma = numpyro.sample("sigma", dist.HalfNormal(0.5))

        def step(last, observed):
            current = mean + memory * (last - mean) + sigma * numpyro.sample("shock", dist.Normal())
            numpyro.sample("return", dist.Normal(0, jnp.exp(current)), obs=observed)
            return current, current

        numpyro.deterministic("log_sd", scan(step, mean, returns)[1])

    log_sd = -3 + signal.lfilter([1], [1, -0.9], random.normal(0, 0.3, 120))
    post = fit_numpyro(model, random.normal(0, np.exp(log_sd)))
    assert_recovers(post["log_sd"], log_sd, max_sd=0.7)
