"""What one row of a long term computes, as a graph of scalars.

An element of a node is named by one position on each axis: a number, or `Picks` that give one for
every row. Views and gathers only change positions. A row's term is followed back through them and through
short axes, until only its inputs are left: products of a data row and coefficients, entries picked by group,
shared scalars, and data. An operation with no rule here is computed by the chain, and its result is an input.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.compiler import ELEMENTWISE, Graph, Interpreter, Node, Op
from mixwell_kernels.compiler.graph.nodes import Shape, replaced
from mixwell_kernels.compiler.ops.views import before_broadcast, before_squeeze, before_transpose

SHORT_AXIS = 32  # an axis up to this long is unrolled
_FEW_GROUPS = 4  # comparing with each is quicker than sorting by them
_MAX_NODES = 4000
_MAX_DEPTH = 150


class TooLongError(Exception):
    """The row's function is too large to be straight-line code."""


@dataclass(frozen=True, eq=False)
class Picks:
    """A position on one axis for every row. Equal picks are one object."""

    values: NDArray[np.int64]
    in_order: bool  # row i picks i


Position = int | Picks
Element = tuple[Any, ...]  # of positions; None stands for the whole of the axis that a product sums over


@dataclass(frozen=True)
class Column:
    """Data: one number for each row, or one vector, which makes it a matrix."""

    node: Node
    at: Element

    def values(self, interpreter: Interpreter) -> torch.Tensor:
        whole, at = interpreter.fold(self.node), [position for position in self.at if position is not None]
        whole = whole.movedim(self.at.index(None), -1) if None in self.at else whole
        picks = [position for position in at if isinstance(position, Picks)]
        if len(picks) == 1 and picks[0].in_order:
            return whole[tuple(x if isinstance(x, int) else slice(len(x.values)) for x in at)]
        return whole[tuple(x if isinstance(x, int) else torch.from_numpy(x.values) for x in at)]


@dataclass(frozen=True)
class Predictor:
    """A row of the matrix times the coefficients, which are the vector `node`."""

    node: Node
    matrix: Column


@dataclass(frozen=True)
class Effect:
    """The entry of the vector `node` that belongs to the row's group."""

    node: Node
    groups: Picks


@dataclass(frozen=True)
class Shared:
    """One element of `source`, the same in every row. `node` is that element as a vector."""

    node: Node
    source: Node
    at: Element


@dataclass(frozen=True)
class Setting:
    """One number from the data. It stays out of the code, so that new data need no new code."""

    value: float
    source: Node
    at: Element


Input = Predictor | Effect | Shared | Column | Setting


def _numbers(position: Position) -> Any:
    return position.values if isinstance(position, Picks) else position


def _distinct(shape: Shape, at: Element) -> int:
    """How many elements the rows can name."""
    return math.prod(n for n, position in zip(shape, at, strict=True) if isinstance(position, Picks))


def _piece(node: Node, at: Element) -> Node:
    """As a vector, the elements whose fixed positions are those given."""
    for axis, position in enumerate(at):
        node = node.slice(axis, position, position + 1) if isinstance(position, int) else node
    return node.reshape(node.size)


