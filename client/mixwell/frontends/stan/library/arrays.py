"""Operations on the last axes of tensors, which may be known arrays or graph values."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy  # it imports each of its parts at first use, and they are slow to import

from mixwell.frontends.stan.library.signatures import Call
from mixwell.modeling import indexing, reductions, tensors
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, lift_all, reshape, where

_FEW_CHOICES = 32  # comparing an index with each of these many is quicker than a lookup in every row


def leaves(x: Any) -> list[Tensor]:
    """The tensors in a tuple, at any depth."""
    return [leaf for each in x for leaf in leaves(each)] if isinstance(x, tuple) else [x]


def expanded(x: Tensor, count: int = 1) -> Tensor:
    """With further axes of length 1 at the end."""
    return reshape(x, (*np.shape(x), *[1] * count)) if count else x


def as_row(x: Tensor) -> Tensor:
    """With a new axis before the last."""
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def split_shape(x: Tensor, rank: int) -> tuple[Shape, Shape]:
    """The lanes, and the last `rank` axes."""
    return x.shape[: x.ndim - rank], x.shape[x.ndim - rank :]


def merged(x: Tensor, rank: int) -> Tensor:
    """With the last `rank` axes made one, row by row."""
    lanes, own = split_shape(x, rank)
    return reshape(x, (*lanes, math.prod(own)))


def total(x: Tensor, rank: int = 1) -> Tensor:
    if not x.size:
        return np.zeros(split_shape(x, rank)[0], int)
    return x.sum(tuple(range(x.ndim - rank, x.ndim))) if rank else x


def largest(x: Tensor) -> Tensor:
    if not x.shape[-1]:
        return np.full(x.shape[:-1], -math.inf)
    return x.max(-1) if known(x) else x.reduce("reduce_max", -1)


def log_sum_exp(x: Tensor) -> Tensor:
    if not x.shape[-1]:
        return np.full(x.shape[:-1], -math.inf)
    return scipy.special.logsumexp(x, -1) if known(x) else x.reduce("logsumexp", -1)


def log_softmax(x: Tensor) -> Tensor:
    return x - expanded(log_sum_exp(x))


def product(x: Tensor) -> Tensor:
    return x.prod(-1) if known(x) else reductions.product_over(x, [x.ndim - 1])


def part(x: Tensor, start: int, stop: int, axis: int = -1) -> Tensor:
    return indexing.narrow(x, axis % x.ndim, start, stop)


def entry(x: Tensor, index: int, axis: int = -1) -> Tensor:
    return indexing.select(x, axis % x.ndim, index)


def take(x: Tensor, index: Any, axis: int = -1) -> Tensor:
    """By an array that is the same in every lane."""
    return x.take(np.asarray(index), axis)


def flipped(x: Tensor, axis: int = -1) -> Tensor:
    return take(x, np.arange(x.shape[axis])[::-1], axis)


def pick(x: Tensor, index: Tensor) -> Tensor:
    """Each lane's entries along the last axis, by that lane's last axis of indices from 0."""
    choices, shared = x.shape[-1], math.prod(x.shape[:-1]) == 1
    if not known(index) or not (known(x) or shared or choices > _FEW_CHOICES):
        places = np.arange(choices)
        hits = expanded(index) == places if known(index) else expanded(index).apply("equal", places)
        return total(where(hits, as_row(x), 0.0))
    shape = (*np.broadcast_shapes(x.shape[:-1], index.shape[:-1]), index.shape[-1])
    lanes = np.indices(x.shape, sparse=True)[:-1]
    return indexing.read(x, [*lanes, np.clip(index, 0, choices - 1).astype(np.int64)], shape)


def join(pieces: Sequence[Tensor], rank: int) -> Tensor:
    """Along the first of the last `rank` axes."""
    shapes = [split_shape(x, rank) for x in pieces]
    same_sizes(*(own[1:] for _, own in shapes))
    lanes = np.broadcast_shapes(*(lanes for lanes, _ in shapes))
    filled = [broadcast(x, (*lanes, *own)) for x, (_, own) in zip(pieces, shapes, strict=True)]
    return tensors.concat(filled, len(lanes))


def stack(pieces: Sequence[Tensor], rank: int) -> Tensor:
    """Along a new axis before the last `rank`."""
    shapes = (split_shape(x, rank) for x in pieces)
    return join([reshape(x, (*a, 1, *b)) for x, (a, b) in zip(pieces, shapes, strict=True)], rank + 1)


def same_sizes(*sizes: Any) -> None:
    if len(distinct := list(dict.fromkeys(sizes))) > 1:
        first, second = (list(x) if isinstance(x, tuple) else x for x in distinct[:2])
        raise Unsupported(f"the sizes {first} and {second} must match; correct one of them")


def aligned(call: Call, operands: Sequence[Tensor], least_rank: int = 0) -> list[Tensor]:
    """Scalars get the axes of the containers, which must all have one shape."""
    ranks = [x.rank for x in call.types]
    same_sizes(*(split_shape(x, rank)[1] for x, rank in zip(operands, ranks, strict=False) if rank))
    most = max(least_rank, *ranks[: len(operands)])
    return [expanded(x, most - rank) for x, rank in zip(operands, ranks, strict=False)]


def transposed(x: Tensor) -> Tensor:
    order = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    if not known(x) and (node := x.graph.definition(x)).op == "transpose" and node.attributes == order:
        return tensors.inputs_of(x)[0]
    return x.transpose(order)


def order_of(x: Tensor) -> int:
    if x.shape[-1] != x.shape[-2]:
        raise Unsupported(f"the matrix has sizes {list(x.shape[-2:])}; it must be square")
    return int(x.shape[-1])


def diagonal(x: Tensor) -> Tensor:
    return take(merged(x, 2), np.arange(min(x.shape[-2:])) * (x.shape[-1] + 1))


def lower_part(x: Tensor) -> Tensor:
    return where(np.tri(*x.shape[-2:], dtype=bool), x, 0.0)


def _is_shared(x: Tensor) -> bool:
    return math.prod(x.shape[:-2]) == 1


def _on_columns(apply: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """A matrix that all lanes share meets all their columns at once."""
    if not _is_shared(a) or _is_shared(b):
        return apply(a, b)
    rows = reshape(transposed(b), (b.size // b.shape[-2], b.shape[-2]))
    result = transposed(apply(reshape(a, a.shape[-2:]), transposed(rows)))
    return transposed(reshape(result, (*b.shape[:-2], b.shape[-1], result.shape[-1])))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    same_sizes(a.shape[-1], b.shape[-2])
    lanes = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if not a.size or not b.size:
        return np.zeros((*lanes, a.shape[-2], b.shape[-1]))
    if _is_shared(b):
        rows = reshape(a, (a.size // a.shape[-1], a.shape[-1])) @ reshape(b, b.shape[-2:])
        return reshape(rows, (*lanes, a.shape[-2], b.shape[-1]))
    return transposed(matmul(transposed(b), transposed(a))) if _is_shared(a) else a @ b


def matrix_times_vector(a: Tensor, x: Tensor) -> Tensor:
    return entry(matmul(a, expanded(x)), 0)


def dot(x: Tensor, y: Tensor) -> Tensor:
    same_sizes(x.shape[-1], y.shape[-1])
    x, y = (y, x) if x.size < y.size else (x, y)
    if y.size == y.shape[-1] < x.size:
        return entry(matrix_times_vector(as_row(x), y), 0)
    return total(x * y)


def each_matrix(function: Callable[[Any], Any], x: Any) -> Any:
    """A function of NumPy's that keeps the shape, with NaN for each matrix that it refuses."""
    try:
        return function(x)
    except np.linalg.LinAlgError:
        results = np.full(x.shape, np.nan)
        for lane in np.ndindex(x.shape[:-2]):
            with contextlib.suppress(np.linalg.LinAlgError):
                results[lane] = function(x[lane])
        return results


