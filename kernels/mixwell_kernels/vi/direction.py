"""Where to move next: a natural-gradient step with Newton's step for the means, refined by L-BFGS.

Everything is whitened by the approximation itself, so nothing here depends on the parameters' units.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from mixwell_kernels.vi.family import Array, joined
from mixwell_kernels.vi.objective import Evaluation

Pair = tuple[Array, Array]  # a move, and the fall of the gradient over it

_LARGEST_LOGIT_MOVE = 2.0
_SETTLED = 2e-3  # squared whitened gradient for each parameter: well above the point at which a fit stops
# In one step, a scale grows at most tenfold, and shrinks at most a millionfold.
_LEAST_CURVATURE, _MOST_CURVATURE = 0.01, 1e12
_LEAST_PIVOT = 0.02  # of its diagonal entry; below this, noise in the estimate could swamp it
_FLAT = 1e-13  # of the largest curvature
_SMALL_DIM = 32  # up to which the careful decompositions cost no more than the quick ones
_DAMPINGS = (0.1, 0.5, 2.0, 10.0)


def direction(at: Evaluation, history: list[Pair]) -> Array:
    """A move along which the ELBO rises. Without a history, it is exact for a Gaussian target."""
    preconditioner = _Preconditioner(at)
    if not history:
        return preconditioner.jump()
    vector, factors = at.gradient, []
    for move, fall in reversed(history):
        factors.append(move @ vector / (move @ fall))
        vector = vector - factors[-1] * fall
    vector = preconditioner(vector)
    if at.curvature is None:
        move, fall = history[-1]
        vector *= move @ fall / (fall @ preconditioner(fall))
    for (move, fall), factor in zip(history, reversed(factors), strict=True):
        vector += (factor - fall @ vector / (move @ fall)) * move
    return vector


class _Preconditioner:
    """A positive definite guess at the inverse Hessian of -ELBO."""

    def __init__(self, at: Evaluation) -> None:
        self._at, q = at, at.approximation
        gradient, self._weights = q.split(at.gradient), q.weights[:, None]
        self._logit_factors = 1 / np.maximum(q.weights, np.abs(gradient.logits) / _LARGEST_LOGIT_MOVE)
        slopes, spreads = self._whitened(gradient.means), q.diagonals(gradient.scales) / self._weights
        self._diagonals = np.maximum(1 - spreads, _LEAST_CURVATURE)
        if at.curvature is not None:
            pairs = zip(at.curvature, slopes, strict=True)
            self._curvatures = [_Curvature(matrix, far=slope @ slope > 1) for matrix, slope in pairs]
        # Times the gradient, this moves a deviation to curvature^(-1/2).
        roots = np.maximum(np.sqrt(self._diagonals), self._diagonals * _MOST_CURVATURE**-0.5)
        self._scale_factors = 1 / ((roots + self._diagonals) * self._weights)
        if q.dense:
            # Near a saddle, a dense scale would stretch over the modes on both sides and stay there. So where
            # the curvature is in doubt, it moves as a diagonal one does, for as long as that gains anything.
            unsettled = (slopes**2 + spreads**2).sum(1) > _SETTLED * q.free_parameters
            self._moves_fully = np.array([each.well_conditioned for each in self._curvatures]) | ~unsettled
            identity = np.eye(q.means.shape[1])
            fisher = (1 - identity / 2) / self._weights[:, None]
            diagonal = identity * self._scale_factors[:, None]
            self._scale_factors = np.where(self._moves_fully[:, None, None], fisher, diagonal)

    def _whitened(self, gradients: Array) -> Array:
        q = self._at.approximation
        return ((gradients[:, None] @ q.scales)[:, 0] if q.dense else gradients * q.scales) / self._weights

    def __call__(self, vector: Array) -> Array:
        q = self._at.approximation
        parts = q.split(vector)
        white = self._whitened(parts.means)
        if self._at.curvature is None:
            white /= self._diagonals
        else:
            for k, curvature in enumerate(self._curvatures):
                white[k] = curvature.solve(white[k])
        means = q.scales @ white[..., None] if q.dense else q.scales * white
        return joined(means, parts.scales * self._scale_factors, parts.logits * self._logit_factors)

    def jump(self) -> Array:
        """The preconditioned gradient, but a dense scale goes all the way to the curvature's."""
        q, vector = self._at.approximation, self(self._at.gradient)
        for k in np.flatnonzero(self._moves_fully) if q.dense else ():
            q.split(vector).scales[k] = self._curvatures[k].matching_scale() - np.eye(q.means.shape[1])
        return vector


class _Curvature:
    """A whitened Hessian estimated from draws, made safe to invert however indefinite or singular it is."""

    def __init__(self, matrix: Array, far: bool) -> None:
        """`far` says that the mean has a long way to go, so that a rough answer will do."""
        self._matrix = self._stable = np.where(_lower_triangle(len(matrix)), matrix, matrix.T)
        self._factor = _stable_factor(self._matrix)
        self._root: Array | None = None  # R, with R R' the inverse, where there is no stable matrix
        self.well_conditioned = self._factor is not None
        if self.well_conditioned:
            return
        for damping in _DAMPINGS if far and len(matrix) > _SMALL_DIM else ():
            ridge = damping * np.maximum(np.abs(matrix.diagonal()), _LEAST_CURVATURE)
            self._stable = self._matrix + np.diag(ridge)
            if _stable_factor(self._stable) is not None:
                return
        # The estimate's error is a factor on its right, so its singular values keep their relative
        # accuracy however small they are. The eigenvalues of its symmetric part do not.
        vectors, values, _ = np.linalg.svd(matrix)
        self._root = vectors / np.sqrt(np.maximum(values, _FLAT * max(values[0], 1)))

    def solve(self, gradient: Array) -> Array:
        """Newton's step, with negative curvature taken as positive."""
        if self._root is None:
            return np.linalg.solve(self._stable, gradient)
        return self._root @ (gradient @ self._root)

    def matching_scale(self) -> Array:
        """The lower factor of the inverse, with the eigenvalues held within their bounds."""
        if self._factor is not None:
            return np.linalg.inv(self._factor).T
        values, vectors = np.linalg.eigh(self._matrix)
        values = np.maximum(values, max(_LEAST_CURVATURE, _FLAT * values[-1])).clip(max=_MOST_CURVATURE)
        upper = np.asarray(np.linalg.qr((vectors / np.sqrt(values)).T, "r"))
        return upper.T * np.sign(upper.diagonal())


@functools.lru_cache(8)
def _lower_triangle(dim: int) -> NDArray[np.bool_]:
    return np.tri(dim, dtype=bool)


def _stable_factor(matrix: Array) -> Array | None:
    """Upper triangular U with U U' = matrix, if there is one and no pivot is extreme."""
    try:
        factor = np.linalg.cholesky(matrix[::-1, ::-1])[::-1, ::-1]
    except np.linalg.LinAlgError:
        return None
    pivots = factor.diagonal() ** 2
    least = np.maximum(_LEAST_PIVOT * matrix.diagonal(), _LEAST_CURVATURE)
    return factor if ((pivots > least) & (pivots < _MOST_CURVATURE)).all() else None
