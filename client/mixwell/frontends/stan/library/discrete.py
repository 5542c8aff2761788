"""Distributions of one integer."""

import math
from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.containers import checked_shape
from mixwell.frontends.stan.library.signatures import Family
from mixwell.frontends.stan.library.special import (
    betainc,
    exp,
    lbeta,
    lchoose,
    lgamma,
    log,
    log1p,
    sigmoid,
    softplus,
    xlog1py,
    xlogy,
)
from mixwell.frontends.stan.library.univariate import Formula, Univariate, define_univariate
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, where

family = Family("Distributions")
_LARGEST_RATE = 2.0**32  # a draw at this rate overflows Stan's integers, and is refused as that


def _define(*arguments: Any, **options: Any) -> None:
    define_univariate(family, Univariate(*arguments, **options))


def _summed_up(log_mass: Formula) -> Formula:
    """A log CDF as the sum of the masses from 0 up."""

    def log_cdf(y: Tensor, *parameters: Tensor) -> Tensor:
        if not known(y):
            raise Unsupported("this CDF needs an outcome that is data, outside a recurrence")
        counts = np.arange(checked_shape(y.size, int(y.max(initial=0)) + 1)[1], dtype=float)
        masses = log_mass(counts, *map(arrays.expanded, parameters))
        sums = arrays.log_sum_exp(where(counts <= arrays.expanded(np.maximum(y, 0)), masses, -math.inf))
        return special.minimum(sums, 0.0)

    return log_cdf


def _poisson_draws(random: np.random.Generator, rate: Any) -> Any:
    return random.poisson(np.fmin(rate, _LARGEST_RATE))


def _at_most(y: Tensor, n: Tensor, log_mass: Tensor) -> Tensor:
    return where(y <= n, log_mass, -math.inf)


def _binomial_draws(random: np.random.Generator, n: Any, p: Any) -> Any:
    return random.binomial(n.astype(np.int64), p)


_define(
    "bernoulli",
    "binary",
    "probability:probability",
    lambda y, p: where(y, log(p), log1p(-p)),
    lambda r, p: r.random(p.shape) < p,
    lambda y, p: where(y < 1, log1p(-p), 0.0),
    lambda y, p: where(y < 1, log(p), -math.inf),
)
_define(
    "bernoulli_logit",
    "binary",
    "log_odds:number",
    lambda y, x: -softplus((1 - 2 * y) * x),
    lambda r, x: r.random(x.shape) < sigmoid(x),
)
_define(
    "binomial",
    "count",
    "number_of_trials:count probability:probability",
    lambda y, n, p: _at_most(y, n, lchoose(n, y) + xlogy(y, p) + xlog1py(n - y, -p)),
    _binomial_draws,
    lambda y, n, p: where(y < n, log(betainc(n - y, y + 1, 1 - p)), 0.0),
    lambda y, n, p: where(y < n, log(betainc(y + 1, n - y, p)), -math.inf),
)
_define(
    "binomial_logit",
    "count",
    "number_of_trials:count log_odds:finite",
    lambda y, n, x: _at_most(y, n, lchoose(n, y) - y * softplus(-x) - (n - y) * softplus(x)),
    None,
)


