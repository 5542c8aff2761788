"""A static-shape tensor graph. Every value is real; truth values are 0 and 1.

Equal nodes are one object, and simple identities are applied as nodes are made.
"""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from mixwell_kernels.compiler.graph.deadline import CHECK_PERIOD, check_deadline
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.errors import LimitError
from mixwell_kernels.runtime import host_memory

MAX_EXPANDED_NODES = 400_000

T = TypeVar("T")
Shape = tuple[int, ...]
Attributes = tuple[int, ...]


def _operator(op: Op) -> Callable[["Node", "Node | float"], "Node"]:
    return lambda self, other: self.graph.apply(op, [self, other])


@dataclass(eq=False, repr=False, slots=True)
class Node:
    graph: "Graph"
    number: int  # inputs have smaller numbers
    op: Op
    inputs: tuple["Node", ...]
    attributes: tuple[Any, ...]  # docs/graph.md lists them
    shape: Shape
    size: int
    varies: bool  # depends on a parameter, on a tuned value, or on a scan's step
    source: str  # the line of the user's program
    literal: float | None = None  # the value of every element, if the graph's structure fixes it
    per_set: bool = False  # depends on data that differ between the data sets that share the graph

    @property
    def core(self) -> "Node":
        """This node before any broadcast."""
        return self.inputs[0] if self.op is Op.BROADCAST else self

    @property
    def axis(self) -> int:
        """Of an operation along one axis."""
        return self.attributes[0]

    @property
    def offset(self) -> int:
        """Of a parameter, in a position; or of a tuned value, among all of them."""
        return self.attributes[0]

    @property
    def tensor(self) -> torch.Tensor:
        """Of data."""
        return self.graph.data[self.attributes[0]]

    def apply(self, op: Op, *others: "Node | float", attributes: Iterable[int] = ()) -> "Node":
        return self.graph.apply(op, [self, *others], attributes)

    __add__ = _operator(Op.ADD)
    __sub__ = _operator(Op.SUB)
    __mul__ = _operator(Op.MUL)
    __truediv__ = _operator(Op.DIV)
    __matmul__ = _operator(Op.MATMUL)

    def __rsub__(self, other: float) -> "Node":
        return self.graph.apply(Op.SUB, [other, self])

    def __neg__(self) -> "Node":
        return self * -1.0

    def where(self, chosen: "Node | float", otherwise: "Node | float") -> "Node":
        return self.apply(Op.WHERE, chosen, otherwise)

    def reshape(self, *shape: int) -> "Node":
        return self.apply(Op.RESHAPE, attributes=shape)

    def broadcast(self, *shape: int) -> "Node":
        return self.apply(Op.BROADCAST, attributes=shape)

    def transpose(self, *order: int) -> "Node":
        return self.apply(Op.TRANSPOSE, attributes=order)

    def transposed(self) -> "Node":
        """Each matrix in the last two axes, transposed."""
        last = len(self.shape) - 1
        return self.transpose(*range(last - 1), last, last - 1)

    def untransposed(self) -> tuple["Node", bool]:
        """The matrices before any calls of `transposed`, and whether there was an odd number of those."""
        if self.op is Op.TRANSPOSE and self.inputs[0].transposed() is self:
            source, odd = self.inputs[0].untransposed()
            return source, not odd
        return self, False

    def unnegated(self) -> "Node | None":
        """x, if this is -x."""
        if self.op is not Op.MUL:
            return None
        x, y = self.inputs
        return x if y.literal == -1 else y if x.literal == -1 else None

    def slice(self, axis: int, start: int, stop: int) -> "Node":
        return self.apply(Op.SLICE, attributes=(axis, start, stop))

    def sum(self, *axes: int) -> "Node":
        return self.apply(Op.SUM, attributes=axes)

    def total(self) -> "Node":
        return self.sum(*range(len(self.shape)))

    def spread(self, axes: Sequence[int], shape: Shape) -> "Node":
        """Repeat the result of a reduction along the axes that it removed."""
        return self.reshape(*(1 if axis in axes else n for axis, n in enumerate(shape))).broadcast(*shape)

    def is_finite(self) -> "Node":
        return self.apply(Op.ABS).apply(Op.LESS, math.inf)


Parts = Sequence[Node | None]  # of a gradient: one for each input, None where it gets nothing
Fold = Callable[[Node], torch.Tensor]  # gives the value of a node that depends on no parameter


