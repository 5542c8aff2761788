"""Variational Bayesian mixtures through the client: fits, jobs and the estimator."""

import pickle

import numpy as np
import pytest
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import check_estimator

import mixwell as mx
from tests.mixtures import TYPES

X = load_iris().data
TWO = np.random.default_rng(0).normal(size=(600, 2)) + np.repeat([[0, 3], [14, 0]], [200, 400], 0)


def test_a_fit_a_job_and_a_saved_fit_agree(mw):
    prior = mx.MixturePrior("dirichlet_distribution", concentration=0.01)
    gmm = mw.fit_gmm(TWO, 5, prior=prior, seed=1)
    assert sorted(gmm.counts) == pytest.approx([0, 0, 0, 200, 400], abs=0.1) and not gmm.warnings
    assert gmm.log_likelihood == pytest.approx(gmm.score_samples(TWO).sum())
    entry, refused = mw.submit_gmm_batch([TWO, TWO[:3]], 5, prior=prior, seed=1).result()
    assert isinstance(refused, mx.InvalidArgumentError)
    for other in entry, mw.gmm(entry.id), pickle.loads(pickle.dumps(gmm)):
        assert other.lower_bound == gmm.lower_bound and other.counts.tolist() == gmm.counts.tolist()
    plain = mw.fit_gmm(TWO, 2)
    assert plain.lower_bound is None and plain.counts is None and mw.gmm(plain.id).lower_bound is None


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (TWO, {"n_components": [2, 3], "prior": mx.MixturePrior()}, "not chosen by BIC"),
        (TWO, {"prior": "dirichlet_process"}, "pass mx.MixturePrior"),
        (
            np.r_[TWO, [[1, np.nan]]],
            {"missing": "marginalize", "prior": mx.MixturePrior()},
            "no missing cells",
        ),
    ],
)
def test_refusals(mw, rows, options, message):
    with pytest.raises(mx.InvalidArgumentError, match=message):
        mw.fit_gmm(rows, **{"n_components": 2} | options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_the_estimator_passes_scikit_learns_checks(server):
    results = check_estimator(mx.BayesianGaussianMixture(server=server.address))
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("weights", ["dirichlet_process", "dirichlet_distribution"])
@pytest.mark.parametrize("kind", TYPES)
def test_the_estimator_agrees_with_scikit_learn_from_the_same_start(mw, kind, weights):
    peer = mixture.BayesianGaussianMixture(n_components=4, covariance_type=kind, max_iter=500, n_init=2)
    peer.set_params(weight_concentration_prior_type=weights, init_params="random", random_state=3).fit(X)
    ours = mx.BayesianGaussianMixture(**peer.get_params(), server=mw).fit(X)
    for name in (name for name in vars(peer) if name.endswith("_") and name != "lower_bounds_"):
        np.testing.assert_allclose(getattr(ours, name), getattr(peer, name), 1e-7, 1e-9, err_msg=name)
    for name in "predict", "predict_proba", "score_samples", "score":
        np.testing.assert_allclose(getattr(ours, name)(X), getattr(peer, name)(X), 1e-7, 1e-9, err_msg=name)
    bound = ours.lower_bound_
    assert ours.set_params(warm_start=True).fit(X).n_iter_ <= 2
    assert ours.lower_bound_ == pytest.approx(bound, abs=0.01)


@pytest.mark.parametrize(("offset", "dtype"), [(1e6, np.float64), (300, np.float32)])
def test_scikit_learns_start_is_accepted_far_from_the_origin(mw, offset, dtype):
    options = {"n_components": 2, "covariance_type": "tied", "init_params": "kmeans", "random_state": 0}
    rows = (TWO + offset).astype(dtype)
    ours = mx.BayesianGaussianMixture(**options, server=mw).fit(rows)
    peer = mixture.BayesianGaussianMixture(**options, tol=1e-9).fit(rows.astype(float) - offset)
    np.testing.assert_allclose(ours.means_ - offset, peer.means_, atol=1e-3)
    np.testing.assert_allclose(ours.covariances_, peer.covariances_, atol=1e-3)


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_the_default_prior_has_the_moments_of_a_long_weighted_table(mw, kind):
    rows, counts = np.tile(TWO.astype("f4") + 1000, (70, 1)), np.arange(42_000) // 15_000
    ours = mx.BayesianGaussianMixture(covariance_type=kind, server=mw)
    for weights in None, counts:
        ours.fit(rows, sample_weight=weights)
        covariance = np.cov(rows.T, fweights=weights)
        np.testing.assert_allclose(ours.mean_prior_, np.average(rows.astype(float), 0, weights), 1e-12)
        np.testing.assert_allclose(
            ours.covariance_prior_, covariance if kind == "full" else covariance.diagonal()
        )
