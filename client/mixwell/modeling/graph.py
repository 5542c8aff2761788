"""Builds a model's graph by hand, with no torch. The front ends build theirs with it too."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, LimitError, ModelError
from mixwell.modeling.new_data import checked_copies
from mixwell.modeling.positions import Shape
from mixwell.modeling.supports import Support, unconstrain_all
from mixwell.modeling.symbolic import Inputs, SymbolicTarget, SymbolicTrace
from mixwell.v1 import graph_pb2, target_pb2
from mixwell.wire.arguments import as_array, as_text
from mixwell.wire.transport import Sender

MAX_NODES = 20_000
Axes = int | Iterable[int] | None  # None for all
# (carries, this step's entry of each sequence) -> (the next carries, this step's outputs)
ScanStep = Callable[[list["Value"], list["Value"]], tuple[Sequence[Any], Sequence[Any]]]


def _unary(op: str) -> Callable[["Value"], "Value"]:
    return lambda self: self.graph.apply(op, self)


def _binary(op: str, swapped: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda self, other: self.graph.apply(op, other, self) if swapped else self.apply(op, other)


class Value:
    """A tensor in a graph. Arithmetic broadcasts as in NumPy; `apply` reaches any elementwise operation."""

    __array_ufunc__ = None  # so that `array * value` comes to __rmul__

    def __init__(self, graph: "Graph", node: int, shape: Shape) -> None:
        self.graph = graph
        self.node = node  # its number in the graph
        self.shape = shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def apply(self, op: str, *others: Any) -> "Value":
        return self.graph.apply(op, self, *others)

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    __pow__ = _binary("pow")
    __neg__ = _unary("neg")
    exp = _unary("exp")
    log = _unary("log")
    sqrt = _unary("sqrt")
    tanh = _unary("tanh")
    sigmoid = _unary("sigmoid")
    softplus = _unary("softplus")

    def __bool__(self) -> bool:
        raise ModelError(
            "a graph's value has no truth until it is sampled; choose with `condition.where(a, b)`"
        )

    def where(self, chosen: Any, otherwise: Any) -> "Value":
        return self.apply("where", chosen, otherwise)

    def reshape(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        return self if shape == self.shape else self.graph.node("reshape", [self], shape, shape)

    def broadcast(self, shape: Iterable[int]) -> "Value":
        shape = tuple(shape)
        return self if shape == self.shape else self.graph.node("broadcast", [self], shape, shape)

    def transpose(self, order: Iterable[int]) -> "Value":
        order = [self.axis(axis) for axis in order]
        return self.graph.node("transpose", [self], order, tuple(self.shape[axis] for axis in order))

    def narrow(self, axis: int, start: int, length: int) -> "Value":
        axis = self.axis(axis)
        return self.graph.node("slice", [self], (axis, start, start + length), self._resized(axis, length))

    def sliced(self, axis: int, key: slice) -> "Value":
        chosen = range(self.shape[self.axis(axis)])[key]
        if chosen.step == 1:
            return self.narrow(axis, chosen.start, len(chosen))
        return self.take(np.array(chosen, int), axis)

    def take(self, index: Any, axis: int = 0) -> "Value":
        """Entries along an axis, by an array of indices from 0."""
        index, axis = self.graph.value(index), self.axis(axis)
        flat = index.reshape([index.size])
        taken = self.graph.node("gather", [self, flat], [axis], self._resized(axis, index.size))
        return taken.reshape((*self.shape[:axis], *index.shape, *self.shape[axis + 1 :]))

    def group_sums(self, index: Any, groups: int, axis: int = 0) -> "Value":
        """Adds each entry along an axis to the group that `index` names."""
        axis, index = self.axis(axis), self.graph.value(index)
        return self.graph.node("scatter", [self, index], (axis, groups), self._resized(axis, groups))

    def __getitem__(self, key: Any) -> "Value":
        """Along the first axis: by an integer, a slice or an array of indices."""
        if not isinstance(key, int):
            return self.sliced(0, key) if isinstance(key, slice) else self.take(key)
        if not self.ndim or not -self.shape[0] <= key < self.shape[0]:
            raise ModelError(f"index {key} is out of range for shape {self.shape}; indices start at 0")
        return self.narrow(0, key % self.shape[0], 1).reshape(self.shape[1:])

    def reduce(self, op: str, axes: Axes = None, keepdims: bool = False) -> "Value":
        """`op` is "sum", "reduce_max" or "logsumexp"; over all axes by default."""
        if axes is None or not self.ndim:
            axes = range(self.ndim)
        ordered = sorted(map(self.axis, [axes] if isinstance(axes, int) else axes))
        shape = tuple(n for axis, n in enumerate(self.shape) if axis not in ordered)
        kept = (1 if axis in ordered else n for axis, n in enumerate(self.shape))
        return self.graph.node(op, [self], ordered, shape).reshape(kept if keepdims else shape)

    def sum(self, axes: Axes = None, keepdims: bool = False) -> "Value":
        return self.reduce("sum", axes, keepdims)

    def cumsum(self, axis: int = -1) -> "Value":
        return self.graph.node("cumsum", [self], (self.axis(axis), 0), self.shape) if self.ndim else self

    def __matmul__(self, other: Any) -> "Value":
        other = self.graph.value(other)
        if not self.ndim or not other.ndim:
            raise ModelError("a matrix product needs at least one axis on each side; use * for scalars")
        a = self.reshape((1, *self.shape)) if self.ndim == 1 else self
        b = other.reshape((*other.shape, 1)) if other.ndim == 1 else other
        batch = self.graph.common_shape("matmul", [a.shape[:-2], b.shape[:-2]])
        inputs = [x.broadcast((*batch, *x.shape[-2:])) for x in (a, b)]
        product = self.graph.node("matmul", inputs, (), (*batch, a.shape[-2], b.shape[-1]))
        return product.reshape((*batch, *self.shape[-2:-1], *(other.shape[-1:] if other.ndim > 1 else ())))

    def __rmatmul__(self, other: Any) -> "Value":
        return self.graph.value(other) @ self

    def logcumsumexp(self, axis: int = -1) -> "Value":
        return self.accumulate("logaddexp", axis)

    def accumulate(self, op: str, axis: int = -1, unroll: int = 1) -> "Value":
        """The running results of an elementwise operation on two values, such as "mul".

        An axis longer than `unroll` becomes a scan.
        """
        if not self.ndim or self.shape[axis := self.axis(axis)] < 2:
            return self
        if self.shape[axis] <= unroll:
            entries = (self.narrow(axis, at, 1) for at in range(self.shape[axis]))
            return self.graph.concat(list(itertools.accumulate(entries, lambda x, y: x.apply(op, y))), axis)
        order = [axis, *(other for other in range(self.ndim) if other != axis)]
        rows = self.transpose(order)

        def step(carries: list[Value], inputs: list[Value]) -> tuple[list[Value], list[Value]]:
            total = carries[0].apply(op, inputs[0])
            return [total], [total]

        _, (later,) = self.graph.scan(step, [rows[0]], [rows[1:]])
        return self.graph.concat([rows[:1], later]).transpose(np.argsort(order).tolist())

    def transposed(self) -> "Value":
        """Each matrix in the last two axes, transposed."""
        return self.transpose([*range(self.ndim - 2), -1, -2])

    def diagonal(self) -> "Value":
        """Of each square matrix in the last two axes."""
        n = self._matrix_size("diagonal")
        return self.reshape((*self.shape[:-2], n * n)).take(np.arange(n) * (n + 1), -1)

    def cholesky(self) -> "Value":
        """The lower factor of each matrix, from its lower triangle. Without one, the density is zero."""
        self._matrix_size("cholesky")
        return self.graph.node("cholesky", [self], (), self.shape)

    def triangular_solve(self, other: Any, lower: bool = True, unit_diagonal: bool = False) -> "Value":
        """x with `self @ x == other`, reading one triangle of `self`. `other` is a vector or (..., n, k)."""
        n, other = self._matrix_size("triangular_solve"), self.graph.value(other)
        if other.ndim == 1:
            column = self.triangular_solve(other.reshape((other.size, 1)), lower, unit_diagonal)
            return column.reshape(column.shape[:-1])
        if other.shape[-2:-1] != (n,):
            raise ModelError(f"matrices of shape {self.shape} cannot be solved against shape {other.shape}")
        matrix = self.graph.value(np.eye(n)).where(1.0, self) if unit_diagonal else self
        batch = self.graph.common_shape("triangular_solve", [self.shape[:-2], other.shape[:-2]])
        inputs = [x.broadcast((*batch, *x.shape[-2:])) for x in (matrix, other)]
        return self.graph.node("triangular_solve", inputs, [int(lower)], inputs[1].shape)

    def inverse(self) -> "Value":
        """Of any square matrices, by elimination with pivoting. `cholesky` is quicker where it applies."""
        self._matrix_size("inverse")
        return self.graph.node("inverse", [self], (), self.shape)

    def slogdet(self) -> tuple["Value", "Value"]:
        """The sign of each determinant, and the logarithm of its size."""
        self._matrix_size("slogdet")
        sign, size = (self.graph.node(op, [self], (), self.shape[:-2]) for op in ("det_sign", "log_abs_det"))
        return sign, size

    def eigh(self) -> tuple["Value", "Value"]:
        """Increasing eigenvalues, and eigenvectors as columns, of symmetric matrices' lower triangles."""
        self._matrix_size("eigh")
        values = self.graph.node("eigenvalues", [self], (), self.shape[:-1])
        return values, self.graph.node("eigenvectors", [self], (), self.shape)

    def qr(self) -> tuple["Value", "Value"]:
        """The thin decomposition, with the shapes and the signs of NumPy's."""
        if self.ndim < 2:
            raise ModelError(f"qr needs matrices in the last two axes, not shape {self.shape}")
        m, n = self.shape[-2:]
        tall = self if m >= n else self.narrow(-1, 0, m)
        q = self.graph.node("orthogonal_factor", [tall], (), tall.shape)
        return q, self.graph.value(np.tri(min(m, n), n, -1)).where(0.0, q.transposed() @ self)

    def matrix_exp(self) -> "Value":
        self._matrix_size("matrix_exp")
        return self.graph.node("matrix_exp", [self], (), self.shape)

    def discrete_lyapunov(self, noise: Any) -> "Value":
        """x with `x == self @ x @ self.transposed() + noise`, such as a stationary covariance."""
        n, noise = self._matrix_size("discrete_lyapunov"), self.graph.value(noise)
        if noise.shape[-2:] != (n, n):
            raise ModelError(
                f"discrete_lyapunov needs matrices of one order, not {self.shape} and {noise.shape}"
            )
        shape = self.graph.common_shape("discrete_lyapunov", [self.shape, noise.shape])
        return self.graph.node(
            "discrete_lyapunov", [self.broadcast(shape), noise.broadcast(shape)], (), shape
        )

    def _matrix_size(self, op: str) -> int:
        if self.ndim < 2 or self.shape[-1] != self.shape[-2]:
            raise ModelError(f"{op} needs square matrices in the last two axes, not shape {self.shape}")
        return self.shape[-1]

    def axis(self, axis: int) -> int:
        if not -self.ndim <= axis < self.ndim:
            raise ModelError(f"axis {axis} is not one of shape {self.shape}")
        return axis % self.ndim

    def _resized(self, axis: int, length: int) -> Shape:
        return (*self.shape[:axis], length, *self.shape[axis + 1 :])


