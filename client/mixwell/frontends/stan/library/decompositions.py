"""Eigenvalues, QR, singular values and the matrix exponential."""

from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.arrays import as_row, expanded, matmul, order_of, transposed
from mixwell.frontends.stan.library.elementwise import of_data
from mixwell.frontends.stan.library.signatures import Call, Family
from mixwell.modeling import matrices
from mixwell.modeling.tensors import Tensor, known, where

family = Family("Linear algebra")
define = family.define


def _finite(call: Call, a: Any) -> Any:
    call.require(np.isfinite(a), "the matrix must be finite", a)
    return np.nan_to_num(a)


@family("eigendecompose_sym", "matrix -> matrix & vector")
def _eigendecomposition(call: Call, a: Tensor) -> tuple[Tensor, Tensor]:
    arrays.require_symmetric(call, a)
    values, vectors = np.linalg.eigh(_finite(call, a)) if known(a) else matrices.eigh(a)
    return vectors, values


define("eigenvectors_sym", "matrix -> matrix", lambda call, a: _eigendecomposition(call, a)[0])
define("eigenvalues_sym", "matrix -> vector", lambda call, a: _eigendecomposition(call, a)[1])


def _qr(a: Tensor, complete: bool) -> tuple[Tensor, Tensor]:
    """Stan makes the diagonal of R nonnegative."""
    q, r = np.linalg.qr(a, "complete" if complete else "reduced") if known(a) else matrices.qr(a, complete)
    signs = where(arrays.diagonal(r) < 0, -1.0, 1.0)
    signs = arrays.join([signs, np.ones((*signs.shape[:-1], q.shape[-1] - signs.shape[-1]))], 1)
    return q * as_row(signs), r * expanded(signs)


def _define_qr(name: str, complete: bool) -> None:
    define(name, "matrix -> matrix & matrix", lambda a: _qr(a, complete))
    define(f"{name}_Q", "matrix -> matrix", lambda a: _qr(a, complete)[0])
    define(f"{name}_R", "matrix -> matrix", lambda a: _qr(a, complete)[1])


_define_qr("qr", complete=True)
_define_qr("qr_thin", complete=False)


def _svd(a: Any) -> tuple[Any, Any, Any]:
    left, values, right = np.linalg.svd(a, full_matrices=False)
    return left, values, transposed(right)


@family("singular_values", "matrix -> vector")
def _singular_values(call: Call, a: Tensor) -> Tensor:
    if known(a):
        return _svd(_finite(call, a))[1]
    wide = a if a.shape[-2] <= a.shape[-1] else transposed(a)
    return special.sqrt(arrays.flipped(matrices.eigh(matmul(wide, transposed(wide)))[0]))


define("svd", "matrix -> matrix & vector & matrix", of_data("svd", _svd))
define("svd_U", "matrix -> matrix", of_data("svd_U", lambda a: _svd(a)[0]))
define("svd_V", "matrix -> matrix", of_data("svd_V", lambda a: _svd(a)[2]))


@family("matrix_exp", "matrix -> matrix")
def _exponential(a: Tensor) -> Tensor:
    from scipy import linalg

    order_of(a)
    return linalg.expm(a) if known(a) else matrices.expm(a)


define("matrix_exp_multiply", "matrix, matrix -> matrix", lambda a, b: matmul(_exponential(a), b))
define(
    "scale_matrix_exp_multiply",
    "real, matrix, matrix -> matrix",
    lambda t, a, b: matmul(_exponential(expanded(t, 2) * a), b),
)
