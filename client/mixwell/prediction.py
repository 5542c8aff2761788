"""Simulated draws, and predictions at the draws of a fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mixwell.draws import Draws
from mixwell.errors import InvalidArgumentError, emit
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
