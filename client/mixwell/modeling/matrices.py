"""Linear algebra in the libraries' forms, for matrices in the last two axes. `b` is (..., n, k)."""

import numpy as np

from mixwell.modeling.graph import Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, lift_all, move_axis, varies


def cholesky(a: Value, lower: bool) -> Value:
    return a.cholesky() if lower else a.transposed().cholesky().transposed()


def triangular_solve(
    a: Tensor, b: Tensor, lower: bool, unit_diagonal: bool, transpose: bool = False, left: bool = True
) -> Value:
    """x with `a @ x == b`, or without `left`, with `x @ a == b`. `transpose` applies to `a`."""
    flip = transpose == left
    a, b = lift_all(move_axis(a, -1, -2) if flip else a, b if left else move_axis(b, -1, -2))
    x = a.triangular_solve(b, lower != flip, unit_diagonal)
    return x if left else x.transposed()


def cholesky_solve(factor: Value, b: Tensor, lower: bool = True) -> Value:
    factor = factor if lower else factor.transposed()
    return factor.transposed().triangular_solve(factor.triangular_solve(b), lower=False)


def determinant(a: Value) -> Value:
    sign, size = a.slogdet()
    return sign * size.exp()


def eigh(a: Tensor, lower: bool = True, b: Tensor | None = None) -> tuple[Value, Value]:
    """Increasing eigenvalues, and eigenvectors as columns, from one triangle. The signs are Mixwell's.

    With a positive definite `b`, they are those of `a @ v == w * (b @ v)`.
    """
    operands = [x if lower else x.transposed() for x in (lift_all(a) if b is None else lift_all(a, b))]
    if operands[0].graph.symbolic and not any(map(varies, operands)):
        raise Unsupported("eigenvectors of data must be the library's own, because of their signs")
    if b is None:
        return operands[0].eigh()
    a, b = operands
    whole, factor = a.graph.value(np.tri(a.shape[-1])).where(a, a.transposed()), b.cholesky()
    values, vectors = factor.triangular_solve(factor.triangular_solve(whole).transposed()).eigh()
    return values, factor.transposed().triangular_solve(vectors, lower=False)


def qr(a: Value, complete: bool = False) -> tuple[Value, Value]:
    """With the signs of LAPACK, which torch, JAX and PyTensor share: the diagonal of R is often negative."""
    if complete and a.shape[-2] > a.shape[-1]:
        raise Unsupported(
            "the complete QR decomposition of a tall matrix is not unique, and has no gradient; ask for the "
            "reduced (economic) one"
        )
    return a.qr()


def expm(a: Value) -> Value:
    return a.matrix_exp()


def discrete_lyapunov(a: Tensor, q: Tensor) -> Value:
    """x with `x == a @ x @ a.T + q`. `a` need not be stable, nor `q` symmetric."""
    a, q = lift_all(a, q)
    return a.discrete_lyapunov(q)


def sylvester(a: Tensor, b: Tensor, c: Tensor) -> Value:
    """x with `a @ x + x @ b == c`, as one linear system in all entries of x."""
    a, b, c = lift_all(a, b, c)
    m, n = c.shape[-2:]
    left = a.reshape((*a.shape[:-2], m, 1, m, 1)) * np.eye(n)[:, None]
    right = b.transposed().reshape((*b.shape[:-2], 1, n, 1, n)) * np.eye(m)[:, None, :, None]
    system = left + right
    x = system.reshape((*system.shape[:-4], m * n, m * n)).inverse() @ c.reshape((*c.shape[:-2], m * n, 1))
    return x.reshape((*x.shape[:-2], m, n))
