"""scikit-learn's GaussianMixture, fitted on a Mixwell server."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from mixwell.calls.gmm import GMM, FitSpec
from mixwell.connection import Connection
from mixwell.errors import InvalidArgumentError, emit
from mixwell.estimator_base import DENSE_TYPES, INIT_PARAMS, MixtureEstimator
from mixwell.modeling.targets import Mixture
from mixwell.wire.arguments import as_array, as_count, as_text


class GaussianMixture(MixtureEstimator):
    """Takes the parameters of `sklearn.mixture.GaussianMixture`, and has its methods and attributes.

    None for `tol`, `reg_covar`, `max_iter` or `n_init` means the default of `Connection.fit_gmm`.
    Starts always come from k-means++. `server` is a `Connection`, an address, or None for the one that
    `connect()` finds. A fitted estimator holds its own parameters, so it pickles and leaves nothing on
    the server.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        missing: str = "error",
        server: Connection | str | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.missing = missing
        self.server = server

    def _fit_anew(self, X: Any, sample_weight: Any) -> None:
        warm = self.warm_start and hasattr(self, "weights_")
        X = self._checked(X, reset=not warm)
        if self.init_params not in INIT_PARAMS:
            raise InvalidArgumentError(f"init_params is {self.init_params!r}; use one of {INIT_PARAMS}")
        if self.init_params.startswith("random"):
            emit([f"init_params={self.init_params!r} has no effect: starts always come from k-means++"])
        count = as_count("n_components", self.n_components)
        kind = as_text("covariance_type", self.covariance_type)
        spec = FitSpec(
            count, kind, self.n_init, self.max_iter, self.tol, self.reg_covar, self.missing, seed=self._seed()
        )
        if init := self._mixture() if warm else self._given_start(X, sample_weight, spec):
            spec = dataclasses.replace(spec, init=init, n_init=None)
        gmm = self._fit(X, sample_weight, spec)
        assert gmm.log_likelihood is not None
        self._set_fitted(gmm)
        self.converged_, self.n_iter_ = gmm.converged, gmm.iterations
        self.lower_bound_ = gmm.log_likelihood / gmm._settings.rows_seen
        if self.verbose:
            print(f"{gmm.n_init} starts, {self.n_iter_} iterations, lower bound {self.lower_bound_:.5f}")

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the first piece of the data, and take in each later one by stepwise EM."""
        if not hasattr(self, "weights_"):
            return self.fit(X, sample_weight=sample_weight)
        X, gmm = self._checked(X), self._gmm()
        try:
            self._set_fitted(gmm.partial_fit(X, sample_weight=sample_weight))
        finally:
            gmm.delete()
        return self

    def bic(self, X: Any) -> float:
        scores = self.score_samples(X)
        return self._n_parameters() * math.log(len(scores)) - 2 * float(scores.sum())

    def aic(self, X: Any) -> float:
        return -2 * float(self.score_samples(X).sum()) + 2 * self._n_parameters()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "marginalize"
        return tags

    def _given_start(self, X: NDArray[Any], sample_weight: Any, spec: FitSpec) -> Mixture | None:
        """The initial values that were given. As in scikit-learn, k-means supplies the others."""
        parts = [self.weights_init, self.means_init, None]
        if self.precisions_init is not None:
            precisions = as_array("precisions_init", self.precisions_init).astype(float)
            try:
                parts[2] = (
                    np.linalg.inv(precisions) if self.covariance_type in DENSE_TYPES else 1 / precisions
                )
            except np.linalg.LinAlgError as error:
                raise InvalidArgumentError(
                    f"precisions_init has no inverse ({error}); give positive definite matrices"
                ) from None
        if all(part is None for part in parts):
            return None
        if any(part is None for part in parts):
            rough = self._fit(X, sample_weight, dataclasses.replace(spec, n_init=1, max_iter=0))
            order = self._pairing(rough)
            covariances = rough.covariances if self.covariance_type == "tied" else rough.covariances[order]
            others = rough.weights[order], rough.means[order], covariances
            parts = [other if part is None else part for part, other in zip(parts, others, strict=True)]
        return Mixture(parts[0], parts[1], parts[2], self.covariance_type)

    def _pairing(self, rough: GMM) -> NDArray[np.int64]:
        """For each given mean, the k-means cluster that should lend it a weight and a covariance."""
        means = rough.means if self.means_init is None else as_array("means_init", self.means_init)
        if means.shape != rough.means.shape or not np.isfinite(means).all():
            raise InvalidArgumentError(
                f"means_init has shape {means.shape}; it must be finite numbers of shape {rough.means.shape}"
            )
        spreads = np.ptp(np.vstack([means, rough.means]), axis=0)
        scales = np.where(spreads > 0, spreads, 1)
        return linear_sum_assignment([((rough.means / scales - x) ** 2).sum(1) for x in means / scales])[1]

    def _n_parameters(self) -> int:
        count, dim = self.means_.shape
        size = self.covariances_.size
        entries = size * (dim + 1) // (2 * dim) if self._fitted_type in DENSE_TYPES else size
        return count - 1 + count * dim + entries
