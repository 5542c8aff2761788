"""A regression whose posterior and evidence are known in closed form."""

from types import SimpleNamespace

import numpy as np
from scipy import stats
from torch.distributions import InverseGamma, Normal

import mixwell as mx


def conjugate_regression():
    """Normal-inverse-gamma. The exact means and variances are those of beta, then of the noise variance."""
    random = np.random.default_rng(4)
    X = np.column_stack([np.ones(60), random.normal(3, 1, 60), random.normal(0, 20, 60)])
    y = X @ [1.0, -2.0, 0.1] + random.normal(0, 1.5, 60)

    def log_prob(beta, variance, X, y):
        return {
            "variance": InverseGamma(3.0, 4.0).log_prob(variance),
            "beta": Normal(0.0, 5 * variance.sqrt()).log_prob(beta),
            "y": Normal(X @ beta, variance.sqrt()).log_prob(y),
        }

    unscaled = np.linalg.inv(X.T @ X + np.eye(3) / 25)
    mean = unscaled @ X.T @ y
    noise = stats.invgamma(3 + 30, scale=4 + y @ (y - X @ mean) / 2)
    exact = SimpleNamespace(
        log_evidence=stats.multivariate_t(shape=4 / 3 * (np.eye(60) + 25 * X @ X.T), df=6).logpdf(y),
        means=np.append(mean, noise.mean()),
        variances=np.append(noise.mean() * unscaled.diagonal(), noise.var()),
    )
    return mx.Model(log_prob, {"beta": mx.real(3), "variance": mx.positive()}, {"X": X, "y": y}), exact
