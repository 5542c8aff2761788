"""A static-shape tensor graph. Every value is real; truth values are 0 and 1.

Equal nodes are one object, and simple identities are applied as nodes are made.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from mixwell_kernels.compiler.operations import OPERATIONS, Shape
from mixwell_kernels.errors import LimitError

MAX_EXPANDED_NODES = 400_000
VIEWS = ("broadcast", "reshape", "transpose", "slice")


@dataclass(eq=False, repr=False)
class Node:
    """Leaves: "parameter" (attributes: its offset), "data" (its number), "constant" (its value), "argument".

    Arguments, "recurrence" and "history" belong to scans; see recurrence.py. Only elements.py makes "stored".
    """

    graph: "Graph"
    number: int  # inputs have smaller numbers
    op: str
    inputs: tuple["Node", ...]
    attributes: tuple[Any, ...]
    shape: Shape
    varies: bool  # depends on a parameter, or on a scan's step
    source: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def core(self) -> "Node":
        """This node before any broadcast."""
        return self.inputs[0] if self.op == "broadcast" else self

    @property
    def literal(self) -> float | None:
        """The value of every element, if the graph's structure fixes it."""
        return self.core.attributes[0] if self.core.op == "constant" else None

    def apply(self, op: str, *others: "Node | float", attributes: Iterable[int] = ()) -> "Node":
        return self.graph.apply(op, [self, *others], attributes)

    def __add__(self, other: "Node | float") -> "Node":
        return self.apply("add", other)

    def __sub__(self, other: "Node | float") -> "Node":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.apply("sub", [other, self])

    def __mul__(self, other: "Node | float") -> "Node":
        return self.apply("mul", other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return self.apply("div", other)

    def __matmul__(self, other: "Node") -> "Node":
        return self.apply("matmul", other)

    def __neg__(self) -> "Node":
        return self * -1.0

    def where(self, chosen: "Node | float", otherwise: "Node | float") -> "Node":
        return self.apply("where", chosen, otherwise)

    def reshape(self, *shape: int) -> "Node":
        return self.apply("reshape", attributes=shape)

    def broadcast(self, *shape: int) -> "Node":
        return self.apply("broadcast", attributes=shape)

    def transpose(self, *order: int) -> "Node":
        return self.apply("transpose", attributes=order)

    def transposed(self) -> "Node":
        """Each matrix in the last two axes, transposed."""
        last = len(self.shape) - 1
        return self.transpose(*range(last - 1), last, last - 1)

    def slice(self, axis: int, start: int, stop: int) -> "Node":
        return self.apply("slice", attributes=(axis, start, stop))

    def sum(self, *axes: int) -> "Node":
        return self.apply("sum", attributes=axes)

    def total(self) -> "Node":
        return self.sum(*range(len(self.shape)))

    def spread(self, axes: Sequence[int], shape: Shape) -> "Node":
        """Repeat the result of a reduction along the axes that it removed."""
        return self.reshape(*(1 if axis in axes else n for axis, n in enumerate(shape))).broadcast(*shape)


@dataclass(eq=False)
class Graph:
    data: list[torch.Tensor] = field(default_factory=list)  # float64, on the CPU
    dim: int = 0  # parameter elements so far
    source: str = ""  # given to the nodes made next
    patterns: dict[tuple[Shape, bytes], Node] = field(default_factory=dict)
    _nodes: dict[tuple[Any, ...], Node] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self._nodes)

    def parameter(self, *shape: int) -> Node:
        node = self.node("parameter", (), (self.dim,), shape)
        self.dim += node.size
        return node

    def add_data(self, tensor: torch.Tensor) -> Node:
        self.data.append(tensor.detach().to("cpu", torch.float64))
        return self.node("data", (), (len(self.data) - 1,), tuple(tensor.shape))

    def pattern(self, tensor: torch.Tensor) -> Node:
        """Data that shapes alone decide, such as a mask. Its values may appear in generated code."""
        key = tuple(tensor.shape), tensor.double().numpy().tobytes()
        if key not in self.patterns:
            self.patterns[key] = self.add_data(tensor)
        return self.patterns[key]

    def counting(self, count: int) -> Node:
        return self.pattern(torch.arange(count))

    def argument(self, *shape: int) -> Node:
        """A scan's carry, or its entry of a sequence, at one step."""
        return self.node("argument", (), (len(self),), shape)

    def constant(self, value: float, shape: Shape = ()) -> Node:
        # The text tells -0.0 from 0.0, and makes NaN equal to itself.
        scalar = self.node("constant", (), (float(value), repr(float(value))), ())
        return self.node("broadcast", (scalar,), shape, shape) if shape else scalar

    def apply(self, op: str, operands: Sequence["Node | float"], attributes: Iterable[int] = ()) -> Node:
        """Raises ValueError if the operation does not fit its inputs."""
        operation, attributes = OPERATIONS[op], tuple(attributes)
        inputs = [x if isinstance(x, Node) else self.constant(x) for x in operands]
        shape = operation.shape([x.shape for x in inputs], attributes)
        if 0 in shape:
            return self.constant(0.0, shape)
        if operation.elementwise:
            return self._elementwise(op, inputs, shape)
        simpler = _simpler_structure(op, inputs, attributes, shape)
        if simpler is None and operation.definition:
            simpler = operation.definition(*inputs, *attributes)
        return simpler or self.node(op, tuple(inputs), attributes, shape)

    def _elementwise(self, op: str, inputs: list[Node], shape: Shape) -> Node:
        """Works at the smallest shape and broadcasts afterwards, so that nothing is computed twice."""
        operation, cores = OPERATIONS[op], [x.core for x in inputs]
        result = operation.definition(*cores) if operation.definition else _simpler_arithmetic(op, cores)
        if result is None and all(x.literal is not None for x in cores):
            result = self.constant(
                operation.torch(*(torch.tensor(x.literal, dtype=torch.float64) for x in cores)).item()
            )
        if result is None:
            common = np.broadcast_shapes(*(x.shape for x in cores))
            result = self.node(op, tuple(x.broadcast(*common) for x in cores), (), common)
        return result.broadcast(*shape)

    def node(self, op: str, inputs: tuple[Node, ...], attributes: tuple[Any, ...], shape: Shape) -> Node:
        key = op, inputs, attributes[1:] if op == "constant" else attributes, shape
        if key not in self._nodes:
            if len(self) >= MAX_EXPANDED_NODES:
                raise LimitError(
                    f"with its gradient, the graph passes the limit of {MAX_EXPANDED_NODES:,} nodes; replace "
                    "Python loops with tensor operations, or with mixwell.scan"
                )
            varies = op in ("parameter", "argument") or any(x.varies for x in inputs)
            self._nodes[key] = Node(self, len(self), op, inputs, attributes, shape, varies, self.source)
        return self._nodes[key]