class Graph(SymbolicTarget):
    """A model stated node by node: declare parameters, then add the terms of the log density."""

    # Whether the data nodes stand for any values, so that front ends must leave checks of them to the graph.
    symbolic = False
    max_nodes = MAX_NODES  # a front end that drops unused nodes afterwards may allow more
    _snapshot: "_FinishedGraph | None" = None

    def __init__(self) -> None:
        self.source = ""  # given to the nodes made next
        self.supports: dict[str, Support] = {}
        self._message = graph_pb2.Graph()
        self._data: dict[str, NDArray[Any]] = {}
        self._known: dict[Any, Value] = {}  # equal nodes, and equal unnamed arrays, are made once
        self._scans = 0  # how many there are so far

    def parameter(self, name: str, support: Support) -> Value:
        """A parameter's constrained value. Its Jacobian joins the density, and its draws are reported."""
        if as_text("a parameter's name", name) in self.supports or not hasattr(support, "constrain"):
            raise InvalidArgumentError(
                f"the parameter {name!r} is declared twice, or not with a support such as mixwell.real(3)"
            )
        self.supports[name] = support
        free = self.node("parameter", [], (), support.free_shape, name=name)
        value, log_jacobian = support.constrain(free, self)
        if log_jacobian is not None:
            self._message.terms.add(name=name, node=log_jacobian.node, role=graph_pb2.TERM_ROLE_JACOBIAN)
        self.derived(name, value)
        return value

    def data(self, name: str, array: Any) -> Value:
        """A named input. The graph keeps a copy."""
        if name in self._data:
            raise InvalidArgumentError(f"the data name {name!r} is used twice; choose another")
        self._data[name] = as_array(name, array).copy()
        return self.node("data", [], (), self._data[name].shape, name=name)

    def term(self, name: str, value: Any, likelihood: bool = False) -> None:
        """Add all elements of `value` to the log density. A likelihood's can be read for each draw."""
        role = graph_pb2.TERM_ROLE_LIKELIHOOD if likelihood else graph_pb2.TERM_ROLE_UNSPECIFIED
        self._message.terms.add(name=as_text("a term's name", name), node=self.value(value).node, role=role)

    def require(self, name: str, condition: Value) -> None:
        """Make the density zero unless `condition` holds everywhere."""
        self._message.terms.add(name=name, node=condition.node, role=graph_pb2.TERM_ROLE_REQUIREMENT)

    def derived(self, name: str, value: Any) -> None:
        """Report `value` with each draw."""
        self._message.variables.add(name=as_text("a variable's name", name), node=self.value(value).node)

    def warn(self, message: str) -> None:
        """Add a warning to every result that is sampled from this graph."""
        self._message.warnings.append(message)

    def value(self, operand: Any) -> Value:
        """A number or an array as a value. Only small, round numbers become part of the compiled code."""
        if isinstance(operand, Value):
            if operand.graph is not self:
                raise ModelError("a value of another graph was used; make all values from one Graph")
            return operand
        is_number = isinstance(operand, int | float)
        if is_number and (not math.isfinite(operand) or (abs(operand) <= 4 and operand % 0.5 == 0)):
            return self.node("constant", [], (), (), value=float(operand))
        array = as_array("an operand", operand)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = self.data(f"#{len(self._data)}", array)
        return self._known[key]

    def apply(self, op: str, *operands: Any) -> Value:
        """An elementwise operation, such as "lgamma" or "logaddexp"."""
        inputs = [self.value(operand) for operand in operands]
        return self.node(op, inputs, (), self.common_shape(op, [x.shape for x in inputs]))

    def concat(self, pieces: Sequence[Any], axis: int = 0) -> Value:
        inputs = [self.value(piece) for piece in pieces]
        axis = inputs[0].axis(axis)
        shape = inputs[0]._resized(axis, sum(x.shape[x.axis(axis)] for x in inputs))
        return inputs[0] if len(inputs) == 1 else self.node("concat", inputs, [axis], shape)

    def scan(
        self,
        step: ScanStep,
        init: Sequence[Any],
        xs: Sequence[Any] = (),
        length: int | None = None,
        reverse: bool = False,
    ) -> tuple[list[Value], list[Value]]:
        """A loop along the first axis of each of `xs`: the last carries, and each output of every step.

        `step` is called once, and may use any earlier value. Terms and requirements that it adds hold for
        every step. With `reverse` the last entries come first, and outputs keep the order of `xs`.
        """
        starts, sequences = [self.value(x) for x in init], [self.value(x) for x in xs]
        lengths = {x.shape[0] if x.ndim else -1 for x in sequences} | ({length} - {None})
        if len(lengths) != 1 or (steps := lengths.pop()) is None or steps < 0:
            raise ModelError(
                f"scan has sequences of shapes {[x.shape for x in sequences]} and length={length}; it needs "
                "one number of steps, from their first axes or from `length`"
            )
        number, source = self.new_scan_number(), self.source
        earlier_terms = len(self._message.terms)
        carries = [self.node("carry", [x], (number, place), x.shape) for place, x in enumerate(starts)]
        entries = [self.node("step", [x], [number], x.shape[1:]) for x in sequences]
        following, outputs = ([self.value(x) for x in part] for part in step(list(carries), entries))
        self.source = source
        if len(following) != len(carries) or any(
            self.common_shape("scan", [x.shape, carry.shape]) != carry.shape
            for x, carry in zip(following, carries, strict=True)
        ):
            raise ModelError(
                f"scan's step turns carries of shapes {[x.shape for x in carries]} into "
                f"{[x.shape for x in following]}; give `init` the shapes that the step returns"
            )
        following = [x.broadcast(carry.shape) for x, carry in zip(following, carries, strict=True)]
        terms = self._message.terms[earlier_terms:]
        stacked = outputs + [Value(self, t.node, tuple(self._message.nodes[t.node].shape)) for t in terms]
        if not carries and not stacked:
            return [], []
        attributes = number, steps, len(carries), int(reverse)
        loop = self.node("scan", [*carries, *following, *stacked], attributes, ())
        shapes = [x.shape for x in carries] + [(steps, *x.shape) for x in stacked]
        results = [self.node("result", [loop], [place], shape) for place, shape in enumerate(shapes)]
        for term, result in zip(terms, results[len(carries) + len(outputs) :], strict=True):
            term.node = result.node
        return results[: len(carries)], results[len(carries) : len(carries) + len(outputs)]

    def new_scan_number(self) -> int:
        """For a scan, or for the flow of a differential equation."""
        self._scans += 1
        return self._scans - 1

    @staticmethod
    def common_shape(op: str, shapes: list[Shape]) -> Shape:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise ModelError(f"the shapes {shapes} of {op} do not broadcast together") from None

    def node(
        self, op: str, inputs: Sequence[Value], attributes: Iterable[int], shape: Shape, **more: Any
    ) -> Value:
        """Any node. The server checks it."""
        numbers, attributes = tuple(x.node for x in inputs), tuple(attributes)
        key = op, numbers, attributes, repr(more)
        if key not in self._known:
            if len(self._message.nodes) >= self.max_nodes:
                raise LimitError(
                    f"{self.source or 'the model'}: the graph passes the limit of {MAX_NODES:,} nodes; "
                    "replace Python loops with tensor operations, or with mixwell.scan"
                )
            self._message.nodes.add(
                op=op, inputs=numbers, attributes=attributes, shape=shape, source=self.source, **more
            )
            self._known[key] = Value(self, len(self._message.nodes) - 1, tuple(shape))
        return self._known[key]

    def definition(self, value: Value) -> graph_pb2.Node:
        return self._message.nodes[value.node]

    def _target_message(self, send: Sender) -> target_pb2.Target:
        return _encoded(self._message, self._data, send)

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        return unconstrain_all(self.supports, values)

    def with_data(self, /, **data: Any) -> SymbolicTarget:
        """The graph as it is now, with other values of the same shapes for its named data."""
        return self._finished().with_data(**data)

    def _named_data(self) -> dict[str, Any]:
        return dict(self._inputs())

    def _finished(self) -> "_FinishedGraph":
        """A copy, which is made again only if the graph has grown."""
        if self._snapshot is None or _size(self._snapshot.message) != _size(self._message):
            message = graph_pb2.Graph()
            message.CopyFrom(self._message)
            named = {name: x for name, x in self._data.items() if not name.startswith("#")}
            self._snapshot = _FinishedGraph(message, dict(self._data), dict(self.supports), named)
        return self._snapshot

    def _origin(self) -> Hashable:
        return self._finished()._origin()

    def _inputs(self) -> Inputs:
        return self._finished()._inputs()

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        return self._finished()._symbolic_trace(inputs)


