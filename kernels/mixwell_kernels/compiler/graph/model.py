"""A model: a graph with named parameters, terms and variables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.graph.nodes import Graph, Node, Shape, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.errors import InputError

# A "requirement" adds nothing, but the density is zero unless all its elements are true.
Role = Literal["prior", "likelihood", "jacobian", "requirement"]


@dataclass(frozen=True)
class Term:
    name: str
    node: Node
    role: Role = "prior"


@dataclass(eq=False)
class Model:
    graph: Graph
    parameters: dict[str, Node]  # unconstrained, in the order of a position's coordinates
    terms: list[Term]  # the log density is the sum of all their elements
    variables: dict[str, Node]  # what a draw reports
    data: dict[str, Node] = field(default_factory=dict)
    host: Interpreter = field(default_factory=lambda: Interpreter(torch.device("cpu")))  # keeps folded data
    as_written: "Model | None" = None  # the client's own terms, if rewrites/tails.py has changed them
    tuned: tuple[Node, ...] = ()
    set_indices: list[tuple[Node, int]] = field(
        default_factory=list
    )  # to check in each set, with their limits
    # For a density in which discrete latents are summed out:
    drawn: frozenset[str] = frozenset()  # the variables that depend on a draw of them
    log_conditional: Node | None = None  # of that draw, given the position
    pointwise: dict[str, Node] = field(default_factory=dict)  # log-likelihoods that are not among the terms
    _interpreters: dict[torch.device, Interpreter] = field(default_factory=dict)

    def interpreter(self, device: torch.device) -> Interpreter:
        return (
            self.host if device.type == "cpu" else self._interpreters.setdefault(device, Interpreter(device))
        )

    def add_tuned(self, shape: Shape, initial: float) -> Node:
        """Numbers that `Density.tune` can change between launches. To the interpreter they stay `initial`."""
        node = self.graph.node(Op.TUNED, (), (sum(x.size for x in self.tuned), initial), shape)
        self.tuned += (node,)
        return node

    def initial_tuned(self) -> torch.Tensor:
        return torch.from_numpy(
            np.repeat([x.attributes[1] for x in self.tuned], [x.size for x in self.tuned])
        )

    def log_density(self) -> Node:
        return self._total([term.node for term in self.terms if term.role != "requirement"])

    def likelihoods(self) -> dict[str, Node]:
        """The pointwise log-likelihoods."""
        return {term.name: term.node for term in self.terms if term.role == "likelihood"} | self.pointwise

    def log_jacobian(self) -> Node:
        return self._total([term.node for term in self.terms if term.role == "jacobian"])

    def violations(self, conditions: list[Node] | None = None) -> Node:
        """How many conditions fail; by default, of the required ones."""
        if conditions is None:
            conditions = [term.node for term in self.terms if term.role == "requirement"]
        return self._total([condition.apply(Op.LOGICAL_NOT) for condition in conditions])

    def _total(self, nodes: list[Node]) -> Node:
        return sum((node.total() for node in nodes), self.graph.constant(0.0))

    def chosen_variables(self, names: Sequence[str]) -> list[str]:
        """The names given, once each, or all."""
        for name in names:
            if name not in self.variables:
                raise InputError(
                    f"variables has {name!r}, which the model lacks; choose from {list(self.variables)}"
                )
        return list(dict.fromkeys(names or self.variables))

    def parameter_at(self, coordinate: int) -> tuple[str, Node]:
        return next((name, x) for name, x in self.parameters.items() if coordinate < x.offset + x.size)

    def coordinate_name(self, coordinate: int) -> str:
        name, node = self.parameter_at(coordinate)
        return element_name(name, node.shape, coordinate - node.offset)

    def ignored_parameters(self) -> list[str]:
        """Those that appear in nothing but their own Jacobian."""
        used = set(ancestors(term.node for term in self.terms if term.role != "jacobian"))
        return [name for name, node in self.parameters.items() if node not in used and node.size]

    def failed_requirement(self, positions: torch.Tensor) -> str | None:
        """The first requirement that fails at any of these points."""
        terms = [term for term in self.terms if term.role == "requirement"]
        values = self.host.evaluate([term.node for term in terms], positions)
        failed = (term for term, value in zip(terms, values, strict=True) if not value.all())
        return next((_located(term.name, term.node) for term in failed), None)

    def refused_data(self) -> str | None:
        """The first requirement that fails whatever the parameters are."""
        for term in self.terms:
            if term.role == "requirement" and not term.node.varies and not self.host.fold(term.node).all():
                return f"{_located(term.name, term.node)} fails{self._nan_in_data(term.node)}"
        return None

    def explain(self, position: torch.Tensor) -> str:
        """Why the density or its gradient is not finite at a point."""
        if refused := self.refused_data():
            return refused
        at = position.to("cpu", torch.float64)[None]
        values = self.host.evaluate([term.node for term in self.terms], at)
        ordered = sorted(zip(self.terms, values, strict=True), key=lambda pair: pair[0].role != "requirement")
        for term, value in ordered:
            failed = (value == 0) if term.role == "requirement" else ~value.isfinite()
            if not failed.any():
                continue
            first = int(failed.flatten().to(torch.uint8).argmax())
            if term.role == "requirement":
                return f"{_located(term.name, term.node)} fails{self._nan_in_data(term.node)}"
            element = _located(element_name(term.name, term.node.shape, first), term.node)
            return f"the term {element} is {value.flatten()[first].item()}{self._nan_in_data(term.node)}"
        return "the density is finite but its gradient is not, as with sqrt or a power at zero"

    def _nan_in_data(self, node: Node) -> str:
        used = set(ancestors([node]))
        for name, source in self.data.items():
            if source in used and len(missing := self.host.fold(source).isnan().flatten().nonzero()):
                if not name.startswith("#"):  # as clients number the arrays that have no name
                    return f", and the input {element_name(name, source.shape, int(missing[0]))} is NaN"
                index = element_name("", source.shape, int(missing[0])) or "its only element"
                return f", and an unnamed array of shape {source.shape} that it uses is NaN at {index}"
        return ""


def _located(name: str, node: Node) -> str:
    return f"{name} ({node.source})" if node.source else name


def element_name(name: str, shape: Shape, flat: int) -> str:
    index = [flat // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]
    return f"{name}{index}" if shape else name
