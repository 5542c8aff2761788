"""Variational Bayesian mixtures, against scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn.mixture import BayesianGaussianMixture

from mixwell_kernels import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.fitting import fit_batch
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.prior import WEIGHT_PRIORS, Prior
from mixwell_kernels.mixture.rows import Rows
from tests.kernels.mixture.test_fitting import fitted, same_bits
from tests.mixtures import TYPES, assert_same_mixture, log_terms, random_mixture, rows_from

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def start_of(peer, x):
    """And the peer goes on from there."""
    peer.set_params(max_iter=1).fit(x.numpy())
    counts = peer.mean_precision_ - peer.mean_precision_prior_
    parts = counts / counts.sum(), peer.means_, peer.covariances_
    return Mixture.of(*map(torch.tensor, parts), peer.covariance_type)


def assert_follows(found, peer, tolerance):
    for name in "weights", "means", "covariances":
        np.testing.assert_allclose(getattr(found.mixture, name), getattr(peer, name + "_"), atol=tolerance)
    np.testing.assert_allclose(
        found.counts, peer.mean_precision_ - peer.mean_precision_prior_, atol=600 * tolerance
    )
    assert found.lower_bound == pytest.approx(peer.lower_bound_, abs=600 * tolerance)


@pytest.mark.parametrize("weights", WEIGHT_PRIORS)
@pytest.mark.parametrize("kind", TYPES)
def test_iterates_follow_scikit_learn(real_device, kind, weights):
    x = rows_from(random_mixture(3, 3, spread=4), 600) + 30
    peer = BayesianGaussianMixture(
        n_components=5, covariance_type=kind, weight_concentration_prior_type=weights, reg_covar=1e-3
    ).set_params(warm_start=True, random_state=0, tol=0.01)
    start = start_of(peer, x)
    peer.set_params(max_iter=400).fit(x.numpy())
    options = {"max_iter": 400, "tol": 0.01 / 600, "reg_covar": 1e-3, "prior": Prior(weights)}
    found = fitted(x, 5, real_device, kind, init=start, **options)
    assert (found.iterations, found.converged) == (peer.n_iter_, True)
    assert_follows(found, peer, 1e-8)
    assert found.log_likelihood == pytest.approx(float(log_terms(found.mixture, x).logsumexp(1).sum()))


def test_a_given_prior_on_every_back_end(device, dtype):
    x, covariance = rows_from(random_mixture(2, 3, spread=4), 150).to(dtype), np.eye(3) + 0.4
    peer = BayesianGaussianMixture(n_components=3, weight_concentration_prior=2.5, mean_precision_prior=0.3)
    peer.set_params(degrees_of_freedom_prior=7, mean_prior=[1, -2, 3], covariance_prior=covariance)
    start = start_of(peer.set_params(warm_start=True, random_state=0, tol=0), x.double())
    peer.set_params(max_iter=3).fit(x.double().numpy())
    prior = Prior("dirichlet_process", 2.5, 0.3, 7, (1, -2, 3), tuple(covariance.ravel()))
    found = fitted(x, 3, device, init=start, max_iter=3, tol=0, reg_covar=1e-6, prior=prior)
    assert found.precision == dtype
    assert_follows(found, peer, 1e-9 if dtype == torch.float64 else 2e-5)


def three_clusters(rows):
    x = torch.randn(rows, 2, generator=torch.Generator().manual_seed(rows), dtype=torch.float64)
    return x + torch.tensor([[0.0, 0], [12, 0], [0, 15]])[torch.arange(rows) % 3]


def test_the_search_empties_spare_components_alone_and_in_a_batch(real_device, dtype):
    sets = [three_clusters(rows).to(dtype) for rows in (900, 1500)]
    batch = fit_batch([Rows.of(x) for x in sets], FitOptions((8,), prior=Prior()), real_device)
    for x, found in zip(sets, batch, strict=True):
        assert found.converged and not found.warnings
        assert sorted(found.counts)[-4:] == pytest.approx([0, *[len(x) / 3] * 3], abs=3)
        assert same_bits(found, fitted(x, 8, real_device, prior=Prior()))


def test_integer_weights_equal_repeated_rows(real_device):
    x, counts, start = three_clusters(200), torch.arange(200) % 4, random_mixture(4, 2)
    options = {"init": start, "max_iter": 9, "prior": Prior()}
    weighted = fitted(x, 4, real_device, weights=counts, **options)
    repeated = fitted(x.repeat_interleave(counts, 0), 4, real_device, **options)
    assert_same_mixture(weighted.mixture, repeated.mixture, 1e-9)
    assert weighted.lower_bound == pytest.approx(repeated.lower_bound, rel=1e-10)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"weights": "flat"}, "use one of"),
        ({"concentration": 0.0}, "concentration is 0"),
        ({"degrees_of_freedom": 1.0}, "must exceed 1"),
        ({"mean": (0.0,)}, "2 finite numbers"),
        ({"covariance": (1.0, 1.0)}, r"shape \(2, 2\)"),
        ({"covariance": (1.0, 2.0, 2.0, 1.0)}, "in the prior.*positive definite"),
    ],
)
def test_a_bad_prior_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        fitted(three_clusters(30), 2, torch.device("cpu"), prior=Prior(**values))
