"""Functions that measure, reduce, build and rearrange arrays, vectors and matrices.

The checker turns `segment`, `block` and their kin into indexing.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.arrays import (
    as_row,
    expanded,
    join,
    merged,
    split_shape,
    total,
    transposed,
)
from mixwell.frontends.stan.library.signatures import Call, Family, Raggedness, common_type
from mixwell.frontends.stan.limits import MAX_ELEMENTS
from mixwell.frontends.stan.syntax import INT, ROW_VECTOR, Type
from mixwell.modeling import reductions
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, known, reshape, where

family = Family("Arrays, vectors and matrices")
define, MAPS, SUMS = family.define, Raggedness.MAPS, Raggedness.SUMS


def checked_shape(*sizes: int) -> Shape:
    if min(sizes, default=0) < 0:
        raise Unsupported(f"a size is {min(sizes)}; it must not be negative")
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise MemoryError
    return sizes


def shared(call: Call, x: Tensor) -> Tensor:
    """The same in every lane."""
    return np.reshape(x, (*[1] * len(call.lanes), *np.shape(x)))


def _own_shape(call: Call, x: Tensor) -> Shape:
    return split_shape(x, call.types[0].rank)[1]


def _matrix_shape(call: Call, x: Tensor) -> Shape:
    shape = _own_shape(call, x)
    return (1, *shape) if call.types[0] == ROW_VECTOR else (*shape, 1)


def _count(call: Call, x: Tensor) -> Tensor:
    return shared(call, math.prod(_own_shape(call, x)))


MEASURES = ("size", "num_elements", "rows", "cols", "dims")  # these read no element
define("size", "array -> int", lambda call, x: shared(call, _own_shape(call, x)[0]), Raggedness.COUNTS)
define("size num_elements", "flat -> int", _count, Raggedness.COUNTS)
define("size num_elements", "any -> int", _count)
define(
    "rows", "vector|matrix -> int", lambda call, x: shared(call, _own_shape(call, x)[0]), Raggedness.COUNTS
)
define("cols", "row_vector -> int", _count, Raggedness.COUNTS)
define("rows", "row_vector -> int", lambda call, x: shared(call, 1))
define("cols", "dense -> int", lambda call, x: shared(call, _matrix_shape(call, x)[1]))
define("dims", "any -> int[]", lambda call, x: shared(call, _own_shape(call, x)))


def _of_all_elements(function: Callable[[Tensor], Tensor], least: int = 0) -> Callable[..., Tensor]:
    def run(call: Call, x: Tensor) -> Tensor:
        if math.prod(_own_shape(call, x)) < least:
            raise Unsupported("the container is empty; it needs at least one element")
        return function(merged(x, call.types[0].rank))

    return run


def _mean(x: Tensor) -> Tensor:
    return total(x) / float(x.shape[-1])


def _variance(x: Tensor) -> Tensor:
    deviations = x - expanded(_mean(x))
    return total(deviations * deviations) / float(max(x.shape[-1] - 1, 1))


def _smallest(x: Tensor) -> Tensor:
    return -arrays.largest(-x)


_INTS, _REALS = "int[] -> int", "flat|matrix -> real"
define("sum", f"{_INTS}; {_REALS}", lambda call, x: total(x, call.types[0].rank), SUMS)
define("prod", f"{_INTS}; {_REALS}", _of_all_elements(arrays.product))
define("max", _INTS, _of_all_elements(arrays.largest, 1))
define("min", _INTS, _of_all_elements(_smallest, 1))
define("max", _REALS, _of_all_elements(arrays.largest), Raggedness.IGNORES_LOWEST)
define("min", _REALS, _of_all_elements(_smallest))
define("log_sum_exp", _REALS, _of_all_elements(arrays.log_sum_exp), Raggedness.IGNORES_LOWEST)
define("mean", _REALS, _of_all_elements(_mean, 1), Raggedness.AVERAGES)
define("variance", _REALS, _of_all_elements(_variance, 1))
define("sd", _REALS, _of_all_elements(lambda x: special.root(_variance(x)), 1))
define("norm1", "flat -> real", lambda x: total(special.absolute(x)), SUMS)
define("norm2", "flat -> real", lambda x: special.root(total(x * x)))
define("dot_self", "flat -> real", lambda x: total(x * x), SUMS)
define("dot_product", "flat, flat -> real", arrays.dot, SUMS)
define("cumulative_sum", "real[]|line -> same", lambda x: x.cumsum(-1), Raggedness.IGNORES_LOWEST)
define("softmax", "line -> same", lambda x: special.exp(arrays.log_softmax(x)), Raggedness.IGNORES_LOWEST)
define("log_softmax", "line -> same", arrays.log_softmax, Raggedness.IGNORES_LOWEST)
define(
    "reverse",
    "array|line -> same",
    lambda call, x: arrays.flipped(x, -call.types[0].rank),
    Raggedness.REVERSES,
)


@family("squared_distance", "flat, flat -> real; real, real -> real", ragged=SUMS)
def _squared_distance(call: Call, x: Tensor, y: Tensor) -> Tensor:
    x, y = arrays.aligned(call, [x, y], 1)
    return total((x - y) * (x - y))


define("distance", "flat, flat -> real", lambda call, x, y: special.root(_squared_distance(call, x, y)))


def _sorted_by(key: Tensor, x: Tensor) -> Tensor:
    if known(key):
        return np.take_along_axis(np.broadcast_to(x, key.shape), np.argsort(key, -1, kind="stable"), -1)
    return reductions.sorted_by(key, [broadcast(x, key.shape)], key.ndim - 1)[0]


define("sort_asc", "flat -> same", lambda x: _sorted_by(x, x))
define("sort_desc", "flat -> same", lambda x: _sorted_by(-x, x))
define("sort_indices_asc", "flat -> int[]", lambda x: _sorted_by(x, np.arange(x.shape[-1]) + 1))
define("sort_indices_desc", "flat -> int[]", lambda x: _sorted_by(-x, np.arange(x.shape[-1]) + 1))


@family("rank", "flat, int -> int")
def _rank(call: Call, x: Tensor, index: Tensor) -> Tensor:
    call.require(special.both(index >= 1, index <= x.shape[-1]), "the index must be in range", index)
    return total(x < arrays.pick(x, expanded(index - 1)))


@family("quantile", "flat, real -> real; flat, real[] -> real[]")
def _quantile(call: Call, x: Tensor, shares: Tensor) -> Tensor:
    call.require(special.is_probability(shares), "the probability must be between 0 and 1", shares)
    if not x.shape[-1]:
        raise Unsupported("the container is empty; it needs at least one element")
    ordered, places = _sorted_by(x, x), expanded(shares, 1 - call.types[1].rank) * (x.shape[-1] - 1.0)
    below = special.named("floor")(places)
    low, high = (arrays.pick(ordered, at) for at in (below, special.minimum(below + 1, x.shape[-1] - 1)))
    return total(low + (high - low) * (places - below), 1 - call.types[1].rank)


def _repeated(call: Call, x: Tensor, *sizes: int) -> Tensor:
    lanes, own = split_shape(x, call.types[0].rank)
    return broadcast(reshape(x, (*lanes, *[1] * len(sizes), *own)), checked_shape(*lanes, *sizes, *own))


def _repeated_type(count: int) -> Callable[[Sequence[Type]], Type | None]:
    return lambda types: (
        types[0].array(count) if list(types[1:]) == [INT] * count and types[0].is_numeric else None
    )


define("rep_array", _repeated_type(1), _repeated, Raggedness.REPEATS, sizes=(1,))
define("rep_array", _repeated_type(2), _repeated, sizes=(1, 2))
define("rep_array", _repeated_type(3), _repeated, sizes=(1, 2, 3))
define("rep_vector", "real, size -> vector", _repeated, Raggedness.REPEATS)
define("rep_row_vector", "real, size -> row_vector", _repeated, Raggedness.REPEATS)
define("rep_matrix", "real, size, size -> matrix; row_vector, size -> matrix", _repeated)
define(
    "rep_matrix", "vector, size -> matrix", lambda x, n: broadcast(expanded(x), checked_shape(*x.shape, n))
)


def _filled(value: int) -> Callable[[Call, int], Tensor]:
    return lambda call, n: shared(call, np.full(checked_shape(n), value))


def _linspaced(call: Call, n: int, low: Tensor, high: Tensor) -> Tensor:
    call.require(low <= high, "the lower end must not be above the upper", low)
    shares = np.linspace(0, 1, checked_shape(n)[0]) if n != 1 else np.ones(1)
    return expanded(low) + expanded(high - low) * shares


def _one_hot(call: Call, n: int, place: Tensor) -> Tensor:
    call.require(special.both(place >= 1, place <= n), "the index must be in range", place)
    return special.equal(expanded(place), np.arange(*checked_shape(n)) + 1)


_FORMS = {"array": "real[]", "int_array": "int[]", "vector": "vector", "row_vector": "row_vector"}
for _form, _result in _FORMS.items():
    define(f"zeros_{_form}", f"size -> {_result}", _filled(0))
    define(f"ones_{_form}", f"size -> {_result}", _filled(1))
    define(f"one_hot_{_form}", f"size, int -> {_result}", _one_hot)
    if _form != "int_array":
        define(f"linspaced_{_form}", f"size, real, real -> {_result}", _linspaced)
define("uniform_simplex", "size -> vector", lambda call, n: _filled(1)(call, n) / n)
define("identity_matrix", "size -> matrix", lambda call, n: shared(call, np.eye(checked_shape(n, n)[0])))


@family("linspaced_int_array", "size, size, size -> int[]")
def _linspaced_ints(call: Call, n: int, low: int, high: int) -> Tensor:
    """As Eigen spaces integers: by the largest whole step that fits, or each repeated equally often."""
    if low > high:
        raise Unsupported(f"the lower end, {low}, must not be above the upper, {high}")
    places = np.arange(*checked_shape(n))
    if n < 2:
        return shared(call, places + high)
    if high - low + 1 < n:
        return shared(call, low + places // ((n + high - low) // (high - low + 1)))
    return shared(call, low + places * ((high - low) // (n - 1)))


def _by_columns(call: Call, x: Tensor) -> Tensor:
    """All elements in Stan's order: a matrix's column by column, and an array's row by row."""
    return merged(transposed(x) if call.types[0].base == "matrix" else x, call.types[0].rank)


