import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special

from tests.gallery import assert_classifies, assert_exact_mean, assert_recovers, markov_chain

pytestmark = pytest.mark.long


def test_change_point(fit_pymc, random):
    """Given the year of the change, each rate has a gamma posterior."""
    years = np.arange(1950, 2000)
    accidents = random.poisson(np.where(years <= 1970, 3, 1.2))
    with pm.Model() as model:
        last = pm.DiscreteUniform("last", years.min(), years.max())
        rate = pm.math.switch(last >= years, pm.Exponential("early", 1), pm.Exponential("late", 1))
        pm.Poisson("accidents", rate, observed=accidents)
    shapes = 1 + np.array([accidents.cumsum(), accidents.sum() - accidents.cumsum()])
    rates = 1 + np.array([years - 1949, 1999 - years])
    weights = special.softmax((special.gammaln(shapes) - shapes * np.log(rates)).sum(0))
    post = fit_pymc(model)
    assert_exact_mean(post, "last", weights @ years)
    assert_exact_mean(post, "early", weights @ (shapes / rates)[0])


def test_dirichlet_process_mixture(fit_pymc, random):
    y = random.normal(np.where(random.random(100) < 0.3, -2, 2), 0.5)
    with pm.Model() as model:
        weights = pm.StickBreakingWeights("weights", alpha=pm.Gamma("alpha", 2, 2), K=4)
        means = pm.Normal("means", 0, 3, shape=5)
        pm.Deterministic("negative", pt.sum(weights * (means < 0)))
        pm.NormalMixture("y", w=weights, mu=means, sigma=pm.HalfNormal("sigma"), observed=y)
    post = fit_pymc(model)
    assert_recovers(post["negative"], 0.3, max_sd=0.08)
    assert_recovers(post["sigma"], 0.5, max_sd=0.08)


def test_hidden_markov_chain_of_pymc_extras(fit_pymc, random):
    extras = pytest.importorskip("pymc_extras")
    moves = np.array([[0.9, 0.1], [0.2, 0.8]])
    states = markov_chain(random, moves, 120)
    with pm.Model() as model:
        transitions, first = pm.Dirichlet("moves", np.ones((2, 2))), pm.Categorical.dist([0.5, 0.5])
        state = extras.DiscreteMarkovChain("state", P=transitions, init_dist=first, shape=120)
        means = pm.Normal("means", [-1, 1], 2, transform=pm.distributions.transforms.ordered)
        pm.Normal("y", means[state], pm.HalfNormal("sigma"), observed=random.normal(2.0 * states - 1, 0.5))
    post = fit_pymc(model)
    assert_recovers(post["moves"], moves, max_sd=0.12)
    assert_classifies(post["state"], states, share=0.9)
