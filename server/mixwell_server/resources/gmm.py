"""A Gaussian mixture that can be updated in place."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from mixwell_kernels import InputError
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.columns import FLOOR_SHARE
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.findings import degeneracies
from mixwell_kernels.mixture.fitting import Candidate, Fit
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rivals import EarlyRows
from mixwell_kernels.mixture.rows import Rows, check_missing
from mixwell_kernels.mixture.step import Stepper, check_reg_covar
from mixwell_kernels.runtime import precision_name
from mixwell_server.base import metrics
from mixwell_server.resources.resource import Resource
from mixwell_server.store.forms import HOST_TENSOR, JSON, TUPLE, Each, Nested, fields_of

_REPLACED = "the pieces so far have a better optimum than the first one led to; the components have changed"


@dataclass(frozen=True)
class Settings:
    reg_covar: float | None = None
    missing: str = "error"
    column_names: tuple[str, ...] = ()
    rows_seen: float = 0.0

    def __post_init__(self) -> None:
        check_reg_covar(self.reg_covar or 0.0)
        check_missing(self.missing)
        if not 0 <= self.rows_seen < math.inf:
            raise InputError(f"rows_seen is {self.rows_seen}; it must be finite and not negative")


_shared_settings = functools.lru_cache(64, typed=True)(Settings)  # a job's fits mostly have the same


@dataclass(frozen=True)
class Report:
    log_likelihood: float
    bic: float
    converged: bool
    iterations: int
    starts: int
    seed: int
    candidates: tuple[Candidate, ...]
    lower_bound: float | None = None  # these two are of a Bayesian fit
    counts: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class GmmState:
    """Never changes, so a reader needs no lock and a failed update leaves nothing behind."""

    mixture: Mixture
    floors: torch.Tensor
    settings: Settings
    report: Report | None = None
    warnings: tuple[str, ...] = ()
    precision: str = ""  # empty if the parameters were given
    path: str = ""
    device: str = ""  # if it was not the server's own

    @property
    def nbytes(self) -> int:
        """Of its tensors."""
        mixture = self.mixture
        return self.floors.nbytes + mixture.weights.nbytes + mixture.means.nbytes + mixture.covariances.nbytes

    @classmethod
    def given(cls, mixture: Mixture, settings: Settings, floors: Sequence[float] = ()) -> "GmmState":
        """With no data to go by, the default floors take their units from the components."""
        if not floors:
            scales = mixture.scales**2
            variances = mixture.weights @ (scales if mixture.diagonal else scales.sum(2))
            return cls(mixture, FLOOR_SHARE * variances, settings)
        if len(floors) != mixture.dim or not all(0 < floor < math.inf for floor in floors):
            raise InputError(f"floors must be {mixture.dim} positive numbers, one for each column, or none")
        return cls(mixture, torch.tensor(floors, dtype=torch.float64), settings)

    @classmethod
    def fitted(cls, fit: Fit, options: FitOptions, missing: str) -> "GmmState":
        names = options.column_names if len(options.column_names) == fit.mixture.dim else ()
        settings = _shared_settings(options.reg_covar, missing, names, fit.total_weight)
        figures = fit.log_likelihood, fit.bic, fit.converged, fit.iterations, fit.starts
        report = Report(*figures, options.seed, fit.candidates, fit.lower_bound, fit.counts)
        precision = precision_name(fit.precision)
        return cls(fit.mixture, fit.floors, settings, report, fit.warnings, precision, fit.path, fit.device)


GMM_STATE = fields_of(
    GmmState,
    mixture=fields_of(Mixture, HOST_TENSOR, covariance_type=JSON),
    floors=HOST_TENSOR,
    settings=Nested(fields_of(Settings, column_names=TUPLE)),
    report=Nested(fields_of(Report, candidates=Each(fields_of(Candidate)), counts=TUPLE)),
    warnings=TUPLE,
)
_EARLY_ROWS = fields_of(EarlyRows, values=HOST_TENSOR, weights=HOST_TENSOR)


def counting_rows(check_cancelled: CheckCancelled) -> Watch:
    """What EM calls between launches, with the rows that it has read."""

    def watch(rows: int) -> None:
        metrics.EM_ROWS.inc(rows)
        check_cancelled()

    return watch


def mixture_tensors(mixture: Mixture) -> dict[str, torch.Tensor]:
    return {"weights": mixture.weights, "means": mixture.means, "covariances": mixture.covariances}


class Gmm(Resource):
    kind = "gmm"
    form: ClassVar = {"state": GMM_STATE, "early": Nested(_EARLY_ROWS, "early_", as_list=("due", "seed"))}
    uses_device = False
    brief_data_id: str | None = None  # the upload of the last step, if that took next to no time

    def __init__(self, state: GmmState, early: EarlyRows | None = None) -> None:
        self.state, self.early = state, early
        # Only a fit that chose among starts is open to later ones: given parameters are the user's choice.
        if not early and state.report and state.report.starts > 1:
            self.early = EarlyRows.after_fit(state.mixture.dim, state.settings.rows_seen, state.report.seed)

    def step(self, stepper: Stepper, reg_covar: float | None, watch: Watch) -> float:
        """One EM iteration. Returns the rows' log-likelihood before it."""
        self.state, before = self._updated(stepper, reg_covar, 1.0, stepper.rows.total_weight, watch)
        return before

    def partial_fit(self, rows: Rows, decay: float, device: torch.device, watch: Watch) -> float:
        """One step of stepwise EM. For t equal pieces, the step is t ** -decay."""
        if not 0.5 <= decay <= 1:
            raise InputError(
                f"decay is {decay}; it must be from 0.5 (quick to forget) to 1 (a plain average)"
            )
        seen = self.state.settings.rows_seen + rows.total_weight
        step = (rows.total_weight / seen) ** decay
        reg_covar, early = self.state.settings.reg_covar, self.early
        state, before = self._updated(Stepper(rows, device), reg_covar, step, seen, watch)
        if early:
            early, rival = early.with_piece(rows).contest(state.mixture, reg_covar, device, watch)
            if rival:
                warnings = _REPLACED, *rival.warnings
                state = dataclasses.replace(state, mixture=rival.mixture, warnings=warnings)
        self.state, self.early = state, early
        return before

    def _updated(
        self, stepper: Stepper, reg_covar: float | None, step: float, seen: float, watch: Watch
    ) -> tuple[GmmState, float]:
        state, rows = self.state, stepper.rows
        floors = state.floors if reg_covar is None else None
        result = stepper.update(state.mixture, reg_covar or 0.0, floors, step, watch)
        warnings = degeneracies(
            result.mixture,
            result.floored,
            np.zeros(rows.dim, bool),
            state.floors.numpy() if reg_covar is None else reg_covar,
            len(rows) * seen / rows.total_weight,
            state.settings.column_names,
        )
        settings = dataclasses.replace(state.settings, rows_seen=seen)
        precision = precision_name(result.precision)
        new = GmmState(result.mixture, state.floors, settings, None, tuple(warnings), precision, result.path)
        return new, result.log_likelihood
