"""Centred hierarchies of each kind, with exact answers. In all of them the scale s is LogNormal(-1.5, 1.5),
the latent block is x, and the data are too weak to rule out the funnel's neck."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import distributions as d

import mixwell as mx

N = 12
Y = 2 + np.random.default_rng(3).normal(size=N)
COUNTS = np.array([5, 7, 4, 6, 9, 5, 3, 6, 8, 5, 6, 4])
TIMES = np.arange(N)
FACTOR = np.linalg.cholesky([[1, 0.8, -0.3], [0.8, 2, 0.1], [-0.3, 0.1, 0.5]])
MEANS = np.array([1.5, 2, 2.5])


class Case(NamedTuple):
    model: Callable[..., mx.Model]  # of other observations, if given
    log_likelihood: Callable[..., float]  # of s and the observations, with x integrated out
    y: np.ndarray = Y

    def answer(self, y=None):
        """The mean and the deviation of log s, and the log evidence, by quadrature."""
        logs, spacing = np.linspace(-9, 4, 300, retstep=True)
        heights = [self.log_likelihood(s, self.y if y is None else y) for s in np.exp(logs)]
        weights = special.softmax(heights := heights + stats.norm(-1.5, 1.5).logpdf(logs))
        mean = weights @ logs
        return mean, np.sqrt(weights @ (logs - mean) ** 2), special.logsumexp(heights) + np.log(spacing)


def in_torch(terms, support, observed=Y):
    def log_prob(s, x, y):
        return {"s": d.LogNormal(-1.5, 1.5).log_prob(s), **terms(s, x, y)}

    return lambda y=observed: mx.Model(log_prob, {"s": mx.positive(), "x": support}, {"y": y})


def in_stan(declaration, statements, observed=Y):
    data = f"array[{N}] {'int' if observed is COUNTS else 'real'} y; matrix[3, 3] factor; vector[3] means;"
    program = f"""data {{ {data} }} parameters {{ real<lower=0> s; {declaration}; }}
        model {{ s ~ lognormal(-1.5, 1.5); {statements} }}"""
    return lambda y=observed: mx.from_stan(program, {"y": y, "factor": FACTOR, "means": MEANS})


def normal(mean, covariance, error=lambda s: 1):
    return lambda s, y: stats.multivariate_normal(mean, covariance(s) + error(s) ** 2 * np.eye(N)).logpdf(y)


def walk_covariance(s, length=N):
    return 9 + s**2 * np.minimum.outer(TIMES[:length], TIMES[:length])


def walks(shape, error=lambda s: 1):
    def terms(s, x, y):
        steps = d.Normal(x[..., 1:] - 0.05, s).log_prob(x[..., :-1])  # written backwards, with a drift
        prior = steps.sum() + d.Normal(1, 3).log_prob(x[..., 0]).sum()
        return {"x": prior, "y": d.Normal(x, error(s)).log_prob(y.reshape(shape))}

    return in_torch(terms, mx.real(*shape))


def correlated(s, x, y):
    prior = d.MultivariateNormal(torch.tensor(MEANS), scale_tril=s * torch.tensor(FACTOR))
    return {"x": prior.log_prob(x), "y": d.Normal(x.flatten(), 1).log_prob(y)}


def gamma(s, x, y):
    return {"x": d.Gamma(s**-2, s**-2 / 6).log_prob(x), "y": d.Poisson(x).log_prob(y)}


CORRELATED = normal(np.tile(MEANS, 4), lambda s: s**2 * np.kron(np.eye(4), FACTOR @ FACTOR.T))
CASES = {
    "walk": Case(walks((N,)), normal(1 + 0.05 * TIMES, walk_covariance)),
    "walks in rows": Case(
        walks((2, 6)), normal(1 + 0.05 * (TIMES % 6), lambda s: np.kron(np.eye(2), walk_covariance(s, 6)))
    ),
    "walk with an unknown error": Case(
        walks((N,), lambda s: 0.8 + s), normal(1 + 0.05 * TIMES, walk_covariance, lambda s: 0.8 + s)
    ),
    "autoregression": Case(
        in_stan(
            f"vector[{N}] x",
            f"""x[1] ~ normal(2, s / 0.6); y ~ normal(x, 1);
            for (t in 2:{N}) x[t] ~ normal(2 + 0.8 * (x[t - 1] - 2), s);""",
        ),
        normal(np.full(N, 2), lambda s: (s / 0.6) ** 2 * 0.8 ** abs(TIMES[:, None] - TIMES)),
    ),
    "correlated rows": Case(in_torch(correlated, mx.real(4, 3)), CORRELATED),
    "correlated columns": Case(
        in_stan(
            "matrix[4, 3] x",
            "for (j in 1:4) x[j] ~ multi_normal_cholesky(means, s * factor); y ~ normal(to_vector(x'), 1);",
        ),
        CORRELATED,
    ),
    "zero sum": Case(
        in_stan(f"sum_to_zero_vector[{N}] x", "x ~ normal(0, s); target += log(s); y ~ normal(2 + x, 1);"),
        normal(np.full(N, 2), lambda s: s**2 * (np.eye(N) - 1 / N)),
    ),
    "gamma": Case(
        in_torch(gamma, mx.positive(N), COUNTS),
        lambda s, y: stats.nbinom(s**-2, 1 / (1 + 6 * s**2)).logpmf(y).sum(),
        COUNTS,
    ),
    "beta": Case(
        in_stan(
            f"vector<lower=0, upper=1>[{N}] x", "x ~ beta(0.3 / s^2, 0.7 / s^2); y ~ binomial(20, x);", COUNTS
        ),
        lambda s, y: stats.betabinom(20, 0.3 / s**2, 0.7 / s**2).logpmf(y).sum(),
        COUNTS,
    ),
}
