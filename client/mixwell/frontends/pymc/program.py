"""The slow part of tracing a PyMC model, which holds for any data: its density as a rewritten graph."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pymc.pytensorf import find_rng_nodes, replace_rng_nodes, reseed_rngs
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import BernoulliRV
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape as ShapeOp
from pytensor.tensor.shape import Shape_i

from mixwell.frontends.pymc.contexts import explaining, in_python, watching_reads
from mixwell.frontends.pymc.discrete import Latents, range_of, reads, without_missing, without_transforms
from mixwell.frontends.pymc.reference import Reference, compile_function
from mixwell.frontends.pymc.translate import Translator
from mixwell.modeling.discrete.summation import DiscreteLatent
from mixwell.modeling.graph import Graph
from mixwell.modeling.observations import Observations
from mixwell.modeling.positions import Array, Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, lift
from mixwell.modeling.traced import add_term
from mixwell.v1 import graph_pb2

# By the container of each shared variable, which the copies that PyMC makes of the variable share.
# A variable that is left out has its value in the model.
Data = Mapping[Any, Tensor]
_ROLES = {True: graph_pb2.TERM_ROLE_LIKELIHOOD, False: graph_pb2.TERM_ROLE_UNSPECIFIED}  # by whether observed


@dataclass(frozen=True)
class Translated:
    shapes: dict[str, Shape]  # of each parameter, constrained
    summed: list[DiscreteLatent]
    deterministics: dict[str, int]  # those that the graph reports, with their places for the reference


class Program:
    """Make it, and translate it, within `in_python`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._start = _Start(model)
        self.latents = latents = Latents.of(model)
        self.free = [model.rvs_to_values[rv] for rv in latents.sampled]
        self._inputs = self.free + [model.rvs_to_values[rv] for rv in latents.summed]
        later = set(latents.afterwards)
        # PyMC 5's sample_posterior_predictive lists the model's observed variables a second time.
        self._terms = [rv for rv in dict.fromkeys(model.basic_RVs) if rv not in later] + model.potentials
        self._reported = [rv for rv in model.free_RVs if rv not in later]
        self._reported += [x for x in model.deterministics if not later or later.isdisjoint(reads(model, x))]
        self._bodies: dict[Any, Any] = {}
        # A custom density may read a pm.Data in Python. The program then holds for those values alone.
        with watching_reads() as self.values_read:
            model = without_transforms(model, latents.summed + latents.afterwards)
            outputs = without_missing(model, latents.afterwards, model.logp(self._terms, sum=False))
            outputs += model.replace_rvs_by_values(self._reported)
            ranges = [pt.as_tensor(end) for rv in latents.summed for end in range_of(plain(rv))]
            outputs += model.replace_rvs_by_values(ranges) if ranges else []
        self._shared = shared_variables(outputs)
        self._density = self._translator().rewritten(self._inputs + self._shared, list(map(plain, outputs)))
        self.reference = Reference(self._density, len(self._terms), len(self.free))

    def start(self, data: Data) -> dict[str, Array]:
        """PyMC's initial point, unconstrained, by the names of the variables that are sampled."""
        point = dict(zip(self._model.free_RVs, self._start(data), strict=True))
        return {rv.name: point[rv] for rv in self.latents.sampled}

    def constrained_shapes(self, data: Data) -> dict[str, Shape]:
        values = zip(self._model.free_RVs, self._constrained_start(data), strict=True)
        return {rv.name: x.shape for rv, x in values}

    @functools.cached_property
    def _constrained_start(self) -> "_Start":
        with in_python():
            return _Start(self._model, unconstrained=False)

    def density_data(self, data: Data) -> list[Any]:
        return values_of(self._shared, data)

    def translate(
        self,
        graph: Graph,
        layout: dict[str, Shape],
        data: list[Tensor],
        observed: Mapping[str, Array],
        discrete: Mapping[str, Shape],
    ) -> Translated:
        """Adds the joint density to `graph`. `discrete` has the shapes of the latents to sum out."""
        translator, result = self._translator(graph), Translated({}, [], {})
        translator.has_latents = bool(discrete)
        translator.binary = {rv.name for rv in self.latents.summed if isinstance(rv.owner.op, BernoulliRV)}
        parameters = [graph.node("parameter", [], (), shape, name=name) for name, shape in layout.items()]
        latents = [graph.node("latent", [], (), shape, name=name) for name, shape in discrete.items()]
        values = dict(zip(self._density.inputs, parameters + latents + data, strict=True))
        outputs, deterministics = iter(self._density.outputs), set(self._model.deterministics)
        for variable in self._terms:
            with explaining(f"the variable {variable.name!r}"):
                term = lift(graph, translator.compute(next(outputs), values))
            role = _ROLES[variable in self._model.observed_RVs]
            if cells := _observations(variable, observed):
                cells.require_no_negative_count(graph)
            add_term(graph, variable.name, term, role, cells)
        for place, variable in enumerate(self._reported, len(self._terms)):
            terms = len(graph._message.terms)
            with explaining(f"the variable {variable.name!r}"):
                try:
                    value = lift(graph, translator.compute(next(outputs), values))
                except Unsupported:
                    if graph.symbolic or variable not in deterministics:
                        raise
                    del graph._message.terms[terms:]  # PyMC computes it after sampling
                    continue
            graph.derived(variable.name, value)
            if variable.name in layout:
                result.shapes[variable.name] = value.shape
            elif variable in deterministics:
                result.deterministics[variable.name] = place
        for name, latent in zip(discrete, latents, strict=True):
            with explaining(f"the variable {name!r}"):
                low, high = (translator.compute(next(outputs), values) for _ in range(2))
            result.summed.append(DiscreteLatent(name, latent, low, high))
        return result

    def discrete_shapes(self, data: Data) -> dict[str, Shape]:
        """Of the latents that are summed out."""
        point = dict(zip(self._model.free_RVs, self._start(data), strict=True))
        return {rv.name: point[rv].shape for rv in self.latents.summed}

    def require_fixed_layout(self, graph: Graph, layout: dict[str, Shape], data: Data) -> None:
        """Refuses a model in which the values of `data`, and not just their shapes, size a parameter."""
        shared, shapes = self._shapes
        parameters = [graph.node("parameter", [], (), shape, name=name) for name, shape in layout.items()]
        values = dict(zip(shapes.inputs, parameters + values_of(shared, data), strict=True))
        translator = self._translator(graph)
        if not known(*(translator.compute(output, values) for output in shapes.outputs)):
            raise Unsupported("the size of a variable depends on the values of the data")

    @functools.cached_property
    def _shapes(self) -> tuple[list[Any], Any]:
        """Shapes are simplified first, so that those of random variables refer to their own arguments."""
        model, translator = self._model, self._translator()
        outputs = [plain(rv).shape for rv in model.free_RVs]
        shared = shared_variables(outputs)
        simplified = translator.rewritten(shared, outputs)
        return shared, translator.rewritten(self.free + simplified.inputs, simplified.outputs)

    def observed(self, data: Data) -> dict[str, Array]:
        """The observations that depend on shared variables."""
        names, shared, graph = self._observations
        values = dict(zip(graph.inputs, values_of(shared, data), strict=True))
        if not all(x in values for x in graph.outputs):
            with in_python():
                values |= {x: self._translator().compute(x, values) for x in graph.outputs}
        return {name: values[x] for name, x in zip(names, graph.outputs, strict=True)}

    @functools.cached_property
    def _observations(self) -> tuple[list[str], list[Any], Any]:
        values = {rv.name: plain(self._model.rvs_to_values[rv]) for rv in self._model.observed_RVs}
        values = {name: x for name, x in values.items() if _is_of_data(x)}
        shared = shared_variables(list(values.values()))
        with in_python():
            return list(values), shared, self._translator().rewritten(shared, list(values.values()))

    def _translator(self, graph: Graph | None = None) -> Translator:
        return Translator(graph or Graph(), self._model.check_bounds, self._bodies)


