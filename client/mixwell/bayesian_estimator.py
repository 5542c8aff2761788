"""scikit-learn's BayesianGaussianMixture, fitted on a Mixwell server."""

import dataclasses
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import sklearn.mixture
from numpy.typing import NDArray
from scipy import special
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from mixwell.calls.gmm import GMM, FitSpec
from mixwell.calls.mixture_prior import MixturePrior
from mixwell.connection import Connection
from mixwell.errors import InvalidArgumentError
from mixwell.estimator_base import DENSE_TYPES, INIT_PARAMS, MixtureEstimator
from mixwell.modeling.targets import Mixture
from mixwell.wire.arguments import as_array, as_count, as_number, as_text

_PIECE_CELLS, _LEAST_PIECE_ROWS = 1 << 15, 1024


class BayesianGaussianMixture(MixtureEstimator):
    """Takes the parameters of `sklearn.mixture.BayesianGaussianMixture`, and has its methods and attributes.

    None for `tol`, `reg_covar`, `max_iter` or `n_init` means the default of `Connection.fit_gmm`. With
    `init_params=None` the server searches for a start. Any other value makes scikit-learn's own start from
    `random_state`, and then the iterates are scikit-learn's. `server` is as for `GaussianMixture`.
    """

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str | None = None,
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        server: Connection | str | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.server = server

    def _fit_anew(self, X: Any, sample_weight: Any) -> None:
        warm = self.warm_start and hasattr(self, "weights_")
        X = self._checked(X, reset=not warm, least_rows=2)
        if self.init_params not in (None, *INIT_PARAMS):
            raise InvalidArgumentError(
                f"init_params is {self.init_params!r}; use None or one of {INIT_PARAMS}"
            )
        count, kind = (
            as_count("n_components", self.n_components),
            as_text("covariance_type", self.covariance_type),
        )
        weights = _checked_weights(sample_weight, len(X))
        prior = self._set_prior(X.shape[1], count)
        total = len(X) if weights is None else weights.sum()
        tol = (
            None if self.tol is None else as_number("tol", self.tol) / total
        )  # scikit-learn's is of all rows
        spec = FitSpec(count, kind, self.n_init, self.max_iter, tol, self.reg_covar, prior=prior)
        with ThreadPoolExecutor(1) as pool:  # the server finds its own moments, so it need not wait for these
            moments = pool.submit(_moments, X, weights, kind in DENSE_TYPES)
            gmm = self._best_fit(X, weights, spec, warm)
        self._set_prior_moments(*moments.result())
        self._set_fitted(gmm)
        self._set_posterior(gmm)
        if self.verbose:
            print(f"{gmm.n_init} starts, {self.n_iter_} iterations, lower bound {self.lower_bound_:.5f}")

    def _best_fit(self, X: NDArray[Any], weights: Any, spec: FitSpec, warm: bool) -> GMM:
        if not (warm or self.init_params):
            return self._fit(X, weights, dataclasses.replace(spec, seed=self._seed()))
        starts = [_start_from(self, self._fitted_type)] if warm else self._peer_starts(X)
        fits = (self._fit(X, weights, dataclasses.replace(spec, init=x, n_init=None, seed=0)) for x in starts)
        return max(fits, key=lambda fit: fit.lower_bound or 0.0)

    def _set_prior_moments(self, mean: NDArray[np.float64], covariance: NDArray[np.float64]) -> None:
        """The data's are the defaults."""
        self.mean_prior_ = mean if self.mean_prior is None else as_array("mean_prior", self.mean_prior)
        if self.covariance_prior is None:
            self.covariance_prior_ = covariance.mean() if self.covariance_type == "spherical" else covariance
        else:
            self.covariance_prior_ = as_array("covariance_prior", self.covariance_prior)

    def _set_prior(self, dim: int, count: int) -> MixturePrior:
        """The server has the same defaults, but does not send them back."""

        def number(name: str, default: float) -> float:
            return default if (value := getattr(self, name)) is None else as_number(name, value)

        self.weight_concentration_prior_ = number("weight_concentration_prior", 1 / count)
        self.mean_precision_prior_ = number("mean_precision_prior", 1.0)
        self.degrees_of_freedom_prior_ = number("degrees_of_freedom_prior", dim)
        return MixturePrior(
            self.weight_concentration_prior_type,
            self.weight_concentration_prior_,
            self.mean_prior,
            self.mean_precision_prior_,
            self.covariance_prior,
            self.degrees_of_freedom_prior_,
        )

    def _peer_starts(self, X: NDArray[Any]) -> Iterator[Mixture]:
        given = {name: x for name, x in self.get_params().items() if x is not None and name != "server"}
        given |= {"max_iter": 0, "n_init": 1, "random_state": check_random_state(self.random_state)}
        for _ in range(1 if self.n_init is None else as_count("n_init", self.n_init)):
            peer = sklearn.mixture.BayesianGaussianMixture(**given | {"warm_start": False, "verbose": 0})
            yield _start_from(peer.fit(X), self.covariance_type)

    def _set_posterior(self, gmm: GMM) -> None:
        counts, concentration = gmm.counts, self.weight_concentration_prior_
        assert counts is not None and gmm.lower_bound is not None
        self.converged_, self.n_iter_, self.lower_bound_ = gmm.converged, gmm.iterations, gmm.lower_bound
        self.mean_precision_ = self.mean_precision_prior_ + counts
        tied = gmm.covariance_type == "tied"
        self.degrees_of_freedom_ = self.degrees_of_freedom_prior_ + (counts.mean() if tied else counts)
        self.weight_concentration_: Any = concentration + counts
        if self.weight_concentration_prior_type == "dirichlet_process":
            self.weight_concentration_ = 1 + counts, concentration + np.r_[counts[:0:-1].cumsum()[::-1], 0]

    def _expected_log_weights(self) -> NDArray[np.float64]:
        """With all else that the posterior's uncertainty adds to a component's log density."""
        if isinstance(self.weight_concentration_, tuple):
            own, later = (
                special.digamma(x) - special.digamma(sum(self.weight_concentration_))
                for x in self.weight_concentration_
            )
            logs = own + np.r_[0, later[:-1].cumsum()]
        else:
            logs = special.digamma(self.weight_concentration_) - special.digamma(
                self.weight_concentration_.sum()
            )
        dim, degrees = self.means_.shape[1], np.reshape(self.degrees_of_freedom_, (-1, 1))
        determinants = (special.digamma((degrees - np.arange(dim)) / 2) - np.log(degrees / 2)).sum(1)
        return logs + (determinants - dim / self.mean_precision_) / 2

    def _gmm(self) -> GMM:
        check_is_fitted(self, "weights_")
        weights = special.softmax(self._expected_log_weights())
        mixture = Mixture(weights, self.means_, self.covariances_, self._fitted_type)
        return GMM._from_mixture(self._connection()._transport, mixture)

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        """As in scikit-learn, these are expectations under the posterior, a little below log densities."""
        return super().score_samples(X) + special.logsumexp(self._expected_log_weights())