def _beta_binomial(y: Tensor, n: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _at_most(y, n, lchoose(n, y) + lbeta(y + a, n - y + b) - lbeta(a, b))


_define(
    "beta_binomial",
    "count",
    "number_of_trials:count first_shape:positive second_shape:positive",
    _beta_binomial,
    lambda r, n, a, b: _binomial_draws(r, n, r.beta(a, b)),
    _summed_up(_beta_binomial),
    lambda y, n, a, b: where(y < n, _summed_up(_beta_binomial)(n - y - 1, n, b, a), -math.inf),
)
_define(
    "hypergeometric",
    "count",
    "sample_size:count successes:count failures:count",
    lambda y, n, a, b: lchoose(a, y) + lchoose(b, n - y) - lchoose(a + b, n),
    lambda r, n, a, b: r.hypergeometric(*(x.astype(np.int64) for x in (a, b, n))),
    relation=("the sample must not be larger than the population", lambda n, a, b: n <= a + b),
)
_define(
    "poisson",
    "count",
    "rate:nonnegative",
    lambda y, rate: xlogy(y, rate) - rate - lgamma(y + 1),
    _poisson_draws,
    lambda y, rate: log(special.gammaincc(y + 1, rate)),
    lambda y, rate: log(special.gammainc(y + 1, rate)),
)
_define(
    "poisson_log",
    "count",
    "log_rate:number",
    lambda y, x: where(y > 0, y * x, 0.0) - exp(x) - lgamma(y + 1),
    lambda r, x: _poisson_draws(r, np.exp(x)),
)


def _arrangements(y: Tensor, shape: Tensor) -> Tensor:
    return lgamma(y + shape) - lgamma(shape) - lgamma(y + 1)


_define(
    "neg_binomial",
    "count",
    "shape:positive inverse_scale:positive",
    lambda y, a, b: _arrangements(y, a) - a * log1p(1 / b) - y * log1p(b),
    lambda r, a, b: _poisson_draws(r, r.standard_gamma(a) / b),
    lambda y, a, b: log(betainc(a, y + 1, b / (b + 1))),
    lambda y, a, b: log(betainc(y + 1, a, 1 / (b + 1))),
)
_define(
    "neg_binomial_2",
    "count",
    "mean:positive precision:positive",
    lambda y, mu, phi: _arrangements(y, phi) + xlogy(y, mu / phi) - (y + phi) * log1p(mu / phi),
    lambda r, mu, phi: _poisson_draws(r, r.standard_gamma(phi) * mu / phi),
    lambda y, mu, phi: log(betainc(phi, y + 1, phi / (mu + phi))),
    lambda y, mu, phi: log(betainc(y + 1, phi, mu / (mu + phi))),
)
_define(
    "neg_binomial_2_log",
    "count",
    "log_mean:finite precision:positive",
    lambda y, x, phi: _arrangements(y, phi) + y * (x - log(phi)) - (y + phi) * softplus(x - log(phi)),
    lambda r, x, phi: _poisson_draws(r, r.standard_gamma(phi) * np.exp(x) / phi),
)


def _beta_negative_binomial(y: Tensor, successes: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _arrangements(y, b) + lbeta(y + successes, a + b) - lbeta(successes, a)


def _beta_negative_binomial_draws(random: np.random.Generator, successes: Any, a: Any, b: Any) -> Any:
    odds = random.standard_gamma(b) / random.standard_gamma(a)
    return _poisson_draws(random, random.standard_gamma(successes) * odds)


_define(
    "beta_neg_binomial",
    "count",
    "number_of_successes:positive first_shape:positive second_shape:positive",
    _beta_negative_binomial,
    _beta_negative_binomial_draws,
    _summed_up(_beta_negative_binomial),
)
_define(
    "yule_simon",
    "count",
    "shape:positive",
    lambda y, a: where(y > 0, log(a) + lbeta(y, a + 1), -math.inf),
    lambda r, a: 1 + _poisson_draws(r, r.standard_exponential(a.shape) * np.expm1(r.exponential(1 / a))),
    log_ccdf=lambda y, a: lgamma(a + 1) + lgamma(y + 1) - lgamma(y + a + 1),
)
_define(
    "discrete_range",
    "integer",
    "lower_bound:integer upper_bound:integer",
    lambda y, low, high: where(special.both(y >= low, y <= high), -log(high - low + 1), -math.inf),
    lambda r, low, high: r.integers(low.astype(np.int64), high.astype(np.int64), endpoint=True),
    lambda y, low, high: log(special.maximum(special.minimum(y, high) - low + 1, 0.0) / (high - low + 1)),
    relation=("the lower bound must not be above the upper", lambda low, high: low <= high),
)