class _Start:
    """`model.initial_point(random_seed=0)`, as a function of the data."""

    def __init__(self, model: Any, unconstrained: bool = True) -> None:
        outputs = make_initial_point_expression(
            free_rvs=model.free_RVs,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=model.rvs_to_initial_values,
            return_transformed=unconstrained,
        )
        outputs = replace_rng_nodes([plain(x) for x in outputs])
        self._generators = find_rng_nodes(outputs)
        self._shared = [x for x in shared_variables(outputs) if not isinstance(x.type, RandomType)]
        self._read = _values_read(outputs)
        self._function = function_of_data([], self._shared, outputs)
        self._last: tuple[Any, list[Array]] | None = None

    def __call__(self, data: Data) -> list[Array]:
        values = values_of(self._shared, data)
        key = [_key(x, variable in self._read) for variable, x in zip(self._shared, values, strict=True)]
        if (last := self._last) is None or last[0] != key:
            with in_python():
                reseed_rngs(self._generators, 0)
                self._last = last = key, [np.array(x) for x in self._function(*values)]
        return last[1]


def _key(value: Any, is_read: bool) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return object()
    return value.shape, value.tobytes() if is_read else b""


def _values_read(outputs: list[Any]) -> set[Any]:
    """The variables of which the outputs read more than the shape."""
    shapes = [x for x in ancestors(outputs) if x.owner and isinstance(x.owner.op, ShapeOp | Shape_i)]
    of_data = [x for x in shapes if x.owner.inputs[0].owner is None]
    return set(ancestors(outputs, blockers=of_data))


def function_of_data(inputs: list[Any], shared: list[Any], outputs: list[Any]) -> Callable[..., Any]:
    """Takes `inputs`, then a value for each of `shared`. The model's own values are not read."""
    stand_ins = [x.type() for x in shared]
    return compile_function([*inputs, *stand_ins], outputs, givens=list(zip(shared, stand_ins, strict=True)))


def shared_variables(outputs: list[Any]) -> list[Any]:
    return [x for x in ancestors(outputs) if isinstance(x, SharedVariable)]


def values_of(shared: list[Any], data: Data) -> list[Any]:
    return [data[x.container] if x.container in data else x.get_value() for x in shared]


def plain(x: Any) -> Any:
    """A tensor with named axes as one without."""
    return x.values if hasattr(x.type, "dims") else x


def _is_of_data(value: Any) -> bool:
    shared = shared_variables([value])
    return bool(shared) and not any(isinstance(x.type, RandomType) for x in shared)


def _observations(variable: Any, observed: Mapping[str, Array]) -> Observations | None:
    if variable.name not in observed:
        return None
    distribution = type(variable.owner.op).__name__.removesuffix("RV").replace("WeibullBeta", "Weibull")
    return Observations(variable.name, observed[variable.name], distribution)
