"""Gaussian mixtures: fitting them, and using a fit."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixwell import archive
from mixwell.calls.mixture_prior import MixturePrior, encode_prior
from mixwell.calls.seeded import SeededArray
from mixwell.errors import InvalidArgumentError, emit
from mixwell.modeling.targets import Mixture, Target, encode_target
from mixwell.v1 import gmm_pb2 as pb
from mixwell.v1 import jobs_pb2, resources_pb2, target_pb2
from mixwell.wire import codec
from mixwell.wire.arguments import UINT32, Seed, as_array, as_count, as_number, as_seed, as_text, optional
from mixwell.wire.handles import Calls, no_server
from mixwell.wire.transport import Sender, Transport

_MOST_CHOICES = 4096
_ARRAYS = "weights", "means", "covariances"
_CANDIDATE_FIELDS = ("n_components", "covariance_type", "log_likelihood", "bic", "converged", "collapsed")


class GMM(Target):
    """A Gaussian mixture. It stays on the server until it is deleted, and also serves as a target.

    `log_likelihood`, `bic`, `converged`, `iterations`, `n_init` and `seed` describe the fit. They are
    None if the parameters were given, or have been updated since. A Bayesian fit also has `lower_bound`, and
    `counts`: the rows that each component holds.
    """

    _shared_settings: pb.GmmSettings  # these three belong to a fit that came in columns
    _rows_seen: float
    _floors: NDArray[np.float64]

    def __init__(self, transport: Transport, message: pb.Gmm) -> None:
        self._transport = transport
        self._read(message)

    @classmethod
    def _from_mixture(cls, transport: Transport, mixture: Mixture, **settings: Any) -> Self:
        """One that is no resource: like a fit from a batch, it sends its parameters with each call."""
        tensors = {name: codec.encode(as_array(name, getattr(mixture, name))) for name in _ARRAYS}
        parameters = target_pb2.MixtureTarget(covariance_type=mixture.covariance_type, **tensors)
        return cls(transport, pb.Gmm(parameters=parameters, settings=pb.GmmSettings(**settings)))

    @classmethod
    def _from_columns(cls, transport: Transport, columns: jobs_pb2.GmmColumns) -> Iterator[Self]:
        """Fits of a batch. Each makes its `_settings` and `_report` only when they are needed."""
        execution, kind = columns.execution, columns.parameters.covariance_type
        shared = {"_transport": transport, "_id": "", "covariance_type": kind, "seed": columns.seed}
        shared |= {"device": execution.device, "precision": execution.precision, "path": execution.path}
        shared |= {"lower_bound": None, "counts": None, "_shared_settings": _copy(columns.settings)}
        own: dict[str, Any] = {name: transport.array(getattr(columns.parameters, name)) for name in _ARRAYS}
        own |= {name: getattr(columns, name) for name in ("log_likelihood", "bic", "converged", "iterations")}
        own |= {"n_init": columns.starts, "_rows_seen": columns.rows_seen}
        own["_floors"] = transport.array(columns.floors)
        for values in zip(*own.values(), strict=True):
            gmm = cls.__new__(cls)
            vars(gmm).update(shared, warnings=[])
            vars(gmm).update(zip(own, values, strict=True))
            yield gmm

    @functools.cached_property
    def _settings(self) -> pb.GmmSettings:
        settings = _copy(self._shared_settings)
        settings.rows_seen, settings.floors[:] = self._rows_seen, self._floors.tolist()
        return settings

    @functools.cached_property
    def _report(self) -> pb.GmmReport | None:
        figures: Any = {"log_likelihood": self.log_likelihood, "bic": self.bic, "converged": self.converged}
        candidate = {"n_components": self.n_components, "covariance_type": self.covariance_type, **figures}
        return pb.GmmReport(
            **figures, iterations=self.iterations, starts=self.n_init, seed=self.seed, candidates=[candidate]
        )

    @property
    def _candidates(self) -> Sequence[pb.GmmCandidate]:
        return self._report.candidates if self._report else ()

    def _read(self, message: pb.Gmm) -> None:
        self._read_report(message)
        self.weights = self._transport.array(message.parameters.weights)
        self.means = self._transport.array(message.parameters.means)
        self.covariances = self._transport.array(message.parameters.covariances)

    def _read_report(self, message: pb.Gmm) -> None:
        parameters, report, fitted = message.parameters, message.report, message.HasField("report")
        self._id, self._settings = message.resource.id, message.settings
        self._report = report if fitted else None
        self.covariance_type = parameters.covariance_type
        self.log_likelihood = report.log_likelihood if fitted else None
        self.bic = report.bic if fitted else None
        self.converged = report.converged if fitted else None
        self.iterations = report.iterations if fitted else None
        self.n_init = report.starts if fitted else None
        self.seed = report.seed if fitted else None
        self.lower_bound = report.lower_bound if report.HasField("lower_bound") else None
        self.counts = np.array(report.counts) if report.counts else None
        self.warnings = list(message.warnings)
        execution = message.execution
        self.device, self.precision, self.path = execution.device, execution.precision, execution.path

    @property
    def id(self) -> str:
        """A fit from a batch belongs to its job. Reading this makes it a resource of its own."""
        if not self._id:
            with self._transport.sending() as send:
                request = pb.CreateGmmRequest(
                    parameters=self._target_message(send),
                    settings=self._settings,
                    report=self._report,
                    warnings=self.warnings,
                    execution={"device": self.device, "precision": self.precision, "path": self.path},
                )
                self._id = self._transport.call(request).gmm.resource.id
        return self._id

    @property
    def n_components(self) -> int:
        return len(self.weights)

    @property
    def columns(self) -> list[str]:
        """The names of the columns, if it was fitted to a data frame."""
        return list(self._settings.column_names)

    @property
    def selection(self) -> Any:
        """A data frame of every model that was tried, with its BIC."""
        import pandas as pd

        rows = [[getattr(row, name) for name in _CANDIDATE_FIELDS] for row in self._candidates]
        return pd.DataFrame(rows, columns=_CANDIDATE_FIELDS)

    def predict(self, X: Any, *, missing: str | None = None) -> NDArray[np.int64]:
        """Each row's likeliest component."""
        return self._score(X, missing, "labels")

    def predict_proba(self, X: Any, *, missing: str | None = None) -> NDArray[Any]:
        """Each component's probability for each row, (rows, components)."""
        return self._score(X, missing, "probabilities")

    def score_samples(self, X: Any, *, missing: str | None = None) -> NDArray[np.float64]:
        """Each row's log density."""
        return self._score(X, missing, "log_densities")

    def sample(self, n: int, *, seed: Seed = None, return_labels: bool = False) -> Any:
        """Independent draws, (n, columns), with their `seed`; with `return_labels`, also their components."""
        with self._transport.sending() as send:
            request = pb.SampleGmmRequest(gmm=self._source(send), n=as_count("n", n), seed=as_seed(seed))
            reply = self._transport.call(request)
        draws = SeededArray.of(self._transport.array(reply.draws), request.seed)
        labels = self._transport.array(reply.labels)
        return (draws, labels) if return_labels else draws

    def step(
        self, X: Any, reg_covar: float | None = 1e-4, *, sample_weight: Any = None, missing: str | None = None
    ) -> float:
        """One EM iteration in place. Returns the total log-likelihood of `X` before it."""
        reg_covar = optional(as_number, "reg_covar", reg_covar)
        return self._update(pb.StepGmmRequest, X, sample_weight, missing, reg_covar=reg_covar)

    def partial_fit(
        self, X: Any, *, sample_weight: Any = None, decay: float | None = None, missing: str | None = None
    ) -> Self:
        """Take in one more piece of the data by stepwise EM, in place. Pieces should be in random order."""
        decay = optional(as_number, "decay", decay)
        self._update(pb.PartialFitGmmRequest, X, sample_weight, missing, decay=decay)
        return self

    def refresh(self) -> Self:
        """Fetch the parameters again, after another handle has updated them."""
        if self._id:
            self._read(self._transport.call(pb.GetGmmRequest(id=self._id)).gmm)
        return self

    def delete(self) -> None:
        """Delete the mixture from the server. Its arrays stay on this object."""
        if self._id:
            self._transport.call(resources_pb2.DeleteResourceRequest(id=self._id))

    def save(self, path: archive.FilePath) -> None:
        """Write the mixture's parameters and report to a file, for `mixwell.load`."""
        archive.write(path, "gmm", self.__getstate__())

    @classmethod
    def _from_saved(cls, state: Mapping[str, Any]) -> Self:
        gmm = cls.__new__(cls)
        gmm.__setstate__(state)
        return gmm

    def __getstate__(self) -> dict[str, Any]:
        """The parameters, and all else as a `Gmm` message, with no tie to a server."""
        message = pb.Gmm(
            resource={"id": self._id},
            parameters={"covariance_type": self.covariance_type},
            settings=self._settings,
            report=self._report,
            warnings=self.warnings,
            execution={"device": self.device, "precision": self.precision, "path": self.path},
        )
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return arrays | {"message": np.frombuffer(message.SerializeToString(), np.uint8)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._transport = no_server(
            "put the mixture on one with mw.create_gmm(gmm.weights, gmm.means, gmm.covariances, "
            "gmm.covariance_type)"
        )
        self._read_report(pb.Gmm.FromString(state["message"].tobytes()))
        self.weights, self.means, self.covariances = (state[name] for name in _ARRAYS)

    def __copy__(self) -> Self:
        """Another handle on the same connection."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __repr__(self) -> str:
        fit = "" if self.log_likelihood is None else f", log-likelihood {self.log_likelihood:.3f}"
        return f"<GMM {self._id or 'of a batch'}: {self.n_components} {self.covariance_type} components{fit}>"

    def _target_message(self, send: Sender) -> target_pb2.Target:
        return Mixture(self.weights, self.means, self.covariances, self.covariance_type)._target_message(send)

    def _source(self, send: Sender) -> pb.GmmSource:
        return pb.GmmSource(id=self._id) if self._id else pb.GmmSource(target=self._target_message(send))

    def _rows(self, send: Sender, X: Any, missing: str | None) -> dict[str, Any]:
        names = column_names(X)
        if names and self.columns and names != self.columns:
            raise InvalidArgumentError(
                f"X has the columns {names}, but the mixture has {self.columns}; pass X[gmm.columns]"
            )
        missing = self._settings.missing if missing is None else as_text("missing", missing)
        return {"x": send("X", X), "missing": missing}

    def _score(self, X: Any, missing: str | None, result: str) -> NDArray[Any]:
        with self._transport.sending() as send:
            fields: dict[str, Any] = {**self._rows(send, X, missing), result: True}
            reply = self._transport.call(pb.ScoreGmmRequest(gmm=self._source(send), **fields))
        return self._transport.array(getattr(reply, result))

    def _update(self, kind: Any, X: Any, sample_weight: Any, missing: str | None, **fields: Any) -> float:
        with self._transport.sending() as send:
            fields |= self._rows(send, X, missing)
            weights = send.optional("sample_weight", sample_weight)
            reply = self._transport.call(kind(id=self.id, sample_weight=weights, **fields))
        self._read(reply.gmm)
        emit(self.warnings)
        return reply.log_likelihood


class GmmCalls(Calls):
    def fit_gmm(
        self,
        X: Any,
        n_components: int | Iterable[int] | None = None,
        covariance_type: str | Iterable[str] | None = None,
        *,
        n_init: int | None = None,
        max_iter: int | None = None,
        tol: float | None = None,
        reg_covar: float | None = None,
        sample_weight: Any = None,
        missing: str = "error",
        init: Target | None = None,
        seed: Seed = None,
        prior: MixturePrior | None = None,
    ) -> GMM:
        """Fit a mixture with "full" (the default), "tied", "diag" or "spherical" covariances.

        Given several `n_components` or covariance types, it returns the model with the least BIC, and
        `selection` holds them all. `n_init` starts compete, or `init` is the only one. A number for
        `reg_covar` is added to each variance; by default there is a floor in each column's own units.
        `missing="marginalize"` treats NaN cells as missing. With a `prior`, the fit is variational Bayesian.
        """
        spec = FitSpec(
            n_components, covariance_type, n_init, max_iter, tol, reg_covar, missing, init, seed, prior
        )
        gmm = fit_quietly(self._transport, X, sample_weight, spec)
        emit(gmm.warnings)
        return gmm

    def create_gmm(self, weights: Any, means: Any, covariances: Any, covariance_type: str = "full") -> GMM:
        """A mixture with these parameters, shaped as in scikit-learn."""
        with self._transport.sending() as send:
            parameters = Mixture(weights, means, covariances, covariance_type)._target_message(send)
            return GMM(self._transport, self._transport.call(pb.CreateGmmRequest(parameters=parameters)).gmm)

    def gmm(self, id: str) -> GMM:
        """An earlier mixture, by its id."""
        return GMM(self._transport, self._transport.call(pb.GetGmmRequest(id=as_text("id", id))).gmm)


def _copy(settings: pb.GmmSettings) -> pb.GmmSettings:
    """It does not keep alive the message that `settings` is part of."""
    return pb.GmmSettings.FromString(settings.SerializeToString())


def column_names(X: Any) -> list[str]:
    """A data frame's column names, if they are all text."""
    names = list(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else []


def check_init_columns(init: Any, names: list[str]) -> None:
    if isinstance(init, GMM) and init.columns and names and init.columns != names:
        raise InvalidArgumentError(
            f"X has the columns {names}, but init was fitted to {init.columns}; pass X[init.columns]"
        )


@dataclass(frozen=True, eq=False)
class FitSpec:
    """The arguments of `fit_gmm` that say how to fit, as the user gave them."""

    n_components: Any
    covariance_type: Any
    n_init: Any = None
    max_iter: Any = None
    tol: Any = None
    reg_covar: Any = None
    missing: Any = "error"
    init: Any = None
    seed: Any = None
    prior: Any = None

    def encode(self, send: Sender, names: list[str]) -> pb.GmmOptions:
        if self.n_components is None and self.init is None:
            raise InvalidArgumentError(
                "n_components is missing; give a number, or a range such as range(1, 9) to choose by BIC"
            )
        check_init_columns(self.init, names)
        counts = _listed("n_components", self.n_components)
        kinds = _listed("covariance_type", self.covariance_type)
        return pb.GmmOptions(
            n_components=[as_count("n_components", count, 1, UINT32) for count in counts],
            covariance_types=[as_text("covariance_type", kind) for kind in kinds],
            n_init=optional(as_count, "n_init", self.n_init, 1, UINT32),
            max_iter=optional(as_count, "max_iter", self.max_iter, 0, UINT32),
            tol=optional(as_number, "tol", self.tol),
            reg_covar=optional(as_number, "reg_covar", self.reg_covar),
            missing=as_text("missing", self.missing),
            init=None if self.init is None else encode_target("init", self.init, send),
            seed=as_seed(self.seed),
            column_names=names,
            prior=optional(encode_prior, "prior", self.prior),
        )


def fit_quietly(transport: Transport, X: Any, sample_weight: Any, spec: FitSpec) -> GMM:
    """The caller emits the fit's warnings."""
    with transport.sending() as send:
        options = spec.encode(send, column_names(X))
        weights = send.optional("sample_weight", sample_weight)
        request = pb.FitGmmRequest(x=send("X", X), sample_weight=weights, options=options)
        return GMM(transport, transport.call(request).gmm)


def _listed(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str | bytes) or not np.iterable(value):
        return [value]
    if not (listed := list(itertools.islice(value, _MOST_CHOICES))):
        raise InvalidArgumentError(f"{name} is empty; give at least one value")
    return listed
