"""A PyMC model as a target."""

import copy
import functools
from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pymc
import pytensor.tensor as pt
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.export import Labels
from mixwell.frontends.pymc.contexts import explaining, in_python
from mixwell.frontends.pymc.forward import Forward
from mixwell.frontends.pymc.program import Data, Program, function_of_data, plain, shared_variables, values_of
from mixwell.frontends.pymc.simulator import PyMCSimulator
from mixwell.modeling.afterwards import Afterwards
from mixwell.modeling.discrete.summation import sum_out
from mixwell.modeling.graph import Graph, symbolic_graph
from mixwell.modeling.new_data import checked_copies
from mixwell.modeling.pickling import Portable, unwrapped
from mixwell.modeling.positions import Array, join
from mixwell.modeling.pruning import pruned
from mixwell.modeling.symbolic import Inputs, SymbolicTrace
from mixwell.modeling.traced import Trace, TracedModel
from mixwell.wire.arguments import as_array


class _Source:
    """The user's model, and what all the targets that come from it by `with_data` share."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._program: Program | None = None
        self._labels: Labels | None = None
        self._structure: list[Any] = []
        self._forwards: dict[Hashable, Forward] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"model": Portable("the PyMC model", self.model)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Source.__init__(self, unwrapped(state)["model"])

    def variables(self) -> dict[str, Any]:
        """Each pm.Data, by name."""
        return {x.name: x for x in self.model.data_vars if isinstance(x, SharedVariable)}

    def program(self, for_trace: bool = False) -> Program:
        """Made again if the model has changed in more than its data."""
        model, program = self.model, self._program
        structure = [*model.named_vars.values(), *model.rvs_to_initial_values.values(), model.check_bounds]
        stale = program and for_trace and (program.values_read or program.reference.constants_have_changed())
        if self._program is None or stale or list(map(id, structure)) != list(map(id, self._structure)):
            _refuse_unsupported(model)
            with in_python(), explaining("the model"):
                self._program, self._structure, self._labels = Program(model), structure, None
            self._forwards = {}
        return self._program

    def forward(self, available: frozenset[str] | None, later: tuple[str, ...] = ()) -> Forward:
        """The model run forward, from the prior or from the draws of these free variables. See `Forward`."""
        self.program(for_trace=True)
        if (available, later) not in self._forwards:
            with in_python(), explaining("the model"):
                self._forwards[available, later] = Forward(self.model, available, later)
        return self._forwards[available, later]

    def labels(self, fresh: bool) -> Labels:
        """With the model's own data."""
        if fresh or self._labels is None:
            with in_python(), explaining("the model"):
                self._labels = _labels(self.model)
        return self._labels


