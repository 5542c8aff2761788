"""Finds the *scope* of each element of a node: the elements of discrete latents on which it may depend.

A node's scopes are an array of ids, (width, *shape), decreasing along the first axis and padded with -1. An
axis along which they only repeat may have length 1. A scope may hold more than is needed, and never less.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.modeling.discrete.enumeration import Enumeration
from mixwell.modeling.discrete.latents import MAX_TABLE, MAX_WIDTH, Latent, Latents
from mixwell.modeling.discrete.lookups import Ints, distinct
from mixwell.modeling.discrete.tables import taken
from mixwell.modeling.discrete.walk import (
    ELEMENTWISE,
    OF_MATRICES,
    REDUCTIONS,
    VIEWS,
    Loop,
    Results,
    Walk,
    no_rule,
    viewed,
    with_rank,
)
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.pruning import value_at
from mixwell.modeling.tensors import shrunk
from mixwell.v1 import graph_pb2


@dataclass(frozen=True)
class Wide:
    """In place of the scopes of a node, if one that it depends on has more than MAX_WIDTH elements."""

    ids: Ints  # of that one


Scope = Any  # an array, a Wide, or None for a node that reads no latent


class Scopes(Walk):
    def __init__(self, graph: Graph, latents: Latents) -> None:
        super().__init__(graph, {})
        self._latents = latents

    def add(self, latent: Latent) -> None:
        self._results[latent.value.node] = latent.ids[None]

    def of(self, x: Value) -> Scope:
        return self._result(x)

    def width(self, x: Value) -> float:
        scopes = self.of(x)
        return 0 if scopes is None else math.inf if isinstance(scopes, Wide) else len(scopes)

    def _empty(self, node: graph_pb2.Node) -> Scope:
        return np.full([1] * (len(node.shape) + 1), -1)

    def _apply(self, node: graph_pb2.Node, results: Results) -> Scope:
        inputs, rank = [results[x] for x in node.inputs], len(node.shape)
        if wide := next((x for x in inputs if isinstance(x, Wide)), None):
            return wide
        if node.op in ELEMENTWISE:
            return _union(self._that_matter(node, inputs), rank)
        if node.op in VIEWS:
            return viewed(inputs[0], self.shape_of(node.inputs[0]), node)
        if node.op in REDUCTIONS:
            axes = [axis + 1 for axis in node.attributes]
            return (
                merged
                if isinstance(merged := _merged(inputs[0], axes), Wide)
                else merged.squeeze(tuple(axes))
            )
        if node.op == "matmul":
            return _union([self._side_of_product(node, inputs[side], side) for side in (0, 1)], rank)
        if node.op in OF_MATRICES:
            each = _union([_merged(x, [x.ndim - 2, x.ndim - 1]) for x in inputs if x is not None], 0)
            return (
                each
                if isinstance(each, Wide)
                else each.reshape(*each.shape[:-2], *[1] * (rank + 3 - each.ndim))
            )
        rules = {
            "gather": self._gather,
            "scatter": self._scatter,
            "cumsum": self._cumsum,
            "concat": self._concat,
        }
        if node.op not in rules:
            raise no_rule(node)
        return rules[node.op](node, node.attributes[0] + 1, *inputs)  # type: ignore[operator]

    def _that_matter(self, node: graph_pb2.Node, inputs: list[Scope]) -> list[Scope]:
        """Data can rule an operand out, by a mask or by a factor of zero."""
        rank = len(node.shape)
        if node.op == "where" and inputs[0] is None and (mask := self.constant(node.inputs[0])) is not None:
            return [_masked(inputs[1], mask != 0, rank), _masked(inputs[2], mask == 0, rank)]
        for side in {"mul": (0, 1), "pow": (1,)}.get(node.op, ()):
            if inputs[side] is None and (factor := self.constant(node.inputs[side])) is not None:
                return [_masked(inputs[1 - side], factor != 0, rank)]
        return inputs

    def _side_of_product(self, node: graph_pb2.Node, scopes: Scope, side: int) -> Scope:
        """Along the axes of rows, of the inner index, and of columns, before the middle one is merged."""
        if scopes is None:
            return None
        scopes, other = np.expand_dims(scopes, -3 if side else -1), self.constant(node.inputs[1 - side])
        if other is not None and not other.all():
            mask = np.expand_dims(other != 0, -1 if side else -3)
            if math.prod(np.broadcast_shapes(mask.shape, scopes.shape)) <= MAX_TABLE:
                scopes = np.where(mask, scopes, -1)
        merged = _merged(scopes, [scopes.ndim - 2])
        return merged if isinstance(merged, Wide) else merged.squeeze(-2)

    def _gather(self, node: graph_pb2.Node, axis: int, source: Scope, index: Scope) -> Scope:
        own = None
        if index is not None:
            own = index.reshape(
                len(index), *(index.shape[1] if at == axis else 1 for at in range(1, len(node.shape) + 1))
            )
        if source is None or source.shape[axis] == 1:
            return _union([source, own], len(node.shape))
        places = self._possible_indices(node.inputs[1], index)
        if places is None or places.min() < 0 or places.max() >= source.shape[axis]:
            return _union([_merged(source, [axis]), own], len(node.shape))
        return _union([*(taken(source, each[None], axis) for each in places), own], len(node.shape))

    def _possible_indices(self, number: int, scopes: Scope) -> Any:
        """A table of all that an index can be, if data and latents alone decide it."""
        if scopes is None or self._around(number):
            return self.constant(number)
        index = value_at(self.graph, number)
        table = Enumeration(self.graph, self._latents, scopes, index.size, "an index ties").tables.of(index)
        return np.unique(table, axis=0) if isinstance(table, np.ndarray) else None

    def _scatter(self, node: graph_pb2.Node, axis: int, source: Scope, index: Scope) -> Scope:
        if index is not None:
            raise no_rule(node)
        if (data := self.constant(node.inputs[1])) is None:
            return _merged(source, [axis])
        (length,), count = self.shape_of(node.inputs[1]), node.attributes[1]
        rows = np.moveaxis(source, axis, 0)
        rows, groups = (
            np.broadcast_to(rows, (length, *rows.shape[1:])),
            np.resize(data, length).astype(np.int64),
        )
        kept = distinct([groups, *rows.reshape(length, -1).T])[0]  # a group's rows mostly repeat one scope
        kept = kept[np.argsort(groups[kept], kind="stable")]
        groups = groups[kept]
        ranks = np.arange(len(kept)) - np.searchsorted(groups, groups)
        if groups[0] < 0 or groups[-1] >= count or (ranks.max() + 1) * count * rows[0].size > MAX_TABLE:
            return _merged(source, [axis])
        slots = np.full((ranks.max() + 1, count, *rows.shape[1:]), -1)
        slots[ranks, groups] = rows[kept]
        slots = np.moveaxis(slots, 1, axis + 1)
        return _compact(slots.reshape(-1, *slots.shape[2:]))

    def _cumsum(self, node: graph_pb2.Node, axis: int, source: Scope) -> Scope:
        if not 1 < (length := source.shape[axis]) <= MAX_WIDTH:
            return _merged(source, [axis])
        counted = np.tri(length, dtype=bool)  # by a term's place, then that of the sum
        counted = (counted if node.attributes[1] else counted.T).reshape(
            length, length, *[1] * (source.ndim - axis - 1)
        )
        return _union(
            [np.where(counted[at], source.take([at], axis), -1) for at in range(length)], source.ndim - 1
        )

    def _concat(self, node: graph_pb2.Node, axis: int, *pieces: Scope) -> Scope:
        given = [x for x in pieces if x is not None]
        common = np.broadcast_shapes(*((1, *x.shape[1:axis], 1, *x.shape[axis + 1 :]) for x in given))
        joined = np.full(
            (max(map(len, given)), *common[1:axis], node.shape[axis - 1], *common[axis + 1 :]), -1
        )
        ends = np.cumsum([self.shape_of(x)[axis - 1] for x in node.inputs])
        for part, piece in zip(np.split(joined, ends[:-1], axis), pieces, strict=True):
            if piece is not None:
                part[: len(piece)] = piece
        return shrunk(joined)

    def _loop(self, loop: Loop, results: Results) -> list[Scope]:
        """A carry may hold something of any earlier step, so all steps have the scopes of all."""
        count, arguments = len(loop.carries), dict[int, Scope]()
        for number in loop.entries:
            scopes = results[self.nodes[number].inputs[0]]
            scopes = _merged(scopes, [1]) if isinstance(scopes, np.ndarray) else scopes
            arguments[number] = scopes[:, 0] if isinstance(scopes, np.ndarray) else scopes
        state = [results[self.nodes[x].inputs[0]] for x in loop.carries]
        while True:
            inner = results | arguments | dict(zip(loop.carries, state, strict=True))
            self._walk(loop.node.inputs, inner, loop.entered)
            following = [inner[x] for x in loop.node.inputs[count:]]
            ranks = [len(self.shape_of(x)) for x in loop.node.inputs[count:]]
            grown = [_union([x, y], rank) for x, y, rank in zip(state, following, ranks, strict=False)]
            if all(map(_same, state, grown)):
                break
            state = grown
        stacked = [x[:, None] if isinstance(x, np.ndarray) else x for x in following[count:]]
        ranks[count:] = [rank + 1 for rank in ranks[count:]]
        return [
            np.full([1] * (n + 1), -1) if x is None else x
            for x, n in zip(state + stacked, ranks, strict=True)
        ]

    def _solve(self, loop: Loop, results: Results) -> Scope:
        """A state has the scopes of its start, of the first time, and of all that its rate ever reads."""
        rates, times = loop.node.inputs[2:4]
        rank, batch = (len(self.shape_of(x)) for x in loop.carries)
        start, first_time = (results[self.nodes[x].inputs[0]] for x in loop.carries)
        state = _union([start, _extended(first_time, rank)], rank)
        while True:
            inner = results | dict(zip(loop.carries, (state, first_time), strict=True))
            self._walk([rates], inner, loop.entered)
            if _same(state, grown := _union([state, inner[rates]], rank)):
                break
            state = grown
        over_time = np.expand_dims(state, batch + 1) if isinstance(state, np.ndarray) else state
        scopes = _union([over_time, _extended(results[times], rank + 1)], rank + 1)
        return np.full([1] * (rank + 2), -1) if scopes is None else scopes


def _extended(scopes: Scope, rank: int) -> Scope:
    """With axes of length 1 at the end, as those of a node with `rank` axes."""
    if not isinstance(scopes, np.ndarray):
        return scopes
    return scopes.reshape(*scopes.shape, *[1] * (rank + 1 - scopes.ndim))


def _same(old: Scope, new: Scope) -> bool:
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return np.array_equal(old, new)
    return type(old) is type(new)


def _masked(scopes: Scope, mask: Any, rank: int) -> Scope:
    if scopes is None or mask.all():
        return scopes
    return _compact(np.where(with_rank(mask, rank), with_rank(scopes, rank), -1))


def _union(each: Iterable[Scope], rank: int) -> Scope:
    """Of nodes that broadcast together."""
    given = list({id(x): x for x in each if x is not None}.values())
    if wide := next((x for x in given if isinstance(x, Wide)), None):
        return wide
    arrays = [with_rank(x, rank) for x in given]
    if len(arrays) < 2 or all(np.array_equal(x, arrays[0]) for x in arrays[1:]):
        return arrays[0] if arrays else None
    shape = np.broadcast_shapes(*(x.shape[1:] for x in arrays))
    return _compact(np.concatenate([np.broadcast_to(x, (len(x), *shape)) for x in arrays]))


def _merged(scopes: Ints, axes: Sequence[int]) -> Scope:
    """The union along these axes, which stay with length 1."""
    shape = [1 if axis in axes else n for axis, n in enumerate(scopes.shape)]
    return _compact(np.moveaxis(scopes, axes, range(len(axes))).reshape(-1, *shape[1:]))


def _compact(ids: Ints) -> Scope:
    """From ids in any order, with repeats."""
    if len(ids) > 1:
        ids = -np.sort(-ids, axis=0)
        ids[1:][ids[1:] == ids[:-1]] = -1
        ids = -np.sort(-ids, axis=0)
    widths = (ids >= 0).sum(0)
    if widths.max() > MAX_WIDTH:
        return Wide(ids.reshape(len(ids), -1)[: widths.max(), widths.argmax()])
    return shrunk(ids[: max(widths.max(), 1)])
