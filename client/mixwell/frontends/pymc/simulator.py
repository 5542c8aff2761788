"""The simulator of a PyMC target."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor

from mixwell.frontends.pymc.contexts import explaining
from mixwell.frontends.pymc.forward import Forward
from mixwell.frontends.pymc.program import Data, plain, shared_variables
from mixwell.modeling.simulation import Arrays, Fitted, Simulated, Simulator


class PyMCSimulator(Simulator):
    def __init__(self, target: Any) -> None:
        """`target` is a `PyMCModel`."""
        self._target, self._model = target, target._model

    def prior(self, count: int, seed: int) -> Simulated:
        forward = self._target._source.forward(None)
        return forward({}, self._data(forward), count, seed)

    def predict(self, fitted: Fitted, seed: int) -> Simulated:
        source = self._target._source
        forward = source.forward(frozenset(rv.name for rv in self._model.free_RVs if rv.name in fitted.draws))
        data = self._data(forward)
        with explaining("the model"):
            shapes = source.program().constrained_shapes(data)
        parameters = fitted.parameters({name: shapes[name] for name in forward.parameters})
        return forward(parameters, data, fitted.count, seed)

    def _data(self, forward: Forward) -> Data:
        """Observations that the simulation does not read may keep the length that they had."""
        model = self._model
        observations = shared_variables([model.rvs_to_values[rv] for rv in model.observed_RVs])
        read = {x.container for x in forward.shared}
        data = self._target._data(unread=[x.name for x in observations if x.container not in read])
        self._target._program_for(data)  # refuses data that the model reads in Python
        return data

    def parameter_coords(self) -> Mapping[str, Any]:
        return self._target._coords_of([rv.name for rv in self._model.free_RVs])

    def with_observations(self, sets: list[Arrays]) -> list[Any]:
        """They share a shallow copy of the model, in which each observed variable has its own pm.Data."""
        model = object.__new__(type(self._model))
        vars(model).update(vars(self._model))
        holders = {rv: _holder(rv, sets[0][rv.name]) for rv in model.observed_RVs}
        model.rvs_to_values = {**model.rvs_to_values, **holders}
        model.values_to_rvs = {value: rv for rv, value in model.rvs_to_values.items()}
        model.data_vars = [*model.data_vars, *holders.values()]
        model.named_vars = {**model.named_vars, **{x.name: x for x in holders.values()}}
        observing = self._target._untraced_copy()
        observing._source = type(self._target._source)(model)
        return [observing.with_data(**{x.name: each[rv.name] for rv, x in holders.items()}) for each in sets]


def _holder(rv: Any, values: Any) -> Any:
    return pytensor.shared(np.array(values, rv.dtype), f"simulated {rv.name}", shape=plain(rv).type.shape)
