import pickle

import numpy as np
import pytest
from sklearn import mixture
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import mixwell as mx
from tests.mixtures import TYPES, random_mixture, rows_from

X, SPECIES = load_iris(return_X_y=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks(server):
    results = check_estimator(mx.GaussianMixture(server=server.address))
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize("kind", TYPES)
def test_it_agrees_with_scikit_learn_from_the_same_start(mw, kind):
    rough = mixture.GaussianMixture(3, covariance_type=kind, tol=1e3, random_state=0).fit(X)
    start = {"weights_init": rough.weights_, "means_init": rough.means_, "precisions_init": rough.precisions_}
    parameters = mixture.GaussianMixture(3, covariance_type=kind, **start).get_params()
    peer, ours = (
        mixture.GaussianMixture(**parameters).fit(X),
        mx.GaussianMixture(**parameters, server=mw).fit(X),
    )
    for name in "weights_", "means_", "covariances_", "precisions_", "precisions_cholesky_", "n_iter_":
        np.testing.assert_allclose(getattr(ours, name), getattr(peer, name), rtol=1e-8, atol=1e-10)
    for name in "predict", "predict_proba", "score_samples", "score", "bic", "aic":
        np.testing.assert_allclose(getattr(ours, name)(X), getattr(peer, name)(X), rtol=1e-8, atol=1e-10)


def test_it_works_in_a_pipeline_and_a_grid_search_and_leaves_nothing_behind(mw):
    before = mw.resources("gmm")
    pipeline = make_pipeline(StandardScaler(), mx.GaussianMixture(random_state=0, server=mw))
    grid = {"gaussianmixture__n_components": [1, 3]}
    search = GridSearchCV(pipeline, grid, cv=KFold(5, shuffle=True, random_state=0), error_score="raise").fit(
        X
    )
    assert adjusted_rand_score(pickle.loads(pickle.dumps(search)).predict(X), SPECIES) > 0.9
    assert mw.resources("gmm") == before


def test_warm_starts_go_on_from_the_last_fit(mw):
    options = {"means_init": X[::50], "random_state": 0, "tol": 0, "server": mw}
    stepped = mx.GaussianMixture(3, max_iter=2, warm_start=True, **options)
    with pytest.warns(ConvergenceWarning):
        stepped.fit(X).fit(X)
        whole = mx.GaussianMixture(3, max_iter=4, **options).fit(X)
    np.testing.assert_allclose(stepped.means_, whole.means_, rtol=1e-10)


def test_partial_fit_matches_that_of_a_kept_mixture(mw):
    pieces = rows_from(random_mixture(2, 3, spread=5), 900).numpy().reshape(3, 300, 3)
    estimator, gmm = mx.GaussianMixture(2, random_state=4, server=mw), mw.fit_gmm(pieces[0], 2, seed=4)
    for piece in pieces:
        estimator.partial_fit(piece)
    np.testing.assert_allclose(
        estimator.means_, gmm.partial_fit(pieces[1]).partial_fit(pieces[2]).means, rtol=1e-10
    )
    draws, labels = estimator.sample(50)
    assert draws.shape == (50, 3) and (np.diff(labels) >= 0).all()


def test_a_refused_fit_leaves_the_last_one_usable(mw):
    estimator = mx.GaussianMixture(3, random_state=0, server=mw).fit(X)
    score = estimator.score(X)
    with pytest.raises(mx.InvalidArgumentError, match="fewer than n_components"):
        estimator.fit(X[:2, :2])
    assert estimator.score(X) == score


def test_a_new_covariance_type_does_not_reinterpret_the_last_fit(mw):
    estimator = mx.GaussianMixture(2, covariance_type="tied", random_state=0, server=mw).fit(X[:, 2:])
    bic = estimator.bic(X[:, 2:])
    assert estimator.set_params(covariance_type="diag").bic(X[:, 2:]) == bic


def test_given_means_start_with_the_shapes_of_their_own_clusters(mw):
    random = np.random.default_rng(0)
    rows = np.vstack([random.normal(0, 0.1, (900, 1)), random.normal(20, 2, (100, 1))])
    start = mx.GaussianMixture(2, means_init=[[20], [0]], max_iter=0, random_state=0, server=mw).fit(rows)
    np.testing.assert_allclose(start.weights_, [0.1, 0.9])
    assert start.covariances_[0] > 1 > start.covariances_[1]
    with pytest.raises(mx.InvalidArgumentError, match="means_init has shape"):
        start.set_params(means_init=[[1]]).fit(rows)
