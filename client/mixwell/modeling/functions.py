"""Functions that both libraries have and the graph spells with several nodes."""

# ruff: noqa: SIM905 (lists of names read better as words)

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from mixwell.frontends.torch.arithmetic import RULES, truncate
from mixwell.modeling.graph import Value
from mixwell.modeling.indexing import MAX_COMPARISONS
from mixwell.modeling.tensors import (
    Tensor,
    Unsupported,
    apply,
    graph_of,
    known,
    lift,
    literal,
    move_axis,
    reshape,
    transpose,
    where,
)

Rule = Callable[..., Tensor]
_UNROLLED_PRODUCT = 16


def same(op: str) -> Rule:
    return functools.partial(apply, op)


def lifted(rule: Rule) -> Rule:
    """A rule of values alone, for any tensors."""
    return lambda *operands: rule(*(lift(graph_of(*operands), x) for x in operands))


def _logic(op: str, neutral: bool) -> Rule:
    def rule(x: Tensor, y: Tensor) -> Tensor:
        for settled, other in (x, y), (y, x):
            if known(settled) and (truth := literal(settled)) is not None:
                shape = np.broadcast_shapes(np.shape(x), np.shape(y))
                return other.broadcast(shape) if bool(truth) == neutral else np.full(shape, not neutral)
        return apply(op, x, y)

    return rule


def _equal(x: Tensor, y: Tensor) -> Tensor:
    """NumPyro checks that each real latent is finite, which a position always is."""
    if isinstance(x, Value) and x.graph.definition(x).op == "parameter":
        same = isinstance(y, Value) and y.node == x.node
        if same or literal(y) in (math.inf, -math.inf):
            return np.full(np.broadcast_shapes(x.shape, np.shape(y)), same)
    return apply("equal", x, y)


def _unequal(x: Tensor, y: Tensor) -> Tensor:
    return ~equal if known(equal := _equal(x, y)) else equal.apply("logical_not")


def _log1mexp(x: Value) -> Value:
    return (x < -math.log(2)).where((-x.exp()).apply("log1p"), (-x.apply("expm1")).log())


def _gamma(x: Value) -> Value:
    odd = (x * 0.5).apply("floor") * 2 < x.apply("floor")
    return (x < 0).apply("logical_and", odd).where(-1, 1) * x.apply("lgamma").exp()


ELEMENTWISE: dict[str, Rule] = {
    **{name: same(name) for name in "add sub mul div neg pow sqrt exp expm1 log log1p abs sign".split()},
    **{name: same(name) for name in "sin cos atan tanh floor erf erfc erfcx erfinv ndtri log_ndtr".split()},
    **{name: same(name) for name in "sigmoid softplus lgamma digamma xlogy logaddexp reciprocal".split()},
    **{name: same(name) for name in "i0e i1e gammainc gammaincc betainc maximum minimum".split()},
    **{name: lifted(RULES[name]) for name in "lt le gt ge ceil trunc isnan isinf remainder".split()},
    **{name: lifted(RULES[name]) for name in "tan sinh cosh asin acos asinh atanh rsqrt".split()},
    **{name: lifted(RULES[name]) for name in "exp2 log2 log10 floor_divide acosh atan2 fmod".split()},
    "stop_gradient": same("stop_gradient"),
    "eq": _equal,
    "ne": _unequal,
    "and": _logic("logical_and", True),
    "or": _logic("logical_or", False),
    "xor": lifted(RULES["logical_xor"]),
    "not": same("logical_not"),
    "where": where,
    "square": lambda x: x * x,
    "xlog1py": lifted(RULES["special_xlog1py"]),
    "cbrt": lambda x: x.apply("sign") * x.apply("abs") ** (1 / 3),
    "round_half_even": lifted(RULES["round"]),
    "round_half_away": lambda x: x.apply("sign") * (x.apply("abs") + 0.5).apply("floor"),
    "is_finite": lambda x: x.apply("abs") < math.inf,
    "log1mexp": _log1mexp,
    "gamma": _gamma,
}


def cast(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """Real numbers keep all their digits."""
    if target.kind == "c":
        raise Unsupported("complex numbers are not supported; write the model with real ones")
    if target.kind == "b" and source.kind != "b":
        return x.apply("logical_or", 0)
    return truncate(x) if target.kind in "iu" and source.kind == "f" else x


def whole_quotient(x: Tensor, y: Tensor, floored: bool) -> Value:
    """Of integers. Division is by a reciprocal, so the half keeps an exact quotient from falling short."""
    x, y = (lift(graph_of(x, y), operand) for operand in (x, y))
    quotient = (x + (y if floored else x).apply("sign") * 0.5) / y
    return quotient.apply("floor") if floored else truncate(quotient)


def reduce(kind: str, x: Value, axes: Sequence[int]) -> Value:
    """`kind` is sum, prod, max, min, all or any."""
    if not (axes := [int(axis) for axis in axes]) or not x.ndim:
        return x
    if kind == "prod":
        kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
        rows = transpose(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
        return RULES["prod"](rows.reshape((*kept, x.size // math.prod(kept))), -1).reshape(kept)
    return RULES[{"max": "amax", "min": "amin"}.get(kind, kind)](x, axes)


def accumulate(op: str, x: Value, axis: int, reverse: bool = False) -> Value:
    """Running results of an elementwise operation of two operands."""
    if reverse:
        backwards = np.arange(x.shape[axis])[::-1]
        return accumulate(op, x.take(backwards, axis), axis).take(backwards, axis)
    if op == "add":
        return x.cumsum(axis)
    rows = move_axis(x, axis, 0)
    if x.shape[axis] <= _UNROLLED_PRODUCT:
        parts = [rows[:1]]
        for at in range(1, x.shape[axis]):
            parts.append(parts[-1].apply(op, rows[at : at + 1]))
        return move_axis(x.graph.concat(parts), 0, axis)

    def step(carries: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
        return (running := [carries[0].apply(op, entries[0])]), running

    return move_axis(x.graph.concat([rows[:1], *x.graph.scan(step, [rows[0]], [rows[1:]])[1]]), 0, axis)


def argmax(x: Value, axis: int) -> Value:
    """The first place of the largest."""
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    return (
        -x.apply("equal", x.reduce("reduce_max", axis, True))
        .where(-places, -math.inf)
        .reduce("reduce_max", axis)
    )


def sorted_by(key: Value, operands: Sequence[Tensor], axis: int) -> list[Value]:
    """Each operand in the stable order of `key`, by comparing all pairs."""
    key = move_axis(key, axis, -1)
    *batch, n = key.shape
    if key.size * n > MAX_COMPARISONS:
        raise Unsupported(f"sorting {n:,} values takes too many comparisons; use an ordered transform")
    column, row = key.reshape((*batch, n, 1)), key.reshape((*batch, 1, n))
    ranks = where(np.tri(n, k=-1, dtype=bool), row <= column, row < column).sum(-1, True)
    hits = ranks.apply("equal", np.arange(n))
    columns = (reshape(move_axis(x, axis, -1), column.shape) for x in operands)
    return [move_axis(where(hits, x, 0).sum(-2), -1, axis) for x in columns]


def solve(a: Value, b: Value, positive_definite: bool = False) -> Value:
    """x with `a @ x == b`, for b of shape (..., n, k)."""
    return cholesky_solve(a.cholesky(), b) if positive_definite else a.inverse() @ b


def cholesky_solve(factor: Value, b: Value) -> Value:
    return factor.transposed().triangular_solve(factor.triangular_solve(b), lower=False)


def determinant(a: Value) -> Value:
    sign, size = a.slogdet()
    return sign * size.exp()