class RowFunction:
    """With no rows, it follows single elements back as far as it can, to the parameters."""

    def __init__(self, rows: int, interpreter: Interpreter) -> None:
        self.rows, self._interpreter, self.graph = rows, interpreter, Graph()
        self.leaves: dict[Input, Node] = {}
        self._elements: dict[tuple[Node, Element], Node] = {}
        self._picks: dict[bytes, Picks] = {}
        self._finite: dict[Node, bool] = {}
        self._depth = 0

    def picks(self, values: Any) -> Position:
        values = np.ascontiguousarray(values, np.int64).reshape(-1)
        if (values == values[0]).all():
            return int(values[0])
        key = hashlib.sha1(values.data, usedforsecurity=False).digest()
        if key not in self._picks:
            self._picks[key] = Picks(values, bool((values == np.arange(self.rows)).all()))
        return self._picks[key]

    def element(self, node: Node, at: Element) -> Node:
        if (node, at) not in self._elements:
            if self._depth > _MAX_DEPTH or len(self.graph) > _MAX_NODES:
                raise TooLongError
            self._depth += 1
            try:
                self._elements[node, at] = self._computed(node, at) or self._input(node, at)
            finally:
                self._depth -= 1
        return self._elements[node, at]

    def _leaf(self, source: Input) -> Node:
        if source not in self.leaves:
            self.leaves[source] = self.graph.parameter()
        return self.leaves[source]

    def _input(self, node: Node, at: Element) -> Node:
        moving = [axis for axis, position in enumerate(at) if isinstance(position, Picks)]
        if not node.varies:
            if moving:
                return self._leaf(Column(node, at))
            return self._leaf(Setting(self._interpreter.fold(node)[at].item(), node, at))
        if not moving:
            return self._leaf(Shared(_piece(node, at), node, at))
        lengths = [node.shape[axis] for axis in moving]
        if math.prod(lengths) <= _FEW_GROUPS:
            return self._chosen(node, at, moving[0], lambda fixed: self.element(node, fixed))
        vector, places = _piece(node, at), np.ravel_multi_index([at[axis].values for axis in moving], lengths)
        # The columns of a flattened matrix have the same groups, and so can share a pass.
        if (stride := math.gcd(vector.size, int(np.gcd.reduce(places - places[0])))) > 1:
            vector = _piece(vector.reshape(vector.size // stride, stride), (None, int(places[0]) % stride))
        places //= stride
        # Its rows have the same groups too.
        if 2 * (np.ptp(places) + 1) <= vector.size:
            vector, places = vector.slice(0, int(places.min()), int(places.max()) + 1), places - places.min()
        groups = self.picks(places)
        assert isinstance(groups, Picks)
        return self._leaf(Effect(vector, groups))

    def _chosen(self, node: Node, at: Element, axis: int, candidate: Callable[[Element], Node]) -> Node:
        """Computes every position on a short axis, and selects the row's own."""
        result = candidate(replaced(at, axis, 0))
        choice = self._leaf(Column(node.graph.arange(node.shape[axis]), (at[axis],)))
        for position in range(1, node.shape[axis]):
            chosen = choice.apply(Op.EQUAL, float(position))
            result = chosen.where(candidate(replaced(at, axis, position)), result)
        return result

    def _computed(self, node: Node, at: Element) -> Node | None:
        """None if the element is an input of the row."""
        if node.literal is not None:
            return self.graph.constant(node.literal)
        distinct = _distinct(node.shape, at)
        repeated = 2 * distinct <= self.rows  # so a chain computes it, once for many rows
        if moved := self._moved(node, at, selects=distinct == 1 or not repeated):
            return self.element(*moved)
        if not node.varies or repeated:
            return None
        if node.op in ELEMENTWISE:
            return self.graph.apply(node.op, [self.element(source, at) for source in node.inputs])
        if node.op is Op.MATMUL:
            a, b = node.inputs
            return self._product([(a, (*at[:-1], None)), (b, (*at[:-2], None, at[-1]))], a.shape[-1])
        if node.op in (Op.SUM, Op.REDUCE_MAX):
            return self._reduction(node, at)
        if node.op in (Op.CONCAT, Op.CUMSUM) and node.shape[axis := node.axis] <= SHORT_AXIS:
            if isinstance(at[axis], Picks):
                return self._chosen(node, at, axis, lambda fixed: self.element(node, fixed))
            _, reverse = node.attributes  # a fixed position in a concat has moved to one of its inputs
            covered = range(at[axis], node.shape[axis]) if reverse else range(at[axis] + 1)
            terms = [self.element(node.inputs[0], replaced(at, axis, x)) for x in covered]
            return self._combined(Op.ADD, terms)
        return None

    def _moved(self, node: Node, at: Element, selects: bool) -> tuple[Node, Element] | None:
        """The same element in an input, if the operation only moves elements."""
        if node.op is Op.BROADCAST:
            return node.core, before_broadcast(at, node.core.shape)
        if node.op is Op.TRANSPOSE:
            return node.inputs[0], before_transpose(at, node.attributes)
        if node.op is Op.RESHAPE:
            return node.inputs[0], self.reshaped(at, node.shape, node.inputs[0].shape)
        if node.op not in (Op.SLICE, Op.GATHER, Op.CONCAT) or not (selects and node.varies):
            return None
        source, axis = node.inputs[0], node.axis
        position = _numbers(at[axis])
        if node.op is Op.SLICE:
            _, start, _ = node.attributes
            return source, replaced(at, axis, self.picks(position + start))
        if node.op is Op.GATHER:
            index = self._interpreter.fold(node.inputs[1]).numpy()
            return source, replaced(at, axis, self.picks(index[position]))
        for source in node.inputs:
            if np.min(position) >= 0 and np.max(position) < source.shape[axis]:
                return source, replaced(at, axis, self.picks(position))
            position = position - source.shape[axis]
        return None

    def reshaped(self, at: Element, shape: Shape, original: Shape) -> Element:
        if (same := before_squeeze(at, shape, original)) is not None:
            return same
        flat = np.ravel_multi_index([_numbers(position) for position in at], shape)
        return tuple(map(self.picks, np.unravel_index(flat, original)))

    @staticmethod
    def _combined(op: Op, parts: Sequence[Node]) -> Node:
        return functools.reduce(lambda x, y: x.apply(op, y), parts)

    def _reduction(self, node: Node, at: Element) -> Node | None:
        (source,), axes, positions = node.inputs, node.attributes, iter(at)
        whole = tuple(None if axis in axes else next(positions) for axis in range(len(source.shape)))
        if (node.op, source.op, len(axes)) == (Op.SUM, Op.MUL, 1):
            return self._product([(factor, whole) for factor in source.inputs], source.shape[axes[0]])
        if source.size > SHORT_AXIS * node.size:
            return None
        parts = []
        for inner in np.ndindex(*(source.shape[axis] for axis in axes)):
            fixed = iter(inner)
            parts.append(self.element(source, tuple(next(fixed) if x is None else x for x in whole)))
        return self._combined(Op.ADD if node.op is Op.SUM else Op.MAXIMUM, parts)

    def _product(self, factors: list[tuple[Node, Element]], length: int) -> Node | None:
        for (data, data_at), (weights, weights_at) in factors, factors[::-1]:
            if length < 3 or data.varies or not any(isinstance(position, Picks) for position in data_at):
                continue
            at = before_broadcast(weights_at, weights.core.shape)
            if None in at and _distinct(weights.core.shape, at) <= SHORT_AXIS and self._is_finite(data.core):
                return self._predictor(Column(data, data_at), weights.core, at)
        if length > SHORT_AXIS:
            return None
        terms = [
            [self.element(node, replaced(at, at.index(None), position)) for node, at in factors]
            for position in range(length)
        ]
        return self._combined(Op.ADD, [a * b for a, b in terms])

    def _predictor(self, matrix: Column, weights: Node, at: Element) -> Node:
        for axis, position in enumerate(at):
            if isinstance(position, Picks):
                return self._chosen(weights, at, axis, lambda fixed: self._predictor(matrix, weights, fixed))
        return self._leaf(Predictor(_piece(weights, at), matrix))

    def _is_finite(self, data: Node) -> bool:
        """A row of NaN that the model drops would spoil a matrix product all the same."""
        if data not in self._finite:
            self._finite[data] = math.isfinite(self._interpreter.fold(data).sum())
        return self._finite[data]
