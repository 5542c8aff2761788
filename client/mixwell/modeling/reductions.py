"""Functions along axes: reductions, their running forms, and sorting."""

import math
from collections.abc import Sequence

import numpy as np

from mixwell.modeling.graph import Axes, Value
from mixwell.modeling.indexing import MAX_COMPARISONS
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, move_axis, reshape, transpose, where


def reduce(kind: str, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """`kind` is sum, logsumexp, max, min, all or any. Over all axes by default."""
    if axes in ([], ()):
        return x
    if kind == "min":
        return -reduce("max", -x, axes, keepdims)
    if kind == "all":
        return x.apply("logical_not").sum(axes, keepdims).apply("logical_not")
    if kind == "any":
        return x.apply("logical_and", 1).sum(axes, keepdims) > 0
    return x.reduce("reduce_max" if kind == "max" else kind, axes, keepdims)


def log_softmax(x: Value, axes: Axes) -> Value:
    return x - x.reduce("logsumexp", axes, keepdims=True)


def merge_axes(x: Value, axes: Sequence[int]) -> Value:
    """With `axes` moved to the end and made one."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return reshape(transpose(x, [*kept, *axes]), [*(x.shape[axis] for axis in kept), length])


def product(x: Value, axis: int) -> Value:
    """By halves. The axis stays, with length 1."""
    while (length := x.shape[axis]) > 1:
        pairs = x.narrow(axis, 0, length // 2) * x.narrow(axis, length // 2, length // 2)
        x = x.graph.concat([pairs, x.narrow(axis, length - 1, 1)], axis) if length % 2 else pairs
    return x


def product_over(x: Value, axes: Sequence[int]) -> Value:
    return (rows := product(merge_axes(x, axes), -1)).reshape(rows.shape[:-1]) if axes else x


def accumulate(op: str, x: Value, axis: int, reverse: bool = False) -> Value:
    """The running results of an elementwise operation on two operands."""
    if reverse:
        backwards = np.arange(x.shape[axis])[::-1]
        return accumulate(op, x.take(backwards, axis), axis).take(backwards, axis)
    if op == "add":
        return x.cumsum(axis)
    return move_axis(move_axis(x, axis, 0).accumulate(op, 0, unroll=16), 0, axis)


def argmax(x: Value, axis: int) -> Value:
    """The first index of the largest."""
    indices = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
    largest = x.apply("equal", reduce("max", x, axis, keepdims=True))
    return -reduce("max", largest.where(-indices, -math.inf), axis)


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
