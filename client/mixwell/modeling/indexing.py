"""Reading and writing by index, for every kind of indexing that a library has.

A front end states an access in one of two forms, and `numpy_coordinates` and `numpy_places` make them
from a NumPy key:

- Coordinates: for each axis of the array, a tensor of indices that broadcasts to the result's shape.
  `read` and `write` look at known indices, and make slices where they can and otherwise gathers along as
  few axes as possible, which is the form that compiles to the quickest loops.
- Places: row-major offsets into the array. The `_at` functions never look at them, so the graph depends
  on shapes alone, and new indices compile nothing.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mixwell.modeling import tensors
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, concat, flatten, known, lift, reshape, shrunk, where

MAX_COMPARISONS = 1 << 22  # an index that depends on a parameter is compared with every possible index


def read(x: Tensor, coordinates: Sequence[Tensor], shape: Shape) -> Tensor:
    """`x[tuple(coordinates)]`, broadcast to `shape`."""
    if known(x, *coordinates):
        return np.broadcast_to(x[tuple(coordinates)], shape)
    if 0 in shape:
        return np.zeros(shape)
    x, coordinates = lift(tensors.graph_of(x, *coordinates), x), _aligned(coordinates, len(shape))
    groups = _independent_groups(coordinates)
    sizes = [[x.shape[axis] for axis in group.axes] for group in groups]
    x = tensors.transpose(x, [axis for group in groups for axis in group.axes]).reshape(map(math.prod, sizes))
    for number, group in enumerate(groups):
        x = read_along(x, flatten(_places([coordinates[axis] for axis in group.axes], sizes[number])), number)
    spanned = [axis for group in groups for axis in group.result_axes]
    x = tensors.transpose(x.reshape(shape[axis] for axis in spanned), np.argsort(spanned).tolist())
    return x.reshape(n if axis in spanned else 1 for axis, n in enumerate(shape)).broadcast(shape)


def write(x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, add: bool) -> Tensor:
    """`x` with `updates` set at, or added to, the places given. Of two set at one place, the last stays."""
    if not np.size(updates):
        return x
    graph, shape, size = tensors.graph_of(x, updates, *coordinates), np.shape(x), np.size(x)
    places = broadcast(_places(_aligned(coordinates, np.ndim(updates)), shape), np.shape(updates))
    places, updates = flatten(places), flatten(updates)
    if not known(places):
        if graph.symbolic and not tensors.varies(places):
            if not add:
                raise Unsupported("which of two updates at one place stays depends on the data")
            return sums_at(shape, places, lift(graph, updates)) + x
        hits = _matches(places, size)
        sums = hits.where(lift(graph, reshape(updates, [places.size, 1])), 0).sum(0).reshape(shape)
        return sums + x if add else where(hits.sum(0).reshape(shape), sums, x)
    if block := _block(places, shape):
        axis, start, stop = block
        ends = (0, start), (start, stop), (stop, shape[axis])
        before, middle, after = (narrow(x, axis, *pair) for pair in ends)
        updates = reshape(updates, middle.shape)
        return concat([before, middle + updates if add else updates, after], axis)
    x = flatten(x)
    if add:
        totals = np.bincount(places, updates, size) if known(updates) else updates.group_sums(places, size)
        return reshape(x + totals, shape)
    sources = np.full(size, -1)
    sources[places] = np.arange(len(places))
    return reshape(where(sources >= 0, read(updates, [sources.clip(0)], (size,)), x), shape)


def read_at(x: Value, places: Tensor) -> Value:
    return flatten(x).take(places)


def sums_at(shape: Shape, places: Value, addends: Value) -> Value:
    """Zeros of this shape, with each addend added at its place."""
    addends = flatten(addends.broadcast(places.shape))
    return addends.group_sums(flatten(places), math.prod(shape)).reshape(shape)


def set_at(x: Value, places: Value, updates: Value) -> Value:
    """Updates that share a place are averaged."""
    counts = sums_at(x.shape, places, x.graph.value(1))
    return counts.where(sums_at(x.shape, places, updates) / counts.apply("maximum", 1), x)


def pool(sources: Sequence[Tensor]) -> Tensor:
    """A zero, then the elements of each source.

    Any operation of a library that only copies elements, or fills in zeros, can be run on `pool_places`
    of its sources. It then returns the places in this pool of its result.
    """
    return concat([np.zeros(1), *map(flatten, sources)], 0)


def pool_places(shapes: Sequence[Shape]) -> list[Any]:
    ends = np.cumsum([1, *map(math.prod, shapes)])
    return [np.arange(*ends[at : at + 2]).reshape(shape) for at, shape in enumerate(shapes)]


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A slice. One that lies within a piece of a concatenation is taken from that piece."""
    if known(x):
        return x[(slice(None),) * axis + (slice(start, stop),)]
    if stop <= start:
        return np.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :]))
    node, offset = x.graph.definition(x), 0
    for piece in tensors.inputs_of(x) if node.op == "concat" and node.attributes[0] == axis else ():
        if offset <= start and stop <= offset + piece.shape[axis]:
            return narrow(piece, axis, start - offset, stop - offset)
        offset += piece.shape[axis]
    return x if stop - start == x.shape[axis] else x.narrow(axis, start, stop - start)


