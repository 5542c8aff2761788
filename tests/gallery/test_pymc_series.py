import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import signal

from tests.gallery import assert_exact_mean, assert_recovers

pytestmark = pytest.mark.long


def test_autoregression(fit_pymc, random):
    """With known noise, this is a linear regression on the lags."""
    y = signal.lfilter([1], [1, -0.6, 0.3], random.normal(1, 0.5, 100))
    with pm.Model() as model:
        rho = pm.Normal("rho", 0, 2, shape=3)
        pm.AR("y", rho, sigma=0.5, constant=True, init_dist=pm.Normal.dist(0, 10), observed=y)
    lags = np.c_[np.ones(98), y[1:-1], y[:-2]]
    exact = np.linalg.solve(lags.T @ lags / 0.25 + np.eye(3) / 4, lags.T @ y[2:] / 0.25)
    assert_exact_mean(fit_pymc(model), "rho", exact)


def test_advertising_that_lingers_and_saturates(fit_pymc, random):
    spend = random.exponential(size=120) * (random.random(120) < 0.4)
    sales = random.normal(1 + 2 * np.tanh(signal.lfilter([1], [1, -0.6], spend) / 1.5), 0.2)
    with pm.Model() as model:
        stock = pytensor.scan(
            lambda new, old, kept: new + kept * old,
            sequences=pm.Data("spend", spend),
            outputs_info=pt.zeros(()),
            non_sequences=pm.Beta("kept", 1, 1),
            return_updates=False,
        )
        lift = pm.HalfNormal("ceiling", 3) * pm.math.tanh(stock / pm.Gamma("reach", 2, 1))
        pm.Normal("sales", pm.Normal("base", 0, 2) + lift, pm.HalfNormal("sigma"), observed=sales)
    post = fit_pymc(model)
    assert_recovers(post["kept"], 0.6, max_sd=0.06)
    assert_recovers(post["ceiling"], 2, max_sd=0.2)


@pytest.mark.filterwarnings("ignore:Provided data contains missing values")
def test_structural_state_space_model(fit_pymc, random):
    structural = pytest.importorskip("pymc_extras.statespace.models.structural")
    y = random.normal(np.cumsum(random.normal(0, 0.3, 80)) + np.tile([1, 0.5, -0.3, -1.2], 20), 0.5)
    y[[11, 40]] = np.nan
    parts = structural.LevelTrend(order=1, innovations_order=1, name="level")
    parts += structural.TimeSeasonality(season_length=4, innovations=False, name="quarter")
    system = (parts + structural.MeasurementError(name="noise")).build(verbose=False)
    with pm.Model(coords=system.coords) as model:
        pm.Deterministic("P0", 0.01 * pt.eye(system.k_states), dims=system.param_dims["P0"])
        for name in "initial_level", "params_quarter":
            pm.Normal(name, 0, 2, dims=system.param_dims[name])
        pm.Gamma("sigma_level", 2, 2, dims=system.param_dims["sigma_level"])
        pm.Gamma("sigma_noise", 2, 2)
        system.build_statespace_graph(pd.DataFrame({"data": y}, pd.date_range("2000", periods=80, freq="QS")))
    post = fit_pymc(model)
    assert_recovers(post["sigma_level"], [0.3], max_sd=0.12)
    assert_recovers(post["sigma_noise"], 0.5, max_sd=0.12)
