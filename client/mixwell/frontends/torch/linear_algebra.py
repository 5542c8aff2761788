"""ATen's factorisations, solves and determinants as graph nodes. Rules are as in arithmetic.py.

ATen's `_ex` forms return more than the result. Its LU factors and pivots are not in the graph.
"""

from typing import Any

import numpy as np

from mixwell.frontends.torch.arithmetic import Rule
from mixwell.modeling.graph import Value


def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    """The second result, `info`, is 0 for a factor that exists and 1 otherwise."""
    factor = (a.transposed() if upper else a).cholesky()
    last = factor.narrow(-1, a.shape[-1] - 1, 1).narrow(-2, a.shape[-1] - 1, 1)
    return factor.transposed() if upper else factor, (last > 0).apply("logical_not")


def _solve_triangular(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    if left:
        return a.triangular_solve(b, not upper, unitriangular)
    return a.transposed().triangular_solve(b.transposed(), upper, unitriangular).transposed()


def _triangular_solve(
    b: Value, a: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Value, Value]:
    return (a.transposed() if transpose else a).triangular_solve(b, upper == transpose, unitriangular), a


def _cholesky_solve(b: Any, factor: Value, upper: bool = False) -> Value:
    lower = factor.transposed() if upper else factor
    return lower.transposed().triangular_solve(lower.triangular_solve(b), lower=False)


def _solve(a: Value, b: Value, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        b = b.reshape((*b.shape, 1) if left else (*b.shape[:-1], 1, b.shape[-1]))
    return a.inverse() @ b if left else b @ a.inverse(), None, None, None


def _determinant(a: Value) -> tuple[Any, ...]:
    sign, size = a.slogdet()
    return sign * size.exp(), None, None


RULES: dict[str, Rule] = {
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper)[0],
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": lambda factor, upper=False: _cholesky_solve(np.eye(factor.shape[-1]), factor, upper),
    "linalg_inv_ex": lambda a, check_errors=False: (a.inverse(), None),
    "_linalg_solve_ex": _solve,
    "_linalg_slogdet": lambda a: (*a.slogdet(), None, None),
    "_linalg_det": _determinant,
}
