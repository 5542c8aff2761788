"""Constants, and functions of one, two or three numbers, which also apply to containers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.operators import broadcasting
from mixwell.frontends.stan.library.signatures import Call, Family, Raggedness
from mixwell.frontends.stan.library.special import (
    exp,
    lgamma,
    log,
    log1p,
    log_sigmoid,
    logaddexp,
    named,
    sigmoid,
    softplus,
)
from mixwell.frontends.stan.syntax import INT, Type
from mixwell.modeling.bessel import scaled_bessel
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, where

family = Family("Real and integer functions")
define, MAPS = family.define, Raggedness.MAPS


def of_data(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that has no form in a graph."""

    def run(*operands: Any) -> Any:
        if not known(*operands):
            raise Unsupported(
                f"{name} of a parameter is not supported in the density; it works in transformed data and "
                "generated quantities"
            )
        return function(*operands)

    DATA_ONLY.add(name)
    return run


DATA_ONLY: set[str] = set()


def _constant(value: float) -> Callable[[Call], Tensor]:
    return lambda call: np.full((1,) * len(call.lanes), value)


for _name, _value in {
    "pi": math.pi,
    "e": math.e,
    "sqrt2": math.sqrt(2),
    "log2": math.log(2),
    "log10": math.log(10),
    "not_a_number": math.nan,
    "positive_infinity": math.inf,
    "negative_infinity": -math.inf,
    "machine_precision": 2.0**-52,
}.items():
    define(_name, "-> real", _constant(_value))
define("target", "-> real", lambda call: call.density_so_far())


def _normal_log_quantile(x: Tensor) -> Tensor:
    if known(x):
        return scipy.special.ndtri_exp(x)
    return where(x < -1, named("ndtri")(exp(x)), -named("ndtri")(-special.expm1(x)))


def _scaled_bessel(order: Tensor, x: Tensor) -> Tensor:
    if known(order, x):
        return scipy.special.ive(order, x)
    if known(x):
        raise Unsupported("a Bessel function's order must be data; give it a fixed order")
    return scaled_bessel(order, x)


def _falling_factorial(x: Tensor, n: Tensor) -> Tensor:
    return _rising_factorial(x - n + 1, n)


def _rising_factorial(x: Tensor, n: Tensor) -> Tensor:
    if known(x, n):
        return scipy.special.poch(x, n)
    if not known(n):
        raise Unsupported("a factorial's length must be data; use log_rising_factorial")
    steps = np.arange(max(n.max(initial=0), 1))
    return arrays.product(where(steps < arrays.expanded(n), arrays.expanded(x) + steps, 1.0))


def _ignoring_nan(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    def run(x: Tensor, y: Tensor) -> Tensor:
        x_missing, y_missing = named("isnan")(x), named("isnan")(y)
        return named(name)(where(x_missing, y, x), where(y_missing, x, y))

    return run


_SAME_NAME = "exp log expm1 cbrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh floor ceil"
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: named(name) for name in _SAME_NAME.split()},
    **{name: named(name) for name in ("trunc", "exp2", "log2", "log10", "erf", "erfc", "lgamma", "digamma")},
    "sqrt": special.root,
    "log1p": log1p,
    "logit": named("logit"),
    "fabs": special.absolute,
    "round": named("round_half_away"),
    "tgamma": named("gamma"),
    "square": lambda x: x * x,
    "inv": lambda x: 1 / x,
    "inv_sqrt": lambda x: 1 / special.sqrt(x),
    "inv_square": lambda x: 1 / (x * x),
    "inv_logit": sigmoid,
    "inv_cloglog": lambda x: -special.expm1(-exp(x)),
    "inv_erfc": lambda x: named("ndtri")(x * 0.5) * -math.sqrt(0.5),
    "Phi": special.normal_cdf,
    "Phi_approx": lambda x: sigmoid(0.07056 * x * x * x + 1.5976 * x),
    "inv_Phi std_normal_qf": named("ndtri"),
    "std_normal_log_qf": _normal_log_quantile,
    "log1m": lambda x: log1p(-x),
    "log1p_exp": softplus,
    "log1m_exp": special.log1mexp,
    "log_inv_logit": log_sigmoid,
    "log1m_inv_logit": lambda x: -softplus(x),
    "trigamma": of_data("trigamma", lambda x: scipy.special.polygamma(1, x)),
    "lambert_w0": of_data("lambert_w0", lambda x: _real(scipy.special.lambertw(x))),
    "lambert_wm1": of_data("lambert_wm1", lambda x: _real(scipy.special.lambertw(x, -1))),
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "pow ^ .^": special.power,
    **{name: named(name) for name in ("atan2", "hypot", "fmod")},
    "fmin": _ignoring_nan("minimum"),
    "fmax": _ignoring_nan("maximum"),
    "fdim": lambda x, y: special.maximum(x - y, 0.0),
    "lmultiply": special.xlogy,
    "lbeta": special.lbeta,
    "beta": lambda a, b: exp(special.lbeta(a, b)),
    "lchoose": special.lchoose,
    "gamma_p": special.gammainc,
    "gamma_q": special.gammaincc,
    "owens_t": special.owens_t,
    "log_sum_exp": logaddexp,
    "log_diff_exp": special.log_diff_exp,
    "log_inv_logit_diff": lambda x, y: log_sigmoid(x) + log_sigmoid(-y) + special.log1mexp(y - x),
    "binary_log_loss": lambda y, p: -where(y, log(p), log1p(-p)),
    "ldexp": lambda x, n: x * special.power(2.0, n),
    "falling_factorial": _falling_factorial,
    "rising_factorial": _rising_factorial,
    "log_falling_factorial": lambda x, n: lgamma(x + 1) - lgamma(x - n + 1),
    "log_rising_factorial": lambda x, n: lgamma(x + n) - lgamma(x),
    "modified_bessel_first_kind": lambda v, x: _scaled_bessel(v, x) * exp(special.absolute(x)),
    "log_modified_bessel_first_kind": lambda v, x: log(_scaled_bessel(v, x)) + x,
    "modified_bessel_second_kind": of_data("modified_bessel_second_kind", special.from_scipy("kv")),
    "bessel_first_kind": of_data("bessel_first_kind", special.from_scipy("jv")),
    "bessel_second_kind": of_data("bessel_second_kind", special.from_scipy("yv")),
}