def _to_matrix(call: Call, x: Tensor, rows: int, columns: int, by_columns: int = 1) -> Tensor:
    flat = _by_columns(call, x)
    arrays.same_sizes(flat.shape[-1], math.prod(checked_shape(rows, columns)))
    if by_columns:
        return transposed(reshape(flat, (*flat.shape[:-1], columns, rows)))
    return reshape(flat, (*flat.shape[:-1], rows, columns))


def _flat_array_type(types: Sequence[Type]) -> Type | None:
    if len(types) != 1 or not (types[0].rank and (not types[0].dims or types[0].base in ("int", "real"))):
        return None
    return Type("int" if types[0].base == "int" else "real", 1)


define("to_vector", "flat -> vector", lambda x: x, MAPS)
define("to_row_vector", "flat -> row_vector", lambda x: x, MAPS)
define("to_array_1d", "int[] -> same; flat -> real[]", lambda x: x, MAPS)
define("to_vector", "matrix -> vector", _by_columns)
define("to_row_vector", "matrix -> row_vector", _by_columns)
define("to_array_1d", _flat_array_type, _by_columns)
define("to_array_2d", "matrix -> real[][]", lambda x: x)
define("to_matrix", "matrix|real[][]|row_vector[] -> matrix", lambda x: x)
define("to_matrix", "vector -> matrix", expanded)
define("to_matrix", "row_vector -> matrix", as_row)
define("to_matrix", "flat|matrix, size, size -> matrix; flat|matrix, size, size, size -> matrix", _to_matrix)


