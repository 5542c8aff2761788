"""Distributions of one real number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mixwell.frontends.stan.library import special
from mixwell.frontends.stan.library.arrays import expanded, total
from mixwell.frontends.stan.library.signatures import Family
from mixwell.frontends.stan.library.special import (
    LOG_ROOT_TWO_PI,
    LOG_TWO,
    absolute,
    betainc,
    exp,
    gammainc,
    gammaincc,
    is_nonnegative,
    is_positive,
    lbeta,
    lgamma,
    log,
    log1p,
    log_ndtr,
    log_sigmoid,
    named,
    power,
    softplus,
    xlog1py,
    xlogy,
)
from mixwell.frontends.stan.library.univariate import Formula, Univariate, define_univariate
from mixwell.modeling.tensors import Tensor, where

family = Family("Distributions")
_LOCATION_SCALE = "location:finite scale:positive"


def _define(*arguments: Any, **options: Any) -> None:
    define_univariate(family, Univariate(*arguments, **options))


def _location_scale(
    name: str, density: Formula, log_cdf: Formula, draw: Callable[..., Any], log_ccdf: Formula | None = None
) -> None:
    """From the forms of the standard distribution, which is symmetric if there is no `log_ccdf`."""
    upper = log_ccdf or (lambda z: log_cdf(-z))
    _define(
        name,
        "number",
        _LOCATION_SCALE,
        lambda y, mu, sigma: density((y - mu) / sigma) - log(sigma),
        draw,
        lambda y, mu, sigma: log_cdf((y - mu) / sigma),
        lambda y, mu, sigma: upper((y - mu) / sigma),
    )


def _within(inside: Tensor, log_density: Tensor) -> Tensor:
    return where(inside, log_density, -math.inf)


def _normal(z: Tensor) -> Tensor:
    return -0.5 * (z * z) - LOG_ROOT_TWO_PI


def _cauchy_log_cdf(z: Tensor) -> Tensor:
    atan = named("atan")
    return log(where(z < -1, atan(-1 / special.minimum(z, -0.5)), atan(z) + math.pi / 2) / math.pi)


_location_scale("normal", _normal, log_ndtr, lambda r, mu, sigma: r.normal(mu, sigma))
_location_scale(
    "cauchy",
    lambda z: -log1p(z * z) - math.log(math.pi),
    _cauchy_log_cdf,
    lambda r, mu, sigma: mu + sigma * r.standard_cauchy(mu.shape),
)
_location_scale(
    "double_exponential",
    lambda z: -absolute(z) - LOG_TWO,
    lambda z: where(z < 0, z - LOG_TWO, log1p(-0.5 * exp(-z))),
    lambda r, mu, sigma: r.laplace(mu, sigma),
)
_location_scale("logistic", lambda z: -z - 2 * softplus(-z), log_sigmoid, lambda r, mu, s: r.logistic(mu, s))
_location_scale(
    "gumbel",
    lambda z: -z - exp(-z),
    lambda z: -exp(-z),
    lambda r, mu, beta: r.gumbel(mu, beta),
    lambda z: special.log1mexp(-exp(-z)),
)
_define(
    "std_normal",
    "number",
    "",
    _normal,
    lambda r, shape: r.standard_normal(shape),
    log_ndtr,
    lambda z: log_ndtr(-z),
)


def _student_t(y: Tensor, nu: Tensor, mu: Tensor, sigma: Tensor) -> Tensor:
    z = (y - mu) / sigma
    constant = lgamma(nu * 0.5 + 0.5) - lgamma(nu * 0.5) - 0.5 * log(nu * math.pi) - log(sigma)
    return constant - (nu + 1) * 0.5 * log1p(z * z / nu)


def _student_t_log_cdf(z: Tensor, nu: Tensor) -> Tensor:
    """Near the centre the incomplete beta function has no finite slope, and the CDF's own series serves."""
    tail = 0.5 * betainc(nu * 0.5, 0.5, nu / (nu + z * z))
    central = 0.5 + z * exp(_student_t(0.0, nu, 0.0, 1.0)) * (1 - (nu + 1) / (6 * nu) * z * z)
    return where(absolute(z) < 0.01, log(central), where(z < 0, log(tail), log1p(-tail)))


_define(
    "student_t",
    "number",
    f"degrees_of_freedom:positive {_LOCATION_SCALE}",
    _student_t,
    lambda r, nu, mu, sigma: mu + sigma * r.standard_t(nu),
    lambda y, nu, mu, sigma: _student_t_log_cdf((y - mu) / sigma, nu),
    lambda y, nu, mu, sigma: _student_t_log_cdf((mu - y) / sigma, nu),
)


def _exponential_part(y: Tensor, mu: Tensor, sigma: Tensor, rate: Tensor) -> Tensor:
    """The log of the exponentially modified normal's density over its rate."""
    return rate * (mu - y + 0.5 * rate * sigma * sigma) + log_ndtr((y - mu) / sigma - rate * sigma)


