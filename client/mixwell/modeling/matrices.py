"""Linear algebra in the libraries' forms, for matrices in the last two axes. `b` is (..., n, k)."""

from mixwell.modeling.graph import Value
from mixwell.modeling.tensors import Tensor, lift_all, move_axis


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