def _simpler_arithmetic(op: str, inputs: list[Node]) -> Node | None:
    x, last = inputs[0], inputs[-1]
    if op in ("add", "mul"):
        neutral = float(op == "mul")
        return last if x.literal == neutral else x if last.literal == neutral else None
    if op in ("where", "select") and x.literal is not None:
        return inputs[1] if x.literal else last
    if op == "log" and x.op == "exp":
        return x.inputs[0]
    if op == "pow" and (power := last.literal) in (0, 0.5, -0.5, 1, -1, 2, -2, 3, 4):
        if power < 0:
            return x.apply("pow", -power).apply("reciprocal")
        if power == 0.5:
            return x.apply("sqrt")
        return x.apply("pow", power - 1) * x if power else x.graph.constant(1.0)
    return None


def _simpler_structure(op: str, inputs: list[Node], attributes: tuple[int, ...], shape: Shape) -> Node | None:
    x = inputs[0]
    if op == "concat":
        filled = [piece for piece in inputs if piece.size]
        if len(filled) == 1 or len(filled) < len(inputs):
            return filled[0] if len(filled) == 1 else x.graph.apply(op, filled, attributes)
    elif x.size == 0:
        return x.graph.constant(0.0, shape)
    elif op == "transpose" and list(attributes) != sorted(attributes) and x.core.size > 1:
        return None
    elif op in VIEWS and shape == x.shape:
        return x
    elif op in ("sum", "reduce_max", "logsumexp") and math.prod(shape) == x.size:
        return x.reshape(*shape)
    elif op in VIEWS and x.op == "broadcast" and x.core.size == 1:
        return x.core.reshape().broadcast(*shape)
    elif op in ("broadcast", "reshape") and x.op == op:
        return x.inputs[0].apply(op, attributes=attributes)
    return None


def ancestors(roots: Iterable[Node], known: Container[Node] = (), since: int = 0) -> list[Node]:
    """The roots and everything that they depend on, inputs first.

    Does not look behind `known` nodes, and leaves out those with numbers below `since`.
    """
    found = {root for root in roots if root.number >= since}
    pending = list(found)
    while pending:
        latest = pending.pop()
        for node in () if latest in known else latest.inputs:
            if node not in found and node.number >= since:
                found.add(node)
                pending.append(node)
    return sorted(found, key=lambda node: node.number)