_define(
    "exp_mod_normal",
    "number",
    f"{_LOCATION_SCALE} rate:positive",
    lambda y, mu, sigma, rate: log(rate) + _exponential_part(y, mu, sigma, rate),
    lambda r, mu, sigma, rate: r.normal(mu, sigma) + r.exponential(1 / rate),
    lambda y, mu, s, rate: special.log_diff_exp(log_ndtr((y - mu) / s), _exponential_part(y, mu, s, rate)),
    lambda y, mu, s, rate: special.logaddexp(log_ndtr((mu - y) / s), _exponential_part(y, mu, s, rate)),
)


def _skew_normal_log_cdf(z: Tensor, alpha: Tensor) -> Tensor:
    return log(special.normal_cdf(z) - 2 * special.owens_t(z, alpha))


def _draw_skew_normal(r: np.random.Generator, xi: Any, omega: Any, alpha: Any) -> Any:
    first, second = r.standard_normal((2, *xi.shape))
    return xi + omega * np.where(second < alpha * first, first, -first)


_define(
    "skew_normal",
    "number",
    f"{_LOCATION_SCALE} shape:finite",
    lambda y, xi, w, alpha: LOG_TWO - log(w) + _normal((y - xi) / w) + log_ndtr(alpha * (y - xi) / w),
    _draw_skew_normal,
    lambda y, xi, omega, alpha: _skew_normal_log_cdf((y - xi) / omega, alpha),
    lambda y, xi, omega, alpha: _skew_normal_log_cdf((xi - y) / omega, -alpha),
)


def _skew_laplace_log_cdf(z: Tensor, tau: Tensor) -> Tensor:
    return where(z < 0, log(tau) + 2 * (1 - tau) * z, log1p((tau - 1) * exp(-2 * tau * z)))


_define(
    "skew_double_exponential",
    "number",
    f"{_LOCATION_SCALE} skewness:probability",
    lambda y, mu, s, tau: log(2 * tau * (1 - tau) / s) - 2 * where(y < mu, tau - 1, tau) * (y - mu) / s,
    lambda r, mu, s, tau: mu + 0.5 * s * (r.exponential(1 / tau) - r.exponential(1 / (1 - tau))),
    lambda y, mu, sigma, tau: _skew_laplace_log_cdf((y - mu) / sigma, tau),
    lambda y, mu, sigma, tau: _skew_laplace_log_cdf((mu - y) / sigma, 1 - tau),
)
_define(
    "lognormal",
    "nonnegative",
    _LOCATION_SCALE,
    lambda y, mu, sigma: _within(is_positive(y), _normal((log(y) - mu) / sigma) - log(sigma) - log(y)),
    lambda r, mu, sigma: r.lognormal(mu, sigma),
    lambda y, mu, sigma: log_ndtr((log(y) - mu) / sigma),
    lambda y, mu, sigma: log_ndtr((mu - log(y)) / sigma),
)
_define(
    "exponential",
    "nonnegative",
    "rate:positive",
    lambda y, rate: log(rate) - rate * y,
    lambda r, rate: r.exponential(1 / rate),
    log_ccdf=lambda y, rate: -rate * y,
)


def _gamma_family(
    name: str, parameters: str, shape_and_rate: Callable[..., Any], inverse: bool = False
) -> None:
    def density(y: Tensor, *given: Tensor) -> Tensor:
        a, b = shape_and_rate(*given)
        rest = -(a + 1) * log(y) - b / y if inverse else xlogy(a - 1, y) - b * y
        return _within(is_positive(y) if inverse else special.TRUE, a * log(b) - lgamma(a) + rest)

    def tail(function: Formula) -> Formula:
        def log_tail(y: Tensor, *given: Tensor) -> Tensor:
            a, b = shape_and_rate(*given)
            return log(function(a, b / y if inverse else b * y))

        return log_tail

    def draw(random: np.random.Generator, *given: Any) -> Any:
        a, b = shape_and_rate(*given)
        return b / random.standard_gamma(a) if inverse else random.standard_gamma(a) / b

    lower, upper = (gammaincc, gammainc) if inverse else (gammainc, gammaincc)
    _define(name, "nonnegative", parameters, density, draw, tail(lower), tail(upper))


