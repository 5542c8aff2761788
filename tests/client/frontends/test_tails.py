"""PyMC's and NumPyro's own spellings, where those libraries overflow."""

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy import stats

import mixwell as mx
from tests.densities import density_of, interpreted, random_points
from tests.tails import assert_exact, interval, sigmoid, upper_gamma

pm, numpyro, jax = map(pytest.importorskip, ["pymc", "numpyro", "jax"])
dist, jnp = numpyro.distributions, jax.numpy
PLACES = [-900, -48, -8.5, -0.3, 0, 2, 19, 48, 900]
CUTS = np.array([-0.5, 0.5])
NEAR_ZERO = np.array([0.01, 0.05, 0.02, 0.04, 0.015, 0.03])
# PyMC rounds sqrt(2) to float32, and JAX's betaln has seven digits.
TOLERANCE = 1e-6
long = pytest.mark.long


def in_pymc(likelihood):
    with pm.Model() as model:
        likelihood(pm.Flat("m"))
    return mx.from_pymc(model)


def in_numpyro(likelihood, y, prior=None):
    def model(y):
        m = numpyro.sample("m", prior or dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", likelihood(m), obs=y)

    return mx.from_numpyro(model, np.array(y))


def ordinal(cdf):
    return lambda m: mp.log(cdf(-0.5 - m) * interval(cdf, -0.5 - m, 0.5 - m) * cdf(m - 0.5))


def truncated_normal(m, high=10):
    return mp.log(mp.npdf(1 - m) / interval(mp.ncdf, -m, high - m))


def negative_binomial(y, mean, shape=4):
    choose = mp.loggamma(y + shape) - mp.loggamma(shape) - mp.loggamma(y + 1)
    return choose + shape * mp.log(shape / (shape + mean)) + y * mp.log(mean / (shape + mean))


def student_t(m):
    nu = mp.exp(m)
    return mp.log(mp.rf(nu / 2, 0.5) / mp.sqrt(mp.pi * nu)) - (nu + 1) / 2 * mp.log1p(4 / nu)


PYMC = {
    "censored Weibull": (
        lambda m: pm.Censored("y", pm.Weibull.dist(3, pm.math.exp(m)), None, 450, observed=[450.0]),
        lambda m: -((450 / mp.exp(m)) ** 3),
        [-20, 0, 4, 6, 9, 30],
    ),
    "ordered probit": (
        lambda m: pm.OrderedProbit("y", eta=m, cutpoints=CUTS, observed=[0, 1, 2, 1]),
        lambda m: ordinal(mp.ncdf)(m) + mp.log(interval(mp.ncdf, -0.5 - m, 0.5 - m)),
        PLACES,
    ),
    "ordered logistic": (
        lambda m: pm.OrderedLogistic("y", eta=m * np.ones(3), cutpoints=CUTS, observed=[0, 1, 2]),
        ordinal(sigmoid),
        PLACES,
    ),
}
MORE_PYMC = {
    "Student's t": (lambda m: pm.StudentT("y", pm.math.exp(m), observed=[2.0]), student_t, [-3, 1, 12, 45]),
    "negative binomial": (
        lambda m: pm.NegativeBinomial("y", mu=30, alpha=pm.math.exp(m), observed=[7]),
        lambda m: negative_binomial(7, 30, mp.exp(m)),
        [-3, 1, 12, 20, 55],
    ),
    "beta-binomial": (
        lambda m: pm.BetaBinomial("y", n=3, alpha=pm.math.exp(m), beta=2 * pm.math.exp(m), observed=[1]),
        lambda m: mp.log(3 * mp.exp(m) * mp.rf(2 * mp.exp(m), 2) / mp.rf(3 * mp.exp(m), 3)),
        [-3, 1, 12, 45],
    ),
    "censored gamma": (
        lambda m: pm.Censored("y", pm.Gamma.dist(2.5, pm.math.exp(m)), None, 5, observed=[5.0]),
        lambda m: mp.log(upper_gamma(2.5, 5 * mp.exp(m))),
        [-20, 0, 2, 4, 9],
    ),
    "probit": (
        lambda m: pm.Bernoulli("y", pm.math.invprobit(m), observed=[0, 1]),
        lambda m: mp.log(mp.ncdf(m) * mp.ncdf(-m)),
        PLACES,
    ),
    "binomial probit": (
        lambda m: pm.Binomial("y", 3, pm.math.invprobit(m), observed=[0, 1, 3]),
        lambda m: mp.log(3 * mp.ncdf(m) ** 4 * mp.ncdf(-m) ** 5),
        PLACES,
    ),
    "truncated logistic": (
        lambda m: pm.Truncated("y", pm.Logistic.dist(m, 1), lower=0, upper=10, observed=[1.0]),
        lambda m: mp.log(sigmoid(1 - m) * sigmoid(m - 1) / interval(sigmoid, -m, 10 - m)),
        PLACES,
    ),
    "truncated log-normal": (
        lambda m: pm.Truncated("y", pm.LogNormal.dist(m, 1), lower=0.5, upper=2, observed=[1.0]),
        lambda m: mp.log(mp.npdf(m) / interval(mp.ncdf, -mp.log(2) - m, mp.log(2) - m)),
        [-40, -8.5, -0.3, 0, 2, 19, 900],
    ),
    "truncated exponential": (
        lambda m: pm.Truncated("y", pm.Exponential.dist(pm.math.exp(m)), lower=1, upper=3, observed=[2.0]),
        lambda m: m - mp.exp(m) - mp.log(-mp.expm1(-2 * mp.exp(m))),
        [-20, -1, 0, 4, 9],
    ),
}
NUMPYRO = {
    "truncated normal": (
        lambda m: dist.TruncatedNormal(m, 1, low=0, high=10),
        [1.0],
        truncated_normal,
        PLACES,
    ),
    "no exposure": (
        lambda m: dist.NegativeBinomial2(jnp.exp(m) * np.arange(4), 4),
        [0, 2, 3, 7],
        lambda m: sum(negative_binomial(y, mp.exp(m) * (n + 1)) for n, y in enumerate([2, 3, 7])),
        [-30, 0, 1, 30],
    ),
    "a negative binomial that is nearly Poisson": (
        lambda m: dist.NegativeBinomial2(np.array([30.0, 2]), jnp.exp(m)),
        [7, 0],
        lambda m: negative_binomial(7, 30, mp.exp(m)) + negative_binomial(0, 2, mp.exp(m)),
        [-3, 1, 12, 30, 55],
    ),
}
MORE_NUMPYRO = {
    "Student's t": (lambda m: dist.StudentT(jnp.exp(m)), [2.0], student_t, [-3, 1, 12, 45]),
    "truncated normals": (
        lambda m: dist.TruncatedNormal(m * np.ones(2), 1, low=0, high=np.array([10, np.inf])),
        [1.0, 1.0],
        lambda m: truncated_normal(m) + truncated_normal(m, mp.inf),
        PLACES,
    ),
    "truncated below": (
        lambda m: dist.TruncatedNormal(m, 1, low=0),
        [1.0],
        lambda m: truncated_normal(m, mp.inf),
        PLACES,
    ),
    "truncated above": (
        lambda m: dist.TruncatedNormal(m, 1, high=2),
        [1.0],
        lambda m: mp.log(mp.npdf(1 - m) / mp.ncdf(2 - m)),
        PLACES,
    ),
    "ordered logistic": (lambda m: dist.OrderedLogistic(m, CUTS), [0, 1, 2], ordinal(sigmoid), PLACES),
}


@pytest.mark.parametrize("name", [*PYMC, *(pytest.param(name, marks=long) for name in MORE_PYMC)])
def test_pymc(name):
    likelihood, exact, places = (PYMC | MORE_PYMC)[name]
    # A truncated normal's density is the small difference of two squares, which magnifies that rounding.
    tolerance = TOLERANCE * (2 if "log-normal" in name else 1)
    assert_exact(density_of(in_pymc(likelihood)), exact, places, tolerance=tolerance)


@pytest.mark.parametrize("name", [*NUMPYRO, *(pytest.param(name, marks=long) for name in MORE_NUMPYRO)])
def test_numpyro(name):
    likelihood, y, exact, places = (NUMPYRO | MORE_NUMPYRO)[name]
    assert_exact(density_of(in_numpyro(likelihood, y)), exact, places, tolerance=TOLERANCE)


def test_log_likelihoods_and_messages_agree_with_the_density():
    target, far = density_of(in_numpyro(*NUMPYRO["truncated normal"][:2])), torch.tensor([[-48.0]]).double()
    assert target.outputs(["y"], far, terms=True)[0].item() == pytest.approx(
        interpreted(target, far)[0].item()
    )
    assert "the term y" in target.model.as_written.explain(far[0])
    assert "the term y" not in target.model.explain(far[0])


def test_a_negative_binomial_as_older_numpyro_spells_it():
    y = torch.tensor([0.0, 7.0], dtype=torch.float64)

    def log_prob(m):
        shape = m.exp()
        rate = shape / torch.tensor([0.0, 30.0], dtype=torch.float64)
        choose = (y + shape).lgamma() - shape.lgamma() - (y + 1).lgamma()
        return (choose + shape * rate.log() - (shape + y) * rate.log1p()).sum()

    target = density_of(mx.Model(log_prob, {"m": mx.real()}))
    assert_exact(
        target, lambda m: negative_binomial(7, 30, mp.exp(m)), [-3, 1, 12, 30, 55], tolerance=TOLERANCE
    )


@long
def test_a_posterior_in_the_tail_of_a_truncated_normal(mw):
    target = in_numpyro(NUMPYRO["truncated normal"][0], NEAR_ZERO, dist.Normal(0, 30))
    row = mw.sample(target, chains=4, draws=1000, seed=1).summary().loc["m"]
    assert abs(row["mean"] + 33.7) < 0.05 + 5 * row["mcse_mean"]
    assert abs(row["sd"] - 11.7) < 0.05 + 5 * row["mcse_sd"]


@long
def test_rows_with_no_exposure_pass_the_probe(mw):
    target = in_numpyro(*NUMPYRO["no exposure"][:2], dist.Normal(0, 1))
    assert 0 < mw.sample(target, chains=4, draws=300, seed=1)["m"].mean() < 1


@long
def test_censored_times_far_from_the_start(mw):
    times = np.minimum(420 * np.random.default_rng(0).weibull(8, 40), 450)
    with pm.Model() as model:
        scale, shape = pm.math.exp(pm.Normal("log_scale", 0, 5)), pm.Gamma("shape", 4, 0.5)
        pm.Censored("y", pm.Weibull.dist(shape, scale), None, 450, observed=times)
    post = mw.sample(mx.from_pymc(model), chains=4, draws=500, seed=1)
    assert abs(post["log_scale"].mean() - np.log(420)) < 0.1


@long
@pytest.mark.parametrize("validate", [True, False])
def test_latent_bounds_in_a_mixture_and_under_a_transform(validate):
    """In neither is NumPyro's own `support` the right one."""
    checks = {"validate_args": validate}

    def mixture(m):
        parts = [dist.Uniform(0, width * jnp.exp(m), **checks) for width in (1, 3)]
        return dist.MixtureGeneral(dist.Categorical(np.array([0.4, 0.6])), parts, **checks).expand([1])

    def mirrored(m):
        flip = dist.transforms.AffineTransform(m[None], -jnp.exp(m), domain=dist.constraints.positive)
        return dist.TransformedDistribution(dist.Exponential(1.0, **checks), flip, **checks)

    m = np.array([-1.0, 0.1, 1.2, 3.0])
    in_mixture = 0.4 * stats.uniform.pdf(2, 0, np.exp(m)) + 0.6 * stats.uniform.pdf(2, 0, 3 * np.exp(m))
    for likelihood, exact in (mixture, in_mixture), (mirrored, stats.expon.pdf(m - 2, scale=np.exp(m))):
        values, _ = interpreted(density_of(in_numpyro(likelihood, [2.0])), torch.tensor(m)[:, None])
        np.testing.assert_allclose(values.exp(), exact, rtol=1e-9)


@pytest.mark.parametrize("validate", [True, False])
def test_a_latent_bound_on_numpy_data(validate):
    def likelihood(m):
        return dist.Uniform(0, jnp.exp(m), validate_args=validate).expand([3]).mask(np.arange(3) < 2)

    target = density_of(in_numpyro(likelihood, [1.0, 400.0, 1e9]))
    assert_exact(target, lambda m: -2 * m, [6, 9])
    assert interpreted(target, torch.tensor([[5.9]]).double())[0] == -np.inf


def test_fractional_counts_keep_their_density_without_validation():
    def likelihood(m):
        return dist.Binomial(jnp.ones(5).sum(), logits=m, validate_args=False)

    def exact(m):
        return mp.log(mp.binomial(5, 1.5) * sigmoid(m) ** 1.5 * sigmoid(-m) ** 3.5)

    assert_exact(density_of(in_numpyro(likelihood, [1.5])), exact, [-1, 2], tolerance=TOLERANCE)


@long
def test_a_latent_bound_samples(mw):
    target = in_numpyro(lambda top: dist.Uniform(0, top), [1.0, 30, 400], dist.Pareto(1, 2))
    row = mw.sample(target, chains=4, draws=1000, seed=1).summary().loc["m"]
    assert abs(row["mean"] - 500) < 5 * row["mcse_mean"]  # the posterior is Pareto(400, 5)


@pytest.mark.parametrize("order", [2, 4])
def test_an_lkj_prior_keeps_a_small_variance_beside_large_ones(order):
    """With the last row scaled down, only its scale's prior and its Jacobian change."""
    with pm.Model() as model:
        pm.LKJCholeskyCov("factor", n=order, eta=2, sd_dist=pm.LogNormal.dist(0, 10, shape=order))
    points = random_points(1, order * (order + 1) // 2).repeat(2, 1)
    length = float(torch.cat([points[0, -order:-1], points[0, -1:].exp()]).norm())
    points[1, -order:-1] *= np.exp(-25)
    points[1, -1] -= 25
    values, slopes = interpreted(density_of(mx.from_pymc(model)), points)
    change = np.diff(stats.norm(0, 10).logpdf(np.log(length) - np.array([0, 25])))[0] + 25 * (order - 1)
    assert float(values[1] - values[0]) == pytest.approx(change, abs=1e-8)
    assert slopes.isfinite().all()