class PyMCModel(TracedModel):
    """Made by `mixwell.from_pymc`."""

    def __init__(self, model: Any) -> None:
        model = pymc.Model.get_context(error_if_none=False) if model is None else model
        if not isinstance(model, pymc.Model):
            raise InvalidArgumentError(
                f"model is a {type(model).__name__}; pass a pymc.Model, or call this in its `with` block"
            )
        self._source = _Source(model)
        # After `with_data`, the value of each pm.Data, and the coords of that time. Until then, the model's.
        self._given: dict[str, Any] = {}
        self._coords: dict[str, Any] | None = None
        super().__init__()

    @property
    def _model(self) -> Any:
        return self._source.model

    def with_data(self, /, **data: Any) -> "PyMCModel":
        variables = self._source.variables()
        other = self._untraced_copy()
        # pm.set_data replaces an array and never writes to it, so these need no copy.
        current = {name: x.get_value(borrow=True) for name, x in variables.items()}
        other._given = current | self._given | checked_copies(data, variables, "the model's pm.Data")
        other._coords = dict(self._model.coords) if self._coords is None else self._coords
        return other

    def _named_data(self) -> dict[str, Any]:
        return self._arrays()

    def _simulator(self) -> PyMCSimulator:
        return PyMCSimulator(self)

    def _coords_of(self, variables: Iterable[str]) -> dict[str, Any]:
        coords = self._model.coords if self._coords is None else self._coords
        dims = {dim for name in variables for dim in self._model.named_vars_to_dims.get(name, ())}
        return _coords({dim: labels for dim, labels in coords.items() if dim in dims})

    def _arrays(self) -> dict[str, Any]:
        """The value of each pm.Data, in its dtype."""
        return {
            name: _converted(self._given[name], x) if name in self._given else x.get_value(borrow=True)
            for name, x in self._source.variables().items()
        }

    def _data(self, arrays: Inputs | None = None, unread: Collection[str] = ()) -> dict[Any, Any]:
        """Each pm.Data, and the length of each dim that one has. Empty if they are the model's own.

        A pm.Data among `unread` need not agree with the others on a length.
        """
        if arrays is None and not self._given:
            return {}
        arrays = self._arrays() if arrays is None else arrays
        given = [(variable, arrays[name]) for name, variable in self._source.variables().items()]
        lengths: dict[str, int] = {}
        for name in arrays.keys() & unread:
            lengths |= _dim_lengths(self._model, {name: arrays[name]})
        lengths |= _dim_lengths(self._model, {name: x for name, x in arrays.items() if name not in unread})
        given += [(self._model.dim_lengths[dim], n) for dim, n in lengths.items()]
        return {
            variable.container: np.array(x, variable.dtype) if isinstance(x, int) else x
            for variable, x in given
            if isinstance(variable, SharedVariable)
        }

    def _state(self) -> Iterable[Any]:
        model, data = self._model, self._data()
        shared = shared_variables([*model.named_vars.values(), *model.rvs_to_values.values()])
        arrays = [data.get(x.container, x.get_value(borrow=True)) for x in shared if hasattr(x.type, "dtype")]
        return [list(model.named_vars), model.coords, *model.rvs_to_initial_values.values(), *arrays]

    def _program_for(self, data: Data) -> Program:
        program, variables = self._source.program(for_trace=True), self._source.variables()
        for name in program.values_read:
            given = data.get(variables[name].container) if name in variables else None
            if given is not None and not _is_equal(given, variables[name].get_value(borrow=True)):
                raise ModelError(
                    f"a density of the model reads the pm.Data {name!r} with get_value or eval, where "
                    "with_data cannot replace it; pass it to the distribution as a parameter, or use "
                    "pm.set_data"
                )
        return program

    def _make_trace(self) -> Trace:
        program = self._program_for(data := self._data())
        labels = self._current_labels(fresh=True)
        with in_python(), explaining("the model"):
            start = program.start(data)
            layout = {name: x.shape for name, x in start.items()}
            arrays = [x.copy() if isinstance(x, np.ndarray) else x for x in program.density_data(data)]
            discrete = program.discrete_shapes(data)
            translated = program.translate(graph := Graph(), layout, arrays, labels.observed, discrete)
            if discrete:
                sum_out(graph, translated.summed, layout)
        labels.check(translated.shapes | discrete)
        reported = {x.name for x in graph._message.variables}
        later = tuple(
            x.name for x in self._model.free_RVs + self._model.deterministics if x.name not in reported
        )
        checked = {name: place for name, place in translated.deterministics.items() if name in reported}
        return Trace(
            pruned(graph, layout) if discrete or later else graph,
            layout,
            translated.shapes,
            labels,
            functools.partial(program.reference, layout, arrays, checked),
            single_precision=any(x.dtype != "float64" for x in program.free),
            start=_as_position(start),
            probe_can_wait=not program.reference.needs_user_code(),
            summed=list(discrete),
            afterwards=self._made_afterwards(frozenset(discrete), later, data),
        )

    def _made_afterwards(self, summed: frozenset[str], later: tuple[str, ...], data: Data) -> Afterwards:
        if not later:
            return Afterwards(summed)
        forward = self._source.forward(None, later)
        arrays = zip(forward.shared, values_of(forward.shared, data), strict=True)
        copies = {
            variable.container: copy.copy(x) for variable, x in arrays
        }  # for draws that are added later
        return Afterwards(
            summed, later, forward.parameters, functools.partial(forward.after_sampling, copies)
        )

    def _labels(self) -> Labels:
        return self._trace.labels if self._digest else self._current_labels(fresh=False)

    def _current_labels(self, fresh: bool) -> Labels:
        program, labels = self._source.program(), self._source.labels(fresh or not self._given)
        if not self._given:
            return labels
        arrays = self._arrays()
        with explaining("the model"):
            observed = labels.observed | program.observed(self._data(arrays))
        lengths = _dim_lengths(self._model, arrays)
        named = {dim: x for dim, x in (self._coords or {}).items() if x is not None}
        coords = _coords({dim: x for dim, x in named.items() if lengths.get(dim, len(x)) == len(x)})
        constant = {name: arrays.get(name, x) for name, x in labels.constant.items()}
        observed, constant = (
            {name: np.array(x) for name, x in each.items()} for each in (observed, constant)
        )
        return replace(labels, coords=coords, observed=observed, constant=constant)

    def _origin(self) -> Hashable:
        return id(self._model)

    def _inputs(self) -> Inputs:
        """A lone whole number may be a size."""
        arrays = self._arrays()
        return {name: int(x) if _is_size(x) else x for name, x in arrays.items()}

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        graph, placeholders = symbolic_graph(), self._data(inputs)
        data = dict(placeholders)
        for name, variable in self._source.variables().items():
            if isinstance(inputs[name], np.ndarray):
                data[variable.container] = graph.data(name, inputs[name])
        program = self._program_for(data)
        if program.latents.summed or program.latents.afterwards:
            raise ModelError("the sum over discrete latents follows the values of the data")
        with in_python(), explaining("the model"):
            layout = {name: x.shape for name, x in program.start(placeholders).items()}
            program.require_fixed_layout(graph, layout, data)
            program.translate(graph, layout, program.density_data(data), {}, {})
        return SymbolicTrace(graph._message, graph._data)

    def _start(self) -> Array:
        with explaining("the model"):
            return _as_position(self._source.program().start(self._data()))

    def _free_values(self, values: dict[str, Array]) -> dict[str, Array]:
        model, data = self._model, self._data()
        with in_python(), explaining("init"):
            start = self._source.program().start(data)
            inputs, outputs = _unconstraining(model, values, start)
            shared = [x for x in shared_variables(outputs) if not isinstance(x.type, RandomType)]
            function, arrays = function_of_data(inputs, shared, outputs), values_of(shared, data)
            chains = [function(*point, *arrays) for point in zip(*values.values(), strict=True)]
        return dict(zip(start, map(np.stack, zip(*chains, strict=True)), strict=True))


