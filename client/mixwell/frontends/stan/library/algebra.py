"""Products, factors and determinants of matrices, sparse matrices, and Gaussian processes' covariances."""

import math
from collections.abc import Callable

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.arrays import (
    as_row,
    diagonal,
    dot,
    expanded,
    matmul,
    same_sizes,
    total,
    transposed,
)
from mixwell.frontends.stan.library.containers import checked_shape, shared
from mixwell.frontends.stan.library.signatures import Call, Family
from mixwell.frontends.stan.library.special import exp, log
from mixwell.frontends.stan.syntax import ROW_VECTOR
from mixwell.modeling import matrices
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, reshape, where

family = Family("Linear algebra")
define = family.define


def outer_square(x: Tensor) -> Tensor:
    return matmul(x, transposed(x))


def _as_matrix(call: Call, x: Tensor) -> Tensor:
    return x if call.types[0].rank == 2 else as_row(x) if call.types[0] == ROW_VECTOR else expanded(x)


def _products(call: Call, x: Tensor, y: Tensor) -> Tensor:
    x, y = arrays.aligned(call, [x, y])
    return _as_matrix(call, x * y)


_PAIRS = "vector, vector -> {0}; row_vector, row_vector -> {0}; matrix, matrix -> {0}"
define("rows_dot_product", _PAIRS.format("vector"), lambda call, x, y: total(_products(call, x, y)))
define("columns_dot_product", _PAIRS.format("row_vector"), lambda call, x, y: _products(call, x, y).sum(-2))
define("rows_dot_self", "dense -> vector", lambda call, x: total(_as_matrix(call, x * x)))
define("columns_dot_self", "dense -> row_vector", lambda call, x: _as_matrix(call, x * x).sum(-2))
define("tcrossprod", "matrix -> matrix", outer_square)
define("crossprod", "matrix -> matrix", lambda x: outer_square(transposed(x)))
define("multiply_lower_tri_self_transpose", "matrix -> matrix", lambda x: outer_square(arrays.lower_part(x)))
define(
    "quad_form quad_form_sym", "matrix, vector -> real", lambda a, x: dot(x, arrays.matrix_times_vector(a, x))
)


@family("quad_form quad_form_sym", "matrix, matrix -> matrix")
def _quadratic_form(a: Tensor, b: Tensor) -> Tensor:
    return matmul(transposed(b), matmul(a, b))


@family("diag_pre_multiply", "line, matrix -> matrix")
def _scaled_rows(scales: Tensor, a: Tensor) -> Tensor:
    same_sizes(scales.shape[-1], a.shape[-2])
    return expanded(scales) * a


@family("diag_post_multiply", "matrix, line -> matrix")
def _scaled_columns(a: Tensor, scales: Tensor) -> Tensor:
    same_sizes(scales.shape[-1], a.shape[-1])
    return a * as_row(scales)


@family("trace", "matrix -> real")
def _trace(a: Tensor) -> Tensor:
    return total(diagonal(a))


@family("add_diag", "matrix, real|line -> matrix")
def _add_diagonal(call: Call, a: Tensor, x: Tensor) -> Tensor:
    if call.types[1].rank:
        same_sizes(x.shape[-1], min(a.shape[-2:]))
        x = as_row(x) if x.shape[-1] == a.shape[-1] else expanded(x)
    return a + where(np.eye(*a.shape[-2:], dtype=bool), expanded(x, a.ndim - x.ndim), 0.0)


define("quad_form_diag", "matrix, line -> matrix", lambda a, x: _scaled_rows(x, _scaled_columns(a, x)))
define("trace_dot", "matrix, matrix -> real", lambda a, b: _trace(matmul(a, b)))
define("trace_quad_form", "matrix, matrix -> real", lambda a, b: _trace(_quadratic_form(a, b)))
define("trace_quad_form", "matrix, vector -> real", lambda a, x: _trace(_quadratic_form(a, expanded(x))))
define(
    "trace_gen_quad_form",
    "matrix, matrix, matrix -> real",
    lambda d, a, b: _trace(matmul(d, _quadratic_form(a, b))),
)
define("cholesky_decompose", "matrix -> matrix", arrays.cholesky)
define("inverse", "matrix -> matrix", arrays.inverse)


