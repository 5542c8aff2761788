"""What the scikit-learn estimators share."""

import copy
import functools
import numbers
import os
import warnings
from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from mixwell.calls.gmm import GMM, FitSpec, fit_quietly
from mixwell.connection import Connection, connect
from mixwell.errors import emit
from mixwell.modeling.targets import Mixture
from mixwell.wire.arguments import as_count, as_text

DENSE_TYPES = ("full", "tied")
INIT_PARAMS = ("kmeans", "k-means++", "random", "random_from_data")


@functools.cache
def _shared_connection(address: str | None, process: int) -> Connection:
    return connect(address)


class MixtureEstimator(DensityMixin, BaseEstimator, ABC):
    covariance_type: str
    reg_covar: float | None
    max_iter: int | None
    random_state: Any
    server: Connection | str | None
    converged_: bool | None
    missing = "error"

    @abstractmethod
    def _fit_anew(self, X: Any, sample_weight: Any) -> None: ...

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        before = dict(vars(self))
        try:
            self._fit_anew(X, sample_weight)
        except BaseException:  # by now it has the new columns, which do not belong to the last fit
            self.__dict__ = before
            raise
        # A failure to converge is always the last warning. Filters expect scikit-learn's class for it.
        emit(self.warnings_ if self.converged_ else self.warnings_[:-1])
        if not self.converged_ and self.max_iter != 0:
            warnings.warn(self.warnings_[-1], ConvergenceWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> NDArray[np.int64]:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def predict(self, X: Any) -> NDArray[np.int64]:
        return self._gmm().predict(self._checked(X))

    def predict_proba(self, X: Any) -> NDArray[Any]:
        return self._gmm().predict_proba(self._checked(X))

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        return self._gmm().score_samples(self._checked(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        return float(np.average(self.score_samples(X), weights=sample_weight))

    def sample(self, n_samples: int = 1) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Draws and their components, grouped by component."""
        check_is_fitted(self, "weights_")
        gmm = GMM._from_mixture(self._connection()._transport, self._mixture())
        count = as_count("n_samples", n_samples)
        draws, labels = gmm.sample(count, seed=self._seed(), return_labels=True)
        order = labels.argsort(kind="stable")
        return draws[order], labels[order]

    def __sklearn_clone__(self) -> Self:
        """Clones share the connection, which cannot be copied."""
        detached = copy.copy(self).set_params(server=None)
        return BaseEstimator.__sklearn_clone__(detached).set_params(server=self.server)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(self.server, Connection):  # a private server will be gone by the time this is read
            state["server"] = None if self.server._server else self.server.address
        return state

    def _connection(self) -> Connection:
        if isinstance(self.server, Connection):
            return self.server
        address = os.environ.get("MIXWELL_ADDRESS") if self.server is None else as_text("server", self.server)
        return _shared_connection(address or None, os.getpid())

    def _checked(self, X: Any, reset: bool = False, least_rows: int = 1) -> NDArray[Any]:
        finite = "allow-nan" if self.missing == "marginalize" else True
        return validate_data(
            self,
            X,
            dtype=[np.float64, np.float32],
            ensure_all_finite=finite,
            ensure_min_samples=least_rows,
            reset=reset,
        )

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _fit(self, X: NDArray[Any], sample_weight: Any, spec: FitSpec) -> GMM:
        gmm = fit_quietly(self._connection()._transport, X, sample_weight, spec)
        gmm.delete()
        return gmm

    @property
    def _fitted_type(self) -> str:
        """`set_params` may have changed `covariance_type` since the fit."""
        return getattr(self, "_covariance_type", self.covariance_type)

    def _mixture(self) -> Mixture:
        return Mixture(self.weights_, self.means_, self.covariances_, self._fitted_type)

    def _gmm(self) -> GMM:
        check_is_fitted(self, "weights_")
        settings = getattr(self, "_settings", {}) | {"missing": self.missing}
        return GMM._from_mixture(self._connection()._transport, self._mixture(), **settings)

    def _set_fitted(self, gmm: GMM) -> None:
        self.weights_, self.means_, self.covariances_ = gmm.weights, gmm.means, gmm.covariances
        self.warnings_, self._covariance_type = gmm.warnings, gmm.covariance_type
        seen, floors = gmm._settings.rows_seen, list(gmm._settings.floors)
        self._settings = {"reg_covar": self.reg_covar, "rows_seen": seen, "floors": floors}
        if gmm.covariance_type in DENSE_TYPES:
            factors = np.triu(np.linalg.inv(np.linalg.cholesky(gmm.covariances)).swapaxes(-1, -2))
            self.precisions_cholesky_, self.precisions_ = factors, factors @ factors.swapaxes(-1, -2)
        else:
            self.precisions_cholesky_, self.precisions_ = gmm.covariances**-0.5, 1 / gmm.covariances
