"""ATen's arithmetic and reductions as graph nodes.

A rule is named after its operator and takes ATen's arguments, with graph values for tensors.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mixwell.modeling.graph import Value

Rule = Callable[..., Any]
_UNROLLED_PRODUCT = 8


class Unsupported(Exception):
    """The graph cannot express this. The message is the remedy."""


def _apply(op: str, *operands: Any) -> Value:
    return next(x for x in operands if isinstance(x, Value)).graph.apply(op, *operands)


def _same(op: str) -> Rule:
    return functools.partial(_apply, op)


def _swapped(op: str) -> Rule:
    return lambda x, y: _apply(op, y, x)


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def truncate(x: Value) -> Value:
    return x.apply("sign") * x.apply("abs").apply("floor")


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    quotient = _apply("div", x, y)
    return (
        quotient.apply("floor")
        if rounding_mode == "floor"
        else truncate(quotient)
        if rounding_mode
        else quotient
    )


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = _scaled(_scaled(x, beta).softplus(), 1 / beta)
    return smooth if threshold >= 20 else (x * beta > threshold).where(x, smooth)


def _logit(x: Value, eps: float | None = None) -> Value:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return x.log() - (-x).apply("log1p")


def _xlog1py(x: Any, y: Any) -> Value:
    defined = _apply("logical_or", x, y > -1)
    return x * defined.where(y, 0).apply("log1p")


def _nan_to_num(x: Value, nan: float | None = None, posinf: Any = None, neginf: Any = None) -> Value:
    largest = float(np.finfo(np.float64).max)
    x = x.apply("equal", x).where(x, nan or 0.0)
    x = x.apply("equal", math.inf).where(largest if posinf is None else posinf, x)
    return x.apply("equal", -math.inf).where(-largest if neginf is None else neginf, x)


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return x * 0.5 * (((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1)
    return x * 0.5 * (x * -math.sqrt(0.5)).apply("erfc")


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return _scaled((x > 0).where(x, _scaled(x, input_scale).apply("expm1") * alpha), scale)


def _asinh(x: Value) -> Value:
    sign = (x < 0).where(-1, 1)
    size = x * sign
    return sign * (size + size * size / ((size * size + 1).sqrt() + 1)).apply("log1p")


def _asin(x: Value) -> Value:
    return (x / (((1 - x) * (1 + x)).sqrt() + 1)).apply("atan") * 2


def _atan2(y: Value, x: Value) -> Value:
    steep, turn = x.apply("abs") < y.apply("abs"), (y < 0).where(-math.pi, math.pi)
    return steep.where(turn * 0.5 - (x / y).apply("atan"), (y / x).apply("atan") + (x < 0).where(turn, 0))


def _round(x: Value, decimals: int = 0) -> Value:
    """Halves go to the even neighbour."""
    x = _scaled(x, 10.0**decimals)
    up = (x + 0.5).apply("floor")
    whole = (up - x).apply("equal", 0.5).where((up * 0.5).apply("floor") * 2, up)
    return _scaled(whole, 10.0**-decimals)


def _loss(pointwise: Value, weight: Value | None, reduction: int) -> Value:
    """ATen's reductions are 0 for none, 1 for the mean and 2 for the sum."""
    pointwise = pointwise if weight is None else pointwise * weight
    return (
        pointwise if reduction == 0 else _scaled(pointwise.sum(), 1 / pointwise.size if reduction == 1 else 1)
    )


