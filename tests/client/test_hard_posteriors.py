"""Kinds of input on which samplers are known to go wrong."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as d

import mixwell as mx
from tests.geometries import latent_process_counts
from tests.moments import assert_moments


def warned(post, *words):
    return any(all(word in warning for word in words) for warning in post.warnings)


def test_ten_million_successes(mw):
    model = mx.Model(lambda p: d.Binomial(2e7, p).log_prob(torch.tensor(1e7)), {"p": mx.interval(0, 1)})
    post = mw.sample(model, seed=1)
    assert_moments(post["p"], 0.5, 1.118e-4)
    assert post.precision == "float64" and not post.warnings


def test_the_centred_funnel_diverges_and_the_other_form_is_right(mw):
    params = {"v": mx.real(), "x": mx.real(9)}
    centred = mx.Model(
        lambda v, x: d.Normal(0, 3).log_prob(v) + d.Normal(0, (v / 2).exp()).log_prob(x).sum(), params
    )
    post = mw.sample(centred, chains=16, sampler=mx.NUTS(), seed=1)
    assert post.divergences > 0 and warned(post, "diverged", "non-centred")
    standard = mx.Model(lambda v, x: d.Normal(0, 3).log_prob(v) + d.Normal(0, 1).log_prob(x).sum(), params)
    post = mw.sample(standard, seed=1)
    assert_moments(post["v"], 0, 3)
    assert not post.warnings


@pytest.mark.parametrize(
    "log_prob",
    [lambda mu, y: d.Normal(mu, 1).log_prob(y), lambda mu, y: -((y - mu) ** 2)],
    ids=["checked", "bare"],
)
def test_one_nan_in_the_data_is_named(mw, log_prob):
    y = np.where(np.arange(20) == 7, np.nan, 1.0)
    with pytest.raises(mx.InvalidArgumentError, match=r"y\[7\] is NaN"):
        mw.sample(mx.Model(log_prob, {"mu": mx.real()}, {"y": y}))


def test_a_density_that_is_nowhere_finite_names_its_term(mw):
    model = mx.Model(lambda x: {"fine": -(x**2), "impossible": (-1 - x**2).log()}, {"x": mx.real()})
    with pytest.raises(
        mx.InvalidArgumentError, match=r"term impossible \(test_hard_posteriors.py:\d+\) is nan"
    ):
        mw.sample(model)


def test_a_support_that_few_random_points_reach_is_found(mw):
    model = mx.Model(lambda x: d.Exponential(1.0).log_prob(x - 6), {"x": mx.real()})
    post = mw.sample(model, chains=16, seed=0)
    assert post["x"].min() >= 6 and post["x"].mean() == pytest.approx(7, abs=0.15)
    with pytest.raises(mx.InvalidArgumentError, match=r"init for chain 1 .* check of Exponential"):
        mw.sample(model, init={"x": [7.0, 5.0]})


def test_chains_start_where_they_are_told_to(mw):
    post = mw.sample(mx.Gaussian([0.0]), 4, 5, 0, mx.NUTS(step_size=1e-6, max_depth=3), init=[200.0], seed=0)
    np.testing.assert_allclose(post["x"][:, 0], 200, atol=1e-2)


@pytest.mark.parametrize("support", [mx.real(), mx.positive()], ids=["real", "positive"])
def test_an_ignored_parameter_is_named(mw, support):
    post = mw.sample(
        mx.Model(lambda x, spare: -(x**2), {"x": mx.real(), "spare": support}), 4, 200, 200, seed=0
    )
    assert warned(post, "ignores spare")


def test_chains_that_never_move_are_flagged(mw):
    post = mw.sample(mx.Gaussian([0.0]), 4, 200, 0, mx.NUTS(step_size=1e4), init=[0.5], seed=0)
    assert post.summary()[["r_hat", "ess_bulk"]].isna().all(axis=None) and warned(post, "never moved")


def test_chains_in_two_far_modes_raise_r_hat(mw):
    post = mw.sample(mx.Mixture([0.5, 0.5], [[-50.0], [50.0]], [1.0, 1.0], "spherical"), seed=0)
    assert warned(post, "R-hat", "different modes") and warned(post, "at least 2 peaks")


def test_a_function_that_its_graph_does_not_reproduce_is_refused(mw):
    calls = itertools.count()
    with pytest.raises(mx.InvalidArgumentError, match="but its graph gives"):
        mw.sample(mx.Model(lambda x: -((x - next(calls)) ** 2), {"x": mx.real()}))


@pytest.mark.long
def test_simulation_based_calibration_of_a_hierarchical_model(mw):
    """The rank of the truth among posterior draws is uniform (Talts et al. 2018)."""
    random, group, replicates = np.random.default_rng(0), np.arange(43) % 6, 400

    def log_prob(mu, tau, sigma, offsets, y):
        priors = (
            d.Normal(1, 2).log_prob(mu)
            + d.HalfNormal(1.0).log_prob(tau)
            + d.LogNormal(0.0, 0.4).log_prob(sigma)
        )
        return {
            "priors": priors,
            "offsets": d.Normal(0, 1).log_prob(offsets),
            "y": d.Normal((mu + tau * offsets)[group], sigma).log_prob(y),
        }

    params = {"mu": mx.real(), "tau": mx.positive(), "sigma": mx.positive(), "offsets": mx.real(6)}
    ranks = []
    for seed in range(replicates):
        truth = np.r_[
            random.normal(1, 2), abs(random.normal()), random.lognormal(0, 0.4), random.normal(size=6)
        ]
        y = random.normal((truth[0] + truth[1] * truth[3:])[group], truth[2])
        post = mw.sample(mx.Model(log_prob, params, {"y": y}), 4, 25, 200, thin=8, seed=seed)
        ranks.append((np.dstack([post[name] for name in params]) < truth).sum((0, 1)))
    uniform = (np.array(ranks) + random.random((replicates, 9))) / 101

    def least_p_value(values):
        return min(
            stats.kstest(x, "uniform").pvalue for column in values.T for x in (column, abs(2 * column - 1))
        )

    assert least_p_value(uniform) > 0.01 / 18
    # The same test sees a posterior that is shifted by one standard deviation.
    assert least_p_value(stats.norm.cdf(stats.norm.ppf(uniform) + 1)) < 0.01 / 18


def test_chains_do_not_start_on_the_plateau_of_a_clamped_likelihood(mw):
    random = np.random.default_rng(0)
    data = {"x": random.normal(2000, 10, 200), "y": random.random(200) < 0.5}

    def log_prob(w, x, y):
        return d.Normal(0, 1).log_prob(w) + d.Bernoulli((w * x).sigmoid()).log_prob(y).sum()

    post = mw.sample(mx.Model(log_prob, {"w": mx.real()}, data), chains=16, seed=3)
    assert abs(post["w"]).max() < 1e-3 and not post.warnings


def test_a_probit_that_saturates_is_not_refused(mw):
    random = np.random.default_rng(0)
    data = {"X": random.normal(0, 5, (300, 4)), "y": random.integers(2, size=300)}
    model = mx.Model(
        lambda w, X, y: d.Bernoulli(d.Normal(0, 1).cdf(X @ w)).log_prob(y), {"w": mx.real(4)}, data
    )
    assert mw.log_density(model, np.zeros(4))[0] == pytest.approx(300 * np.log(0.5))


def test_a_support_that_is_declared_too_wide_is_named(mw):
    post = mw.sample(mx.Model(lambda x: d.HalfNormal(1.0).log_prob(x), {"x": mx.real()}), 4, 200, 200, seed=0)
    assert warned(post, "check of HalfNormal's arguments (test_hard_posteriors.py:", "true support")


def test_an_ignored_element_of_a_constrained_vector_is_named(mw):
    with pytest.warns(mx.MixwellWarning, match=r"ignores s\[2\]\. "):
        mw.create_chains(mx.Model(lambda s: -s[:2], {"s": mx.positive(3)}), 4)


def test_a_warm_up_says_when_it_restarts_chains(mw):
    def log_prob(x):
        return torch.logaddexp(-200 * (x - 1) ** 2, -200 * (x + 1) ** 2 - 80)

    with pytest.warns(mx.MixwellWarning, match="Warm-up restarted"):
        chains = mw.create_chains(mx.Model(log_prob, {"x": mx.real()}), 64, seed=0).warmup()
    assert (chains.step().positions > 0).all()


@pytest.mark.long
def test_steps_are_cut_where_a_tail_needs_halving(mw):
    target = latent_process_counts()
    default, plain = (
        [mw.sample(target, 4, 1000, sampler=sampler, seed=seed) for seed in range(4)]
        for sampler in (mx.AdaptiveNUTS(), mx.NUTS())
    )
    steps = [np.mean([post.stats["step_size"].mean() for post in posts]) for posts in (default, plain)]
    assert steps[0] < 0.92 * steps[1]
    assert sum(post.divergences for post in default) == 0 < sum(post.divergences for post in plain)
