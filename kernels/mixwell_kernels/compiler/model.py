"""A model: a graph with named parameters, terms and variables. `check_model` builds one from a client's."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from mixwell_kernels.compiler.graph import VIEWS, Graph, Node, ancestors
from mixwell_kernels.compiler.interpret import Interpreter
from mixwell_kernels.compiler.matrices import MATRIX_OPERATIONS, has_factor
from mixwell_kernels.compiler.operations import OPERATIONS, Shape
from mixwell_kernels.compiler.scans import MAX_NODE_ELEMENTS, SCAN_OPERATIONS, Scans, Scope, Watched
from mixwell_kernels.errors import InputError, LimitError

MAX_NODES = 20_000
MAX_DIM = 100_000
MAX_AXES = 8
MAX_NAME_LENGTH = 200
_FACTORING_SPEED = 64  # multiplications that a factorisation of data makes in the time of one element
_FACTOR = "the Cholesky factor, which needs a positive definite matrix,"

# A "requirement" adds nothing, but the density is zero unless all its elements are true.
Role = Literal["prior", "likelihood", "jacobian", "requirement"]


@dataclass(frozen=True)
class Term:
    name: str
    node: Node
    role: Role = "prior"


@dataclass(frozen=True)
class NodeSpec:
    """A node as a client states it. Nothing in it is trusted."""

    op: str
    inputs: tuple[int, ...] = ()
    attributes: tuple[int, ...] = ()
    shape: Shape = ()
    value: float = 0.0  # of a constant
    name: str = ""  # of a parameter, or of the data that it reads
    source: str = ""


@dataclass(eq=False)
class Model:
    graph: Graph
    parameters: dict[str, Node]  # unconstrained, in the order of a position's coordinates
    terms: list[Term]  # the log density is the sum of all their elements
    variables: dict[str, Node]  # what a draw reports
    data: dict[str, Node] = field(default_factory=dict)
    host: Interpreter = field(default_factory=lambda: Interpreter(torch.device("cpu")))

    def log_density(self) -> Node:
        return self._total([term.node for term in self.terms if term.role != "requirement"])

    def log_jacobian(self) -> Node:
        return self._total([term.node for term in self.terms if term.role == "jacobian"])

    def violations(self) -> Node:
        """How many required conditions fail."""
        return self._total([t.node.apply("logical_not") for t in self.terms if t.role == "requirement"])

    def _total(self, nodes: list[Node]) -> Node:
        return functools.reduce(operator.add, (node.total() for node in nodes), self.graph.constant(0.0))

    def coordinate_name(self, coordinate: int) -> str:
        name, node = next(
            (name, node)
            for name, node in self.parameters.items()
            if coordinate < node.attributes[0] + node.size
        )
        return element_name(name, node.shape, coordinate - node.attributes[0])

    def ignored_parameters(self) -> list[str]:
        """Those that appear in nothing but their own Jacobian."""
        used = set(ancestors(term.node for term in self.terms if term.role != "jacobian"))
        return [name for name, node in self.parameters.items() if node not in used and node.size]

    def failed_requirement(self, positions: torch.Tensor) -> str | None:
        """The first requirement that fails at any of these points."""
        terms = [term for term in self.terms if term.role == "requirement"]
        values = self.host.evaluate([term.node for term in terms], positions)
        return next(
            (_located(t.name, t.node) for t, value in zip(terms, values, strict=True) if not value.all()),
            None,
        )

    def explain(self, position: torch.Tensor) -> str:
        """Why the density or its gradient is not finite at a point."""
        at = position.to("cpu", torch.float64)[None]
        values = self.host.evaluate([term.node for term in self.terms], at)
        ordered = sorted(zip(self.terms, values, strict=True), key=lambda pair: pair[0].role != "requirement")
        for term, value in ordered:
            failed = (value == 0) if term.role == "requirement" else ~value.isfinite()
            if not failed.any():
                continue
            first = int(failed.flatten().to(torch.uint8).argmax())
            if term.role == "requirement":
                return f"{_located(term.name, term.node)} fails{self._blame_data(term.node)}"
            element = _located(element_name(term.name, term.node.shape, first), term.node)
            return f"the term {element} is {value.flatten()[first].item()}{self._blame_data(term.node)}"
        return "the density is finite but its gradient is not, as with sqrt or a power at zero"

    def _blame_data(self, node: Node) -> str:
        used = set(ancestors([node]))
        for name, source in self.data.items():
            if source in used and len(missing := self.host.fold(source).isnan().flatten().nonzero()):
                return f", and the input {element_name(name, source.shape, int(missing[0]))} is NaN"
        return ""


def _located(name: str, node: Node) -> str:
    return f"{name} ({node.source})" if node.source else name


def element_name(name: str, shape: Shape, flat: int) -> str:
    index = [flat // math.prod(shape[axis + 1 :]) % length for axis, length in enumerate(shape)]
    return f"{name}{index}" if shape else name


def check_model(
    specs: Sequence[NodeSpec],
    data: dict[str, torch.Tensor],
    terms: Sequence[tuple[str, int, Role]],
    variables: Sequence[tuple[str, int]],
) -> Model:
    """Check a client's graph: its order, shapes, sizes and every index. Compiles nothing."""
    check_graph_size(max(len(specs), len(data), len(terms), len(variables)))
    model = Model(Graph(), {}, [], {})
    nodes: list[Node] = []
    scans, learned = Scans(model.graph), set[int]()  # the nodes that a parameter reaches
    factors: list[Watched] = []
    for number, spec in enumerate(specs):
        model.graph.source = spec.source[:MAX_NAME_LENGTH]
        with _blaming(number, spec):
            node, scope = _add_node(model, spec, nodes, data, scans)
            nodes.append(node)
            scans.admit(scope)
            if spec.op == "parameter" or not learned.isdisjoint(spec.inputs):
                learned.add(number)
            varies = node.varies and number in learned
            size = _work(spec, nodes, varies)
            scope.charge(size * varies, size * (not varies), scope is not scans.whole, node.size)
        while scans.whole.watched:
            watched = scans.whole.watched.pop(0)
            if watched.size is None:
                factors.append(watched)
                continue
            with _blaming(watched.number, specs[watched.number]):
                _check_index(model, watched.node, watched.size)
    scans.finish()
    model.graph.source = ""

    def output(name: str, number: int) -> Node:
        if not 0 <= number < len(nodes):
            raise InputError(
                f"the output {name[:MAX_NAME_LENGTH]!r} names node {number}, which does not exist"
            )
        if not scans.is_outside(number):
            raise InputError(
                f"the output {name[:MAX_NAME_LENGTH]!r} is from inside a scan; return it from the step"
            )
        return nodes[number]

    model.terms += [Term(name[:MAX_NAME_LENGTH], output(name, number), role) for name, number, role in terms]
    used = _used(specs, [number for _, number, _ in terms])
    model.terms += [Term(_FACTOR, x.node, "requirement") for x in factors if x.number in used]
    for name, number in variables:
        model.variables[_new_name("variable", name, model.variables)] = output(name, number)
    if not model.graph.dim or not model.variables:
        raise InputError("the model has no parameters, or reports no variables; give it at least one of each")
    return model