def select(x: Tensor, axis: int, index: int) -> Tensor:
    return reshape(narrow(x, axis, index, index + 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    grids = np.indices(x.shape, sparse=True)
    return read(x, [np.flip(grid) if axis in axes else grid for axis, grid in enumerate(grids)], x.shape)


def pad(x: Tensor, axis: int, before: int, after: int, filler: Tensor) -> Tensor:
    """A negative width adds nothing."""
    shapes = ((*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (before, after))
    first, last = (broadcast(filler, shape) for shape in shapes)
    return concat([first, x, last], axis)


def nonnegative(index: Tensor, length: int) -> Tensor:
    """A negative index counts from the end."""
    return index % length if known(index) else (index < 0).where(index + length, index)


def numpy_coordinates(shape: Shape, key: Sequence[Any]) -> tuple[list[Tensor], Shape]:
    """The coordinates of `x[key]` and their shape. A graph value in `key` is an array of whole numbers."""
    plain = _PlainKey(shape, key)
    coordinates: list[Tensor] = [shrunk(plain.indices(axis)) for axis in range(len(shape))]
    for axis, index in plain.computed.items():
        coordinates[axis] = read(index, [coordinates[axis]], coordinates[axis].shape)
    return coordinates, plain.applied(0).shape


def numpy_places(graph: Graph, shape: Shape, key: Sequence[Any]) -> Value:
    """The places of `x[key]`."""
    zeroed = tuple(entry if known(entry) else np.zeros(entry.shape, int) for entry in key)
    places, plain = graph.value(np.arange(math.prod(shape)).reshape(shape)[zeroed]), _PlainKey(shape, key)
    for axis, index in plain.computed.items():
        _require_in_range(index, shape[axis])
        places = places + index.take(plain.indices(axis)) * math.prod(shape[axis + 1 :])
    return places


class _PlainKey:
    """A key that NumPy can apply: each graph value in it is replaced by the places of its own elements."""

    def __init__(self, shape: Shape, key: Sequence[Any]) -> None:
        self._shape, self._key = list(shape), list(key)
        self.computed: dict[int, Value] = {}  # those values, flat, by the axis that each indexes
        axis = 0
        for number, entry in enumerate(key):
            if isinstance(entry, Value):
                self.computed[axis] = flatten(nonnegative(entry, shape[axis]))
                self._shape[axis] = entry.size
                self._key[number] = np.arange(entry.size).reshape(entry.shape)
            axis += 0 if entry is None else entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1

    def applied(self, array: Any) -> Any:
        return np.broadcast_to(array, self._shape)[tuple(self._key)]

    def indices(self, axis: int) -> Any:
        """For each element of the result, its index along `axis`, or into `computed[axis]`."""
        return self.applied(np.indices(self._shape, sparse=True)[axis])


class _Group(NamedTuple):
    axes: list[int]  # of the array
    result_axes: list[int]  # along which their coordinates change


def _independent_groups(coordinates: Sequence[Tensor]) -> list[_Group]:
    """No two share an axis of the result, so each is one gather."""
    groups: list[_Group] = []
    for axis, index in enumerate(coordinates):
        axes, spans = {axis}, {each for each, n in enumerate(index.shape) if n > 1}
        for joined in [group for group in groups if spans.intersection(group.result_axes)]:
            groups.remove(joined)
            axes, spans = axes.union(joined.axes), spans.union(joined.result_axes)
        groups.append(_Group(sorted(axes), sorted(spans)))
    return sorted(groups)


def _aligned(coordinates: Sequence[Tensor], ndim: int) -> list[Tensor]:
    indices = [shrunk(c).astype(np.int64) if known(c) else c for c in coordinates]
    return [reshape(c, (1,) * (ndim - c.ndim) + c.shape) for c in indices]


def _places(coordinates: list[Tensor], shape: Sequence[int]) -> Tensor:
    places = coordinates[0] if coordinates else np.zeros((), np.int64)
    for index, length in zip(coordinates[1:], shape[1:], strict=True):
        _require_in_range(index, length)
        if not known(index) and tensors.reads(index, "latent") and not tensors.varies(index):
            index = index.graph.value(np.arange(length)).take(index)  # a gather, whose range is checked
        places = places * length + index
    return places


def _require_in_range(index: Tensor, length: int) -> None:
    """Once indices are merged into places, one that is too large would quietly reach into the next row."""
    if not known(index) and index.graph.symbolic and not tensors.varies(index):
        inside = (index >= 0).apply("logical_and", index < length)
        index.graph.require("the check that an index is in range (indices start at 0)", inside)


def _block(places: Any, shape: Shape) -> tuple[int, int, int] | None:
    """The axis, start and stop of the slice that has exactly these places."""
    everywhere = np.arange(math.prod(shape)).reshape(shape)
    for axis, start in enumerate(map(int, np.unravel_index(places[0], shape)) if shape else ()):
        stop = start + len(places) * shape[axis] // everywhere.size
        if np.array_equal(places, narrow(everywhere, axis, start, stop).ravel()):
            return axis, start, stop
    return None


def read_along(x: Value, index: Tensor, axis: int) -> Value:
    """`index` is a vector, and may depend on a parameter."""
    if known(index):
        start = int(index[0])
        if not np.array_equal(index, np.arange(start, start + len(index))):
            return x.take(index, axis)
        return narrow(x, axis, start, start + len(index))
    if not tensors.varies(index):
        return x.take(index, axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    hits = _matches(index, x.shape[axis], x.size // x.shape[axis])
    hits = hits.reshape((*hits.shape, *[1] * len(after)))
    return hits.where(x.reshape((*before, 1, x.shape[axis], *after)), 0).sum(axis + 1)


def _matches(index: Value, length: int, width: int = 1) -> Value:
    if index.size * length * width > MAX_COMPARISONS:
        raise Unsupported(
            f"an index that depends on a parameter takes more than the limit of {MAX_COMPARISONS:,} "
            "comparisons; index by data, or choose with `where`"
        )
    return index.reshape([index.size, 1]).apply("equal", np.arange(length))
