"""Builds a `Model` from a client's graph, of which nothing is trusted."""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from mixwell_kernels.compiler.graph.check_scans import Check, ScanOp, Scans, Scope
from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.model import Model, Role, Term
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Graph, Node, Operation, Shape
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.limits import MAX_AXES, MAX_DIM, MAX_NAME_LENGTH, MAX_NODE_ELEMENTS, MAX_NODES
from mixwell_kernels.errors import InputError, LimitError

_OPS_BY_NAME: dict[str, Op | ScanOp] = {op.value: op for names in (Op, ScanOp) for op in names}


@dataclass(frozen=True)
class NodeSpec:
    """A node as a client states it."""

    op: str
    inputs: tuple[int, ...] = ()
    attributes: tuple[int, ...] = ()
    shape: Shape = ()
    value: float = 0.0  # of a constant
    name: str = ""  # of a parameter, or of the data that it reads
    source: str = ""


@with_deadline
def check_model(
    specs: Sequence[NodeSpec],
    data: dict[str, torch.Tensor],
    terms: Sequence[tuple[str, int, Role | Literal["pointwise", "conditional"]]],
    variables: Sequence[tuple[str, int]],
    per_set: Collection[str] = (),
) -> Model:
    """Check a client's graph: its order, shapes, sizes and every index. Compiles nothing.

    The data named in `per_set` only stand for those of many data sets, so nothing may depend on their values.
    """
    check_graph_size(max(len(specs), len(data), len(terms), len(variables)))
    model = Model(Graph(), {}, [], {})
    model.data = {name: model.graph.add_data(data[name], per_set=True) for name in per_set}
    nodes: list[Node] = []
    scans = Scans(model.graph, model.host.fold)
    reached: set[int] = set()  # by a parameter
    requirements: list[Check] = []
    for number, spec in enumerate(specs):
        model.graph.source = spec.source[:MAX_NAME_LENGTH]
        with _naming_node(number, spec):
            node, scope = _add_node(model, spec, nodes, data, scans)
            nodes.append(node)
            scans.record(scope)
            if spec.op == Op.PARAMETER or not reached.isdisjoint(spec.inputs):
                reached.add(number)
            varies = node.varies and number in reached
            work = _work(spec, nodes, varies)
            scope.charge(work * varies, work * (not varies), scope is not scans.whole, node.size)
        while scans.whole.checks:
            check = scans.whole.checks.pop(0)
            if check.limit is None:
                requirements.append(check)
                continue
            with _naming_node(check.number, specs[check.number]):
                _check_index(model, check.node, check.limit)
    scans.finish()
    model.graph.source = ""

    def output(name: str, number: int) -> Node:
        named = f"the output {name[:MAX_NAME_LENGTH]!r}"
        if not 0 <= number < len(nodes):
            raise InputError(f"{named} names node {number}, which does not exist")
        if not scans.is_outside(number):
            raise InputError(f"{named} is from inside a scan; return it from the step")
        return nodes[number]

    in_density = []
    for name, number, role in terms:
        if role == "pointwise":
            model.pointwise[name[:MAX_NAME_LENGTH]] = output(name, number)
        elif role == "conditional":
            model.log_conditional = output(name, number).total()
        else:
            model.terms.append(Term(name[:MAX_NAME_LENGTH], output(name, number), role))
            in_density.append(number)
    used = _used(specs, in_density)
    for number in sorted(used):
        if isinstance(op := _OPS_BY_NAME[specs[number].op], Op) and OPERATIONS[op].reported_only:
            with _naming_node(number, specs[number]):
                raise InputError("the density reads it, and only a reported value can")
    model.terms += [Term(x.name, x.node, "requirement") for x in requirements if x.number in used]
    for name, number in variables:
        model.variables[_new_name("variable", name, model.variables)] = output(name, number)
    random = _random(specs)
    model.drawn = frozenset(name for name, number in variables if number in random)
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
def _naming_node(number: int, spec: NodeSpec) -> Iterator[None]:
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


def _random(specs: Sequence[NodeSpec]) -> set[int]:
    """The nodes that depend on a random number."""
    found: set[int] = set()
    for number, spec in enumerate(specs):
        if spec.op == Op.UNIFORM or not found.isdisjoint(spec.inputs):
            found.add(number)
    return found