def _moments(
    X: NDArray[Any], weights: NDArray[np.float64] | None, dense: bool
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean and the unbiased covariance. Rows become float64 in pieces that stay in the cache."""
    step = max(_LEAST_PIECE_ROWS, _PIECE_CELLS // X.shape[1])
    pieces = [slice(first, first + step) for first in range(0, len(X), step)]
    total = len(X) if weights is None else weights.sum()
    ones = np.ones(step)
    sums = ((ones[: len(X[at])] if weights is None else weights[at]) @ X[at].astype(float) for at in pieces)
    mean = np.sum(list(sums), 0) / total
    scatter = np.zeros((len(mean), len(mean)) if dense else len(mean))
    for at in pieces:
        offsets = X[at].T.astype(float, order="C")  # NumPy is slow along a short last axis
        offsets -= mean[:, None]
        if weights is not None:
            offsets *= np.sqrt(weights[at])
        scatter += offsets @ offsets.T if dense else np.einsum("ij,ij->i", offsets, offsets)
    return mean, scatter / (total - 1 if total >= 2 else total)


def _start_from(fitted: Any, covariance_type: str) -> Mixture:
    """A start's weights are the components' shares of the rows."""
    counts = np.maximum(np.asarray(fitted.mean_precision_, float) - fitted.mean_precision_prior_, 0)
    covariances = np.asarray(fitted.covariances_, float)
    if covariance_type in DENSE_TYPES:  # scikit-learn's rounding leaves them asymmetric far from the origin
        covariances = (covariances + covariances.swapaxes(-1, -2)) / 2
    return Mixture(counts / counts.sum(), fitted.means_, covariances, covariance_type)


def _checked_weights(sample_weight: Any, rows: int) -> NDArray[np.float64] | None:
    if sample_weight is None:
        return None
    weights = as_array("sample_weight", sample_weight).astype(float)
    if weights.shape != (rows,) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
        raise InvalidArgumentError(
            f"sample_weight has shape {weights.shape}; give {rows} weights, none negative, not all zero"
        )
    return weights
