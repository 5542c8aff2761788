"""A small model for each distribution class that torch, PyMC or NumPyro exports.

Its parameters depend on latents. A continuous distribution is both a prior and a likelihood, and a discrete
one a likelihood. `python -m tests.distributions` checks them all, and writes docs/distributions.md.
"""

import numpy as np

COUNTS, BINARY, CLASSES = np.array([0, 1, 3, 7]), np.array([0, 1, 1]), np.array([0, 2, 1, 2])
TALLIES = np.array([[3, 0, 4], [1, 5, 1]])
NEIGHBOURS = np.array([[0, 1, 1, 0], [1, 0, 1, 0], [1, 1, 0, 1], [0, 0, 1, 0]])
LATENTS = 8


class Parameters:
    """Values of each kind, from `LATENTS` real numbers, with a library's `exp` and its arrays."""

    def __init__(self, z, exp, array):
        self.real, self.reals = 0.3 + 0.5 * z[0], array([0.2, -0.4, 0.1]) + 0.5 * z[1:4]
        self.scale, self.shape = exp(0.2 + 0.3 * z[4]), exp(0.9 + 0.3 * z[5])
        self.unit, self.positives = 1 / (1 + exp(0.3 - z[6])), exp(self.reals + 0.5)
        self.low, self.high = -3 - exp(0.3 * z[6]), 4 + exp(0.3 * z[7])
        self.weights, self.cuts = self.positives / self.positives.sum(), self.positives[:2].cumsum(0) - 2
        outer = self.reals[:, None] * self.positives[None, :]
        self.factor = outer * array(np.tri(3, k=-1)) + self.positives * array(np.eye(3))
        self.cov = self.factor @ self.factor.T
        deviations = (self.factor**2).sum(1) ** 0.5
        self.correlation_factor = self.factor / deviations[:, None]
