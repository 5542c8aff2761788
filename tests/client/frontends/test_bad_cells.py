"""A refusal of data names the cell."""

import re

import numpy as np
import pandas
import pytest
import torch

import mixwell as mx
from tests.densities import density_of

pm, numpyro, jax = map(pytest.importorskip, ["pymc", "numpyro", "jax"])
dist = numpyro.distributions
pytestmark = pytest.mark.filterwarnings("ignore:Out-of-support", "ignore::RuntimeWarning")
CASES = {
    "LogNormal": (
        lambda m, y: pm.LogNormal("y", m, 1, observed=y),
        lambda m: dist.LogNormal(m, 1),
        [1.0, 0.0, 2.0],
        "y[1] = 0 is in the support of LogNormal (positive numbers) fails",
    ),
    "Poisson": (
        lambda m, y: pm.Poisson("y", pm.math.exp(m), observed=y),
        lambda m: dist.Poisson(jax.numpy.exp(m)),
        [1, 4, -99, -99],
        "y[2] = -99 (and 1 more) is in the support of Poisson (whole numbers from 0 up) fails",
    ),
    "Binomial": (
        lambda m, y: pm.Binomial("y", 5, logit_p=m, observed=y),
        lambda m: dist.Binomial(5, logits=m),
        [[1, 2], [7, 5]],
        "y[1, 0] = 7 is in the support of Binomial (whole numbers from 0 to the number of trials) fails",
    ),
}


def in_pymc(name):
    with pm.Model() as model:
        CASES[name][0](pm.Normal("m"), np.array(CASES[name][2]))
    return mx.from_pymc(model)


def in_numpyro(name):
    def model(y):
        numpyro.sample("y", CASES[name][1](numpyro.sample("m", dist.Normal())), obs=y)

    return mx.from_numpyro(model, np.array(CASES[name][2]))


@pytest.mark.parametrize("make", [in_pymc, in_numpyro])
@pytest.mark.parametrize("name", CASES)
def test_an_observation_outside_the_support_is_named(make, name):
    assert CASES[name][3] in density_of(make(name)).model.explain(torch.zeros(1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"counts": [0, 4, -99]}, r"y\[2\] = -99 is in the support of Poisson"),
        ({"counts": [0, np.nan, 2]}, r"pm.Data counts\[1\] is NaN"),
        ({"group": [1, 2, 0]}, r"pm.Data group\[1\] is 2"),
    ],
)
def test_a_bad_cell_of_a_pm_data_is_named(data, message):
    with pm.Model() as model:
        rate = pm.LogNormal("rate", shape=2)[pm.Data("group", np.array([0, 1, 0]))]
        pm.Poisson("y", rate, observed=pm.Data("counts", np.ones(3)))
    try:
        cause = density_of(mx.from_pymc(model).with_data(**data)).model.explain(torch.zeros(2))
    except mx.ModelError as error:
        cause = str(error)
    assert re.search(message, cause)


@pytest.mark.long
def test_the_remedy_is_about_the_data(mw):
    with pytest.raises(mx.InvalidArgumentError, match=r"zero everywhere.* y\[2\] = -99 .* Correct or drop"):
        mw.sample(in_pymc("Poisson"))


@pytest.mark.parametrize("as_factor", [False, True])
def test_a_nan_in_a_numpyro_argument_is_named(as_factor):
    def model(table):
        mean = numpyro.sample("m", dist.Normal()) * table["age"].to_numpy()
        if as_factor:
            numpyro.factor("y", -(mean**2))
        else:
            numpyro.sample("y", dist.Normal(mean, validate_args=True), obs=np.ones(3))

    with pytest.raises(mx.ModelError, match=r"table\['age'\]\[1\] is NaN"):
        mx.from_numpyro(model, pandas.DataFrame({"age": [1, np.nan, 3], "name": list("abc")}))


def test_a_nan_that_the_model_does_not_use_is_not_blamed():
    def model(y, unused):
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Pareto(1, 2))), obs=y)

    assert list(mx.from_numpyro(model, np.array([1, 4000.0]), np.array([np.nan])).layout) == ["top"]


def test_a_nan_in_an_array_with_no_name_is_located():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m") * np.array([1, np.nan, 3]), observed=np.ones(3))
    cause = density_of(mx.from_pymc(model)).model.explain(torch.zeros(1))
    assert "y[1]" in cause and "an unnamed array of shape (3,) that it uses is NaN at [1]" in cause


@pytest.mark.long
def test_a_flat_direction_is_called_improper(mw):
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=np.ones(3))
    with pytest.warns(mx.MixwellWarning) as caught:
        mw.sample(mx.from_pymc(model), chains=4, draws=200, warmup=200, seed=0)
    assert any("improper" in str(warning.message) for warning in caught)
