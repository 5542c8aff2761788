"""Elementwise functions of known arrays and graph values alike, and conditions on them."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy

from mixwell.frontends.stan.library.arrays import expanded, total
from mixwell.modeling.elementwise import elementwise
from mixwell.modeling.graph import Value
from mixwell.modeling.tensors import Tensor, inputs_of, known, where

LOG_TWO, LOG_ROOT_TWO_PI = math.log(2), 0.5 * math.log(2 * math.pi)
TRUE = np.True_


def from_scipy(name: str) -> Callable[..., Any]:
    """A function of `scipy.special`, which is slow to import and which many programs never need."""
    return lambda *operands: getattr(scipy.special, name)(*operands)


# NumPy's or SciPy's form of each function that the graph has, by the name that `elementwise` knows.
_KNOWN: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "log1p", "expm1", "sqrt", "cbrt", "abs", "hypot")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "logaddexp")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "exp2", "log2", "log10", "fmod")},
    **{name: getattr(np, name) for name in ("maximum", "minimum", "isnan", "isinf")},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: from_scipy(name) for name in ("erf", "erfc", "erfinv", "log_ndtr", "ndtri", "digamma")},
    **{name: from_scipy(name) for name in ("gammainc", "gammaincc", "betainc", "xlogy", "xlog1py")},
    **{name: from_scipy(name) for name in ("gamma", "logit", "i0e", "i1e")},
    "atan2": np.arctan2,
    "pow": np.float_power,
    "lgamma": from_scipy("gammaln"),
    "sigmoid": from_scipy("expit"),
    "softplus": lambda x: np.logaddexp(x, 0),
    "log1mexp": lambda x: np.where(x < -LOG_TWO, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "round_half_away": lambda x: np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5),
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
_KEEP_SIGN = ("reshape", "broadcast", "transpose", "slice", "gather")
_CONSTANTS = ("constant", "data")
_MAX_DEPTH = 12


def named(name: str) -> Callable[..., Tensor]:
    return lambda *operands: _KNOWN[name](*operands) if known(*operands) else elementwise(name, *operands)


exp, log, log1p, expm1, sqrt, absolute = map(named, ("exp", "log", "log1p", "expm1", "sqrt", "abs"))
sigmoid, softplus, log1mexp, logaddexp = map(named, ("sigmoid", "softplus", "log1mexp", "logaddexp"))
lgamma, xlogy, xlog1py, power, log_ndtr = map(named, ("lgamma", "xlogy", "xlog1py", "pow", "log_ndtr"))
gammainc, gammaincc, betainc = map(named, ("gammainc", "gammaincc", "betainc"))
maximum, minimum, equal, both, either, negation = map(named, ("maximum", "minimum", "eq", "and", "or", "not"))


def log_sigmoid(x: Tensor) -> Tensor:
    return -softplus(-x)


def normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * named("erfc")(x * -math.sqrt(0.5))


def root(x: Tensor) -> Tensor:
    """The square root with Stan's slope of 0 at 0, which an underflow or a distance can reach."""
    return sqrt(x) if known(x) or _is_rarely_zero(x, _MAX_DEPTH) else where(equal(x, 0), 0.0, sqrt(x))


def _is_rarely_zero(x: Value, depth: int) -> bool:
    """Whether it is plainly a parameter, or moves with one."""
    node, inputs = x.graph.definition(x), inputs_of(x)
    if node.op in _CONSTANTS:
        return bool(np.all(_numbers(x)))
    if node.op in ("exp", "sigmoid"):
        return x.graph.definition(inputs[0]).op == "parameter"
    if node.op in (*_KEEP_SIGN, "add", "mul", "div") and depth:
        each = (_is_rarely_zero(y, depth - 2) for y in (inputs[:1] if node.op in _KEEP_SIGN else inputs))
        return any(each) if node.op == "add" else all(each)
    return node.op == "parameter"


def log_diff_exp(x: Tensor, y: Tensor) -> Tensor:
    nothing = y == -math.inf if known(y) else False
    return where(nothing, x, x + log1mexp(y - x))


def lbeta(a: Tensor, b: Tensor) -> Tensor:
    return scipy.special.betaln(a, b) if known(a, b) else lgamma(a) + lgamma(b) - lgamma(a + b)


