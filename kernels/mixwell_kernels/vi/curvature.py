"""A whitened Hessian estimated from draws, made safe to invert however indefinite or singular it is."""

import functools

import numpy as np
from numpy.typing import NDArray

from mixwell_kernels.vi.family import Array

# In one step, a scale grows at most tenfold, and shrinks at most a millionfold.
LEAST_CURVATURE, MOST_CURVATURE = 0.01, 1e12
_LEAST_PIVOT = 0.02  # of its diagonal entry; below this, noise in the estimate could swamp it
_FLAT = 1e-13  # of the largest curvature
_SMALL_DIM = 32  # up to which the careful decompositions cost no more than the quick ones
_DAMPINGS = (0.1, 0.5, 2.0, 10.0)


class Curvature:
    """`far` says that the mean has a long way to go, so that a rough answer will do."""

    def __init__(self, matrix: Array, far: bool) -> None:
        self._matrix = self._steady = np.where(_lower_triangle(len(matrix)), matrix, matrix.T)
        self._factor = _steady_factor(self._matrix)
        self._root: Array | None = None  # R, with R R' the inverse, where there is no steady matrix
        self.benign = self._factor is not None
        if self.benign:
            return
        for damping in _DAMPINGS if far and len(matrix) > _SMALL_DIM else ():
            ridge = damping * np.maximum(np.abs(matrix.diagonal()), LEAST_CURVATURE)
            self._steady = self._matrix + np.diag(ridge)
            if _steady_factor(self._steady) is not None:
                return
        # The estimate's error is a factor on its right, so its singular values keep their relative
        # accuracy however small they are. The eigenvalues of its symmetric part do not.
        vectors, values, _ = np.linalg.svd(matrix)
        self._root = vectors / np.sqrt(np.maximum(values, _FLAT * max(values[0], 1)))

    def solve(self, gradient: Array) -> Array:
        """Newton's step, with negative curvature taken as positive."""
        if self._root is None:
            return np.linalg.solve(self._steady, gradient)
        return self._root @ (gradient @ self._root)

    def matching_scale(self) -> Array:
        """The lower factor of the inverse, with the eigenvalues held within their bounds."""
        if self._factor is not None:
            return np.linalg.inv(self._factor).T
        values, vectors = np.linalg.eigh(self._matrix)
        values = np.maximum(values, max(LEAST_CURVATURE, _FLAT * values[-1])).clip(max=MOST_CURVATURE)
        upper = np.asarray(np.linalg.qr((vectors / np.sqrt(values)).T, "r"))
        return upper.T * np.sign(upper.diagonal())


@functools.lru_cache(8)
def _lower_triangle(dim: int) -> NDArray[np.bool_]:
    return np.tri(dim, dtype=bool)


def _steady_factor(matrix: Array) -> Array | None:
    """Upper triangular U with U U' = matrix, if there is one and no pivot is extreme."""
    try:
        factor = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
    except np.linalg.LinAlgError:
        return None
    pivots = factor.diagonal() ** 2
    least = np.maximum(_LEAST_PIVOT * matrix.diagonal(), LEAST_CURVATURE)
    return factor if ((pivots > least) & (pivots < MOST_CURVATURE)).all() else None