def _real(x: Any) -> Any:
    return np.where(x.imag == 0, x.real, np.nan)


def _elementwise_type(count: int) -> Callable[[Sequence[Type]], Type | None]:
    """Scalars, and containers of one type. An array of integers goes with any container of its rank."""

    def typing(types: Sequence[Type]) -> Type | None:
        if len(types) != count or not all(x.is_numeric for x in types):
            return None
        containers = sorted((x for x in types if x.rank), key=lambda x: x.base == "int") or [types[0]]
        first = containers[0]
        fits = all(x == first or (x.base == "int" and x.rank == first.rank) for x in containers)
        return first.as_real if fits else None

    return typing


def _integer_type(types: Sequence[Type]) -> Type | None:
    result = _elementwise_type(2)(types)
    return Type("int", result.dims) if result and all(x.base == "int" for x in types) else None


def _whole(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return broadcasting(lambda x, y: named("round_half_away")(function(x + 0.0, y)))


define("choose", _integer_type, _whole(lambda n, k: exp(special.lchoose(n, k))), MAPS)
define("falling_factorial", _integer_type, _whole(_falling_factorial), MAPS)
define("rising_factorial", _integer_type, _whole(_rising_factorial), MAPS)
for _names, _unary in _UNARY.items():
    define(_names, "any -> same real", _unary, MAPS)
for _names, _binary in _BINARY.items():
    define(_names, _elementwise_type(2), broadcasting(_binary), MAPS)
define("fma", _elementwise_type(3), broadcasting(lambda x, y, z: x * y + z), MAPS)
define("abs", "any -> same", special.absolute, MAPS)
define("step", "real -> real", lambda x: where(x < 0, 0.0, 1.0))
define("int_step", "real -> int", lambda x: x > 0)
define("is_inf", "real -> int", named("isinf"))
define("is_nan", "real -> int", named("isnan"))
define("min", "int, int -> int; real, real -> real", special.minimum)
define("max", "int, int -> int; real, real -> real", special.maximum)
define("lmgamma", lambda x: _elementwise_type(2)(x) if x[:1] == [INT] else None, special.lmgamma, sizes=(0,))
define("inc_beta", "real, real, real -> real", special.betainc)
define("inv_inc_beta", "real, real, real -> real", of_data("inv_inc_beta", special.from_scipy("betaincinv")))
define(
    "hypergeometric_2F1",
    "real, real, real, real -> real",
    of_data("hypergeometric_2F1", special.from_scipy("hyp2f1")),
)


@family("to_int", "real -> int; real[] -> int[]; real[][] -> int[][]; real[][][] -> int[][][]", ragged=MAPS)
def _to_int(call: Call, x: Tensor) -> Tensor:
    call.require(special.absolute(x) < 2.0**31, "the number must fit in an integer", x)
    return named("trunc")(x)


@family("log_mix", "real, real, real -> real")
def _log_mix(call: Call, weight: Tensor, first: Tensor, second: Tensor) -> Tensor:
    call.require(special.is_probability(weight), "the weight must be between 0 and 1", weight)
    return logaddexp(log(weight) + first, log1p(-weight) + second)


@family("log_mix", "flat, flat|vectors -> real")
def _log_mixture(call: Call, weights: Tensor, densities: Tensor) -> Tensor:
    call.require(special.is_probability(weights), "the weights must be between 0 and 1", weights)
    arrays.same_sizes(weights.shape[-1], densities.shape[-1])
    rows = densities if call.types[1].rank == 2 else arrays.as_row(densities)
    return arrays.total(arrays.log_sum_exp(arrays.as_row(log(weights)) + rows))
