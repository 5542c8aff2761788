"""Follows the latents through a graph, with a result for each node that they reach."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.indexing import narrow
from mixwell.modeling.positions import Shape
from mixwell.modeling.pruning import ancestors
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, reshape, shrunk, transpose
from mixwell.v1 import graph_pb2

# ruff: noqa: SIM905 (lists of names read better as words)
ELEMENTWISE = frozenset(
    """neg reciprocal sqrt exp log log1p expm1 sin cos atan tanh abs sign floor sigmoid softplus lgamma
    digamma erf erfc erfcx log_ndtr logical_not add sub mul div pow xlogy logaddexp maximum minimum less
    less_equal equal logical_and logical_or erfinv ndtri i0e i1e stop_gradient gammainc gammaincc betainc
    where""".split()
)
VIEWS = frozenset(["broadcast", "reshape", "transpose", "slice"])
REDUCTIONS = frozenset(["sum", "reduce_max", "logsumexp"])
# Each input has its matrices in the last two axes, and all have the same axes before those.
OF_MATRICES = frozenset(
    """matmul cholesky inverse log_abs_det det_sign triangular_solve eigenvalues eigenvectors
    orthogonal_factor matrix_exp discrete_lyapunov""".split()
)
# What indices and conditions are made of. Any other function of known arrays is left to the server.
IN_NUMPY: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in (
            "add",
            "abs",
            "sign",
            "floor",
            "minimum",
            "maximum",
            "where",
            "less",
            "less_equal",
            "equal",
        )
    },
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_not")},
    "neg": np.negative,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "stop_gradient": np.asarray,
}
LOOPS = ("scan", "ode")  # each ends a body, which reads its "carry" nodes
Results = dict[int, Any]  # by a node's number; None where no latent reaches it


class Loop(NamedTuple):
    node: graph_pb2.Node  # the "scan" or the "ode"
    carries: list[int]
    entries: list[int]  # the "step" nodes
    entered: frozenset[int]  # this scan's number, and those of the scans around it


class Walk(ABC):
    def __init__(self, graph: Graph, given: Mapping[int, Any], entered: Iterable[int] = ()) -> None:
        """`given` has the results of the leaves. `entered` are the scans in whose step they are."""
        self.graph, self.nodes = graph, graph._message.nodes
        self._results, self._entered = dict(given), frozenset(entered)
        self._scans_around: dict[int, frozenset[int]] = {}
        self._is_constant: dict[int, bool] = {}
        self._constants: dict[int, Any] = {}

    @abstractmethod
    def _apply(self, node: graph_pb2.Node, results: Results) -> Any:
        """At least one of its inputs has a result."""

    @abstractmethod
    def _loop(self, loop: Loop, results: Results) -> list[Any]:
        """A result for each of the scan's. `results` has all that its step reads from outside."""

    @abstractmethod
    def _solve(self, loop: Loop, results: Results) -> Any:
        """The result of a differential equation, whose carries are the state and the time."""

    def _result(self, x: Value) -> Any:
        self._walk([x.node], self._results, self._entered)
        return self._results[x.node]

    def _walk(self, roots: Iterable[int], results: Results, entered: frozenset[int]) -> None:
        for number in ancestors(self.graph, roots, results):
            node = self.nodes[number]
            if not self._around(number) <= entered:
                continue  # its scan walks it
            if node.op in LOOPS:
                results[number] = self._enter(node, results, entered)
            elif node.op == "result":
                results[number] = (each := results[node.inputs[0]]) and each[node.attributes[0]]
            elif all(results[x] is None for x in node.inputs) or 0 in node.shape:
                results[number] = None if 0 not in node.shape else self._empty(node)
            else:
                results[number] = self._apply(node, results)

    def _empty(self, node: graph_pb2.Node) -> Any:
        return None

    def _around(self, number: int) -> frozenset[int]:
        for each in ancestors(self.graph, [number], self._scans_around):
            node = self.nodes[each]
            scans = frozenset[int]().union(*(self._scans_around[x] for x in node.inputs))
            if node.op in ("carry", "step"):
                scans |= {node.attributes[0]}
            self._scans_around[each] = scans - {node.attributes[0]} if node.op in LOOPS else scans
        return self._scans_around[number]

    def _enter(self, node: graph_pb2.Node, results: Results, entered: frozenset[int]) -> Any:
        own, body = node.attributes[0], ancestors(self.graph, node.inputs, results)
        read = {*node.inputs, *(x for number in body for x in self.nodes[number].inputs)}
        if all(results.get(x) is None for x in read):
            return None
        if node.op == "ode":
            return self._solve(Loop(node, list(node.inputs[:2]), [], entered | {own}), results)
        entries = [x for x in body if self.nodes[x].op == "step" and self.nodes[x].attributes[0] == own]
        carries = list(node.inputs[: node.attributes[2]])
        return self._loop(Loop(node, carries, entries, entered | {own}), results)

    def shape_of(self, number: int) -> Shape:
        return tuple(self.nodes[number].shape)

    def constant(self, number: int) -> NDArray[np.float64] | None:
        """Data, or a simple function of them, as a table with one setting."""
        for each in ancestors(self.graph, [number], self._is_constant):
            node = self.nodes[each]
            is_simple = node.op in IN_NUMPY or node.op in VIEWS or node.op in ("data", "constant")
            self._is_constant[each] = is_simple and all(self._is_constant[x] for x in node.inputs)
        if not self._is_constant[number]:
            return None
        for each in ancestors(self.graph, [number], self._constants):
            node = self.nodes[each]
            inputs = [self._constants[x] for x in node.inputs]
            if node.op in VIEWS:
                self._constants[each] = viewed(inputs[0], self.shape_of(node.inputs[0]), node)
            elif inputs:
                self._constants[each] = in_numpy(node.op, [with_rank(x, len(node.shape)) for x in inputs])
            else:
                array = self.graph._data[node.name] if node.op == "data" else node.value
                self._constants[each] = shrunk(np.asarray(array, np.float64)[None])
        return self._constants[number]


