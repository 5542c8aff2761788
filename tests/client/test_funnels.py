"""The default sampler on posteriors whose scale changes from place to place."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions as d

import mixwell as mx
from tests import geometries
from tests.hierarchies import CASES, TIMES, Case, N, Y, walk_covariance
from tests.moments import assert_moments

LONG = pytest.mark.long


def test_a_funnel_is_right_and_the_result_says_what_was_done(mw):
    post = mw.sample(geometries.funnel(), seed=1)
    assert_moments(post["v"], -1, 3)
    assert_moments((post["x"] - 2.0) / np.exp(post["v"][..., None] / 2), np.zeros(5), np.ones(5))
    assert post.reparameterized == ["x"] and not post.warnings
    assert post.stats["step_halvings"].shape == post["v"].shape


def test_a_start_that_is_billions_of_nats_down_reaches_the_posterior(mw):
    y = np.random.default_rng(0).normal(30_000, 20_000, 800)
    params = {"mu": mx.real(), "sigma": mx.positive()}
    post = mw.sample(mx.Model(lambda mu, sigma, y: d.Normal(mu, sigma).log_prob(y), params, {"y": y}), seed=1)
    assert_moments(post["mu"], y.mean(), np.sqrt(y.var() / (len(y) - 4)))
    assert not post.warnings


def test_a_repeat_has_the_same_bits_and_other_data_have_others(mw):
    def run(shift):
        target = geometries.groups()
        target.data["y"] = geometries.EFFECTS + shift
        return mw.sample(target, 4, 50, 200, seed=8)["theta"]

    first, other, repeat = run(0.0), run(3.0), run(0.0)
    np.testing.assert_array_equal(repeat, first)
    assert other.mean() - first.mean() > 2


def test_an_explicit_nuts_keeps_its_meaning(mw):
    post = mw.sample(geometries.funnel(), chains=16, sampler=mx.NUTS(), seed=1)
    assert post.divergences and not post.reparameterized and "step_halvings" not in post.stats


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=LONG)])
def test_groups_that_suit_neither_form_are_right_in_both(mw, centred):
    post = mw.sample(geometries.groups(centred), seed=2)
    assert_moments(np.log(post["tau"]), *geometries.groups_answer()[:2])
    assert post.reparameterized == ["theta"] and not post.warnings


@pytest.mark.parametrize("precision", ["float64", pytest.param("float32", marks=LONG)])
@pytest.mark.parametrize("name", [pytest.param(x, marks=[] if x == "walk" else LONG) for x in CASES])
def test_each_kind_of_hierarchy_is_right_on_defaults(mw, name, precision):
    post = mw.sample(CASES[name].model(), seed=1, precision=precision)
    assert_moments(np.log(post["s"]), *CASES[name].answer()[:2])
    assert post.reparameterized == ["x"] and not post.warnings


@LONG
@pytest.mark.parametrize("name", ["walk", "walk with an unknown error", "correlated rows", "gamma"])
def test_each_kind_of_hierarchy_has_the_right_evidence(mw, name):
    post = mw.sample(CASES[name].model(), sampler=mx.SMC(), seed=2)
    assert abs(post.log_evidence - CASES[name].answer()[2]) < 5 * post.log_evidence_error < 0.5


@LONG
@pytest.mark.parametrize("name", ["walks in rows", "walk with an unknown error", "correlated rows", "gamma"])
def test_each_kind_of_hierarchy_is_right_in_a_batch(mw, name):
    case = CASES[name]
    target, sets = case.model(), [case.y, np.sort(case.y), np.roll(case.y, 5) + 1]
    job = mw.submit_sample_batch([target.with_data(y=y) for y in sets], seed=3)
    for post, y in zip(job.result(), sets, strict=True):
        assert_moments(np.log(post["s"]), *case.answer(y)[:2])
        assert post.reparameterized == ["x"]


@LONG
def test_a_walk_with_masked_observations_is_right_alone_in_a_batch_and_by_smc(mw):
    def log_prob(s, x, y):
        prior = d.Normal(x[:-1], s).log_prob(x[1:]).sum() + d.Normal(1, 3).log_prob(x[0])
        observed = d.Normal(x, 0.8 + s).log_prob(y).where(y < 1e9, 0)
        return {"s": d.LogNormal(-1.5, 1.5).log_prob(s), "x": prior, "y": observed}

    def log_likelihood(s, y):
        covariance, kept = walk_covariance(s) + (0.8 + s) ** 2 * np.eye(N), y < 1e9
        return stats.multivariate_normal(np.ones(N)[kept], covariance[kept][:, kept]).logpdf(y[kept])

    case = Case(lambda y: mx.Model(log_prob, {"s": mx.positive(), "x": mx.real(N)}, {"y": y}), log_likelihood)
    sets = [np.where(gap == TIMES % 4, 1e20, Y) for gap in range(3)]
    target = case.model(sets[0])
    posts = mw.submit_sample_batch([target.with_data(y=y) for y in sets], seed=3).result()
    alone = [mw.sample(target, sampler=sampler, seed=1) for sampler in (None, mx.SMC())]
    for post, y in zip([*posts, *alone], [*sets, sets[0], sets[0]], strict=True):
        assert_moments(np.log(post["s"]), *case.answer(y)[:2])
        assert post.reparameterized == ["x"]


@LONG
@pytest.mark.parametrize("order", [2, 4])
def test_pymcs_correlated_effects_are_right(mw, order):
    pm = pytest.importorskip("pymc")
    with pm.Model() as model:
        scales = pm.LogNormal.dist(-1, 1.5, shape=order)
        factor, *_ = pm.LKJCholeskyCov("factor", n=order, eta=3, sd_dist=scales)
        pm.MvNormal("x", np.arange(order), chol=factor, shape=(6, order))
    post = mw.sample(mx.from_pymc(model), seed=4, precision="float64")
    assert_moments(np.log(post["factor_stds"]), np.full(order, -1), np.full(order, 1.5))
    assert_moments(post["factor_corr"][..., 0, -1], 0, (order + 5) ** -0.5)
    assert post.reparameterized == ["factor", "x"] and not post.warnings


def test_an_element_that_differs_only_by_rounding_is_not_taken_for_a_stuck_chain(mw):
    def derived(x):
        return {"ones": x.sin() ** 2 + x.cos() ** 2}

    model = mx.Model(lambda x: d.Normal(0, 1).log_prob(x), {"x": mx.real(9)}, derived=derived)
    assert not mw.sample(model, seed=1, precision="float32").warnings


@LONG
def test_smc_is_right_where_the_funnel_is_in_the_likelihood(mw):
    def log_prob(s, x, y):
        priors = {"s": d.LogNormal(-1.5, 1.5).log_prob(s), "x": d.Normal(0.4, 2).log_prob(x)}
        return priors | {"y": d.Normal(x, s).log_prob(y)}

    case = Case(None, lambda s, y: stats.norm(0.4, np.hypot(2, s)).logpdf(y).sum())
    model = mx.Model(log_prob, {"s": mx.positive(), "x": mx.real(len(case.y))}, {"y": case.y})
    post, (mean, _, evidence) = mw.sample(model, sampler=mx.SMC(), seed=1), case.answer()
    means = np.log(post["s"]).mean(1)
    assert abs(means.mean() - mean) < 5 * means.std(ddof=1) / len(means) ** 0.5 < 0.08
    assert abs(post.log_evidence - evidence) < 5 * post.log_evidence_error < 0.03
    assert post.reparameterized == ["x"] and not post.warnings


@LONG
def test_smc_warns_of_a_funnel_that_no_rule_finds(mw):
    def log_prob(v, x):
        return {"v": d.Normal(0, 1.2).log_prob(v), "x": d.Gumbel(0, v.exp()).log_prob(x)}

    with pytest.warns(mx.MixwellWarning, match="moves failed outright"):
        mw.sample(mx.Model(log_prob, {"v": mx.real(), "x": mx.real(5)}), sampler=mx.SMC(), seed=1)


def test_steps_and_streams_are_in_the_users_variables_however_they_are_split(mw):
    whole, parts = (mw.create_chains(geometries.groups(), 4, seed=3).warmup(300) for _ in range(2))
    assert whole.reparameterized == ["theta"]
    wanted = whole.sample(40)["theta"]
    np.testing.assert_array_equal(parts.step(7).positions[:, 2:], wanted[:, 6])
    blocks = [block["theta"] for block in parts.stream(33, block=10)]
    np.testing.assert_array_equal(np.concatenate(blocks, 1), wanted[:, 7:])


@LONG
def test_halving_is_right_on_a_funnel_that_no_rule_finds(mw):
    def log_prob(v, x):
        return {"v": d.Normal(0, 1.5).log_prob(v), "x": d.Gumbel(0, v.exp()).log_prob(x)}

    post = mw.sample(mx.Model(log_prob, {"v": mx.real(), "x": mx.real(2)}), 8, 10_000, seed=4)
    assert_moments(post["v"], 0, 1.5)
    assert not post.reparameterized and post.stats["step_halvings"].max() > 2
    assert post.stats["diverging"].mean() < 1e-3


@LONG
def test_a_curved_ridge_is_straightened(mw):
    def log_prob(p):
        return -0.5 * (p[0] / 7) ** 2 - 2 * (p[1] + 0.1 * p[0] ** 2 - 3) ** 2

    post = mw.sample(mx.Model(log_prob, {"p": mx.real(2)}), seed=5)
    assert_moments(post["p"][..., 0], 0, 7)
    assert not post.warnings


@LONG
def test_correlated_effects_with_unknown_scales_are_right(mw):
    def log_prob(scales, factor, effects):
        return {
            "scales": d.LogNormal(0, 1.5).log_prob(scales),
            "factor": d.LKJCholesky(2, 3.0).log_prob(factor),
            "effects": d.MultivariateNormal(torch.ones(2), scale_tril=scales[:, None] * factor).log_prob(
                effects
            ),
        }

    params = {"scales": mx.positive(2), "factor": mx.corr_cholesky(2), "effects": mx.real(6, 2)}
    post = mw.sample(mx.Model(log_prob, params), draws=5000, seed=7)
    assert_moments(np.log(post["scales"]), [0, 0], [1.5, 1.5])
    assert post.stats["diverging"].mean() < 1e-3


@LONG
def test_no_chain_freezes_in_many_runs(mw):
    target = geometries.groups()
    for seed in range(40):
        moves = np.diff(mw.sample(target, 4, 300, seed=seed)["tau"], axis=1) != 0
        assert moves.mean(1).min() > 0.5
