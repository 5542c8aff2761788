"""Where to move next: a natural-gradient step with Newton's step for the means, refined by L-BFGS.

Everything is whitened by the approximation itself, so nothing here depends on the parameters' units.
"""

import numpy as np

from mixwell_kernels.vi.curvature import LEAST_CURVATURE, MOST_CURVATURE, Curvature
from mixwell_kernels.vi.family import Array, joined
from mixwell_kernels.vi.objective import Evaluation

Pair = tuple[Array, Array]  # a move, and the fall of the gradient over it

_LARGEST_LOGIT_MOVE = 2.0
_SETTLED = 2e-3  # squared whitened gradient for each parameter: well above the point at which a fit stops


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
        self._diagonals = np.maximum(1 - spreads, LEAST_CURVATURE)
        if at.curvature is not None:
            pairs = zip(at.curvature, slopes, strict=True)
            self._curvatures = [Curvature(matrix, far=slope @ slope > 1) for matrix, slope in pairs]
        # Times the gradient, this moves a deviation to curvature^(-1/2).
        roots = np.maximum(np.sqrt(self._diagonals), self._diagonals * MOST_CURVATURE**-0.5)
        self._scale_factors = 1 / ((roots + self._diagonals) * self._weights)
        if q.dense:
            # Near a saddle, a dense scale would stretch over the modes on both sides and stay there. So where
            # the curvature is in doubt, it moves as a diagonal one does, for as long as that gains anything.
            unsettled = (slopes**2 + spreads**2).sum(1) > _SETTLED * q.free_parameters
            self._turns = np.array([curvature.benign for curvature in self._curvatures]) | ~unsettled
            identity = np.eye(q.means.shape[1])
            fisher = (1 - identity / 2) / self._weights[:, None]
            self._scale_factors = np.where(
                self._turns[:, None, None], fisher, identity * self._scale_factors[:, None]
            )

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
        for k in np.flatnonzero(self._turns) if q.dense else ():
            q.split(vector).scales[k] = self._curvatures[k].matching_scale() - np.eye(q.means.shape[1])
        return vector
