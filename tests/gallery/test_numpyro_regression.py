import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from scipy import special

from tests.gallery import assert_recovers

pytestmark = pytest.mark.long


def test_horseshoe(fit_numpyro, random):
    def model(X, y):
        overall = numpyro.sample("overall", dist.HalfCauchy(0.3))
        with numpyro.plate("features", X.shape[1]):
            local, unit = numpyro.sample("local", dist.HalfCauchy(1)), numpyro.sample("unit", dist.Normal())
            beta = numpyro.deterministic("beta", overall * local * unit)
        numpyro.sample("y", dist.Normal(jnp.dot(X, beta), numpyro.sample("sigma", dist.Exponential())), obs=y)

    X, beta = random.normal(size=(60, 12)), np.r_[2, -1, np.zeros(10)]
    assert_recovers(fit_numpyro(model, X, random.normal(X @ beta, 0.5))["beta"], beta, max_sd=0.15)


def test_neural_network(fit_numpyro, random):
    def model(x, y, widths):
        units = x[:, None]
        for layer, width in enumerate(widths):
            weights = numpyro.sample(f"w{layer}", dist.Normal().expand([units.shape[1], width]).to_event(2))
            output = units @ weights + numpyro.sample(f"b{layer}", dist.Normal().expand([width]).to_event(1))
            units = jax.nn.tanh(output)
        mean = numpyro.deterministic("mean", output.squeeze(-1))
        precision = numpyro.sample("precision", dist.Gamma(3, 0.3))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(mean, 1 / jnp.sqrt(precision)), obs=y)

    x = np.linspace(-2, 2, 30)
    post = fit_numpyro(model, x, random.normal(np.sin(1.5 * x), 0.3), widths=(3, 3, 1))
    assert_recovers(post["mean"], np.sin(1.5 * x), max_sd=0.3)


def test_item_response_with_two_parameters(fit_numpyro, random):
    @numpyro.handlers.reparam(config={"difficulty": LocScaleReparam(0)})
    def model(answers, asked):
        spread = numpyro.sample("spread", dist.HalfNormal(2))
        items = numpyro.plate("items", answers.shape[1], dim=-1)
        with items:
            difficulty = numpyro.sample("difficulty", dist.Normal(0, spread))
            sharpness = numpyro.sample("sharpness", dist.LogNormal(0, 0.4))
        with numpyro.plate("pupils", answers.shape[0], dim=-2):
            ability = numpyro.sample("ability", dist.Normal())
            with items, numpyro.handlers.mask(mask=asked):
                numpyro.sample(
                    "answers", dist.Bernoulli(logits=sharpness * (ability - difficulty)), obs=answers
                )

    difficulty, ability = np.linspace(-1.2, 1.2, 8), random.normal(size=(100, 1))
    answers = random.binomial(1, special.expit(random.lognormal(0.2, 0.2, 8) * (ability - difficulty)))
    post = fit_numpyro(model, answers, random.random(answers.shape) < 0.9)
    assert_recovers(post["difficulty"], difficulty, max_sd=0.55)


def test_ordinal_answers_with_a_dirichlet_prior(fit_numpyro, random):
    def model(x, answer):
        shares, to_cuts = dist.Dirichlet(np.ones(4)), dist.transforms.SimplexToOrderedTransform(0.0)
        with numpyro.handlers.reparam(config={"cuts": numpyro.infer.reparam.TransformReparam()}):
            cuts = numpyro.sample("cuts", dist.TransformedDistribution(shares, to_cuts))
        slope = numpyro.sample("slope", dist.Normal(0, 2))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("answer", dist.OrderedLogistic(slope * x, cuts), obs=answer)

    x, cuts = random.normal(size=250), np.array([-1, 0.2, 1.5])
    post = fit_numpyro(model, x, np.digitize(random.logistic(1.2 * x), cuts))
    assert_recovers(post["cuts"], cuts, max_sd=0.3)
    assert_recovers(post["slope"], 1.2, max_sd=0.3)


def test_directions_on_a_circle(fit_numpyro, random):
    @numpyro.handlers.reparam(config={"heading": CircularReparam()})
    def model(wind, direction):
        heading = numpyro.sample("heading", dist.VonMises(0.0, 0.1))
        drift = jnp.arctan(2 * numpyro.sample("drift", dist.Normal()) * wind)
        focus = numpyro.sample("focus", dist.Gamma(2, 0.2))
        numpyro.sample("direction", dist.VonMises(heading + drift, focus), obs=direction)

    wind = random.normal(size=100)
    post = fit_numpyro(model, wind, random.vonmises(2.5 + np.arctan(2 * 0.3 * wind), 5))
    assert_recovers(post["heading"], 2.5, max_sd=0.1)
    assert_recovers(post["drift"], 0.3, max_sd=0.06)


def test_imputed_predictor_and_a_detection_limit(fit_numpyro, random):
    def model(dose, level, limit):
        gaps = np.flatnonzero(np.isnan(dose))
        guesses = numpyro.sample("guesses", dist.Normal().expand([len(gaps)]).mask(False))
        dose = jnp.asarray(dose).at[gaps].set(guesses)
        numpyro.sample("dose", dist.Normal(numpyro.sample("centre", dist.Normal()), 1), obs=dose)
        slope, sigma = numpyro.sample("slope", dist.Normal(0, 2)), numpyro.sample("sigma", dist.HalfNormal())
        measured = dist.LeftCensoredDistribution(dist.Normal(slope * dose, sigma), censored=level <= limit)
        numpyro.sample("level", measured, obs=level)

    dose, lost = random.normal(0.5, 1, 120), np.arange(120) % 12 == 0
    level = np.maximum(random.normal(1.5 * dose, 0.5), -0.3)
    post = fit_numpyro(model, np.where(lost, np.nan, dose), level, limit=-0.3)
    assert_recovers(post["slope"], 1.5, max_sd=0.1)
    assert_recovers(post["guesses"], dose[lost], max_sd=0.7)
