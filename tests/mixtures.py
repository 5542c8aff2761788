"""Generated mixtures, and a plain float64 EM iteration to check the kernels against."""

import math

import torch
from torch.distributions import Independent, MultivariateNormal, Normal

from mixwell_kernels.gaussians.parameters import Mixture

TYPES = ("full", "tied", "diag", "spherical")


def random_mixture(components, dim, kind="full", seed=0, spread=1.5):
    """Overlapping components with unequal, correlated covariances, away from the origin."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    if kind in ("full", "tied"):
        factors = normal(components, dim, dim) / math.sqrt(dim)
        each = factors @ factors.mT + 0.5 * torch.eye(dim)
    else:
        each = 1.5 * (normal(components, dim) / math.sqrt(dim)).exp()
    covariances = {"tied": each[0], "spherical": each[:, 0]}.get(kind, each)
    means = 3 + spread * normal(components, dim) / math.sqrt(dim)
    return Mixture.of((0.5 * normal(components)).softmax(0), means, covariances, kind)


def full_covariances(mixture):
    if mixture.diagonal:
        return torch.diag_embed(deviations(mixture) ** 2)
    return mixture.covariances.expand(mixture.components, -1, -1)


def deviations(mixture):
    return mixture.covariances.sqrt().reshape(mixture.components, -1).expand(-1, mixture.dim)


def rows_from(mixture, rows, seed=1):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(mixture.weights, rows, replacement=True, generator=generator)
    x = torch.randn(rows, mixture.dim, generator=generator, dtype=torch.float64)
    if mixture.diagonal:
        return mixture.means[labels] + x * deviations(mixture)[labels]
    for k, factor in enumerate(torch.linalg.cholesky(full_covariances(mixture))):
        x[labels == k] = mixture.means[k] + x[labels == k] @ factor.T
    return x


def log_terms(mixture, x):
    """Log weight plus log density, (rows, components), worked out on the device of `x`."""
    x, means = x.double(), mixture.means.to(x.device)
    if mixture.diagonal:
        normals = (
            Independent(Normal(*pair), 1) for pair in zip(means, deviations(mixture).to(x), strict=True)
        )
    else:
        normals = map(MultivariateNormal, means, full_covariances(mixture).to(x))
    return torch.stack([normal.log_prob(x) for normal in normals], 1).cpu() + mixture.weights.log()


def reference_step(mixture, x, reg_covar):
    """The next mixture, and the log-likelihood of this one."""
    x, terms = x.double(), log_terms(mixture, x)
    weights = terms.softmax(1).mean(0)
    shares = (terms.softmax(1) / (len(x) * weights)).T.to(x)
    means = shares @ x
    if mixture.diagonal:
        each = (
            torch.stack([share @ (x - mean) ** 2 for mean, share in zip(means, shares, strict=True)]).cpu()
            + reg_covar
        )
    else:
        each = torch.stack(
            [(x - mean).T * share @ (x - mean) for mean, share in zip(means, shares, strict=True)]
        ).cpu()
        each += reg_covar * torch.eye(mixture.dim, dtype=torch.float64)
    kind = mixture.covariance_type
    covariances = {"tied": torch.tensordot(weights, each, 1), "spherical": each.mean(1)}.get(kind, each)
    return Mixture(weights, means.cpu(), covariances, kind), terms.logsumexp(1).sum().item()


def assert_same_mixture(found, expected, tolerance):
    """Entry by entry, so that no bad coordinate hides in a norm."""
    torch.testing.assert_close(found.weights, expected.weights, rtol=tolerance, atol=0)
    for name in "means", "covariances":
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), rtol=tolerance, atol=tolerance
        )
