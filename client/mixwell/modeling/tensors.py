"""Tensors that are either known arrays or graph values.

A front end leaves to its library whatever depends on data alone, so only the rest becomes nodes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value

Tensor = Any  # a Value, or a NumPy array or number


class Unsupported(Exception):
    """The graph cannot express this. The message names the operation and a remedy."""


def known(*tensors: Tensor) -> bool:
    return not any(isinstance(x, Value) for x in tensors)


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
    if isinstance(x, Value):
        return x
    if np.iscomplexobj(x):
        raise Unsupported("complex numbers are not supported; write the model with real ones")
    core = shrunk(x)
    return graph.value(float(core.item()) if core.size == 1 else core).broadcast(np.shape(x))


def inputs_of(x: Value) -> list[Value]:
    placeholders = [Value(x.graph, number, ()) for number in x.graph.definition(x).inputs]
    return [Value(x.graph, p.node, tuple(x.graph.definition(p).shape)) for p in placeholders]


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
    seen, pending = {x.node}, [x]
    while pending:
        if x.graph.definition(latest := pending.pop()).op in ("parameter", "carry"):
            return True
        fresh = [source for source in inputs_of(latest) if source.node not in seen]
        seen.update(source.node for source in fresh)
        pending += fresh
    return False


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    return np.broadcast_to(x, shape) if known(x) else x.broadcast(map(int, shape))


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    return np.reshape(x, shape) if known(x) else x.reshape(map(int, shape))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.transpose([int(axis) for axis in order])


def move_axis(x: Tensor, axis: int, place: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(place % x.ndim, order.pop(axis))
    return transpose(x, order)


def concat(pieces: Sequence[Tensor], axis: int) -> Tensor:
    if known(*pieces):
        return np.concatenate(pieces, axis)
    graph, filled = graph_of(*pieces), [piece for piece in pieces if piece.shape[axis]]
    return graph.concat([lift(graph, piece) for piece in filled or pieces], int(axis))


def stack(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([reshape(x, (*np.shape(x)[:axis], 1, *np.shape(x)[axis:])) for x in pieces], axis)


def apply(op: str, *operands: Tensor) -> Tensor:
    """An elementwise operation on at least one value. Conditions that the data settle leave no node."""
    graph, shape = graph_of(*operands), np.broadcast_shapes(*map(np.shape, operands))
    if op == "where" and known(operands[0]) and (choice := literal(operands[0])) is not None:
        return broadcast(operands[1 if choice else 2], shape)
    return graph.apply(op, *(lift(graph, x) for x in operands)).broadcast(shape)


def where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    if known(condition, chosen, otherwise):
        return np.where(condition, chosen, otherwise)
    return apply("where", condition, chosen, otherwise)
