"""Distributions over categories, their counts and their probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.arrays import as_row, expanded, log_softmax, pick, same_sizes, total
from mixwell.frontends.stan.library.signatures import Call, Family, Raggedness
from mixwell.frontends.stan.library.special import lgamma, log, log_ndtr, log_sigmoid, xlogy
from mixwell.frontends.stan.library.univariate import require_domain
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, inputs_of, known, where

family = Family("Distributions")
define = family.define
ROUNDING = 1e-4  # allowed in a sum that should be exact; draws in float32 need more than Stan's 1e-8


def is_near_one(x: Any) -> Any:
    return np.abs(x - 1) <= ROUNDING


def require_simplex(call: Call, x: Tensor) -> None:
    call.require(special.is_nonnegative(x), "a probability must be at least 0", x)
    call.require_form(total(x), is_near_one, "the sum of the probabilities must be 1")


def require_category(call: Call, y: Tensor, count: int) -> None:
    if not count:
        raise Unsupported("there are no categories; give at least one")
    call.require(special.both(y >= 1, y <= count), f"the outcome must be between 1 and {count}", y)


def _outcomes(call: Call, y: Tensor) -> Tensor:
    return expanded(y, 1 - call.types[0].rank)


def _log_probabilities(call: Call, theta: Tensor) -> Tensor:
    require_simplex(call, theta)
    return log(theta)


@family("categorical_lpmf", "ints, vector -> real", pointwise=True)
def _categorical(call: Call, y: Tensor, theta: Tensor) -> Tensor:
    require_category(call, y, theta.shape[-1])
    require_simplex(call, theta)
    return log(pick(theta, _outcomes(call, y) - 1))


@family("categorical_logit_lpmf", "int[], vector -> real", pointwise=True)
@family("categorical_logit_lpmf", "int, vector -> real", pointwise=True, ragged=Raggedness.IGNORES_LOWEST)
def _categorical_logit(call: Call, y: Tensor, x: Tensor) -> Tensor:
    require_category(call, y, x.shape[-1])
    return pick(x, _outcomes(call, y) - 1) - expanded(arrays.log_sum_exp(x))


def _first_above(call: Call, cumulative: Any) -> Any:
    """A category, from the cumulative probabilities of all but the last."""
    call.require(~np.isnan(cumulative), "the probabilities must be numbers")
    return 1 + (cumulative <= call.random.random((*call.lanes, 1))).sum(-1)


def category_draws(call: Call, log_weights: Any) -> Any:
    return _first_above(call, np.exp(log_softmax(log_weights)).cumsum(-1)[..., :-1])


define("categorical_rng", "vector -> int", lambda call, p: category_draws(call, _log_probabilities(call, p)))
define("categorical_logit_rng", "vector -> int", category_draws)


def _require_increasing(call: Call, cuts: Tensor) -> None:
    if (count := cuts.shape[-1]) > 1 and (known(cuts) or not _is_ordered_parameter(cuts)):
        steps = arrays.part(cuts, 1, count) - arrays.part(cuts, 0, count - 1)
        call.require(steps > 0, "the cutpoints must increase")


def _is_ordered_parameter(x: Tensor) -> bool:
    while (op := x.graph.definition(x).op) == "reshape":
        x = inputs_of(x)[0]
    if op != "cumsum" or x.graph.definition(x).attributes[0] != x.ndim - 1:
        return False
    return special.is_nonnegative(arrays.part(inputs_of(x)[0], 1, x.shape[-1])) is special.TRUE


def ordinal(
    call: Call, y: Tensor, eta: Tensor, cuts: Tensor, probit: bool, cuts_vary: bool = False
) -> Tensor:
    """`y` and `eta` have a last axis of observations. With `cuts_vary`, the cutpoints have one too."""
    count = cuts.shape[-1]
    require_category(call, y, count + 1)
    _require_increasing(call, cuts)
    if not count:
        return np.zeros(np.broadcast_shapes(y.shape, eta.shape))
    places = special.maximum(y - 2, 0), special.minimum(y - 1, count - 1)
    low, high = (arrays.entry(pick(cuts, expanded(at)), 0) if cuts_vary else pick(cuts, at) for at in places)
    first, last = y <= 1, y > count
    if not probit:
        inner = where(special.either(first, last), 0.0, special.log1mexp(low - high))
        return where(first, 0.0, log_sigmoid(eta - low)) + where(last, 0.0, log_sigmoid(high - eta)) + inner
    # Each interval is taken on the side of the lower tail, where the CDF keeps its digits.
    mirrored = low + high > 2 * eta
    near, far = where(mirrored, eta - low, high - eta), where(mirrored, eta - high, low - eta)
    inner = special.log_diff_exp(log_ndtr(near), log_ndtr(far))
    return where(first, log_ndtr(high - eta), where(last, log_ndtr(eta - low), inner))


def _define_ordinal(name: str, probit: bool, cdf: Callable[[Any], Any]) -> None:
    def log_mass(call: Call, y: Tensor, eta: Tensor, cuts: Tensor) -> Tensor:
        y, eta = arrays.aligned(call, [y, eta], 1)
        if cuts_vary := call.types[2].rank == 2:
            same_sizes(cuts.shape[-2], eta.shape[-1])
        return ordinal(call, y, eta, cuts, probit, cuts_vary)

    def draws(call: Call, eta: Any, cuts: Any) -> Any:
        _require_increasing(call, cuts)
        return _first_above(call, cdf(cuts - expanded(eta)))

    define(f"{name}_lpmf", "ints, real|vector, vector|vector[] -> real", log_mass, pointwise=True)
    define(f"{name}_rng", "real, vector -> int", draws)


_define_ordinal("ordered_logistic", False, special.sigmoid)
_define_ordinal("ordered_probit", True, special.normal_cdf)


def _orderings(call: Call, counts: Tensor, weights: Tensor) -> Tensor:
    """The log of the multinomial coefficient."""
    same_sizes(counts.shape[-1], weights.shape[-1])
    require_domain(call, "outcome", "count", counts)
    return lgamma(total(counts) + 1) - total(lgamma(counts + 1))


@family("multinomial_lpmf", "int[], vector -> real")
def _multinomial(call: Call, counts: Tensor, theta: Tensor) -> Tensor:
    require_simplex(call, theta)
    return _orderings(call, counts, theta) + total(xlogy(counts, theta))


@family("multinomial_logit_lpmf", "int[], vector -> real")
def _multinomial_logit(call: Call, counts: Tensor, x: Tensor) -> Tensor:
    return _orderings(call, counts, x) + total(where(counts > 0, counts * log_softmax(x), 0.0))


@family("dirichlet_multinomial_lpmf", "int[], vector -> real")
def _dirichlet_multinomial(call: Call, counts: Tensor, alpha: Tensor) -> Tensor:
    require_domain(call, "concentration", "positive", alpha)
    whole = _orderings(call, counts, alpha) + lgamma(total(alpha)) - lgamma(total(alpha) + total(counts))
    return whole + total(lgamma(counts + alpha) - lgamma(alpha))


@family("dirichlet_lpdf", "vectors, vectors -> real", pointwise=True)
def _dirichlet(call: Call, theta: Tensor, alpha: Tensor) -> Tensor:
    theta, alpha = vector_rows(call, [theta, alpha])
    require_simplex(call, theta)
    require_domain(call, "concentration", "positive", alpha)
    return lgamma(total(alpha)) - total(lgamma(alpha)) + total(xlogy(alpha - 1, theta))


def vector_rows(call: Call, vectors: list[Tensor], places: tuple[int, ...] = (0, 1)) -> list[Tensor]:
    """Vectors or arrays of them, which are the arguments at `places`, each with an axis of rows."""
    are_arrays = [call.types[place].dims for place in places]
    same_sizes(*(x.shape[-1] for x in vectors))
    same_sizes(*(x.shape[-2] for x, is_array in zip(vectors, are_arrays, strict=True) if is_array))
    return [x if is_array else as_row(x) for x, is_array in zip(vectors, are_arrays, strict=True)]


def _log_gamma_draws(call: Call, alpha: Any) -> Any:
    """In logarithms, since at a small shape the draws themselves underflow."""
    require_domain(call, "concentration", "positive", alpha)
    alpha = broadcast(np.where(alpha > 0, alpha, 1), (*call.lanes, *alpha.shape[len(call.lanes) :]))
    return np.log(call.random.standard_gamma(alpha + 1)) + np.log(call.random.random(alpha.shape)) / alpha


def _count_draws(call: Call, log_weights: Any, n: Any) -> Any:
    theta = np.exp(log_softmax(log_weights))
    require_domain(call, "number of trials", "count", n)
    call.require(~np.isnan(theta), "the probabilities must be numbers")
    return call.random.multinomial(
        np.broadcast_to(n.clip(0), call.lanes).astype(np.int64), np.nan_to_num(theta)
    )


_COUNTS = "vector, int -> int[]"
define("dirichlet_rng", "vector -> vector", lambda call, a: np.exp(log_softmax(_log_gamma_draws(call, a))))
define("multinomial_rng", _COUNTS, lambda call, p, n: _count_draws(call, _log_probabilities(call, p), n))
define("multinomial_logit_rng", _COUNTS, _count_draws)
define(
    "dirichlet_multinomial_rng", _COUNTS, lambda call, a, n: _count_draws(call, _log_gamma_draws(call, a), n)
)
