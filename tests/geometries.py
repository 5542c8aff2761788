"""Posteriors with funnels or separate modes, and their exact answers."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats
from torch import distributions as d

import mixwell as mx

EFFECTS = np.array([2.1, -0.4, 0.3, 1.2, -1.0, 0.6, 0.1])
ERRORS = np.array([1.4, 0.9, 1.1, 1.6, 1.0, 0.4, 1.2])  # one group is measured well, and the others are not


def funnel(width=3.0, size=5, centre=2.0):
    def log_prob(v, x):
        return {"v": d.Normal(-1, width).log_prob(v), "x": d.Normal(centre, (v / 2).exp()).log_prob(x)}

    return mx.Model(log_prob, {"v": mx.real(), "x": mx.real(size)})


def funnel_draws(count, width=3.0, size=5, centre=2.0):
    noise = np.random.default_rng(0).standard_normal((count, 1 + size))
    v = width * noise[:, :1] - 1
    return torch.from_numpy(np.hstack([v, centre + np.exp(v / 2) * noise[:, 1:]]))


def groups(centred=True):
    def log_prob(mu, tau, theta, y, errors):
        prior = d.Normal(mu, tau) if centred else d.Normal(0, 1)
        return {
            "mu": d.Normal(1, 3).log_prob(mu),
            "tau": d.HalfCauchy(2).log_prob(tau),
            "theta": prior.log_prob(theta),
            "y": d.Normal(theta if centred else mu + tau * theta, errors).log_prob(y),
        }

    params = {"mu": mx.real(), "tau": mx.positive(), "theta": mx.real(len(EFFECTS))}
    return mx.Model(log_prob, params, {"y": EFFECTS, "errors": ERRORS})


def groups_answer():
    """The mean and the deviation of log tau, and the log evidence, by quadrature."""
    logs, spacing = np.linspace(-14, 7, 1500, retstep=True)
    heights = stats.halfcauchy(scale=2).logpdf(np.exp(logs)) + logs
    for place, tau in enumerate(np.exp(logs)):
        covariance = np.diag(ERRORS**2 + tau**2) + 9
        heights[place] += stats.multivariate_normal(np.ones(len(EFFECTS)), covariance).logpdf(EFFECTS)
    weights = special.softmax(heights)
    mean = weights @ logs
    return mean, np.sqrt(weights @ (logs - mean) ** 2), special.logsumexp(heights) + np.log(spacing)


@dataclass
class Peaks:
    """A normal prior about 1, times a mixture of normals that each have their own covariance."""

    weights: list[float]
    means: list[list[float]]
    widths: list[float]
    prior_scale: float

    def __post_init__(self):
        self.means = np.array(self.means, float)
        dim = self.means.shape[1]
        shapes = [np.eye(dim) + 0.3 * k * np.ones((dim, dim)) / dim for k in range(len(self.weights))]
        self.covariances = np.array([w**2 * shape for w, shape in zip(self.widths, shapes, strict=True)])
        prior = np.eye(dim) * self.prior_scale**2
        parts = zip(self.means, self.covariances, strict=True)
        masses = np.log(self.weights) + [stats.multivariate_normal(m, c + prior).logpdf(1) for m, c in parts]
        self.shares, self.log_evidence = special.softmax(masses), special.logsumexp(masses)

    def model(self):
        def log_prob(x, weights, means, covariances):
            parts = d.MultivariateNormal(means, covariances).log_prob(x) + weights.log()
            return {"x": d.Normal(1, self.prior_scale).log_prob(x), "peaks": parts.logsumexp(0)}

        data = {"weights": np.array(self.weights), "means": self.means, "covariances": self.covariances}
        return mx.Model(log_prob, {"x": mx.real(self.means.shape[1])}, data)

    def nearest(self, draws):
        return np.square(draws[..., None, :] - self.means).sum(-1).argmin(-1)


FAR = Peaks([0.25, 0.75], [[0, 1, -1], [-19, 14, 17]], [0.8, 1.1], 18)
# At the temperature at which these part, the first has about a thousandth of the mass.
NARROW = Peaks([0.35, 0.4, 0.25], [[-2] * 7, [3] * 7, [3, -2] * 3 + [3]], [0.2, 0.9, 0.5], 3.5)


def linear_regression(rows=60, width=6):
    """A target, its posterior mean and deviations, and its log evidence."""
    random = np.random.default_rng(3)
    x = random.normal(0.5, 1, (rows, width)) @ (np.eye(width) + 0.4)
    y = x @ random.normal(size=width) + 0.7 * random.normal(size=rows)

    def log_prob(beta, x, y):
        return {"beta": d.Normal(0.5, 2).log_prob(beta), "y": d.Normal(x @ beta, 0.7).log_prob(y)}

    covariance = np.linalg.inv(x.T @ x / 0.49 + np.eye(width) / 4)
    mean = covariance @ (x.T @ y / 0.49 + 0.5 / 4)
    evidence = stats.multivariate_normal(0.5 * x.sum(1), 4 * x @ x.T + 0.49 * np.eye(rows)).logpdf(y)
    model = mx.Model(log_prob, {"beta": mx.real(width)}, {"x": x, "y": y})
    return model, mean, np.sqrt(covariance.diagonal()), evidence


def latent_process_counts():
    """Counts around a latent Gaussian process, whose curvature grows with its scale."""
    program = """
    data { array[10] real x; array[10] int counts; }
    parameters { real<lower=0> length, scale; vector[10] z; }
    model {
      length ~ gamma(20, 4);
      scale ~ normal(0, 2);
      z ~ std_normal();
      counts ~ poisson_log(cholesky_decompose(add_diag(gp_exp_quad_cov(x, scale, length), 1e-9)) * z);
    }
    """
    return mx.from_stan(program, {"x": np.arange(10) * 2, "counts": [55, 41, 20, 9, 7, 15, 38, 70, 64, 33]})
