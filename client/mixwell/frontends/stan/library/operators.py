"""Operators, and the expressions that make arrays and rows."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.arrays import aligned, as_row, entry, expanded, matmul
from mixwell.frontends.stan.library.signatures import Call, Family, Raggedness, common_type
from mixwell.frontends.stan.syntax import MATRIX, ROW_VECTOR, Type
from mixwell.modeling.elementwise import whole_quotient
from mixwell.modeling.tensors import Tensor, known

family = Family("Operators")
define, MAPS = family.define, Raggedness.MAPS

_SCALARS = "int, int -> int; real, real -> real"
_ALIKE = "vector, vector -> same; row_vector, row_vector -> same; matrix, matrix -> same"
_BY_SCALAR = "dense, real -> same"
_SCALAR_BY = "real, vector -> vector; real, row_vector -> row_vector; real, matrix -> matrix"


def broadcasting(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda call, *operands: function(*aligned(call, operands))


def _quotient(call: Call, x: Tensor, y: Tensor) -> Tensor:
    """Of integers, rounded toward zero."""
    call.require(special.named("ne")(y, 0), "an integer must not be divided by zero")
    return (x - np.fmod(x, y)) // y if known(x, y) else whole_quotient(x, y, floored=False)


define("/ ./ %/% divide elt_divide", "int, int -> int", _quotient)
define("% modulus", "int, int -> int", lambda call, x, y: x - _quotient(call, x, y) * y)
for _names, _signatures, _function in [
    ("+ add", [_SCALARS, _ALIKE, _BY_SCALAR, _SCALAR_BY], operator.add),
    ("- subtract", [_SCALARS, _ALIKE, _BY_SCALAR, _SCALAR_BY], operator.sub),
    ("* multiply", [_SCALARS, _BY_SCALAR, _SCALAR_BY], operator.mul),
    (".* elt_multiply", [_SCALARS, _ALIKE, _BY_SCALAR, _SCALAR_BY], operator.mul),
    ("/ divide", ["real, real -> real", _BY_SCALAR, _SCALAR_BY], operator.truediv),
    ("./ elt_divide", ["real, real -> real", _ALIKE, _BY_SCALAR, _SCALAR_BY], operator.truediv),
]:
    define(_names, ";".join(_signatures), broadcasting(_function), MAPS)
define("- minus", "any -> same", operator.neg, MAPS)
define("+ plus", "real|dense -> same", lambda x: x, MAPS)
define("! logical_negation", "real -> int", special.negation)
for _names, _function in {
    "< logical_lt": operator.lt,
    "<= logical_lte": operator.le,
    "> logical_gt": operator.gt,
    ">= logical_gte": operator.ge,
    "== logical_eq": special.equal,
    "!= logical_neq": special.named("ne"),
    "logical_and": lambda x, y: special.both(special.named("ne")(x, 0), special.named("ne")(y, 0)),
    "logical_or": lambda x, y: special.either(special.named("ne")(x, 0), special.named("ne")(y, 0)),
}.items():
    define(_names, "real, real -> int", _function)

define("' transpose", "vector -> row_vector; row_vector -> vector", lambda x: x, MAPS)
define("' transpose", "matrix -> matrix", arrays.transposed)
define("* multiply", "row_vector, vector -> real", arrays.dot, Raggedness.SUMS)
define("* multiply", "vector, row_vector -> matrix", lambda x, y: expanded(x) * as_row(y))
define("* multiply", "matrix, vector -> vector", arrays.matrix_times_vector, Raggedness.MAPS_FIRST)
define("* multiply", "matrix, matrix -> matrix", matmul, Raggedness.MAPS_FIRST)
define("* multiply", "row_vector, matrix -> row_vector", lambda x, a: entry(matmul(as_row(x), a), 0, -2))


def define_divisions(left: str, right: str, solve: Callable[[Call, Tensor, Tensor], Tensor]) -> None:
    """`solve(call, a, b)` is the inverse of `a` times the matrix `b`."""

    def from_right(call: Call, b: Tensor, a: Tensor) -> Tensor:
        return matmul(
            b, solve(call, a, np.eye(a.shape[-1]).reshape((1,) * (a.ndim - 2) + (a.shape[-1],) * 2))
        )

    define(left, "matrix, matrix -> matrix", solve)
    define(left, "matrix, vector -> vector", lambda call, a, x: entry(solve(call, a, expanded(x)), 0))
    define(right, "matrix, matrix -> matrix", from_right)
    define(
        right, "row_vector, matrix -> same", lambda call, x, a: entry(from_right(call, as_row(x), a), 0, -2)
    )


def _solve_positive_definite(call: Call, a: Tensor, b: Tensor) -> Tensor:
    factor = arrays.cholesky(call, a)
    return arrays.triangular_solve(arrays.transposed(factor), arrays.triangular_solve(factor, b), lower=False)


define_divisions("\\ mdivide_left", "/ mdivide_right", lambda call, a, b: matmul(arrays.inverse(a), b))
define_divisions("mdivide_left_spd", "mdivide_right_spd", _solve_positive_definite)
define_divisions(
    "mdivide_left_tri_low", "mdivide_right_tri_low", lambda call, a, b: arrays.triangular_solve(a, b)
)


def _array_type(types: Sequence[Type]) -> Type | None:
    element = common_type(types)
    return element.array() if element and element.is_numeric else None


def _row_type(types: Sequence[Type]) -> Type | None:
    return ROW_VECTOR if all(x.is_scalar for x in types) else MATRIX if set(types) == {ROW_VECTOR} else None


def _listed(call: Call, *elements: Tensor) -> Tensor:
    return arrays.stack(elements, call.types[0].rank) if elements else np.zeros((*[1] * len(call.lanes), 0))


define("{}", _array_type, _listed)
define("[]", _row_type, _listed)