class Operation:
    """An operation's rules at the level of the graph. `TensorOperation` adds those of lowering.

    `class Sum(..., op=Op.SUM)` enters a subclass in `OPERATIONS`. The subclasses are in ops/.
    """

    op: Op
    arity: int | None = 1  # None: one or more
    elementwise = False
    internal = False  # not accepted from clients
    reported_only = False  # has no C++ form, so the density cannot use it

    def __init_subclass__(cls, op: Op | None = None) -> None:
        if op:
            cls().register(op)

    def register(self, op: Op) -> None:
        self.op, OPERATIONS[op] = op, self

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        """Raises ValueError, with the reason, if the inputs or the attributes do not fit."""
        raise NotImplementedError

    def torch_form(self, *arguments: Any, **_: Any) -> Any:
        """Takes the inputs' tensors, then the attributes. Tensors have one more leading axis, of points."""
        raise NotImplementedError

    def gradient(self, g: Node, out: Node, *inputs: Any, **_: Any) -> Parts:
        """What `g`, the adjoint of the node `out`, adds to the adjoint of each input."""
        raise NotImplementedError

    def step_attributes(self, attributes: Attributes, steps: int) -> Attributes:
        """The scan rule of most operations: their attributes once each input has a leading axis of steps."""
        if attributes:
            raise NotImplementedError
        return ()

    def over_steps(self, node: Node, changing: list[Any], steps: int) -> Node:
        """The whole scan rule: `node` at all steps, from each input at all steps, or None if it is fixed."""
        inputs = [each or x.broadcast(steps, *x.shape) for x, each in zip(node.inputs, changing, strict=True)]
        return node.graph.apply(node.op, inputs, self.step_attributes(node.attributes, steps))

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        """An equal node to use instead. An operation that always has one needs only this and `shape`."""
        return None

    def masked(self, parts: Parts, g: Node, out: Node, fold: Fold) -> Parts:
        """The gradient behind a `where`. A zero in `g` marks the untaken branch, whose slope may be NaN."""
        return parts

    def work(self, inputs: list[Node], out: Node, varies: bool) -> int:
        """Elements computed, as the limit on a model's work counts them."""
        return max(node.size for node in [out, *inputs])

    def index_limit(self, inputs: list[Node], attributes: Attributes) -> int | None:
        """If the second input is an index, the length of what it indexes."""
        return None

    def requirement(self, out: Node) -> tuple[str, Node] | None:
        """If the operation can fail: a name for messages, and the condition that it has not."""
        return None


OPERATIONS: dict[Op, Operation] = {}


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
        node = self.node(Op.PARAMETER, (), (self.dim,), shape)
        self.dim += node.size
        return node

    def add_data(self, tensor: torch.Tensor, per_set: bool = False) -> Node:
        if tensor.dtype != torch.float64:
            host_memory.require(8 * tensor.numel(), "the model's data as float64", "use less data")
        self.data.append(tensor.detach().to("cpu", torch.float64))
        node = self.node(Op.DATA, (), (len(self.data) - 1,), tuple(tensor.shape))
        node.per_set = per_set
        return node

    def pattern(self, tensor: torch.Tensor) -> Node:
        """Data that shapes alone decide, such as a mask. Its values may appear in generated code."""
        key = tuple(tensor.shape), tensor.double().numpy().tobytes()
        if key not in self.patterns:
            self.patterns[key] = self.add_data(tensor)
        return self.patterns[key]

    def arange(self, count: int) -> Node:
        return self.pattern(torch.arange(count))

    def argument(self, *shape: int) -> Node:
        """A scan's carry, or its entry of a sequence, at one step."""
        return self.node(Op.ARGUMENT, (), (len(self),), shape)

    def constant(self, value: float, shape: Shape = ()) -> Node:
        # The text tells -0.0 from 0.0, and makes NaN equal to itself.
        scalar = self.node(Op.CONSTANT, (), (repr(float(value)),), ())
        scalar.literal = float(value)
        return self.node(Op.BROADCAST, (scalar,), shape, shape) if shape else scalar

    def apply(self, op: Op, operands: Sequence["Node | float"], attributes: Iterable[int] = ()) -> Node:
        """Raises ValueError if the operation does not fit its inputs."""
        operation, attributes = OPERATIONS[op], tuple(attributes)
        inputs = [x if isinstance(x, Node) else self.constant(x) for x in operands]
        shape = operation.shape([x.shape for x in inputs], attributes)
        if 0 in shape or (not inputs[0].size and operation.op is not Op.CONCAT):
            return self.constant(0.0, shape)
        simpler = operation.simplified(inputs, attributes, shape)
        return simpler or self.node(operation.op, tuple(inputs), attributes, shape)

    def node(self, op: Op, inputs: tuple[Node, ...], attributes: tuple[Any, ...], shape: Shape) -> Node:
        """With no check of its shape, and no simplification."""
        key = op, inputs, attributes, shape
        if node := self._nodes.get(key):
            return node
        if len(self) >= MAX_EXPANDED_NODES:
            raise LimitError(
                f"with its gradient, the graph passes the limit of {MAX_EXPANDED_NODES:,} nodes; replace "
                "Python loops with tensor operations, or with mixwell.scan"
            )
        if not len(self) % CHECK_PERIOD:
            check_deadline()
        varies = any(x.varies for x in inputs) or op in (Op.PARAMETER, Op.TUNED, Op.ARGUMENT)
        node = Node(self, len(self), op, inputs, attributes, shape, math.prod(shape), varies, self.source)
        node.literal = inputs[0].literal if op is Op.BROADCAST else None
        node.per_set = any(x.per_set for x in inputs)
        self._nodes[key] = node
        return node


def replaced(values: tuple[T, ...], axis: int, value: T) -> tuple[T, ...]:
    """A shape, or the position of an element, with another value on one axis."""
    return (*values[:axis], value, *values[axis + 1 :])


def row_major_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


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
    if len(found) > CHECK_PERIOD:
        check_deadline()
    return sorted(found, key=lambda node: node.number)