@family("chol2inv", "matrix -> matrix")
def inverse_from_factor(factor: Tensor) -> Tensor:
    identity = np.eye(factor.shape[-1]).reshape((1,) * (factor.ndim - 2) + (factor.shape[-1],) * 2)
    return outer_square(transposed(arrays.triangular_solve(factor, identity)))


def half_log_determinant(factor: Tensor) -> Tensor:
    return total(log(diagonal(factor)))


@family("log_determinant", "matrix -> real")
def _log_determinant(a: Tensor) -> Tensor:
    arrays.order_of(a)
    return (np.linalg.slogdet(a) if known(a) else a.slogdet())[1]


@family("determinant", "matrix -> real")
def _determinant(a: Tensor) -> Tensor:
    arrays.order_of(a)
    return np.linalg.det(a) if known(a) else matrices.determinant(a)


@family("generalized_inverse", "matrix -> matrix")
def _generalized_inverse(a: Tensor) -> Tensor:
    """Of a matrix of full rank, as in Stan."""
    if a.shape[-2] < a.shape[-1]:
        return transposed(_generalized_inverse(transposed(a)))
    return matmul(arrays.inverse(outer_square(transposed(a))), transposed(a))


@family("matrix_power", "matrix, size -> matrix")
def _matrix_power(call: Call, a: Tensor, exponent: int) -> Tensor:
    result = shared(call, np.eye(arrays.order_of(a)))
    if exponent < 0:
        raise Unsupported(f"the exponent is {exponent}; it must not be negative")
    for bit in reversed(bin(exponent)[2:]):
        result, a = matmul(result, a) if bit == "1" else result, matmul(a, a)
    return result


define("inverse_spd", "matrix -> matrix", lambda call, a: inverse_from_factor(arrays.cholesky(call, a)))
define(
    "log_determinant_spd",
    "matrix -> real",
    lambda call, a: 2 * half_log_determinant(arrays.cholesky(call, a)),
)


def _structure(x: Tensor, rank: int) -> Tensor:
    lanes, own = arrays.split_shape(x, rank)
    if not known(x) or math.prod(lanes) > 1:
        raise Unsupported("a sparse matrix's pattern must be data, and the same in every iteration")
    return x.reshape(own)