_FREEDOM = "degrees_of_freedom:positive"
_gamma_family("gamma", "shape:positive rate:positive", lambda a, b: (a, b))
_gamma_family("chi_square", _FREEDOM, lambda nu: (nu * 0.5, 0.5))
_gamma_family("inv_gamma", "shape:positive scale:positive", lambda a, b: (a, b), inverse=True)
_gamma_family("inv_chi_square", _FREEDOM, lambda nu: (nu * 0.5, 0.5), inverse=True)
_gamma_family(
    "scaled_inv_chi_square", f"{_FREEDOM} scale:positive", lambda nu, s: (nu * 0.5, nu * 0.5 * s * s), True
)
_define(
    "weibull",
    "nonnegative",
    "shape:positive scale:positive",
    lambda y, a, sigma: log(a) - a * log(sigma) + xlogy(a - 1, y) - power(y / sigma, a),
    lambda r, a, sigma: sigma * r.weibull(a),
    log_ccdf=lambda y, a, sigma: -power(y / sigma, a),
)
_define(
    "frechet",
    "positive",
    "shape:positive scale:positive",
    lambda y, a, sigma: log(a) + a * log(sigma) - (a + 1) * log(y) - power(sigma / y, a),
    lambda r, a, sigma: sigma / r.weibull(a),
    lambda y, a, sigma: -power(sigma / y, a),
)
_define(
    "rayleigh",
    "positive",
    "scale:positive",
    lambda y, sigma: log(y) - 2 * log(sigma) - 0.5 * (y / sigma) * (y / sigma),
    lambda r, sigma: r.rayleigh(sigma),
    log_ccdf=lambda y, sigma: -0.5 * (y / sigma) * (y / sigma),
)
_define(
    "loglogistic",
    "positive",
    "scale:positive shape:positive",
    lambda y, a, b: log(b / a) + (b - 1) * log(y / a) - 2 * softplus(b * log(y / a)),
    lambda r, a, b: a * np.exp(r.logistic(0, 1 / b)),
    lambda y, a, b: log_sigmoid(b * log(y / a)),
    lambda y, a, b: log_sigmoid(-b * log(y / a)),
)
_define(
    "pareto",
    "number",
    "minimum:positive shape:positive",
    lambda y, least, a: _within(y >= least, log(a) + a * log(least) - (a + 1) * log(y)),
    lambda r, least, a: least * (1 + r.pareto(a)),
    log_ccdf=lambda y, least, a: where(y > least, a * log(least / y), 0.0),
)
_define(
    "pareto_type_2",
    "number",
    f"{_LOCATION_SCALE} shape:positive",
    lambda y, mu, scale, a: _within(
        is_nonnegative(y - mu), log(a / scale) - (a + 1) * log1p((y - mu) / scale)
    ),
    lambda r, mu, scale, a: mu + scale * r.pareto(a),
    log_ccdf=lambda y, mu, scale, a: where(y > mu, -a * log1p((y - mu) / scale), 0.0),
)


def _beta_family(name: str, parameters: str, shapes: Callable[..., Any]) -> None:
    def density(y: Tensor, *given: Tensor) -> Tensor:
        a, b = shapes(*given)
        return xlogy(a - 1, y) + xlog1py(b - 1, -y) - lbeta(a, b)

    _define(
        name,
        "probability",
        parameters,
        density,
        lambda r, *given: r.beta(*shapes(*given)),
        lambda y, *given: log(betainc(*shapes(*given), y)),
        lambda y, *given: log(betainc(*reversed(shapes(*given)), 1 - y)),
    )


_beta_family("beta", "first_shape:positive second_shape:positive", lambda a, b: (a, b))
_beta_family("beta_proportion", "mean:probability precision:positive", lambda mu, k: (mu * k, (1 - mu) * k))
_define(
    "von_mises",
    "finite",
    "location:finite concentration:nonnegative",
    lambda y, mu, k: k * (named("cos")(y - mu) - 1) - log(named("i0e")(k)) - 2 * LOG_ROOT_TWO_PI,
    lambda r, mu, kappa: np.mod(mu, 2 * math.pi) + r.vonmises(0, kappa),
)


def _first_passage(y: Tensor, boundary: Tensor, delay: Tensor, bias: Tensor, drift: Tensor) -> Tensor:
    """Of the upper boundary, by the series of Navarro and Fuss (2009) for short and for long times."""
    time, start = y - delay, 1 - bias
    scaled = time / (boundary * boundary)
    short, long = special.minimum(scaled, _SERIES_SWITCH), special.maximum(scaled, _SERIES_SWITCH)
    images, waves = np.arange(-2.0, 3.0), np.arange(1.0, 5.0)
    own = expanded(start)
    near = total((own + 2 * images) * exp(-2 * images * (own + images) / expanded(short)))
    far = total(waves * named("sin")(math.pi * waves * own) * exp(expanded(long) * (1 - waves**2) * _RATE))
    series = where(
        scaled < _SERIES_SWITCH,
        log(near) - start * start / (2 * short) - 1.5 * log(short) - LOG_ROOT_TWO_PI,
        log(far * math.pi) - long * _RATE,
    )
    return _within(time > 0, series + drift * (boundary * start - drift * time / 2) - 2 * log(boundary))


_SERIES_SWITCH = 0.35  # on its own side, each series has 15 digits
_RATE = math.pi**2 / 2
_define(
    "wiener",
    "positive",
    "boundary:positive delay:positive bias:probability drift:finite",
    _first_passage,
    None,
)


def _share(x: Tensor) -> Tensor:
    return special.minimum(special.maximum(x, 0.0), 1.0)


_define(
    "uniform",
    "number",
    "lower_bound:finite upper_bound:finite",
    lambda y, low, high: _within(special.both(y >= low, y <= high), -log(high - low)),
    lambda r, low, high: r.uniform(low, high),
    lambda y, low, high: log(_share((y - low) / (high - low))),
    lambda y, low, high: log(_share((high - y) / (high - low))),
    ("the lower bound must be below the upper", lambda low, high: low < high),
)
