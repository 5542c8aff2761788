import numpy as np
import pandas as pd
import pytest
from scipy import special

from tests.gallery import assert_recovers

bambi = pytest.importorskip("bambi")
pytestmark = pytest.mark.long


@pytest.fixture
def fit_bambi(fit_pymc):
    def fit(model):
        model.build()
        return fit_pymc(model.backend.model)

    return fit


def test_logistic_regression_with_varying_slopes(fit_bambi, random):
    school, hours = np.arange(400) % 8, random.normal(size=400)
    slopes = random.normal(1, 0.4, 8)
    passed = random.binomial(1, special.expit(random.normal(-0.5, 0.5, 8)[school] + slopes[school] * hours))
    frame = pd.DataFrame({"passed": passed, "hours": hours, "school": np.array(list("abcdefgh"))[school]})
    post = fit_bambi(bambi.Model("passed ~ hours + (hours | school)", frame, family="bernoulli"))
    assert_recovers(post["hours"][..., None] + post["hours|school"], slopes, max_sd=0.6)


def test_a_spline_for_the_mean_and_a_formula_for_the_noise(fit_bambi, random):
    x, machine = random.uniform(-2, 2, 200), random.choice(["new", "old"], 200)
    y = random.normal(np.sin(1.5 * x) + 0.5 * (machine == "old"), np.exp(-1.5 + 0.8 * (machine == "old")))
    formula = bambi.Formula("y ~ bs(x, df=6) + machine", "sigma ~ machine")
    post = fit_bambi(bambi.Model(formula, pd.DataFrame({"x": x, "y": y, "machine": machine})))
    assert_recovers(post["machine"], [0.5], max_sd=0.1)
    assert_recovers(post["sigma_machine"], [0.8], max_sd=0.2)
