import numpy as np
import pytest
import torch
from torch import distributions as d

import mixwell as mx
from tests.densities import assert_matches, by_autograd, compiled, density_of, random_points
from tests.moments import covariance


def tolerance(dtype):
    return 1e-4 if dtype == torch.float32 else 1e-10


@pytest.mark.parametrize(
    ("family", "rows", "columns"),
    [("bernoulli", 333, 7), ("poisson", 1, 1), ("normal", 131, 71)],
)
def test_regressions_match_torch(device, dtype, family, rows, columns):
    x = random_points(rows, columns, 1) / columns**0.5 + 0.1
    y = {"bernoulli": x[:, 0] > 0, "poisson": (4 * x[:, 0]).abs().round(), "normal": x.sum(1) + 2}[
        family
    ].double()

    def log_prob(q):
        eta, prior = x @ q[:columns], d.Normal(0.0, 2.5).log_prob(q[:columns]).sum()
        if family == "normal":
            return (
                prior
                + d.Normal(eta, q[-1].exp()).log_prob(y).sum()
                + d.HalfNormal(3.0).log_prob(q[-1].exp())
                + q[-1]
            )
        return (
            prior
            + (d.Bernoulli(logits=eta) if family == "bernoulli" else d.Poisson(eta.exp())).log_prob(y).sum()
        )

    density = density_of(mx.Regression(x, y, family, prior_scale=2.5, sigma_scale=3.0))
    points = random_points(3, density.dim)
    assert_matches(
        compiled(density, points, device, dtype=dtype), by_autograd(log_prob, points), tolerance(dtype)
    )


@pytest.mark.parametrize(
    ("kind", "count", "dim"),
    [
        ("full", 3, 13),
        ("diag", 70, 3),
        pytest.param("tied", 19, 70, marks=pytest.mark.long),
        pytest.param("spherical", 2, 301, marks=pytest.mark.long),
    ],
)
def test_mixtures_match_torch(device, kind, count, dim):
    weights, means = torch.arange(0.0, count).double(), random_points(count, dim, 2) + 1
    full = torch.stack([torch.tensor(covariance(dim, 0 if kind == "tied" else k, 9.0)) for k in range(count)])
    given = {"full": full, "tied": full[0], "diag": full.diagonal(0, 1, 2), "spherical": full[:, 0, 0]}[kind]
    if kind in ("diag", "spherical"):
        full = given.reshape(count, -1).expand(count, dim).diag_embed()
    exact = d.MixtureSameFamily(d.Categorical(weights[1:]), d.MultivariateNormal(means[1:], full[1:]))
    density, points = (
        density_of(mx.Mixture(weights / weights.sum(), means, given, kind)),
        random_points(3, dim),
    )
    assert_matches(compiled(density, points, device), by_autograd(exact.log_prob, points))


def test_chains_start_in_every_component_of_a_mixture():
    target = mx.Mixture([0.97, 0.01, 0.02], [[0.0], [100.0], [200.0]], [1.0, 1.0, 1.0], "spherical")
    points = density_of(target).initial_points(103, np.random.default_rng(0))
    assert np.bincount(np.round(points[:, 0] / 100).astype(int)).tolist() == [98, 2, 3]
