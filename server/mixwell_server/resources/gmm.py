"""A Gaussian mixture that can be updated in place."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from mixwell_kernels import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.columns import FLOOR_SHARE
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.findings import degeneracies
from mixwell_kernels.mixture.fitting import Candidate, Fit
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rivals import EarlyRows
from mixwell_kernels.mixture.rows import Rows, check_missing
from mixwell_kernels.mixture.step import check_reg_covar, update
from mixwell_server.resources.resource import Resource, Snapshot

DEFAULT_DECAY = 0.6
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


@dataclass(frozen=True)
class Report:
    log_likelihood: float
    bic: float
    converged: bool
    iterations: int
    starts: int
    seed: int
    candidates: tuple[Candidate, ...]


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

    @classmethod
    def given(cls, mixture: Mixture, settings: Settings, floors: Sequence[float] = ()) -> "GmmState":
        """With no data to go by, the default floors take their units from the components."""
        if floors:
            if len(floors) != mixture.dim or not all(0 < floor < math.inf for floor in floors):
                raise InputError(
                    f"floors must be {mixture.dim} positive numbers, one for each column, or none"
                )
            return cls(mixture, torch.tensor(floors, dtype=torch.float64), settings)
        scales = mixture.scales**2
        variances = mixture.weights @ (scales if mixture.diagonal else scales.sum(2))
        return cls(mixture, FLOOR_SHARE * variances, settings)

    @classmethod
    def fitted(cls, fit: Fit, options: FitOptions, missing: str) -> "GmmState":
        names = options.column_names if len(options.column_names) == fit.mixture.dim else ()
        settings = Settings(options.reg_covar, missing, names, fit.total_weight)
        report = Report(
            fit.log_likelihood,
            fit.bic,
            fit.converged,
            fit.iterations,
            fit.starts,
            options.seed,
            fit.candidates,
        )
        precision = _name(fit.precision)
        return cls(fit.mixture, fit.floors, settings, report, fit.warnings, precision, fit.path, fit.device)

    def snapshot(self) -> Snapshot:
        mixture = self.mixture
        fields = {
            "covariance_type": mixture.covariance_type,
            "settings": dataclasses.asdict(self.settings),
            "report": self.report and dataclasses.asdict(self.report),
            "warnings": self.warnings,
            "precision": self.precision,
            "path": self.path,
            "device": self.device,
        }
        return Snapshot(fields, mixture_tensors(mixture) | {"floors": self.floors})

    @classmethod
    def restore(cls, fields: dict[str, Any], tensors: dict[str, torch.Tensor]) -> "GmmState":
        settings, report = fields["settings"], fields["report"]
        if report:
            report = Report(
                **report | {"candidates": tuple(Candidate(**row) for row in report["candidates"])}
            )
        return cls(
            restore_mixture(tensors, fields["covariance_type"]),
            tensors["floors"],
            Settings(**settings | {"column_names": tuple(settings["column_names"])}),
            report,
            tuple(fields["warnings"]),
            fields["precision"],
            fields["path"],
            fields.get("device", ""),
        )


def mixture_tensors(mixture: Mixture) -> dict[str, torch.Tensor]:
    return {"weights": mixture.weights, "means": mixture.means, "covariances": mixture.covariances}


def restore_mixture(tensors: dict[str, torch.Tensor], covariance_type: str) -> Mixture:
    return Mixture(tensors["weights"], tensors["means"], tensors["covariances"], covariance_type)


def _name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")


class Gmm(Resource):
    kind = "gmm"
    uses_device = False

    def __init__(self, state: GmmState) -> None:
        super().__init__()
        self.state = state
        # Only a fit that chose among starts is open to later ones: given parameters are the user's choice.
        self._early: EarlyRows | None = None
        if state.report and state.report.starts > 1:
            self._early = EarlyRows.after_fit(state.mixture.dim, state.settings.rows_seen, state.report.seed)

    def step(self, rows: Rows, reg_covar: float | None, device: torch.device, watch: Watch) -> float:
        """One EM iteration. Returns the rows' log-likelihood before it."""
        self.state, before = self._updated(rows, reg_covar, 1.0, rows.total_weight, device, watch)
        return before

    def partial_fit(self, rows: Rows, decay: float, device: torch.device, watch: Watch) -> float:
        """One step of stepwise EM. For t equal pieces, the step is t ** -decay."""
        if not 0.5 <= decay <= 1:
            raise InputError(
                f"decay is {decay}; it must be from 0.5 (quick to forget) to 1 (a plain average)"
            )
        seen = self.state.settings.rows_seen + rows.total_weight
        step = (rows.total_weight / seen) ** decay
        reg_covar, early = self.state.settings.reg_covar, self._early
        state, before = self._updated(rows, reg_covar, step, seen, device, watch)
        if early:
            early, rival = early.with_piece(rows).contest(state.mixture, reg_covar, device, watch)
            if rival:
                state = dataclasses.replace(
                    state, mixture=rival.mixture, warnings=(_REPLACED, *rival.warnings)
                )
        self.state, self._early = state, early
        return before

    def _updated(
        self,
        rows: Rows,
        reg_covar: float | None,
        step: float,
        seen: float,
        device: torch.device,
        watch: Watch,
    ) -> tuple[GmmState, float]:
        state = self.state
        floors = state.floors if reg_covar is None else None
        result = update(state.mixture, rows, device, reg_covar or 0.0, floors, step, watch)
        warnings = degeneracies(
            result.mixture,
            result.floored.numpy(),
            np.zeros(rows.dim, bool),
            state.floors.numpy() if reg_covar is None else reg_covar,
            len(rows) * seen / rows.total_weight,
            state.settings.column_names,
        )
        settings = dataclasses.replace(state.settings, rows_seen=seen)
        updated = GmmState(
            result.mixture,
            state.floors,
            settings,
            None,
            tuple(warnings),
            _name(result.precision),
            result.path,
        )
        return updated, result.log_likelihood

    def snapshot(self) -> Snapshot:
        saved, early = self.state.snapshot(), self._early
        if early is None:
            return Snapshot(saved.fields | {"early": None}, saved.tensors)
        tensors = {"early_values": early.values, "early_weights": early.weights}
        return Snapshot(saved.fields | {"early": [early.due, early.seed]}, saved.tensors | tensors)

    @classmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        gmm, tensors = cls(GmmState.restore(snapshot.fields, snapshot.tensors)), snapshot.tensors
        early = snapshot.fields["early"]
        gmm._early = early and EarlyRows(tensors["early_values"], tensors["early_weights"], *early)
        return gmm