def _unconstraining(model: Any, given: Iterable[str], start: dict[str, Array]) -> tuple[list[Any], list[Any]]:
    """From the constrained values that are given, to the unconstrained value of every sampled variable."""
    inputs, outputs = [], []
    constrained: dict[Any, Any] = {}
    for rv in (rv for rv in model.free_RVs if rv.name in start):
        transform = model.rvs_to_transforms[rv]
        if rv.name in given:
            inputs.append(value := rv.type())
            free = plain(value)
            if transform is not None:
                unconstrained = transform.forward(value, *rv.owner.inputs)
                again = plain(transform.backward(unconstrained, *rv.owner.inputs))
                free = pt.switch(pt.allclose(again, free, atol=1e-5), plain(unconstrained), np.nan)
        else:
            value = model.rvs_to_values[rv].type.make_constant(start[rv.name])
            free = plain(value)
            if transform is not None:  # a later variable's bounds may depend on this one
                backward = transform.backward(value, *rv.owner.inputs)
                (value,) = replace_rvs_by_values([backward], rvs_to_values=constrained)
        constrained[rv] = value
        outputs.append(free)
    return inputs, replace_rvs_by_values(outputs, rvs_to_values=constrained)


def _as_position(start: dict[str, Array]) -> Array:
    position = join(start.values())
    return np.where(np.isfinite(position), position, 0.0)


