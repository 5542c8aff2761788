"""The search for modes that chains or a fit have missed."""

import numpy as np
import pytest
import torch
from torch import distributions as d

import mixwell as mx
from tests import geometries

LONG = pytest.mark.long


def about_modes(result):
    return [text for text in result.warnings if "search" in text]


def test_chains_that_all_miss_a_far_mode_are_told_so(mw):
    post = mw.sample(geometries.FAR.model(), seed=1)
    assert not geometries.FAR.nearest(post["x"]).any()
    (warning,) = about_modes(post)
    assert "another mode" in warning and "mx.SMC()" in warning
    share = int(warning.partition("about ")[2].partition("%")[0]) / 100
    assert share == pytest.approx(geometries.FAR.shares[1], abs=0.1)
    assert not about_modes(mw.sample(geometries.FAR.model(), sampler=mx.NUTS(), seed=1))


def test_chains_in_different_modes_are_sent_to_smc(mw):
    post = mw.sample(geometries.FAR.model(), init=np.repeat(geometries.FAR.means, 2, 0), seed=1)
    assert any("different modes" in text and "mx.SMC()" in text for text in post.warnings)


def test_slow_mixing_in_one_mode_is_not_blamed_on_modes(mw):
    post = mw.sample(
        mx.Gaussian(np.zeros(40)), 4, sampler=mx.AdaptiveNUTS(0.995, max_depth=2), draws=1500, seed=1
    )
    assert any("R-hat" in text for text in post.warnings)
    assert not any("mode" in text for text in post.warnings)


def test_a_flat_ridge_is_called_improper_and_not_a_row_of_modes(mw):
    target = mx.Model(lambda x: -((x[0] + x[1] - 1) ** 2), {"x": mx.real(2)})
    post = mw.sample(target, 4, 200, 200, seed=1)
    assert any("improper" in text for text in post.warnings)
    assert not about_modes(post) and not any("peaks" in text for text in post.warnings)


def test_a_mode_with_next_to_no_mass_is_not_mentioned(mw):
    slight = geometries.Peaks([0.999, 0.001], geometries.FAR.means, [0.8, 0.05], 18)
    assert not mw.sample(slight.model(), seed=1).warnings


def test_modes_between_which_the_chains_move_are_not_mentioned(mw):
    near = geometries.Peaks([0.4, 0.6], [[-1, 0, 1], [1.6, 0.5, 0]], [0.7, 0.7], 18)
    assert not about_modes(mw.sample(near.model(), seed=1))


def test_a_mode_that_no_constant_points_to_is_found(mw):
    def log_prob(x, y):
        means = torch.stack([x[0] * (x[0] - 22) + x[1], 2 * x[1]])
        return {"x": d.Normal(0, 20).log_prob(x), "y": d.Normal(means, 1).log_prob(y)}

    assert about_modes(mw.sample(mx.Model(log_prob, {"x": mx.real(2)}, {"y": np.array([0.3, -0.2])}), seed=2))


@LONG
@pytest.mark.parametrize("seed", range(5))
def test_a_fit_finds_a_narrow_mode_beside_a_wide_one(mw, seed):
    means = [np.linspace(-1, 1, 15), np.linspace(-1, 1, 15) + 1.5]
    peaks = geometries.Peaks([0.6, 0.4], means, [1.5, 0.1], 10)
    single = mw.fit_vi(peaks.model(), family="fullrank", seed=seed)
    assert about_modes(single) and "mx.SMC()" in about_modes(single)[0]
    both = mw.fit_vi(peaks.model(), family="mixture", n_components=2, seed=seed)
    np.testing.assert_allclose(np.sort(both.weights), np.sort(peaks.shares), atol=0.02)
    assert not both.warnings


def test_a_fit_that_misses_a_far_mode_is_told_so(mw):
    assert about_modes(mw.fit_vi(geometries.FAR.model(), family="fullrank", seed=1))


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 24), marks=LONG)], ids=["few", "many"])
def test_a_fit_that_is_too_narrow_is_flagged_on_every_seed(mw, seeds):
    random = np.random.default_rng(1)
    y = 0.45 * random.normal(size=(20, 1)) + 0.5 * random.normal(size=(20, 4))

    def log_prob(mu, tau, effects, y):
        prior = d.Normal(0, 5).log_prob(mu) + d.HalfNormal(1).log_prob(tau)
        return {
            "prior": prior + d.Normal(mu, tau).log_prob(effects).sum(),
            "y": d.Normal(effects[:, None], 0.7).log_prob(y),
        }

    target = mx.Model(log_prob, {"mu": mx.real(), "tau": mx.positive(), "effects": mx.real(20)}, {"y": y})
    exact = mw.sample(target, seed=0)["tau"].std()
    for seed in seeds:
        fit = mw.fit_vi(target, family="fullrank", seed=seed)
        assert fit.sample(2000, seed=0)["tau"].std() < 0.75 * exact
        assert fit.warnings and not about_modes(fit)
