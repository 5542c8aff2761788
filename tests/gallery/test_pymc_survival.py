import numpy as np
import pymc as pm
import pytest

from tests.gallery import assert_exact_mean, assert_recovers


def test_piecewise_constant_hazards(fit_pymc, random):
    """Each period's hazard has a gamma posterior."""
    lives, follow_up, edges = random.weibull(1.5, 60), random.uniform(0.5, 2, 60), np.array([0, 0.4, 0.8, 2])
    times = np.minimum(lives, follow_up)[:, None]
    exposure = np.clip(times - edges[:-1], 0, np.diff(edges))
    deaths = (edges[:-1] < times) & (times <= edges[1:]) & (lives < follow_up)[:, None]
    with pm.Model(coords={"period": ["early", "middle", "late"]}) as model:
        hazard = pm.Gamma("hazard", 2, 1, dims="period")
        pm.Poisson("deaths", exposure * hazard, observed=deaths)
    assert_exact_mean(fit_pymc(model), "hazard", (2 + deaths.sum(0)) / (1 + exposure.sum(0)))


@pytest.mark.long
def test_censored_weibull_times_with_shared_frailty(fit_pymc, random):
    clinic, treated = np.arange(200) % 8, random.integers(2, size=200)
    lives = np.exp(1 + 0.6 * treated + random.normal(0, 0.3, 8)[clinic]) * random.weibull(1.8, 200)
    follow_up = random.uniform(2, 6, 200)
    with pm.Model() as model:
        frailty = pm.Normal("frailty", 0, pm.HalfNormal("spread", 0.5), shape=8)
        scale = pm.math.exp(pm.Normal("base", 0, 2) + pm.Normal("effect") * treated + frailty[clinic])
        life = pm.Weibull.dist(pm.Gamma("shape", 2, 1), scale)
        pm.Censored("time", life, lower=None, upper=follow_up, observed=np.minimum(lives, follow_up))
    post = fit_pymc(model)
    assert_recovers(post["effect"], 0.6, max_sd=0.2)
    assert_recovers(post["shape"], 1.8, max_sd=0.25)


@pytest.mark.long
def test_reporting_delays_that_are_rounded_and_truncated(fit_pymc, random):
    delays, waited = random.lognormal(1.5, 0.5, 300), random.integers(3, 12, 300)
    days, waited = np.floor(delays[delays < waited]), waited[delays < waited]

    def logp(day, mu, sigma, waited):
        delay = pm.LogNormal.dist(mu, sigma)
        within = pm.math.logdiffexp(pm.logcdf(delay, day + 1), pm.logcdf(delay, day))
        return within - pm.logcdf(delay, waited)

    with pm.Model() as model:
        pm.CustomDist("days", pm.Normal("mu", 1, 1), pm.HalfNormal("sigma"), waited, logp=logp, observed=days)
    post = fit_pymc(model)
    assert_recovers(post["mu"], 1.5, max_sd=0.12)
    assert_recovers(post["sigma"], 0.5, max_sd=0.08)
