"""A fit's result, and the choice between models by BIC."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.options import FitOptions


@dataclass(frozen=True)
class Candidate:
    """One row of the table that a model was chosen from. A model that failed has NaN."""

    n_components: int
    covariance_type: str
    log_likelihood: float
    bic: float
    converged: bool
    collapsed: bool


@dataclass(frozen=True, eq=False)
class Fit:
    mixture: Mixture
    log_likelihood: float  # the total, of these parameters
    bic: float
    converged: bool
    iterations: int
    starts: int
    total_weight: float
    floors: torch.Tensor  # each column's default variance floor, for later updates
    warnings: tuple[str, ...]
    precision: torch.dtype
    path: str
    candidates: tuple[Candidate, ...] = ()
    device: str = ""  # if another process did the work


class Outcome(NamedTuple):
    """Of one model on one data set."""

    shape: Shape
    result: Fit | InputError
    criterion: float = math.inf  # the BIC, without what a collapsed component gains from the floor
    collapsed: bool = False

    def candidate(self) -> Candidate:
        count, kind, fit = self.shape.components, self.shape.covariance_type, self.result
        if isinstance(fit, InputError):
            return Candidate(count, kind, math.nan, math.nan, converged=False, collapsed=False)
        return Candidate(count, kind, fit.log_likelihood, fit.bic, fit.converged, self.collapsed)


def with_candidates(chosen: Fit, table: Sequence[Candidate], rows: int, options: FitOptions) -> Fit:
    """Adds the table that the fit was chosen from, and any warnings about the choice."""
    notes = []
    if len(table) > 1 and chosen.total_weight < rows / 2:
        notes.append(
            f"BIC counts weights as rows, and these {rows:,} rows weigh only {chosen.total_weight:g}; scale "
            "sample_weight to a mean of 1 unless the weights are counts"
        )
    if passed := [row for row in table if row.bic < chosen.bic]:
        notes.append(
            f"n_components={passed[0].n_components} ({passed[0].covariance_type}) has a lower BIC only "
            "through a collapsed component, and was passed over; fit it alone to see it"
        )
    if len(set(options.n_components)) > 2 and chosen.mixture.components == max(options.n_components):
        notes.append(
            f"BIC chose the largest n_components on offer, {max(options.n_components)}; try larger ones"
        )
    return dataclasses.replace(chosen, candidates=tuple(table), warnings=(*chosen.warnings, *notes))
