"""A Stan program with its data, as a target."""

import functools
import os
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mixwell.errors import InvalidArgumentError
from mixwell.export import Labels
from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.blocks import Runner, declarations, prepared_data
from mixwell.frontends.stan.checker import check
from mixwell.frontends.stan.constraints import Constraint
from mixwell.frontends.stan.data import read_data
from mixwell.frontends.stan.density import Translation, translate
from mixwell.frontends.stan.generated import Generator, StanSimulator
from mixwell.frontends.stan.parser import parse
from mixwell.frontends.stan.slicing import CHECKS, Slicer
from mixwell.frontends.stan.source import Source
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS, Afterwards, Warned
from mixwell.modeling.new_data import checked_copies
from mixwell.modeling.positions import Array, Shape, from_init
from mixwell.modeling.simulation import Arrays, Simulator
from mixwell.modeling.symbolic import Inputs, SymbolicTarget, SymbolicTrace
from mixwell.progress import waiting
from mixwell.v1 import graph_pb2, target_pb2
from mixwell.wire.arguments import Seed, as_seed
from mixwell.wire.transport import Sender


def _checked(source: Source) -> s.Program:
    try:
        return check(parse(source), source)
    except RecursionError:
        raise source.limit(0, "the program is nested too deeply; split its longest statements") from None


class StanModel(SymbolicTarget):
    """Made by `mixwell.from_stan`. One that `with_data` made is translated when it is first used."""

    def __init__(
        self, source: Source, data: Mapping[str, Any], seed: int, program: s.Program | None = None
    ) -> None:
        self._source, self._data, self._seed = source, data, seed
        self._program = program or _checked(source)

    @classmethod
    def load(cls, program: Any, data: Any, include_paths: Any, seed: Seed) -> "StanModel":
        """Without data, a program that needs some waits for `with_data`."""
        if not isinstance(program, str | os.PathLike):
            raise InvalidArgumentError(
                f"program is a {type(program).__name__}; pass the path of a Stan file, or its text"
            )
        try:
            folders = [
                Path(x)
                for x in ([include_paths] if isinstance(include_paths, str | os.PathLike) else include_paths)
            ]
        except TypeError:
            raise InvalidArgumentError("include_paths must be a list of folders") from None
        with waiting("Translating"):
            model = cls(Source(program, folders), {}, as_seed(seed))
            if data is not None or not model.data_names:
                return model.with_data_from({} if data is None else data).translated()
        return model

    def translated(self) -> "StanModel":
        """Itself, after any refusal of its data or its program."""
        _ = self._translation
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._source, self._data, self._seed)

    @property
    def data_names(self) -> list[str]:
        return list(dict.fromkeys(x.name.partition(".")[0] for x in declarations(self._program["data"])))

    @property
    def layout(self) -> dict[str, Shape]:
        """A position holds these arrays in order, each row-major. That is Stan's own order of coordinates."""
        return dict(self._translation.layout)

    def with_data(self, /, **data: Any) -> "StanModel":
        copies = checked_copies(data, self.data_names, "the program's data")
        return type(self)(self._source, {**self._data, **copies}, self._seed, self._program)

    def with_data_from(self, data: Any) -> "StanModel":
        """From a dict or a JSON file. As in Stan, names that the program does not declare are ignored."""
        return self.with_data(**{name: x for name, x in read_data(data).items() if name in self.data_names})

    def _named_data(self) -> dict[str, Any]:
        return dict(self._data)

    @functools.cached_property
    def _prepared(self) -> dict[str, Any]:
        return prepared_data(self._source, self._program, self._data, self._seed)

    @functools.cached_property
    def _translation(self) -> Translation:
        return translate(self._source, self._program, self._prepared)

    def _target_message(self, send: Sender) -> target_pb2.Target:
        return self._translation.graph._target_message(send)

    def _labels(self) -> Labels:
        return Labels(observed={name: self._prepared[name] for name in self._translation.observed})

    def _parameter_shapes(self) -> dict[str, Shape]:
        return {x.name: self._translation.shapes[x.name] for x in declarations(self._program["parameters"])}

    def _unconstrain(self, values: Mapping[str, Any]) -> Array:
        def unconstrain(given: dict[str, Array]) -> dict[str, Array]:
            chains, free = len(next(iter(given.values()))), {}
            runner = Runner(self._source, self._prepared, draws=chains)

            def value_of(node: s.Declaration, constraint: Constraint) -> Array:
                if node.name in given:
                    free[node.name] = constraint.unconstrain(given[node.name])
                    return given[node.name]
                free[node.name] = np.full(
                    (chains, *constraint.free_shape), float(node.declared.kind == "unit_vector")
                )
                return constraint.constrain(runner.machine, free[node.name])[0]

            runner.declare(self._program["parameters"], value_of)
            return free

        shapes = {name: shape for name, shape in self._parameter_shapes().items() if 0 not in shape}
        return from_init(values, shapes, unconstrain)

    def _afterwards(self) -> Afterwards:
        names, shapes = self._translation.left_to_client, self._translation.shapes
        if not names:
            return NOTHING_AFTERWARDS
        slicer = Slicer(self._program["generated quantities"])
        block, needed = slicer.block_for([*names, CHECKS]), slicer.needs([*names, CHECKS])
        own = {x.name for x in declarations(block)}
        needs = {name: shape for name, shape in shapes.items() if name in needed and name not in own}
        empty = {name: np.zeros(shape) for name, shape in needs.items() if 0 in shape}
        generator = Generator(self._source, self._prepared | empty, [block], names)

        def simulate(draws: Arrays, count: int, seed: int) -> Arrays:
            return Warned(*generator.run(draws, count, seed))

        return Afterwards(names=names, needs=[name for name in needs if name not in empty], simulate=simulate)

    def _simulator(self) -> Simulator:
        return StanSimulator(self._source, self._program, self._prepared, self._parameter_shapes())

    # In a batch, each data set is translated. Those whose graphs differ only in their arrays run together.

    @functools.cached_property
    def _shared_form(self) -> SymbolicTrace:
        graph, message = self._translation.graph, graph_pb2.Graph()
        arrays: dict[str, Array] = {}
        message.CopyFrom(graph._message)
        for node in message.nodes:
            if node.op == "data":
                name = f"#array{len(arrays)}"
                arrays[name] = graph._data[node.name]
                node.name = name
        return SymbolicTrace(message, arrays)

    def _origin(self) -> Hashable:
        return self._shared_form.message.SerializeToString(deterministic=True)

    def _inputs(self) -> Inputs:
        return self._shared_form.arrays

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        if any(x.shape != self._inputs()[name].shape for name, x in inputs.items()):
            raise InvalidArgumentError("a Stan program's graph is for the sizes of its own data")
        return SymbolicTrace(self._shared_form.message, inputs)

    def __repr__(self) -> str:
        return f"<Stan program of {', '.join(x.name for x in declarations(self._program['parameters']))}>"