def _is_equal(given: Any, value: Any) -> bool:
    return isinstance(given, np.ndarray) and np.array_equal(given, value, equal_nan=True)


def _is_size(x: Any) -> bool:
    return isinstance(x, np.ndarray) and not x.ndim and x.dtype.kind in "iu"


def _converted(value: Any, variable: Any) -> Any:
    if hasattr(value, "tocoo"):
        return value
    name, array = variable.name, as_array(variable.name, value)
    fixed = variable.type.shape
    if array.ndim != len(fixed) or any(n not in (None, m) for n, m in zip(fixed, array.shape, strict=True)):
        raise InvalidArgumentError(
            f"{name} has shape {array.shape}, but the model's pm.Data has shape "
            f"{variable.get_value(borrow=True).shape}; give it the same axes"
        )
    if np.dtype(variable.dtype).kind == "f" or array.dtype == variable.dtype:
        return array.astype(variable.dtype, copy=False)
    with np.errstate(invalid="ignore"):
        converted = array.astype(variable.dtype)
    if (changed := converted != array).any():
        cell = np.argwhere(changed)[0].tolist()
        raise InvalidArgumentError(
            f"{name}{cell or ''} is {array[tuple(cell)]:g}, which the model's pm.Data of dtype "
            f"{variable.dtype} cannot hold; correct it, or make that pm.Data from floats"
        )
    return converted


def _dim_lengths(model: Any, arrays: Inputs) -> dict[str, int]:
    """Of each dim that a pm.Data has."""
    found: dict[str, tuple[str, int]] = {}
    for name, array in arrays.items():
        for dim, length in zip(model.named_vars_to_dims.get(name, ()), np.shape(array), strict=False):
            other, expected = found.setdefault(dim, (name, length)) if dim else (name, length)
            if length != expected:
                raise InvalidArgumentError(
                    f"{name} has {length} entries along the dim {dim!r}, and {other} has {expected}; give "
                    "with_data every pm.Data that has this dim, all of one length"
                )
    return {dim: length for dim, (_, length) in found.items()}


def _refuse_unsupported(model: Any) -> None:
    if not model.free_RVs:
        raise ModelError("the model has no free variable, so there is nothing to sample; add a prior")
    for variable in model.basic_RVs + model.potentials:
        sources = ancestors([variable, model.rvs_to_values.get(variable, variable)])
        if any(x.owner and type(x.owner.op).__name__ in ("MinibatchOp", "MinibatchIndexRV") for x in sources):
            raise ModelError(
                f"the variable {variable.name!r} subsamples its data with pm.Minibatch, and Mixwell needs "
                "the exact density; pass all the data, and remove total_size"
            )
        if variable.owner and "Simulator" in type(variable.owner.op).__name__:
            raise ModelError(
                f"the variable {variable.name!r} is a Simulator, which has no density; give it a likelihood"
            )


def _labels(model: Any) -> Labels:
    _, dims = coords_and_dims_for_inferencedata(model)
    observed, constant = (
        {name: np.array(x) for name, x in find(model).items() if not hasattr(x, "tocoo")}
        for find in (find_observations, find_constants)
    )
    coords = _coords(model.coords)
    return Labels({name: tuple(names) for name, names in dims.items()}, coords, observed, constant)


def _coords(coords: dict[str, Any]) -> dict[str, Any]:
    """NumPy would make a table of labels that are tuples, and turn their numbers into text."""
    arrays = {}
    for dim, labels in coords.items():
        if isinstance(labels, tuple):
            nested = any(isinstance(label, tuple) for label in labels)
            arrays[dim] = np.fromiter(labels, object, len(labels)) if nested else np.array(labels)
        elif labels is not None:
            arrays[dim] = labels
    return arrays
