"""Sampling models with differential equations, through a server."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as d

import mixwell as mx

TIMES = np.linspace(0.1, 1, 10)
LEVELS = 1 / (1 - 0.55 * TIMES) + 0.3 * np.random.default_rng(0).normal(size=10)


def runaway(spread, **settings):
    """Growth that blows up at the time 1 / rate."""

    def level(rate, times):
        return mx.ode(lambda t, y: rate * y * y, 1.0, times, **settings)

    def log_prob(rate, times, y):
        return {"rate": d.Normal(0, 1).log_prob(rate), "y": d.Normal(level(rate, times), spread).log_prob(y)}

    data = {"times": TIMES, "y": LEVELS}
    return mx.Model(log_prob, {"rate": mx.real()}, data, lambda rate, times: {"level": level(rate, times)})


def assert_has_exact_mean(post, times, levels):
    rates = np.linspace(-2, 0.95, 3000)
    heights = stats.norm.logpdf(levels, 1 / (1 - rates[:, None] * times), 0.3).sum(1) + stats.norm.logpdf(
        rates
    )
    row = post.summary().loc["rate"]
    assert abs(row["mean"] - special.softmax(heights) @ rates) < 4 * row["mcse_mean"]


@pytest.mark.long
def test_draws_and_what_follows_from_them(mw):
    post = mw.sample(runaway(0.3), seed=1)
    assert_has_exact_mean(post, TIMES, LEVELS)
    np.testing.assert_allclose(post["level"], 1 / (1 - post["rate"][..., None] * TIMES), rtol=2e-5)
    assert np.isfinite(post.loo().elpd) and post.loo().pointwise.size == 10


@pytest.mark.long
def test_failed_solves_are_counted_in_a_warning(mw):
    def count(warnings):
        found = [text for text in warnings if "solves of a differential equation failed" in text]
        return int(found[0].split()[0].replace(",", "")) if found else 0

    post = mw.sample(model := runaway(1e4), draws=200, warmup=200, seed=1)
    assert post["rate"].max() < 1 and count(post.warnings) >= post.divergences / 2 > 0
    assert count(mw.sample(model, sampler=mx.SMC(particles=256), seed=1).warnings) > 0
    others = [model, model.with_data(times=TIMES / 50)]
    fits = mw.submit_sample_batch(others, draws=200, warmup=200, seed=1).result()
    assert [count(fit.warnings) > 0 for fit in fits] == [True, False]


@pytest.mark.long
def test_a_batch_with_series_of_different_lengths(mw):
    model, lengths = runaway(0.3), [10, 7, 8, 9, 6]
    targets = [model.with_data(times=TIMES[:n], y=LEVELS[:n]) for n in lengths]
    for n, post in zip(lengths, mw.submit_sample_batch(targets, seed=2).result(), strict=True):
        assert post["level"].shape[2:] == (n,)
        assert_has_exact_mean(post, TIMES[:n], LEVELS[:n])


@pytest.mark.long
def test_a_solve_that_never_ends_is_named(mw):
    with pytest.raises(mx.MixwellError, match=r"solve of an ODE, which may take 2 steps.*test_odes\.py"):
        mw.sample(runaway(0.3, max_steps=2, max_step=0.01))


def test_outside_a_model_there_is_a_value_but_no_gradient():
    rate = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    found = mx.ode(lambda t, y: -rate * y, [1, 2], [0, 1, 3])
    np.testing.assert_allclose(found.detach(), np.exp(-0.5 * np.array([[0], [1], [3]])) * [1, 2], rtol=1e-6)
    with pytest.raises(RuntimeError, match="no gradient"):
        found.sum().backward()
