"""Tensors that are either known arrays or graph values.

A front end leaves to its library whatever depends on data alone, so only the rest becomes nodes. That
settles shapes too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, ScanStep, Value
from mixwell.modeling.refusals import Unsupported

Tensor = Any  # a Value, or a NumPy array or number


def known(*tensors: Tensor) -> bool:
    """Whether all are plain arrays or numbers."""
    for x in tensors:  # noqa: SIM110 (a generator is three times as slow, and front ends ask at every step)
        if isinstance(x, Value):
            return False
    return True


def graph_of(*tensors: Tensor) -> Graph:
    return next(x.graph for x in tensors if isinstance(x, Value))


def shrunk(array: Any) -> NDArray[Any]:
    """With length 1 on each axis along which it only repeats."""
    array = np.asarray(array)
    for axis in range(array.ndim if array.size else 0):
        first = array[(slice(None),) * axis + (slice(1),)]
        if not array.strides[axis] or (array == first).all():
            array = first
    return array


def lift(graph: Graph, x: Tensor) -> Value:
    """As a value of the graph. An array is sent without its repeats."""
    if isinstance(x, Value):
        return x
    if np.iscomplexobj(x):
        raise Unsupported("complex numbers are not supported; write the model with real ones")
    core = shrunk(x)
    return graph.value(float(core.item()) if core.size == 1 else core).broadcast(np.shape(x))


def lift_all(*tensors: Tensor) -> list[Value]:
    """At least one is a value already."""
    graph = graph_of(*tensors)
    return [lift(graph, x) for x in tensors]


def inputs_of(x: Value) -> list[Value]:
    nodes = x.graph._message.nodes
    return [Value(x.graph, number, tuple(nodes[number].shape)) for number in nodes[x.node].inputs]


def literal(x: Tensor) -> float | None:
    """The value of every element, if there is plainly only one."""
    if known(x):
        return float(core.item()) if (core := shrunk(x)).size == 1 else None
    node = x.graph.definition(x)
    if node.op in ("broadcast", "reshape"):
        return literal(inputs_of(x)[0])
    return node.value if node.op == "constant" else None


def varies(x: Value) -> bool:
    """Whether it may depend on a parameter. In a scan, a step's data is a value that does not."""
    return reads(x, "parameter", "carry")


def reads(x: Value, *ops: str) -> bool:
    """Whether it depends on a node of one of these operations. "latent" is a discrete latent."""
    seen, pending = {x.node}, [x]
    while pending:
        if x.graph.definition(latest := pending.pop()).op in ops:
            return True
        fresh = [source for source in inputs_of(latest) if source.node not in seen]
        seen.update(source.node for source in fresh)
        pending += fresh
    return False


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return np.broadcast_to(x, shape) if known(x) else x.broadcast(map(int, shape))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return np.reshape(x, shape) if known(x) else x.reshape(map(int, shape))


def flatten(x: Tensor) -> Tensor:
    return reshape(x, [np.size(x)])


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.transpose([int(axis) for axis in order])


def move_axis(x: Tensor, axis: int, to: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(to % x.ndim, order.pop(axis))
    return transpose(x, order)


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    if known(*pieces):
        return np.concatenate(pieces, axis)
    graph, filled = graph_of(*pieces), [piece for piece in pieces if piece.shape[axis]]
    return graph.concat([lift(graph, piece) for piece in filled or pieces], int(axis))


def stack(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([reshape(x, (*np.shape(x)[:axis], 1, *np.shape(x)[axis:])) for x in pieces], axis)


def apply(op: str, *operands: Tensor) -> Value:
    """One of the graph's elementwise operations, on at least one value."""
    first, *others = lift_all(*operands)
    return first.apply(op, *others)


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """A condition that the data settle leaves no node."""
    if known(condition, chosen, otherwise):
        return np.where(condition, chosen, otherwise)
    if known(condition) and (choice := literal(condition)) is not None:
        shape = np.broadcast_shapes(*map(np.shape, (condition, chosen, otherwise)))
        return broadcast(chosen if choice else otherwise, shape)
    return apply("where", condition, chosen, otherwise)


def scan(
    graph: Graph, step: ScanStep, init: Sequence[Tensor], xs: Sequence[Tensor], length: int
) -> tuple[list[Value], list[Value]]:
    """`Graph.scan`, with whatever is known lifted."""

    def lifted(*parts: Sequence[Tensor]) -> Any:
        return [[lift(graph, x) for x in part] for part in parts]

    init, xs = lifted(init, xs)
    return graph.scan(lambda carries, entries: lifted(*step(carries, entries)), init, xs, length)
