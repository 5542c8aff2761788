"""Distributions of real vectors and of matrices. Each is written for a Cholesky factor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.algebra import half_log_determinant, inverse_from_factor, outer_square
from mixwell.frontends.stan.library.arrays import (
    as_row,
    cholesky,
    diagonal,
    expanded,
    matmul,
    order_of,
    same_sizes,
    total,
    transposed,
    triangular_solve,
)
from mixwell.frontends.stan.library.categorical import is_near_one, vector_rows
from mixwell.frontends.stan.library.containers import checked_shape
from mixwell.frontends.stan.library.signatures import Call, Family
from mixwell.frontends.stan.library.special import LOG_ROOT_TWO_PI, LOG_TWO, lgamma, lmgamma, log
from mixwell.frontends.stan.library.univariate import require_domain
from mixwell.modeling.tensors import Tensor, reshape

family = Family("Distributions")
define = family.define

Factoring = Callable[[Call, Tensor], Tensor]


def _given_factor(call: Call, factor: Tensor) -> Tensor:
    order_of(factor)
    call.require_form(
        factor, lambda x: arrays.is_negligible(np.triu(x, 1), x), "a Cholesky factor must be lower triangular"
    )
    return arrays.lower_part(factor)


def _squares(x: Tensor, rank: int = 1) -> Tensor:
    return total(x * x, rank)


def _distances(rows: Tensor, factor: Tensor) -> Tensor:
    """The squared Mahalanobis length of each row."""
    whitened = triangular_solve(factor, transposed(rows))
    return _squares(transposed(whitened))


def _normal(distances: Tensor, half_log_det: Tensor, size: int) -> Tensor:
    return -0.5 * distances - expanded(half_log_det) - size * LOG_ROOT_TWO_PI


def _student_t(call: Call, y: Tensor, nu: Tensor, mu: Tensor, factor: Tensor) -> Tensor:
    require_domain(call, "degrees of freedom", "positive", nu)
    (y, mu), size = vector_rows(call, [y, mu], (0, 2)), factor.shape[-1]
    constant = lgamma((nu + size) * 0.5) - lgamma(nu * 0.5) - size / 2 * log(nu * math.pi)
    rest = expanded(nu + size) * 0.5 * special.log1p(_distances(y - mu, factor) / expanded(nu))
    return expanded(constant - half_log_determinant(factor)) - rest


def _normal_draws(call: Call, mu: Any, factor: Any, nu: Any = None) -> Any:
    """With `nu`, of Student's t."""
    same_sizes(mu.shape[-1], factor.shape[-1])
    rows = mu if mu.ndim == factor.ndim else as_row(mu)
    noise = call.random.standard_normal((*call.lanes, *rows.shape[-2:]))
    if nu is not None:
        require_domain(call, "degrees of freedom", "positive", nu)
        nu = expanded(np.where(nu > 0, nu, 1), 2)
        noise *= np.sqrt(nu / call.random.chisquare(nu, (*noise.shape[:-1], 1)))
    require_domain(call, "location", "finite", mu)
    return reshape(rows + matmul(noise, transposed(factor)), (*call.lanes, *mu.shape[len(call.lanes) :]))


def _bartlett_factor(call: Call, nu: Any, size: int) -> Any:
    """The factor of a draw from the Wishart distribution whose scale is the identity."""
    call.require(nu > size - 1, f"the degrees of freedom must be above {size - 1}", nu)
    freedoms = expanded(np.where(nu > size - 1, nu, size)) - np.arange(size)
    roots = np.sqrt(call.random.chisquare(freedoms, (*call.lanes, size)))
    return np.tril(call.random.standard_normal((*call.lanes, size, size)), -1) + np.eye(size) * expanded(
        roots
    )


def _wishart(call: Call, own: Tensor, nu: Tensor, scale: Tensor, inverse: bool) -> Tensor:
    """At the matrix whose factor is `own`."""
    same_sizes(size := own.shape[-1], scale.shape[-1])
    call.require(nu > size - 1, f"the degrees of freedom must be above {size - 1}", nu)
    top, bottom = (scale, own) if inverse else (own, scale)
    log_ratio = half_log_determinant(top) - half_log_determinant(bottom)
    kernel = (
        nu * log_ratio
        - (size + 1) * half_log_determinant(own)
        - 0.5 * _squares(triangular_solve(bottom, top), 2)
    )
    return kernel - nu * (size * LOG_TWO / 2) - lmgamma(size, nu * 0.5)


def _lkj(call: Call, factor: Tensor, eta: Tensor, of_factor: bool) -> Tensor:
    """Lewandowski, Kurowicka and Joe (2009), equation 16."""
    require_domain(call, "shape", "positive", eta)
    if not of_factor:
        call.require_form(_squares(factor), is_near_one, "the matrix's diagonal must be 1")
    size = factor.shape[-1]
    later = np.arange(size - 1, 0, -1.0)
    shapes = expanded(eta) + (later - 1) / 2
    log_volume = total(later * ((2 * shapes - 1) * LOG_TWO + special.lbeta(shapes, shapes)))
    powers = 2 * expanded(eta) - 2 + (later - 1 if of_factor else 0.0)
    return total(powers * log(arrays.part(diagonal(factor), 1, size))) - log_volume


