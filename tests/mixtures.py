"""Generated mixtures, and a plain float64 EM iteration to check the kernels against."""

import math

import torch

from mixwell_kernels.mixture.parameters import Mixture

TYPES = ("full", "tied", "diag", "spherical")


def random_mixture(components, dim, kind="full", seed=0, spread=1.5):
    """Overlapping components with correlated covariances, away from the origin."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    factors = normal(components, dim, dim) / math.sqrt(dim)
    full = factors @ factors.mT + 0.5 * torch.eye(dim)
    diagonal = full.diagonal(dim1=1, dim2=2)
    covariances = {"full": full, "tied": full[0], "diag": diagonal, "spherical": diagonal[:, 0]}[kind]
    means = 3 + spread * normal(components, dim) / math.sqrt(dim)
    return Mixture.of((0.5 * normal(components)).softmax(0), means, covariances, kind)


def full_covariances(mixture):
    if mixture.diagonal:
        return torch.diag_embed(mixture.covariances.reshape(mixture.components, -1).expand(-1, mixture.dim))
    return mixture.covariances.expand(mixture.components, -1, -1)


def rows_from(mixture, rows, seed=1):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(mixture.weights, rows, replacement=True, generator=generator)
    x = torch.randn(rows, mixture.dim, generator=generator, dtype=torch.float64)
    for k, factor in enumerate(torch.linalg.cholesky(full_covariances(mixture))):
        x[labels == k] = mixture.means[k] + x[labels == k] @ factor.T
    return x


def log_terms(mixture, x):
    """Log weight plus log density, (rows, components)."""
    normals = map(torch.distributions.MultivariateNormal, mixture.means, full_covariances(mixture))
    return torch.stack([normal.log_prob(x.double().cpu()) for normal in normals], 1) + mixture.weights.log()


def reference_step(mixture, x, reg_covar):
    """The next mixture, and the log-likelihood of this one."""
    x, terms = x.double().cpu(), log_terms(mixture, x)
    shares = terms.softmax(1).T
    counts = shares.sum(1)
    means = shares @ x / counts[:, None]
    full = torch.stack(
        [(x - mean).T * share @ (x - mean) / share.sum() for mean, share in zip(means, shares, strict=True)]
    )
    full = full + reg_covar * torch.eye(mixture.dim, dtype=torch.float64)
    weights, diagonal = counts / len(x), full.diagonal(dim1=1, dim2=2)
    tied = (weights[:, None, None] * full).sum(0)
    covariances = {"full": full, "tied": tied, "diag": diagonal, "spherical": diagonal.mean(1)}
    kind = mixture.covariance_type
    return Mixture(weights, means, covariances[kind], kind), terms.logsumexp(1).sum().item()


def assert_same_mixture(found, expected, tolerance):
    """Entry by entry, so that no bad coordinate hides in a norm."""
    torch.testing.assert_close(found.weights, expected.weights, rtol=tolerance, atol=0)
    for name in "means", "covariances":
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), rtol=tolerance, atol=tolerance
        )
