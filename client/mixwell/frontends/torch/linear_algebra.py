"""ATen's factorisations, solves and determinants as graph nodes. Rules are as in arithmetic.py.

ATen's `_ex` forms return more than the result. Its LU factors and pivots are not in the graph.
"""

from typing import Any

import numpy as np

from mixwell.frontends.torch.arithmetic import Rule
from mixwell.modeling.graph import Value
from mixwell.modeling.matrices import cholesky, cholesky_solve, determinant, triangular_solve


def _cholesky(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    """The second result, `info`, is 0 for a factor that exists and 1 otherwise."""
    factor = cholesky(a, not upper)
    last = factor.narrow(-1, a.shape[-1] - 1, 1).narrow(-2, a.shape[-1] - 1, 1)
    return factor, (last > 0).apply("logical_not")


def _solve(a: Value, b: Value, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        b = b.reshape((*b.shape, 1) if left else (*b.shape[:-1], 1, b.shape[-1]))
    return a.inverse() @ b if left else b @ a.inverse(), None, None, None


RULES: dict[str, Rule] = {
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: cholesky(a, not upper),
    "linalg_solve_triangular": lambda a, b, upper, left=True, unitriangular=False: triangular_solve(
        a, b, not upper, unitriangular, left=left
    ),
    "triangular_solve": lambda b, a, upper=True, transpose=False, unitriangular=False: (
        triangular_solve(a, b, not upper, unitriangular, transpose),
        a,
    ),
    "cholesky_solve": lambda b, factor, upper=False: cholesky_solve(factor, b, not upper),
    "cholesky_inverse": lambda a, upper=False: cholesky_solve(a, np.eye(a.shape[-1]), not upper),
    "linalg_inv_ex": lambda a, check_errors=False: (a.inverse(), None),
    "_linalg_solve_ex": _solve,
    "_linalg_slogdet": lambda a: (*a.slogdet(), None, None),
    "_linalg_det": lambda a: (determinant(a), None, None),
}