def _logistic_loss(
    x: Value, y: Value, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Value:
    if pos_weight is None:
        return _loss(x.softplus() - y * x, weight, reduction)
    return _loss((1 - y) * x.softplus() + pos_weight * y * (-x).softplus(), weight, reduction)


def _cross_entropy(p: Value, y: Value, weight: Any = None, reduction: int = 1) -> Value:
    return _loss((y - 1) * _clamp((-p).apply("log1p"), -100) - y * _clamp(p.log(), -100), weight, reduction)


def _reduction(op: str) -> Rule:
    def rule(x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
        return x.reduce(op, None if dim == [] else dim, keepdim)

    return rule


_sum, _largest, _logsumexp = map(_reduction, ("sum", "reduce_max", "logsumexp"))


def _mean(x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    total = _sum(x, dim, keepdim)
    return total * (total.size / x.size)


def _variance(x: Value, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Value:
    total = _sum((x - _mean(x, dim, True)) ** 2, dim, keepdim)
    return total / (x.size / total.size - (1 if correction is None else correction))


def _extreme(sign: int) -> Rule:
    """With a `dim`, ATen also returns positions, which the graph has no use for."""

    def rule(x: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Value):
            return x.apply("maximum" if sign > 0 else "minimum", dim)
        value = _scaled(_largest(_scaled(x, sign), dim, keepdim), sign)
        return (value, None) if isinstance(dim, int) else value

    return rule


def _norm(x: Value, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if ord == math.inf:
        return _largest(x.apply("abs"), dim, keepdim)
    if not 0 < ord < math.inf:
        raise Unsupported("use an order above 0")
    return _sum(x**2 if ord == 2 else x.apply("abs") ** ord, dim, keepdim) ** (1 / ord)


def _distances(x: Value, y: Value, p: float = 2, compute_mode: Any = None) -> Value:
    """Between all pairs of rows. As in torch, a distance of zero has no slope."""
    gaps = x.reshape((*x.shape[:-1], 1, x.shape[-1])) - y.reshape((*y.shape[:-2], 1, *y.shape[-2:]))
    distances = _norm(gaps, p, -1)
    return distances.apply("equal", 0).where(0, distances)


def _log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return x - _logsumexp(x, dim, True)


def _cumprod(x: Value, dim: int, dtype: Any = None) -> Value:
    if x.ndim and x.shape[dim] > _UNROLLED_PRODUCT:
        return x.accumulate("mul", dim)
    products = [x.narrow(dim, 0, 1)] if x.ndim else [x]
    for at in range(1, x.shape[dim] if x.ndim else 0):
        products.append(products[-1] * x.narrow(dim, at, 1))
    return x.graph.concat(products, dim) if x.ndim else x


def _product(x: Value, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> Value:
    x, dim = (x.reshape([x.size]), 0) if dim is None or not x.ndim else (x, dim)
    while (length := x.shape[dim]) > 1:
        pairs = x.narrow(dim, 0, length // 2) * x.narrow(dim, length // 2, length // 2)
        x = x.graph.concat([pairs, x.narrow(dim, length - 1, 1)], dim) if length % 2 else pairs
    return x


def _add_product(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    product = _scaled(a @ b, alpha)
    return product + _scaled(bias, beta) if beta else product


RULES: dict[str, Rule] = {
    **{
        name: _same(name)
        for name in [
            "neg",
            "reciprocal",
            "sqrt",
            "exp",
            "expm1",
            "log",
            "log1p",
            "abs",
            "sign",
            "sigmoid",
            "tanh",
            "sin",
        ]
    },
    **{
        name: _same(name)
        for name in [
            "cos",
            "atan",
            "erf",
            "erfc",
            "lgamma",
            "digamma",
            "floor",
            "mul",
            "pow",
            "xlogy",
            "logaddexp",
        ]
    },
    **{
        name: _same(name)
        for name in ["maximum", "minimum", "where", "logical_and", "logical_or", "logical_not"]
    },
    **dict.fromkeys(["mm", "mv", "dot", "vdot", "bmm"], operator.matmul),
    **dict.fromkeys(["addmm", "addmv", "baddbmm"], _add_product),
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _scaled(x, alpha),
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": lambda x, y: x - _divide(x, y, "floor") * y,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a * b, value),
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a / b, value),
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "sgn": _same("sign"),
    "ceil": lambda x: -(-x).apply("floor"),
    "trunc": truncate,
    "round": _round,
    "frac": lambda x: x - truncate(x),
    "fmod": lambda x, y: x - truncate(x / y) * y,
    "rsqrt": lambda x: x**-0.5,
    "hypot": lambda x, y: (x**2 + y**2).sqrt(),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "asinh": _asinh,
    "acosh": lambda x: (x - 1 + ((x - 1) * (x + 1)).sqrt()).apply("log1p"),
    "atanh": lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5,
    "asin": _asin,
    "atan2": _atan2,
    "acos": lambda x: math.pi / 2 - _asin(x),
    "special_erfcx": _same("erfcx"),
    "mvlgamma": lambda x, p: (
        sum((x - k / 2).apply("lgamma") for k in range(p)) + p * (p - 1) / 4 * math.log(math.pi)
    ),
    "logcumsumexp": lambda x, dim: x.logcumsumexp(dim),
    **{f"special_{name}": _same(name) for name in ("ndtri", "i0e", "i1e")},
    "erfinv": _same("erfinv"),
    "i0": lambda x: x.apply("i0e") * x.apply("abs").exp(),
    "special_i1": lambda x: x.apply("i1e") * x.apply("abs").exp(),
    "igamma": _same("gammainc"),
    "igammac": _same("gammaincc"),
    "special_log_ndtr": _same("log_ndtr"),
    "nansum": lambda x, *args, **kwargs: _sum(x.apply("equal", x).where(x, 0), *args, **kwargs),
    "logit": _logit,
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (-(-x).softplus(), None),
    "special_xlog1py": _xlog1py,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "hardtanh": lambda x, min_val=-1, max_val=1: _clamp(x, min_val, max_val),
    "relu": lambda x: _clamp(x, 0),
    "leaky_relu": lambda x, negative_slope=0.01: x * (x > 0).where(1, negative_slope),
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda x: x * x.sigmoid(),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "nan_to_num": _nan_to_num,
    "lt": _same("less"),
    "le": _same("less_equal"),
    "gt": _swapped("less"),
    "ge": _swapped("less_equal"),
    "eq": _same("equal"),
    "ne": lambda x, y: _apply("equal", x, y).apply("logical_not"),
    "logical_xor": lambda x, y: (
        x.apply("logical_not").apply("equal", y.apply("logical_not")).apply("logical_not")
    ),
    "isnan": lambda x: x.apply("equal", x).apply("logical_not"),
    "isinf": lambda x: x.apply("abs").apply("equal", math.inf),
    "binary_cross_entropy_with_logits": _logistic_loss,
    "binary_cross_entropy": _cross_entropy,
    "mse_loss": lambda x, y, reduction=1: _loss((x - y) ** 2, None, reduction),
    "sum": _sum,
    "mean": _mean,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "amax": _largest,
    "amin": lambda x, *args, **kwargs: -_largest(-x, *args, **kwargs),
    "max": _extreme(1),
    "min": _extreme(-1),
    "all": lambda x, *args, **kwargs: _sum(x.apply("logical_not"), *args, **kwargs).apply("logical_not"),
    "any": lambda x, *args, **kwargs: _sum(x.apply("logical_and", 1), *args, **kwargs) > 0,
    "logsumexp": _logsumexp,
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances,
    "_log_softmax": _log_softmax,
    "_softmax": lambda *args: _log_softmax(*args).exp(),
    "cumsum": lambda x, dim, dtype=None: x.cumsum(dim),
    "cumprod": _cumprod,
    "prod": _product,
}
# On truth values these are logic; on integers they are not in the graph.
BITWISE = {f"bitwise_{name}": RULES[f"logical_{name}"] for name in ("and", "or", "xor", "not")}