def _lkj_factor(call: Call, size: int, eta: Any) -> Any:
    """From partial correlations, of which those in one column have one beta distribution."""
    require_domain(call, "shape", "positive", eta)
    shapes = expanded(np.where(eta > 0, eta, 1), 2) + (size - 2 - np.arange(size)).clip(0) / 2
    partial = np.tril(2 * call.random.beta(shapes, shapes, checked_shape(*call.lanes, size, size)) - 1, -1)
    rest = 1 - partial**2
    return (partial + np.eye(size)) * np.sqrt(np.cumprod(rest, -1) / rest)


def _define_forms(suffix: str, factoring: Factoring, of_factor: bool) -> None:
    """The distributions that Stan has both for a matrix and for its factor."""

    def normal(call: Call, y: Tensor, mu: Tensor, matrix: Tensor) -> Tensor:
        (y, mu), factor = vector_rows(call, [y, mu]), factoring(call, matrix)
        return _normal(_distances(y - mu, factor), half_log_determinant(factor), y.shape[-1])

    def processes(call: Call, y: Tensor, matrix: Tensor, weights: Tensor) -> Tensor:
        same_sizes(y.shape[-2], weights.shape[-1])
        require_domain(call, "weight", "positive", weights)
        factor, size = factoring(call, matrix), y.shape[-1]
        each = _normal(weights * _distances(y, factor), half_log_determinant(factor), size)
        return total(each + size / 2 * log(weights))

    def as_drawn(factor: Any) -> Any:
        return factor if of_factor else outer_square(factor)

    def define_wishart(name: str, inverse: bool) -> None:
        def density(call: Call, x: Tensor, nu: Tensor, scale: Tensor) -> Tensor:
            own, size = factoring(call, x), x.shape[-1]
            log_jacobian = size * LOG_TWO + total(np.arange(size, 0, -1.0) * log(diagonal(own)))
            return _wishart(call, own, nu, factoring(call, scale), inverse) + (
                log_jacobian if of_factor else 0.0
            )

        def draws(call: Call, nu: Any, scale: Any) -> Any:
            factor = factoring(call, scale)
            standard = _bartlett_factor(call, nu, factor.shape[-1])
            if inverse:
                standard = arrays.each_matrix(np.linalg.cholesky, inverse_from_factor(standard))
            return as_drawn(matmul(factor, standard))

        define(f"{name}{suffix}_lpdf", "matrix, real, matrix -> real", density)
        define(f"{name}{suffix}_rng", "real, matrix -> matrix", draws)

    define(f"multi_normal{suffix}_lpdf", "vectors, vectors, matrix -> real", normal, pointwise=True)
    define(
        f"multi_normal{suffix}_rng",
        _NORMAL_DRAWS,
        lambda call, mu, a: _normal_draws(call, mu, factoring(call, a)),
    )
    define(
        f"multi_student_t{suffix}_lpdf",
        "vectors, real, vectors, matrix -> real",
        lambda call, y, nu, mu, a: _student_t(call, y, nu, mu, factoring(call, a)),
        pointwise=True,
    )
    define(
        f"multi_student_t{suffix}_rng",
        "real, line, matrix -> vector; real, vectors, matrix -> vector[]",
        lambda call, nu, mu, a: _normal_draws(call, mu, factoring(call, a), nu),
    )
    define(f"multi_gp{suffix}_lpdf", "matrix, matrix, vector -> real", processes)
    define(
        f"lkj_corr{suffix}_lpdf",
        "matrix, real -> real",
        lambda call, x, eta: _lkj(call, factoring(call, x), eta, of_factor),
    )
    define(
        f"lkj_corr{suffix}_rng",
        "size, real -> matrix",
        lambda call, n, eta: as_drawn(_lkj_factor(call, n, eta)),
    )
    define_wishart("wishart", inverse=False)
    define_wishart("inv_wishart", inverse=True)


_NORMAL_DRAWS = "line, matrix -> vector; vectors, matrix -> vector[]"
_define_forms("", cholesky, of_factor=False)
_define_forms("_cholesky", _given_factor, of_factor=True)


@family("multi_normal_prec_lpdf", "vectors, vectors, matrix -> real", pointwise=True)
def _normal_of_precision(call: Call, y: Tensor, mu: Tensor, precision: Tensor) -> Tensor:
    (y, mu), factor = vector_rows(call, [y, mu]), cholesky(call, precision)
    return _normal(_squares(matmul(y - mu, factor)), -half_log_determinant(factor), y.shape[-1])
