"""Runs a program's top-level blocks, each with the checks of its declarations."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from mixwell.frontends.stan import syntax as s
from mixwell.frontends.stan.constraints import Constraint
from mixwell.frontends.stan.data import declared_array
from mixwell.frontends.stan.interpreter import Interpreter
from mixwell.frontends.stan.lanes import Irregular, NotVectorizable
from mixwell.frontends.stan.limits import MAX_ELEMENTS
from mixwell.frontends.stan.machine import Machine
from mixwell.frontends.stan.memory import Store
from mixwell.frontends.stan.source import ProgramLimitError, Source
from mixwell.modeling.graph import Graph
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor


class TooLargeError(ProgramLimitError):
    """With draws as lanes, fewer at a time may fit."""


def declarations(block: s.Block) -> list[s.Declaration]:
    return [node for node in block.statements if isinstance(node, s.Declaration)]


class Runner:
    """`known` are the values of earlier blocks. With `draws`, each is the same in that many lanes."""

    def __init__(
        self,
        source: Source,
        known: Mapping[str, Tensor],
        graph: Graph | None = None,
        seed: Any = 0,
        draws: int = 0,
    ) -> None:
        self.machine = Machine(source, graph, np.random.default_rng(seed), draws)
        self._interpreter = Interpreter(self.machine)
        for name, x in known.items():
            self.set(name, x[None] if draws else x)

    def set(self, name: str, x: Tensor) -> None:
        self.machine.variables[name] = self.machine.store_of(
            x, isinstance(x, np.ndarray) and x.dtype.kind == "i"
        )

    def get(self, name: str) -> Tensor:
        variable = self.machine.variables[name]
        assert isinstance(variable, Store)
        return variable.whole()

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        machine = self.machine
        try:
            with np.errstate(all="ignore"):
                yield
        except Unsupported as error:
            raise machine.error(str(error)) from None
        except (MemoryError, NotVectorizable, Irregular):
            raise TooLargeError(
                machine.source.describe(
                    machine.at,
                    f"this passes the limit of {MAX_ELEMENTS:,} elements in a value; use smaller sizes",
                )
            ) from None
        except RecursionError:
            raise machine.source.limit(
                machine.at, "this is nested too deeply; split it, or write it as a loop"
            ) from None

    def declare(self, block: s.Block, value_of: Callable[[s.Declaration, Constraint], Tensor]) -> None:
        """For the blocks whose values come from outside."""
        for node in declarations(block):
            with self._refusing():
                self._interpreter.locate(node)
                constraint = Constraint(self._interpreter, node)
                self._interpreter.locate(node)
                self.set(node.name, value_of(node, constraint))

    def run(self, block: s.Block, checked: bool = True) -> None:
        with self._refusing():
            self._interpreter.execute(block)
            for node in declarations(block) if checked else ():
                if node.declared.bounds or node.declared.kind not in (
                    "int",
                    "real",
                    "vector",
                    "row_vector",
                    "matrix",
                ):
                    constraint = Constraint(self._interpreter, node)
                    self._interpreter.locate(node)
                    constraint.check(self.machine, self.get(node.name))


def prepared_data(source: Source, program: s.Program, data: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The data and the transformed data."""
    runner = Runner(source, {}, seed=seed)

    def checked(node: s.Declaration, constraint: Constraint) -> Any:
        array = declared_array(data, node.name, constraint.shape, node.type.base == "int")
        constraint.check(runner.machine, array)
        return array

    runner.declare(program["data"], checked)
    runner.run(program["transformed data"])
    return {
        x.name: runner.get(x.name)
        for name in ("data", "transformed data")
        for x in declarations(program[name])
    }
