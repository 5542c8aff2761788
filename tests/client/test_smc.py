"""Sequential Monte Carlo, through the client."""

import pickle

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions as d

import mixwell as mx
from tests import geometries

LONG = pytest.mark.long


def assert_evidence(post, exact, largest_error=0.15):
    assert 0 < post.log_evidence_error < largest_error
    assert abs(post.log_evidence - exact) < 4 * post.log_evidence_error
    assert not post.warnings


def assert_means(draws, exact):
    """By the scatter of the groups."""
    means = np.asarray(draws, float).mean(1)
    errors = means.std(0, ddof=1) / np.sqrt(len(means))
    assert (np.abs(means.mean(0) - exact) < 5 * errors).all()


def test_a_regression_has_its_exact_evidence_and_moments(mw):
    target, mean, sd, evidence = geometries.linear_regression()
    post = mw.sample(target, sampler=mx.SMC(), seed=1)
    assert_evidence(post, evidence, largest_error=0.005)  # the bridge's
    assert_means(post["beta"], mean)
    assert_means((post["beta"] - mean) ** 2, sd**2)
    assert post.num_chains >= 16 and post.num_draws == 1000 and post.min_ess > 2000
    errors = post["beta"].mean(1, dtype=float).std(0, ddof=1) / np.sqrt(post.num_chains)
    independent = post.summary()["sd"] / np.sqrt(post["beta"][..., 0].size)
    np.testing.assert_allclose(post.summary()["mcse_mean"], np.maximum(errors, independent), rtol=1e-3)
    lp, _ = mw.log_density(target, post["beta"][0, :5])
    np.testing.assert_allclose(post.stats["lp"][0, :5], lp, rtol=1e-4)


@pytest.mark.parametrize("peaks", [geometries.FAR, geometries.NARROW], ids=["far", "narrow"])
def test_modes_get_their_shares(mw, peaks):
    post = mw.sample(peaks.model(), sampler=mx.SMC(), seed=2)
    assert_evidence(post, peaks.log_evidence)
    found = peaks.nearest(post["x"])[..., None] == np.arange(len(peaks.shares))
    assert_means(found, peaks.shares)
    np.testing.assert_allclose(found.mean((0, 1)), peaks.shares, atol=0.03)


@pytest.mark.parametrize("centred", [True, pytest.param(False, marks=LONG)])
def test_a_hierarchy_with_a_heavy_tailed_prior(mw, centred):
    mean, sd, evidence = geometries.groups_answer()
    post = mw.sample(geometries.groups(centred), sampler=mx.SMC(), seed=3)
    assert_evidence(post, evidence)
    assert_means(np.log(post["tau"]), mean)
    assert_means((np.log(post["tau"]) - mean) ** 2, sd**2)
    assert post.reparameterized == ["theta"]


@pytest.mark.parametrize("built_in", [True, pytest.param(False, marks=LONG)])
def test_a_target_with_no_prior_starts_from_a_wide_reference(mw, built_in):
    parts = [0.3, 0.7], [[-40, 5], [60, -3]], [[[1, 0.5], [0.5, 2]], [[0.3, 0], [0, 0.1]]]
    weights, means, covariances = (torch.tensor(x, dtype=torch.float64) for x in parts)

    def log_prob(x):
        return (d.MultivariateNormal(means, covariances).log_prob(x) + weights.log()).logsumexp(0)

    target = mx.Mixture(*parts) if built_in else mx.Model(log_prob, {"x": mx.real(2)})
    post = mw.sample(target, sampler=mx.SMC(), seed=4)
    assert_evidence(post, 0)
    assert_means(post["x"][..., 0] > 0, 0.7)


COUNTS = np.array([3.0, 7, 0, 12])


def constrained(shares, rate, chance, counts):
    return {
        "shares": d.Dirichlet(torch.tensor([0.7, 2, 1, 4])).log_prob(shares),
        "rate": d.Gamma(0.01, 0.01).log_prob(rate),
        "counts": d.Poisson(rate * shares).log_prob(counts),
        "successes": 5 * chance.log() + 2 * (1 - chance).log(),
    }


@LONG
def test_constrained_parameters_with_vague_and_implicit_priors(mw):
    params = {"shares": mx.simplex(4), "rate": mx.positive(), "chance": mx.interval(0, 1)}
    post = mw.sample(mx.Model(constrained, params, {"counts": COUNTS}), sampler=mx.SMC(), seed=5)
    total = stats.nbinom(0.01, 0.01 / 1.01).logpmf(22)
    split = stats.dirichlet_multinomial([0.7, 2, 1, 4], 22).logpmf(COUNTS)
    assert_evidence(post, total + split + special.betaln(6, 3))
    assert_means(post["rate"], 22.01 / 1.01)


@LONG
def test_a_density_that_is_zero_on_most_of_the_prior(mw):
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(2))
    graph.term("x", x * x * -0.5 - 0.5 * np.log(2 * np.pi))
    graph.require("above", (x * -1).apply("less", -0.5))
    post = mw.sample(graph, sampler=mx.SMC(), seed=6)
    assert_evidence(post, 2 * stats.norm.logsf(0.5))
    assert_means(post["x"], stats.truncnorm(0.5, np.inf).mean())