def _work(spec: NodeSpec, nodes: list[Node], varies: bool) -> int:
    op, inputs = _OPS_BY_NAME[spec.op], [nodes[number] for number in spec.inputs]
    if isinstance(op, Op):
        return OPERATIONS[op].work(inputs, nodes[-1], varies)
    return 0 if op in (ScanOp.STEP, ScanOp.SCAN) else nodes[-1].size


def _new_name(kind: str, name: str, taken: dict[str, Node]) -> str:
    if not 0 < len(name) <= MAX_NAME_LENGTH or name in taken:
        raise InputError(
            f"the {kind} name {name[:MAX_NAME_LENGTH]!r} is empty, too long or used twice; choose another"
        )
    return name


def _add_node(
    model: Model, spec: NodeSpec, nodes: list[Node], data: dict[str, torch.Tensor], scans: Scans
) -> tuple[Node, Scope]:
    op, scope = _OPS_BY_NAME.get(spec.op), scans.whole
    if len(spec.shape) > MAX_AXES or min(spec.shape, default=0) < 0:
        raise InputError(f"its shape needs at most {MAX_AXES} axes, none of negative length")
    if math.prod(filter(None, spec.shape)) > MAX_NODE_ELEMENTS:
        raise LimitError(f"its shape {spec.shape} is past the limit of {MAX_NODE_ELEMENTS:,} elements")
    if spec.inputs and not 0 <= min(spec.inputs) <= max(spec.inputs) < len(nodes):
        raise InputError("it reads itself or a later node; a graph lists inputs first, and has no cycles")
    inputs = [nodes[number] for number in spec.inputs]
    if op is Op.PARAMETER:
        node = model.graph.parameter(*spec.shape)
        model.parameters[_new_name("parameter", spec.name, model.parameters)] = node
        if model.graph.dim > MAX_DIM:
            raise LimitError(
                f"with {spec.name!r}, the model passes the limit of {MAX_DIM:,} parameter elements; use fewer"
            )
    elif op is Op.DATA:
        if spec.name not in data:
            raise InputError(f"it reads the data {spec.name[:MAX_NAME_LENGTH]!r}, which was not sent")
        if spec.name not in model.data:
            model.data[spec.name] = model.graph.add_data(data[spec.name])
        node = model.data[spec.name]
    elif op is Op.CONSTANT:
        node = model.graph.constant(spec.value)
    elif isinstance(op, ScanOp):
        node, scope = scans.add(op, spec.inputs, inputs, spec.attributes)
    elif op is None or (operation := OPERATIONS[op]).internal:
        raise InputError("this server has no such operation")
    else:
        _check_operation(operation, spec, [x.shape for x in inputs])
        node, scope = model.graph.apply(op, inputs, spec.attributes), scans.scope_of(spec.inputs)
        if (limit := operation.index_limit(inputs, spec.attributes)) is not None:
            scans.scope_of(spec.inputs[1:]).checks.append(Check(inputs[1], len(nodes), limit))
        if requirement := operation.requirement(node):
            name, condition = requirement
            scope.checks.append(Check(condition, len(nodes), name=name))
    if node.shape != spec.shape:
        raise InputError(f"it declares shape {spec.shape}, but its shape is {node.shape}")
    return node, scope


def _check_operation(operation: Operation, spec: NodeSpec, shapes: list[Shape]) -> None:
    if not spec.inputs or operation.arity not in (None, len(spec.inputs)):
        raise InputError(f"it takes {operation.arity or 'one or more'} inputs, not {len(spec.inputs)}")
    try:
        shape = operation.shape(shapes, spec.attributes[: MAX_AXES + 1])
    except ValueError as error:
        raise InputError(f"it does not fit inputs of shapes {shapes[:4]}: {error}") from None
    if shape != spec.shape:
        raise InputError(f"it declares shape {spec.shape}, but its shape is {shape}")


def _check_index(model: Model, node: Node, size: int) -> None:
    if node.varies:
        raise InputError("its index depends on a parameter; select with `where`, or sum over the choices")
    if node.per_set:
        model.set_indices.append((node, size))
        return
    try:
        index = model.host.fold(node)
    except (IndexError, RuntimeError):  # it comes from a scan that itself reads by an index
        raise InputError("an index in the scan that makes its index is out of range") from None
    if (wrong := wrong_indices(index, size)).any():
        raise InputError(
            f"index {index[wrong][0].item():g} is out of range for size {size}; indices are whole numbers "
            "that start at 0"
        )


def wrong_indices(index: torch.Tensor, size: int) -> torch.Tensor:
    return ~((index >= 0) & (index < size) & (index == index.floor()))