def _end_to_end(call: Call, *pieces: Tensor) -> Tensor:
    return join([expanded(x, 1 - each.rank) for x, each in zip(pieces, call.types, strict=True)], 1)


@family("append_row", "matrix|row_vector, matrix|row_vector -> matrix")
def _append_rows(call: Call, *pieces: Tensor) -> Tensor:
    return join([x if each.rank == 2 else as_row(x) for x, each in zip(pieces, call.types, strict=True)], 2)


@family("append_col", "matrix|vector, matrix|vector -> matrix")
def _append_columns(call: Call, *pieces: Tensor) -> Tensor:
    matrices = [expanded(x, 2 - each.rank) for x, each in zip(pieces, call.types, strict=True)]
    arrays.same_sizes(*(x.shape[-2] for x in matrices))
    return join(matrices, 1)


def _joined_type(types: Sequence[Type]) -> Type | None:
    return common_type(types) if len(types) == 2 and types[0].dims else None


define("append_row", "vector, vector|real -> vector; real, vector -> vector", _end_to_end)
define("append_col", "row_vector, row_vector|real -> row_vector; real, row_vector -> row_vector", _end_to_end)
define("append_array", _joined_type, lambda call, x, y: join([x, y], call.types[0].rank))
define("diagonal", "matrix -> vector", arrays.diagonal)


@family("diag_matrix", "vector -> matrix")
def diagonal_matrix(x: Tensor) -> Tensor:
    return where(np.eye(*checked_shape(x.shape[-1], x.shape[-1]), dtype=bool), expanded(x), 0.0)


@family("symmetrize_from_lower_tri", "matrix -> matrix")
def _symmetrized(x: Tensor) -> Tensor:
    return where(np.tri(arrays.order_of(x), dtype=bool), x, transposed(x))