def check_graph_size(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise LimitError(
            f"the graph has {nodes:,} nodes, past the limit of {MAX_NODES:,}; replace Python loops with "
            "tensor operations, or with mixwell.scan"
        )


@contextlib.contextmanager
def _blaming(number: int, spec: NodeSpec) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        place = f"node {number} ({spec.op[:40]}{', ' if spec.source else ''}{spec.source[:MAX_NAME_LENGTH]})"
        raise (LimitError if isinstance(error, LimitError) else InputError)(f"{place}: {error}") from None


def _used(specs: Sequence[NodeSpec], roots: list[int]) -> set[int]:
    used = set(roots)
    for number in reversed(range(len(specs))):
        used.update(specs[number].inputs if number in used else ())
    return used


def _work(spec: NodeSpec, nodes: list[Node], varies: bool) -> int:
    if spec.op in (*VIEWS, "step", "scan"):
        return 0
    inputs = [nodes[number] for number in spec.inputs]
    if spec.op == "matmul" and varies:
        return math.prod(spec.shape) * inputs[0].shape[-1]
    if spec.op in MATRIX_OPERATIONS:
        order = inputs[0].shape[-1]
        return max(inputs[-1].size * (order if varies else 1), inputs[0].size * order // _FACTORING_SPEED)
    return max(node.size for node in [nodes[-1], *inputs])


def _new_name(kind: str, name: str, taken: dict[str, Node]) -> str:
    if not 0 < len(name) <= MAX_NAME_LENGTH or name in taken:
        raise InputError(
            f"the {kind} name {name[:MAX_NAME_LENGTH]!r} is empty, too long or used twice; choose another"
        )
    return name


def _add_node(
    model: Model, spec: NodeSpec, nodes: list[Node], data: dict[str, torch.Tensor], scans: Scans
) -> tuple[Node, Scope]:
    scope = scans.whole
    if len(spec.shape) > MAX_AXES or min(spec.shape, default=0) < 0:
        raise InputError(f"its shape needs at most {MAX_AXES} axes, none of negative length")
    if math.prod(filter(None, spec.shape)) > MAX_NODE_ELEMENTS:
        raise LimitError(f"its shape {spec.shape} is past the limit of {MAX_NODE_ELEMENTS:,} elements")
    if spec.inputs and not 0 <= min(spec.inputs) <= max(spec.inputs) < len(nodes):
        raise InputError("it reads itself or a later node; a graph lists inputs first, and has no cycles")
    if spec.op == "parameter":
        node = model.graph.parameter(*spec.shape)
        model.parameters[_new_name("parameter", spec.name, model.parameters)] = node
        if model.graph.dim > MAX_DIM:
            raise LimitError(
                f"with {spec.name!r}, the model passes the limit of {MAX_DIM:,} parameter elements; use fewer"
            )
    elif spec.op == "data":
        if spec.name not in data:
            raise InputError(f"it reads the data {spec.name[:MAX_NAME_LENGTH]!r}, which was not sent")
        if spec.name not in model.data:
            model.data[spec.name] = model.graph.add_data(data[spec.name])
        node = model.data[spec.name]
    elif spec.op == "constant":
        node = model.graph.constant(spec.value)
    elif spec.op in SCAN_OPERATIONS:
        node, scope = scans.add(spec.op, spec.inputs, [nodes[x] for x in spec.inputs], spec.attributes)
    else:
        node, scope = _add_operation(model, spec, nodes), scans.place(spec.inputs)
        if spec.op in ("gather", "scatter"):
            source, index = (nodes[number] for number in spec.inputs)
            size = (source if spec.op == "gather" else node).shape[spec.attributes[0]]
            scans.place(spec.inputs[1:]).watched.append(Watched(index, len(nodes), size))
        elif spec.op == "cholesky":
            scope.watched.append(Watched(has_factor(node), len(nodes)))
    if node.shape != spec.shape:
        raise InputError(f"it declares shape {spec.shape}, but its shape is {node.shape}")
    return node, scope


def _add_operation(model: Model, spec: NodeSpec, nodes: list[Node]) -> Node:
    operation = OPERATIONS.get(spec.op)
    if operation is None or operation.internal:
        raise InputError("this server has no such operation")
    if not spec.inputs or operation.arity not in (None, len(spec.inputs)):
        raise InputError(f"it takes {operation.arity or 'one or more'} inputs, not {len(spec.inputs)}")
    inputs = [nodes[number] for number in spec.inputs]
    shapes = [node.shape for node in inputs]
    try:
        shape = operation.shape(shapes, spec.attributes[: MAX_AXES + 1])
    except ValueError as error:
        raise InputError(f"it does not fit inputs of shapes {shapes[:4]}: {error}") from None
    if shape != spec.shape:
        raise InputError(f"it declares shape {spec.shape}, but its shape is {shape}")
    return model.graph.apply(spec.op, inputs, spec.attributes)


def _check_index(model: Model, node: Node, size: int) -> None:
    if node.varies:
        raise InputError("its index depends on a parameter; select with `where`, or sum over the choices")
    try:
        index = model.host.fold(node)
    except (IndexError, RuntimeError):  # it comes from a scan that itself reads by an index
        raise InputError("an index in the scan that makes its index is out of range") from None
    wrong = ~((index >= 0) & (index < size) & (index == index.floor()))
    if wrong.any():
        raise InputError(
            f"index {index[wrong][0].item():g} is out of range for size {size}; indices are whole numbers "
            "that start at 0"
        )