@dataclass(frozen=True, eq=False, repr=False)
class _FinishedGraph(SymbolicTarget):
    """Made by `Graph.with_data`."""

    message: graph_pb2.Graph
    arrays: dict[str, NDArray[Any]]  # with which it was built
    supports: dict[str, Support]
    named: dict[str, Any]

    def with_data(self, /, **data: Any) -> "_FinishedGraph":
        return replace(self, named=self.named | checked_copies(data, self.named, "the graph's named data"))

    def _origin(self) -> Hashable:
        return id(self.message)

    def _inputs(self) -> Inputs:
        return self._of_built_shapes({name: as_array(name, value) for name, value in self.named.items()})

    def _named_data(self) -> dict[str, Any]:
        return dict(self._inputs())

    def _of_built_shapes(self, inputs: Inputs) -> Inputs:
        for name, array in inputs.items():
            if array.shape != self.arrays[name].shape:
                raise InvalidArgumentError(
                    f"{name} has shape {array.shape}, but the graph was built for {self.arrays[name].shape}; "
                    "build a Graph for each shape, or write the model as a mixwell.Model"
                )
        return inputs

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        return SymbolicTrace(self.message, {**self.arrays, **self._of_built_shapes(inputs)})

    def _target_message(self, send: Sender) -> target_pb2.Target:
        return _encoded(self.message, {**self.arrays, **self._inputs()}, send)

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        return unconstrain_all(self.supports, values)

    def __repr__(self) -> str:
        return f"<Graph of {', '.join(self.supports)}>"


def _size(message: graph_pb2.Graph) -> tuple[int, ...]:
    return len(message.nodes), len(message.terms), len(message.variables), len(message.warnings)


def _encoded(message: graph_pb2.Graph, data: Mapping[str, Any], send: Sender) -> target_pb2.Target:
    target = target_pb2.Target(graph=message)
    for name, array in data.items():
        target.graph.data.add(name=name, tensor=send(name, array))
    return target


def symbolic_graph() -> Graph:
    graph = Graph()
    graph.symbolic = True
    return graph