def lchoose(n: Tensor, k: Tensor) -> Tensor:
    if known(n, k):
        return -np.log1p(n) - scipy.special.betaln(n - k + 1, k + 1)
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def lmgamma(order: int, x: Tensor) -> Tensor:
    return order * (order - 1) / 4 * math.log(math.pi) + total(lgamma(expanded(x) - np.arange(order) / 2))


def owens_t(h: Tensor, a: Tensor) -> Tensor:
    """In a graph, by quadrature for |a| <= 1, and by Owen's reflection beyond."""
    if known(h, a):
        return scipy.special.owens_t(h, a)
    sign = where(a < 0, -1.0, 1.0)
    a, h = a * sign, absolute(h)
    steep = a > 1
    slope, height = where(steep, 1 / maximum(a, 0.5), a), where(steep, a * h, h)
    points, weights = np.polynomial.legendre.leggauss(24)
    squares = 1 + (expanded(slope) * (points + 1) / 2) ** 2
    near = slope * total(exp(-0.5 * expanded(height * height) * squares) / squares * weights) / (4 * math.pi)
    first, second = normal_cdf(-h), normal_cdf(-a * h)
    return sign * where(steep, 0.5 * (first + second) - first * second - near, near)


def is_positive(x: Tensor) -> Tensor:
    """A condition that is plainly true costs the sampler nothing.

    A graph value that cannot be negative counts as positive: at 0, a density's own formula is not finite.
    """
    return TRUE if not known(x) and _never_negative(x, _MAX_DEPTH, {}) else x > 0


def is_nonnegative(x: Tensor) -> Tensor:
    return TRUE if not known(x) and _never_negative(x, _MAX_DEPTH, {}) else x >= 0


def is_finite(x: Tensor) -> Tensor:
    """Of a bound. A graph value is taken to be finite, unless it is computed from an infinite number."""
    if known(x):
        return np.isfinite(x)
    is_doubtful = any(_op(each) in _CONSTANTS and np.isinf(_numbers(each)).any() for each in _sources(x))
    return negation(named("isinf")(x)) if is_doubtful else TRUE


def has_doubtful_root(x: Tensor) -> bool:
    """Whether it may be NaN from the root of a negative number, which `is_nonnegative` lets pass."""
    squares = () if known(x) else (inputs_of(each)[0] for each in _sources(x) if _op(each) == "sqrt")
    return any(not _never_negative(each, _MAX_DEPTH, {}) for each in squares)


def _sources(x: Value) -> Iterator[Value]:
    """The value itself, and all from which it is computed."""
    seen, pending = {x.node}, [x]
    while pending:
        yield (latest := pending.pop())
        fresh = {each.node: each for each in inputs_of(latest) if each.node not in seen}
        seen.update(fresh)
        pending += fresh.values()


def _op(x: Value) -> str:
    return str(x.graph.definition(x).op)


def _numbers(x: Value) -> Any:
    node = x.graph.definition(x)
    return x.graph._data[node.name] if node.name else node.value


def is_at_most_one(x: Tensor) -> Tensor:
    core = x
    while not known(core) and (op := core.graph.definition(core).op) in (*_KEEP_SIGN, "sigmoid"):
        if op == "sigmoid":
            return TRUE
        core = inputs_of(core)[0]
    return x <= 1


def is_probability(x: Tensor) -> Tensor:
    return all_of(is_nonnegative(x), is_at_most_one(x))


def all_of(*conditions: Tensor) -> Tensor:
    return functools.reduce(both, [x for x in conditions if x is not TRUE] or [TRUE])


def _never_negative(x: Value, depth: int, seen: dict[int, bool]) -> bool:
    node, inputs = x.graph.definition(x), inputs_of(x)
    if node.op in ("exp", "sigmoid", "softplus", "sqrt", "abs", "erfc"):
        return True
    if node.op in _CONSTANTS:
        return bool(np.all(_numbers(x) >= 0))
    if node.op in (*_KEEP_SIGN, "pow", "step"):
        inputs = inputs[:1]
    elif node.op == "where":
        inputs = inputs[1:]
    elif node.op not in ("add", "mul", "div", "sum", "cumsum", "concat", "matmul"):
        return False
    if node.op == "mul" and inputs[0].node == inputs[1].node:
        return True
    if x.node not in seen:
        seen[x.node] = depth > 0 and all(_never_negative(each, depth - 1, seen) for each in inputs)
    return seen[x.node]
