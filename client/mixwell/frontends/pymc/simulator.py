"""The simulator of a PyMC target."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.traversal import ancestors

from mixwell.frontends.pymc.contexts import explaining
from mixwell.frontends.pymc.forward import Forward
from mixwell.frontends.pymc.program import Data, plain, shared_variables
from mixwell.modeling.simulation import Arrays, Fitted, Simulated, Simulator

_HSGP_MARGIN = 0.1  # of the range, on each side: the room that c=1.2, the least that PyMC advises, leaves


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

    def range_warnings(self) -> list[str]:
        """HSGP evaluates its inputs once, to place a box around them, and is wrong outside that box."""
        model, warnings = self._model, []
        for process in (x for x in model.deterministics if f"{x.name}_hsgp_coeffs" in model.named_vars):
            sources = set(ancestors([process], blockers=model.free_RVs))
            given = self._target._named_data()
            warnings += [
                f"{name!r} reaches beyond the data that the HSGP {process.name!r} was built with. PyMC fixed "
                "its centre and its boundary then, and it is wrong near and past that boundary. Build the "
                "model with inputs that span all the data sets."
                for name, x in self._target._source.variables().items()
                if x in sources and _reaches_beyond(given[name], x.get_value(borrow=True))
            ]
        return warnings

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


def _reaches_beyond(given: Any, own: Any) -> bool:
    """In any column."""
    if not np.ndim(own) or not np.size(own) or np.shape(given)[1:] != np.shape(own)[1:]:
        return False
    low, high = own.min(0), own.max(0)
    margin = _HSGP_MARGIN * (high - low)
    return bool(((given < low - margin) | (given > high + margin)).any())


def _holder(rv: Any, values: Any) -> Any:
    return pytensor.shared(np.array(values, rv.dtype), f"simulated {rv.name}", shape=plain(rv).type.shape)