def is_negligible(errors: Any, x: Any) -> Any:
    """Beside the largest element of each known matrix. A NaN is left to other checks."""
    scale = np.fmax.reduce(np.abs(x), (-1, -2), keepdims=True, initial=0)
    return ~(np.abs(errors) > 1e-8 + 1e-5 * scale)


def require_symmetric(call: Call, x: Tensor) -> None:
    order_of(x)
    call.require_form(x, lambda x: is_negligible(x - transposed(x), x), "the matrix must be symmetric")


def cholesky(call: Call, x: Tensor) -> Tensor:
    """The server makes the density zero where a graph value has no factor, in whatever branch."""
    require_symmetric(call, x)
    if not known(x):
        return call.where_active(x, np.eye(x.shape[-1])).cholesky()
    factor = each_matrix(np.linalg.cholesky, x)
    call.require(diagonal(factor) > 0, "the matrix must be positive definite")
    return factor


def inverse(x: Tensor) -> Tensor:
    order_of(x)
    return each_matrix(np.linalg.inv, x) if known(x) else x.inverse()


def triangular_solve(a: Tensor, b: Tensor, lower: bool = True) -> Tensor:
    same_sizes(order_of(a), b.shape[-2])

    def solve(a: Tensor, b: Tensor) -> Tensor:
        if known(a):
            return inverse(np.tril(a) if lower else np.triu(a)) @ b
        return a.triangular_solve(lift_all(a, b)[1], lower)

    return _on_columns(solve, a, b) if b.size else b
