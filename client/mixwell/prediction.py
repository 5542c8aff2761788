"""Simulated draws, and predictions at the draws of a fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mixwell.draws import Draws
from mixwell.errors import InvalidArgumentError, emit
from mixwell.modeling.positions import Shape
from mixwell.modeling.simulation import NEW_GROUPS, Simulated


class Simulation(Draws):
    """Simulated values by name, each (chain, draw, ...). `observed` names the observed variables."""

    def __init__(self, simulated: Simulated, chains: int, seed: int) -> None:
        values = simulated.latent | simulated.derived | simulated.observed
        super().__init__(
            {name: x.reshape(chains, len(x) // chains, *x.shape[1:]) for name, x in values.items()}, {}
        )
        self.observed, self.seed = list(simulated.observed), seed
        notes = [f"The simulation ignores {part}." for part in simulated.ignored] + simulated.warnings
        notes += [
            f"{bad:,} of {x.size:,} values of {name!r} are not finite. Look for missing data, or for a prior "
            "so wide that it overflows."
            for name, x in values.items()
            if (bad := x.size - np.count_nonzero(np.isfinite(x)))
        ]
        self.warnings = emit(notes)

    def __repr__(self) -> str:
        return f"<Simulation of {', '.join(self.shapes)}: {len(self.warnings)} warnings>"


def require_same_coords(fitted: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    """Draws go by position, so other labels in as many places would be given the wrong groups' draws."""
    for dim in fitted.keys() & new.keys():
        if len(fitted[dim]) != len(new[dim]):
            continue  # the check of the shapes names the variable
        for before, now in zip(fitted[dim], new[dim], strict=True):
            if before != now and str(before) != str(now):
                raise InvalidArgumentError(
                    f"target has the label {now} along the dim {dim!r} where the fit had {before}. "
                    f"{NEW_GROUPS}"
                )


def new_data_warnings(
    fitted: Mapping[str, Any], new: Mapping[str, Any], parameters: Mapping[str, Shape]
) -> list[str]:
    """For new data that have the fitted shapes, and so pass every check, but may not go with the draws."""
    warnings = []
    changed: dict[int, str] = {}  # by length, an array that has other values
    for name in (name for name in new if name in fitted and new[name] is not fitted[name]):
        before, now = (list(getattr(x[name], "columns", ())) for x in (fitted, new))
        if len(before) == len(now) and before != now and any(isinstance(x, str) for x in before):
            warnings.append(
                f"{name!r} has the columns {now}, and the fit had {before}. A model that takes it as a "
                "matrix pairs them by position, so give them in the fitted order."
            )
        if rows := _changed_rows(fitted[name], new[name]):
            changed.setdefault(rows, name)
    for parameter, shape in parameters.items():
        if rows := next((length for length in shape if length in changed), 0):
            warnings.append(
                f"{changed[rows]!r} has other values than the fit had, but predict kept the draws of "
                f"{parameter!r}, which also has {rows:,} entries. If those belong to the fitted rows, or "
                f"their prior reads {changed[rows]!r}, the predictions do not hold for new rows: fit again "
                "with the new rows declared, and no observations for them."
            )
    return warnings


def _changed_rows(before: Any, now: Any) -> int:
    """The length of two arrays of one shape that hold different numbers, and otherwise 0."""
    try:
        before, now = np.asarray(before, np.float64), np.asarray(now, np.float64)
    except (TypeError, ValueError, RuntimeError):  # any object may be a model's argument
        return 0
    comparable = before.shape == now.shape and before.ndim and len(before) > 1
    return len(before) if comparable and not np.array_equal(before, now, equal_nan=True) else 0