def _coordinates(rows: int, columns: int, values: Tensor, v: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    v, u = (_structure(x, 1).astype(np.int64) - 1 for x in (v, u))
    fits = len(u) == rows + 1 > 0 and u[0] == 0 and u[-1] == len(v) == values.shape[-1]
    if not fits or (np.diff(u) < 0).any() or ((v < 0) | (v >= columns)).any():
        raise Unsupported(f"the arrays are not those of a sparse {rows} by {columns} matrix; correct them")
    return np.repeat(np.arange(rows), np.diff(u)), v


def group_sums(x: Tensor, groups: Tensor, count: int, axis: int) -> Tensor:
    if not known(x):
        return x.group_sums(groups, count, axis)
    sums = np.zeros((count, *np.delete(x.shape, axis)), x.dtype)
    np.add.at(sums, groups, np.moveaxis(x, axis, 0))
    return np.moveaxis(sums, 0, axis)


@family("csr_matrix_times_vector", "size, size, vector, int[], int[], vector -> vector")
def _sparse_product(rows: int, columns: int, values: Tensor, v: Tensor, u: Tensor, x: Tensor) -> Tensor:
    same_sizes(columns, x.shape[-1])
    row, column = _coordinates(rows, columns, values, v, u)
    return group_sums(values * arrays.take(x, column), row, rows, -1)


@family("csr_to_dense_matrix", "size, size, vector, int[], int[] -> matrix")
def _dense(rows: int, columns: int, values: Tensor, v: Tensor, u: Tensor) -> Tensor:
    checked_shape(rows, columns)
    row, column = _coordinates(rows, columns, values, v, u)
    sums = group_sums(values, row * columns + column, rows * columns, -1)
    return reshape(sums, (*values.shape[:-1], rows, columns))


@family("csr_extract", "matrix -> vector & int[] & int[]")
def _extracted(call: Call, a: Tensor) -> tuple[Tensor, ...]:
    a = _structure(a, 2)
    starts = np.cumsum([1, *np.count_nonzero(a, axis=1)])
    return tuple(shared(call, x) for x in (a[a != 0], np.nonzero(a)[1] + 1, starts))


define("csr_extract_w", "matrix -> vector", lambda call, a: _extracted(call, a)[0])
define("csr_extract_v", "matrix -> int[]", lambda call, a: _extracted(call, a)[1])
define("csr_extract_u", "matrix -> int[]", lambda call, a: _extracted(call, a)[2])


def _define_covariance(name: str, scales: str, kernel: Callable[..., Tensor]) -> None:
    """`kernel` takes two sets of points, as (..., n, 1, d) and (..., 1, m, d), and the other arguments."""

    def run(call: Call, *arguments: Tensor) -> Tensor:
        count = 1 + bool(call.types[1].dims)
        x, y = (expanded(each, 2 - call.types[0].rank) for each in (arguments[0], arguments[count - 1]))
        same_sizes(x.shape[-1], y.shape[-1])
        checked_shape(x.shape[-2], y.shape[-2], x.shape[-1])
        settings = []
        for setting, kind in zip(arguments[count:], call.types[count:], strict=True):
            call.require(special.is_nonnegative(setting), "a scale must be positive", setting)
            if kind.rank:
                same_sizes(x.shape[-1], setting.shape[-1])
            settings.append(as_row(as_row(setting)) if kind.rank else expanded(setting, 2))
        return kernel(as_row(x), reshape(y, (*y.shape[:-2], 1, *y.shape[-2:])), *settings)

    points = "real[]", "vector[]", "real[], real[]", "vector[], vector[]"
    define(name, ";".join(f"{each}, {scales} -> matrix" for each in points), run)


def _squared_distances(x: Tensor, y: Tensor, length: Tensor) -> Tensor:
    squares = (x - y) * (x - y)
    return total(squares / (length * length)) if length.ndim == x.ndim else total(squares) / (length * length)


def _distances(x: Tensor, y: Tensor, length: Tensor) -> Tensor:
    if length.ndim == x.ndim:
        return special.root(_squared_distances(x, y, length))
    return special.root(total((x - y) * (x - y))) / length


def _matern(order: int) -> Callable[..., Tensor]:
    """Of smoothness order / 2."""

    def kernel(x: Tensor, y: Tensor, sigma: Tensor, length: Tensor) -> Tensor:
        r = math.sqrt(order) * _distances(x, y, length)
        return sigma * sigma * exp(-r) * (1.0 if order == 1 else 1 + r if order == 3 else 1 + r + r * r / 3)

    return kernel


def _periodic(x: Tensor, y: Tensor, sigma: Tensor, length: Tensor, period: Tensor) -> Tensor:
    wave = special.named("sin")(math.pi * _distances(x, y, period)) / length
    return sigma * sigma * exp(-2 * wave * wave)


_SCALES = "real, real|real[]"
_define_covariance(
    "gp_exp_quad_cov", _SCALES, lambda x, y, s, r: s * s * exp(-0.5 * _squared_distances(x, y, r))
)
_define_covariance("gp_exponential_cov", _SCALES, _matern(1))
_define_covariance("gp_matern32_cov", _SCALES, _matern(3))
_define_covariance("gp_matern52_cov", _SCALES, _matern(5))
_define_covariance("gp_periodic_cov", "real, real, real", _periodic)
_define_covariance("gp_dot_prod_cov", "real", lambda x, y, sigma: sigma * sigma + total(x * y))
