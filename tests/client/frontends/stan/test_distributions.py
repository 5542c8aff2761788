"""Densities and CDFs against SciPy, far into both tails, as NumPy and as the graph computes them."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import mixwell as mx
from mixwell.frontends.stan.library import BUILTINS
from mixwell.frontends.stan.library.univariate import UNIVARIATES
from tests.densities import density_of

LAWS = {
    "normal(0.4, 1.7)": stats.norm(0.4, 1.7),
    "std_normal()": stats.norm(),
    "student_t(3.5, 0.4, 1.7)": stats.t(3.5, 0.4, 1.7),
    "cauchy(0.4, 1.7)": stats.cauchy(0.4, 1.7),
    "double_exponential(0.4, 1.7)": stats.laplace(0.4, 1.7),
    "logistic(0.4, 1.7)": stats.logistic(0.4, 1.7),
    "gumbel(0.4, 1.7)": stats.gumbel_r(0.4, 1.7),
    "exp_mod_normal(0.4, 2.0, 0.25)": stats.exponnorm(2, 0.4, 2),
    "skew_normal(0.4, 1.7, -2.5)": stats.skewnorm(-2.5, 0.4, 1.7),
    "skew_double_exponential(0.4, 1.6, 0.2)": stats.laplace_asymmetric(0.5, 0.4, 2),
    "lognormal(0.4, 1.7)": stats.lognorm(1.7, scale=np.exp(0.4)),
    "exponential(2.5)": stats.expon(scale=0.4),
    "gamma(1.7, 2.5)": stats.gamma(1.7, scale=0.4),
    "chi_square(3.5)": stats.chi2(3.5),
    "inv_gamma(1.7, 2.5)": stats.invgamma(1.7, scale=2.5),
    "inv_chi_square(3.5)": stats.invgamma(1.75, scale=0.5),
    "scaled_inv_chi_square(3.5, 2.0)": stats.invgamma(1.75, scale=7),
    "weibull(1.7, 2.5)": stats.weibull_min(1.7, scale=2.5),
    "frechet(1.7, 2.5)": stats.invweibull(1.7, scale=2.5),
    "rayleigh(1.7)": stats.rayleigh(scale=1.7),
    "loglogistic(1.7, 2.5)": stats.fisk(2.5, scale=1.7),
    "pareto(1.7, 2.5)": stats.pareto(2.5, scale=1.7),
    "pareto_type_2(0.4, 1.7, 2.5)": stats.lomax(2.5, 0.4, 1.7),
    "beta(1.7, 2.5)": stats.beta(1.7, 2.5),
    "beta_proportion(0.4, 5.0)": stats.beta(2, 3),
    "von_mises(0.4, 1.7)": stats.vonmises(1.7, 0.4),
    "uniform(0.4, 1.7)": stats.uniform(0.4, 1.3),
    "bernoulli(0.3)": stats.bernoulli(0.3),
    "bernoulli_logit(0.4)": stats.bernoulli(special.expit(0.4)),
    "binomial(40, 0.3)": stats.binom(40, 0.3),
    "binomial_logit(40, 0.4)": stats.binom(40, special.expit(0.4)),
    "beta_binomial(40, 1.7, 2.5)": stats.betabinom(40, 1.7, 2.5),
    "hypergeometric(10, 12, 30)": stats.hypergeom(42, 12, 10),
    "poisson(12.5)": stats.poisson(12.5),
    "poisson_log(2.5)": stats.poisson(np.exp(2.5)),
    "neg_binomial(3.5, 0.25)": stats.nbinom(3.5, 0.2),
    "neg_binomial_2(14.0, 3.5)": stats.nbinom(3.5, 0.2),
    "neg_binomial_2_log(2.5, 3.5)": stats.nbinom(3.5, 3.5 / (3.5 + np.exp(2.5))),
    "beta_neg_binomial(5.0, 9.5, 2.5)": stats.betanbinom(5, 9.5, 2.5),
    "yule_simon(4.5)": stats.yulesimon(4.5),
    "discrete_range(-2, 7)": stats.randint(-2, 8),
}
LEVELS = np.array([1e-7, 0.01, 0.3, 0.5, 0.501, 0.9, 1 - 1e-7])


def test_every_distribution_has_a_case():
    """SciPy has no Wiener distribution, so programs/diffusion.stan compares that one with Stan."""
    assert {call.partition("(")[0] for call in LAWS} | {"wiener"} == set(UNIVARIATES)


@pytest.mark.parametrize("call", LAWS)
def test_it_is_scipys(call):
    (name, _, parameters), law = call[:-1].partition("("), LAWS[call]
    is_discrete, y = UNIVARIATES[name].is_discrete, law.ppf(LEVELS)
    wanted = {"lpmf": law.logpmf(y)} if is_discrete else {"lpdf": law.logpdf(y)}
    if f"{name}_lcdf" in BUILTINS:
        with np.errstate(divide="ignore"):
            wanted |= {"lcdf": law.logcdf(y), "lccdf": law.logsf(y)}

    def table(zero):
        moved = ", ".join(x + zero * ("." in x) for x in parameters.split(", "))
        rows = ", ".join(f"{name}_{suffix}(y[n]{zero * (not is_discrete)} | {moved})" for suffix in wanted)
        return f"[{rows}]'"

    target = mx.from_stan(
        f"""
        data {{ array[7] {"int" if is_discrete else "real"} y; }}
        transformed data {{ matrix[{len(wanted)}, 7] of_data; for (n in 1:7) of_data[:, n] = {table("")}; }}
        parameters {{ real zero; }}
        transformed parameters {{
          matrix[{len(wanted)}, 7] of_graph;
          for (n in 1:7) of_graph[:, n] = {table(" + zero")};
        }}
        """,
        {"y": y},
    )
    (of_graph,) = density_of(target).outputs(["of_graph"], torch.zeros(1, 1, dtype=torch.float64))
    for found in target._prepared["of_data"], of_graph[0].numpy():
        np.testing.assert_allclose(found, list(wanted.values()), rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("call", LAWS)
def test_its_draws_follow_scipys_cdf(call):
    (name, _, parameters), law, count = call[:-1].partition("("), LAWS[call], 4000
    if f"{name}_rng" not in BUILTINS:
        pytest.skip("Stan has no such function")
    program = f"""
    transformed data {{ vector[{count}] y; for (n in 1:{count}) y[n] = {name}_rng({parameters}); }}
    parameters {{ real a; }}
    """
    draws, cuts = mx.from_stan(program)._prepared["y"], law.ppf([0.2, 0.5, 0.8])
    shares = law.cdf(cuts)
    errors = np.abs((draws[:, None] <= cuts).mean(0) - shares)
    assert (errors <= 4.5 * np.sqrt(shares * (1 - shares) / count)).all()
