"""Elementwise functions by name: the graph's own operations, and those that it spells with several."""

import math
import operator
from collections.abc import Callable, Collection

import numpy as np

from mixwell.modeling.graph import Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, apply, inputs_of, known, lift_all, literal, where

_TRUTH_VALUES = ("less", "less_equal", "equal", "logical_and", "logical_or", "logical_not")
# The result of each is 0 or 1 if these of its inputs are.
_KEEPING_BITS = {
    **dict.fromkeys(["broadcast", "reshape", "transpose", "slice", "gather"], slice(1)),
    **dict.fromkeys(["concat", "mul", "minimum", "maximum"], slice(None)),
    "where": slice(1, None),
}


def elementwise(name: str, *operands: Tensor) -> Tensor:
    """At least one operand is a value. A name that no table here has is one of the graph's operations."""
    if name in _FOLDING:
        return _FOLDING[name](*operands)
    if name in _COMPOSITE:
        return _COMPOSITE[name](*lift_all(*operands))
    return apply(name, *operands)


def cast(x: Value, source_kind: str, target_kind: str) -> Value:
    """Between NumPy's kinds of dtype. Real numbers keep all their digits."""
    if target_kind == "c":
        raise Unsupported("complex numbers are not supported; write the model with real ones")
    if target_kind == "b" and source_kind != "b":
        return x.apply("logical_or", 0)
    return _truncate(x) if target_kind in "iu" and source_kind == "f" else x


def whole_quotient(x: Tensor, y: Tensor, floored: bool) -> Value:
    """Of integers. Division is by a reciprocal, so the half keeps an exact quotient from falling short."""
    x, y = lift_all(x, y)
    quotient = (x + (y if floored else x).apply("sign") * 0.5) / y
    return quotient.apply("floor") if floored else _truncate(quotient)


def holds_bits(x: Tensor, binary: Collection[str]) -> bool:
    """Whether these integers are plainly all 0 or 1, so that `&`, `|` and `^` treat them as truth values.

    `binary` has the names of the discrete latents that are.
    """
    if known(x):
        return bool(np.isin(x, (0, 1)).all())
    node, inputs = x.graph.definition(x), inputs_of(x)
    if node.op in ("latent", "data", "constant"):
        array = x.graph._data[node.name] if node.op == "data" else node.value
        return node.name in binary if node.op == "latent" else holds_bits(array, binary)
    if node.op == "sub":
        return literal(inputs[0]) == 1 and holds_bits(inputs[1], binary)
    if node.op in _KEEPING_BITS:
        return all(holds_bits(each, binary) for each in inputs[_KEEPING_BITS[node.op]])
    return node.op in _TRUTH_VALUES


def clamp(x: Value, low: Tensor = None, high: Tensor = None) -> Value:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


def _logic(op: str, neutral: bool, x: Tensor, y: Tensor) -> Tensor:
    for data, other in (x, y), (y, x):
        if known(data) and (truth := literal(data)) is not None:
            shape = np.broadcast_shapes(np.shape(x), np.shape(y))
            return other.broadcast(shape) if bool(truth) == neutral else np.full(shape, not neutral)
    return apply(op, x, y)


def _equal(x: Tensor, y: Tensor) -> Tensor:
    """NumPyro checks that each real latent is finite, which a position always is."""
    if isinstance(x, Value) and x.graph.definition(x).op == "parameter":
        same = isinstance(y, Value) and y.node == x.node
        if same or literal(y) in (math.inf, -math.inf):
            return np.full(np.broadcast_shapes(x.shape, np.shape(y)), same)
    return apply("equal", x, y)


def _not(x: Tensor) -> Tensor:
    return ~x if known(x) else x.apply("logical_not")


def _truncate(x: Value) -> Value:
    return x.apply("sign") * x.apply("abs").apply("floor")


def _round_half_even(x: Value) -> Value:
    up = (x + 0.5).apply("floor")
    return (up - x).apply("equal", 0.5).where((up * 0.5).apply("floor") * 2, up)


def _asin(x: Value) -> Value:
    return (x / (((1 - x) * (1 + x)).sqrt() + 1)).apply("atan") * 2


def _asinh(x: Value) -> Value:
    sign = (x < 0).where(-1, 1)
    size = x * sign
    return sign * (size + size * size / ((size * size + 1).sqrt() + 1)).apply("log1p")


def _atan2(y: Value, x: Value) -> Value:
    steep = x.apply("abs") < y.apply("abs")
    turn = (y < 0).where(-math.pi, math.pi)
    return steep.where(turn * 0.5 - (x / y).apply("atan"), (y / x).apply("atan") + (x < 0).where(turn, 0))


def _gamma_sign(x: Value) -> Value:
    odd = (x * 0.5).apply("floor") * 2 < x.apply("floor")
    return (x < 0).apply("logical_and", odd).where(-1, 1)


# These look at known operands, and make no node where those decide the result.
_FOLDING: dict[str, Callable[..., Tensor]] = {
    "eq": _equal,
    "ne": lambda x, y: _not(_equal(x, y)),
    "and": lambda x, y: _logic("logical_and", True, x, y),
    "or": lambda x, y: _logic("logical_or", False, x, y),
    "where": where,
}
_COMPOSITE: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "not": _not,
    "xor": lambda x, y: _not(_not(x).apply("equal", _not(y))),
    "isnan": lambda x: _not(x.apply("equal", x)),
    "isinf": lambda x: x.apply("abs").apply("equal", math.inf),
    "is_finite": lambda x: x.apply("abs") < math.inf,
    "clamp": clamp,
    "ceil": lambda x: -(-x).apply("floor"),
    "trunc": _truncate,
    "round_half_even": _round_half_even,
    "round_half_away": lambda x: x.apply("sign") * (x.apply("abs") + 0.5).apply("floor"),
    "floor_divide": lambda x, y: (x / y).apply("floor"),
    "remainder": lambda x, y: x - (x / y).apply("floor") * y,
    "fmod": lambda x, y: x - _truncate(x / y) * y,
    "square": lambda x: x * x,
    "rsqrt": lambda x: x**-0.5,
    "cbrt": lambda x: x.apply("sign") * x.apply("abs") ** (1 / 3),
    "hypot": lambda x, y: (x**2 + y**2).sqrt(),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "logit": lambda x: x.log() - (-x).apply("log1p"),
    "log1mexp": lambda x: (x < -math.log(2)).where((-x.exp()).apply("log1p"), (-x.apply("expm1")).log()),
    "xlog1py": lambda x, y: x * x.apply("logical_or", y > -1).where(y, 0).apply("log1p"),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "asin": _asin,
    "acos": lambda x: math.pi / 2 - _asin(x),
    "atan2": _atan2,
    "asinh": _asinh,
    "acosh": lambda x: (x - 1 + ((x - 1) * (x + 1)).sqrt()).apply("log1p"),
    "atanh": lambda x: (x.apply("log1p") - (-x).apply("log1p")) * 0.5,
    "gamma": lambda x: _gamma_sign(x) * x.apply("lgamma").exp(),
    "gamma_sign": _gamma_sign,
    "betaln": lambda a, b: a.apply("lgamma") + b.apply("lgamma") - (a + b).apply("lgamma"),
    "ndtr": lambda x: (x * -math.sqrt(0.5)).apply("erfc") * 0.5,
    "signbit": lambda x: (x < 0).apply("logical_or", 1 / x < 0),  # of -0.0 too
    "i0": lambda x: x.apply("i0e") * x.apply("abs").exp(),
    "i1": lambda x: x.apply("i1e") * x.apply("abs").exp(),
}
