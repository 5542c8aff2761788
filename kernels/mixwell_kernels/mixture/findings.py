"""A fit's result, the table of models that it was chosen from, and the warnings about both."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.options import FitOptions

EMPTY_WEIGHT = 1e-3  # of one row
_MOST_NAMED = 10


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
    lower_bound: float | None = None  # of a variational fit, without its constants
    counts: tuple[float, ...] = ()  # likewise: the rows that each component holds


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
    largest = max(options.n_components)
    if len(set(options.n_components)) > 2 and chosen.mixture.components == largest:
        notes.append(f"BIC chose the largest n_components on offer, {largest}; try larger ones")
    return replace(chosen, candidates=tuple(table), warnings=(*chosen.warnings, *notes))


def name_columns(columns: Iterable[int], names: Sequence[str]) -> str:
    return _listed("column", [f"{j} ({names[j]!r})" if j < len(names) else str(j) for j in columns])


def degeneracies(
    mixture: Mixture,
    floored: NDArray[np.bool_],
    constant: NDArray[np.bool_],
    floors: NDArray[np.float64] | float,
    rows: float | None,
    names: Sequence[str] = (),
) -> list[str]:
    """Warns of constant or collinear columns, and of collapsed or empty components.

    `floored` is (components, dim). `floors` is each column's floor, or the caller's reg_covar. `rows` is
    None where components are meant to empty.
    """
    warnings = []
    floor = f"reg_covar={floors:g}" if isinstance(floors, float) else "the floor"
    empty = mixture.weights.numpy() < (EMPTY_WEIGHT / rows if rows else 0)
    if constant.any():
        spherical = mixture.covariance_type == "spherical"
        effect = "shrinks the shared variance" if spherical else f"gets {floor} as variance"
        warnings.append(
            f"constant {name_columns(np.flatnonzero(constant), names)}: such a column {effect}, and "
            "makes the log-likelihood and BIC arbitrary; drop it"
        )
    floored = floored & ~constant & ~empty[:, None]
    if floored.any() and not mixture.diagonal:
        variances = mixture.covariances.numpy().diagonal(axis1=-2, axis2=-1)
        varying = np.broadcast_to(variances > 4 * floors, floored.shape)[~empty].any(0)
        dependent = floored[~empty].all(0) & varying
        if dependent.any():
            warnings.append(
                f"lost rank in {name_columns(np.flatnonzero(dependent), names)}: a linear function of "
                f"earlier columns (collinear), so the rank is {mixture.dim - (dependent | constant).sum()} "
                f"of {mixture.dim}, and only {floor} keeps the covariances positive definite; drop them"
            )
            floored = floored & ~dependent
    if floored.any():
        warnings.append(
            f"{_listed('component', np.flatnonzero(floored.any(1)))} collapsed in "
            f"{name_columns(np.flatnonzero(floored.any(0)), names)}: the rows there are too few, repeat one "
            f"value or lie in a plane, so {floor} sets the variance and inflates the log-likelihood. Use "
            "fewer components, or treat those rows apart"
        )
    if empty.any():
        warnings.append(
            f"empty {_listed('component', np.flatnonzero(empty))}: the data have too few distinct rows or "
            "clusters to give them any weight; use fewer components"
        )
    return warnings


def _listed(noun: str, items: Iterable[object]) -> str:
    words = list(map(str, items))
    rest = f" and {len(words) - _MOST_NAMED} more" if len(words) > _MOST_NAMED else ""
    return f"{noun}{'s' * (len(words) > 1)} {', '.join(words[:_MOST_NAMED])}{rest}"