def in_numpy(op: str, operands: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    with np.errstate(all="ignore"):
        return shrunk(IN_NUMPY[op](*operands)).astype(np.float64, copy=False)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Axes of length 1 are added after the first, until `rank` axes follow it."""
    return x.reshape((x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:]))


def viewed(x: Tensor, shape: Shape, node: graph_pb2.Node) -> Tensor | None:
    """A view of each entry along the first axis of `x`, whose other axes broadcast to `shape`.

    None for a graph value whose repeats would have to be written out.
    """
    lead, lengths, wanted = x.shape[0], x.shape[1:], tuple(node.shape)
    if node.op == "broadcast":
        return reshape(x, (lead, *[1] * (len(wanted) - len(shape)), *lengths))
    if node.op == "transpose":
        return transpose(x, [0, *(axis + 1 for axis in node.attributes)])
    if node.op == "slice":
        axis, start, stop = node.attributes
        part = narrow(x, axis + 1, start, stop) if lengths[axis] > 1 else x
        return shrunk(part) if known(part) else part
    if [n for n in shape if n != 1] == [n for n in wanted if n != 1]:
        own = iter(length for length, n in zip(lengths, shape, strict=True) if n != 1)
        return reshape(x, (lead, *(1 if n == 1 else next(own) for n in wanted)))
    if all(length == 1 for length in lengths):
        return reshape(x, (lead, *[1] * len(wanted)))
    return shrunk(np.broadcast_to(x, (lead, *shape)).reshape(lead, *wanted)) if known(x) else None


def no_rule(node: graph_pb2.Node) -> Unsupported:
    return Unsupported(
        f"the operation {node.op!r} cannot depend on a discrete latent. Apply it to each class first, and "
        "choose among the results"
    )