@LONG
def test_pymc_with_flat_priors(mw):
    import pymc as pm

    y = np.array([431.2, 428.0, 433.5, 430.1, 426.9, 429.4])
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=y)
    squares, n = np.square(y - y.mean()).sum(), len(y)
    exact = special.gammaln(n / 2 - 1) - (n / 2 - 1) * np.log(squares / 2) - (n - 1) / 2 * np.log(2 * np.pi)
    assert_evidence(mw.sample(mx.from_pymc(model), sampler=mx.SMC(), seed=7), exact - np.log(2 * np.sqrt(n)))


@LONG
def test_long_data_on_whichever_path(mw):
    random = np.random.default_rng(8)
    x, y = random.normal(size=(6000, 4)), random.normal(size=6000)

    def log_prob(beta, x, y):
        return {"beta": d.Normal(0, 1).log_prob(beta), "y": d.Normal(x @ beta, 1).log_prob(y)}

    precision = x.T @ x + np.eye(4)
    fitted = x.T @ y @ np.linalg.solve(precision, x.T @ y)
    exact = stats.norm.logpdf(y).sum() + (fitted - np.linalg.slogdet(precision)[1]) / 2
    post = mw.sample(mx.Model(log_prob, {"beta": mx.real(4)}, {"x": x, "y": y}), sampler=mx.SMC(), seed=8)
    assert_evidence(post, exact)


@LONG
def test_two_errors_cover_the_truth(mw):
    target, *_, evidence = geometries.linear_regression()
    runs = [mw.sample(target, 16, 100, sampler=mx.SMC(250), seed=seed) for seed in range(100)]
    scores = np.array([(post.log_evidence - evidence) / post.log_evidence_error for post in runs])
    assert (np.abs(scores) < 2).mean() >= 0.88 and scores.std() > 0.6


@pytest.mark.parametrize("seed", [2, *(pytest.param(seed, marks=LONG) for seed in range(3, 7))])
def test_a_spike_beside_a_slab(mw, seed):
    def log_prob(b, y):
        parts = d.Normal(0, torch.tensor([1e-4, 1])).log_prob(b) + np.log(0.5)
        return {"b": parts.logsumexp(0), "y": d.Normal(b, 0.3).log_prob(y)}

    target = mx.Model(log_prob, {"b": mx.real()}, {"y": [0.5]})
    spike, slab = stats.norm.pdf(0.5, 0, [0.3, np.hypot(0.3, 1)]) / 2
    post = mw.sample(target, sampler=mx.SMC(), seed=seed)
    assert_evidence(post, np.log(spike + slab))
    assert_means(np.abs(post["b"]) < 5e-4, spike / (spike + slab))
    assert any("mode" in text for text in mw.sample(target, seed=seed).warnings)


@LONG
def test_an_improper_posterior_is_flagged(mw):
    target = mx.Model(lambda x: -((x[0] - x[1]) ** 2), {"x": mx.real(2)})
    assert any("improper" in text for text in mw.sample(target, sampler=mx.SMC(100), seed=1).warnings)


def test_too_few_particles_are_flagged(mw):
    target = geometries.linear_regression()[0]
    post = mw.sample(target, draws=32, sampler=mx.SMC(32, target_ess=0.1), seed=1)
    assert any("log evidences differ" in text for text in post.warnings)
    alone = mw.sample(target, 1, 100, sampler=mx.SMC(100), seed=1)
    assert np.isnan(alone.log_evidence_error) and "cannot show its own error" in alone.warnings[0]


def test_bits_do_not_depend_on_how_the_particles_are_read(mw):
    target, sampler = geometries.groups(), mx.SMC(64)
    whole = mw.sample(target, 4, 200, sampler=sampler, seed=9)
    chains = mw.create_chains(target, 4, sampler, seed=9)  # and no warm-up
    np.testing.assert_array_equal(chains.step(10).positions[:, 2:], whole["theta"][:, 9])
    part = chains.sample(30, thin=3).extend(20)
    np.testing.assert_array_equal(part["theta"], whole["theta"][:, 12:160:3])
    assert part.log_evidence == whole.log_evidence
    assert len(np.unique(whole["mu"])) > 0.95 * whole["mu"].size


def test_the_evidence_is_kept_with_the_draws(mw):
    post = mw.sample(geometries.FAR.model(), sampler=mx.SMC(100), draws=100, seed=1)
    post.keep()
    for copy in mw.draws(post.id), pickle.loads(pickle.dumps(post)):
        assert (copy.log_evidence, copy.log_evidence_error) == (post.log_evidence, post.log_evidence_error)
    data = post.to_arviz()
    assert data.posterior.attrs["log_evidence"] == post.log_evidence
    np.testing.assert_array_equal(
        data.sample_stats["log_marginal_likelihood"][:, -1], post.group_log_evidences
    )
    post.delete()
    assert mw.sample(mx.Gaussian([0.0]), draws=10, warmup=0).log_evidence is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": mx.SMC(particles=3)}, "particles is 3"),
        ({"sampler": mx.SMC(target_ess=1.0)}, "target_ess is 1.0"),
        ({"sampler": mx.SMC(moves=0)}, "moves is 0"),
        ({"sampler": mx.SMC(), "init": [0.0]}, "starts from the prior"),
        ({"sampler": mx.SMC(particles=4_000_000), "chains": 1000}, "particles in all groups"),
    ],
)
def test_bad_settings_are_refused(mw, options, message):
    with pytest.raises(mx.MixwellError, match=message):
        mw.sample(mx.Gaussian([0.0]), **options)
