"""Warnings about a degenerate fit: constant or collinear columns, and collapsed or empty components."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from mixwell_kernels.gaussians.parameters import Mixture

EMPTY_WEIGHT = 1e-3  # of one row
_MOST_NAMED = 10


def name_columns(columns: Iterable[int], names: Sequence[str]) -> str:
    return _listed("column", [f"{j} ({names[j]!r})" if j < len(names) else str(j) for j in columns])


def degeneracies(
    mixture: Mixture,
    floored: NDArray[np.bool_],
    constant: NDArray[np.bool_],
    floors: NDArray[np.float64] | float,
    rows: float,
    names: Sequence[str] = (),
) -> list[str]:
    """`floored` is (components, dim). `floors` is each column's floor, or the caller's reg_covar."""
    warnings = []
    floor = f"reg_covar={floors:g}" if isinstance(floors, float) else "the floor"
    empty = mixture.weights.numpy() * rows < EMPTY_WEIGHT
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
