"""Reading and writing by index, for every kind of indexing that a library has.

A front end states an access as coordinates: for each axis of the array, a tensor of places that
broadcasts to the result's shape. Here they become slices where they can, and otherwise gathers along
as few axes as possible, which is the form that compiles to the quickest loops.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mixwell.modeling.graph import Shape, Value
from mixwell.modeling.tensors import (
    Tensor,
    Unsupported,
    broadcast,
    concat,
    graph_of,
    inputs_of,
    known,
    lift,
    reshape,
    shrunk,
    transpose,
    varies,
    where,
)

MAX_COMPARISONS = 1 << 22  # an index that depends on a parameter is compared with every place


def read(x: Tensor, coordinates: Sequence[Tensor], shape: Shape) -> Tensor:
    """`x[tuple(coordinates)]`, broadcast to `shape`."""
    if known(x, *coordinates):
        return np.broadcast_to(x[tuple(coordinates)], shape)
    if 0 in shape:
        return np.zeros(shape)
    x, places = lift(graph_of(x, *coordinates), x), _aligned(coordinates, len(shape))
    groups = _independent_groups(places)
    x = transpose(x, [axis for axes, _ in groups for axis in axes])
    lengths = iter(x.shape)
    sizes = [[next(lengths) for _ in axes] for axes, _ in groups]
    x = x.reshape(math.prod(group) for group in sizes)
    for number, (axes, _) in enumerate(groups):
        flat = _flat([places[axis] for axis in axes], sizes[number])
        x = _along(x, reshape(flat, [flat.size]), number)
    spanned = [axis for _, spans in groups for axis in spans]
    x = transpose(x.reshape(shape[axis] for axis in spanned), np.argsort(spanned).tolist())
    return x.reshape(n if axis in spanned else 1 for axis, n in enumerate(shape)).broadcast(shape)


def write(x: Tensor, coordinates: Sequence[Tensor], updates: Tensor, add: bool) -> Tensor:
    """`x` with `updates` set at, or added to, the places given. Of two set at one place, the last stays."""
    if not np.size(updates):
        return x
    graph, shape, size = graph_of(x, updates, *coordinates), np.shape(x), np.size(x)
    flat = broadcast(_flat(_aligned(coordinates, np.ndim(updates)), shape), np.shape(updates))
    flat, updates = reshape(flat, [flat.size]), reshape(updates, [flat.size])
    if not known(flat):
        hits = _matches(flat, size)
        sums = hits.where(lift(graph, reshape(updates, [flat.size, 1])), 0).sum(0).reshape(shape)
        return sums + x if add else where(hits.sum(0).reshape(shape), sums, x)
    if block := _block(flat, shape):
        axis, start, stop = block
        before, middle, after = (
            narrow(x, axis, *ends) for ends in [(0, start), (start, stop), (stop, shape[axis])]
        )
        updates = reshape(updates, middle.shape)
        return concat([before, middle + updates if add else updates, after], axis)
    x = reshape(x, [size])
    if add:
        totals = np.bincount(flat, updates, size) if known(updates) else updates.group_sums(flat, size)
        return reshape(x + totals, shape)
    sources = np.full(size, -1)
    sources[flat] = np.arange(len(flat))
    return reshape(where(sources >= 0, read(updates, [sources.clip(0)], (size,)), x), shape)


def narrow(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    if known(x):
        return x[(slice(None),) * axis + (slice(start, stop),)]
    if stop <= start:
        return np.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :]))
    node, offset = x.graph.definition(x), 0
    for piece in inputs_of(x) if node.op == "concat" and node.attributes[0] == axis else ():
        if offset <= start and stop <= offset + piece.shape[axis]:
            return narrow(piece, axis, start - offset, stop - offset)
        offset += piece.shape[axis]
    return x if stop - start == x.shape[axis] else x.narrow(axis, start, stop - start)


def rearranged(x: Value, places: Any) -> Tensor:
    """The elements of `x` at row-major `places`."""
    return read(x, np.unravel_index(places, x.shape) if x.ndim else [], np.shape(places))


def numpy_coordinates(shape: Shape, key: Sequence[Any]) -> tuple[list[Tensor], Shape]:
    """The coordinates of `x[key]` and their shape. A graph value in `key` is an array of whole numbers."""
    virtual, plain = list(shape), list(key)
    computed: dict[int, Value] = {}
    axis = 0
    for place, entry in enumerate(key):
        if isinstance(entry, Value):
            computed[axis] = (entry < 0).where(entry + shape[axis], entry).reshape([entry.size])
            virtual[axis], plain[place] = entry.size, np.arange(entry.size).reshape(entry.shape)
        axis += 0 if entry is None else entry.ndim if getattr(entry, "dtype", None) == np.bool_ else 1
    grids = [np.broadcast_to(grid, virtual)[tuple(plain)] for grid in np.indices(virtual, sparse=True)]
    coordinates: list[Tensor] = [shrunk(grid) for grid in grids]
    for axis, index in computed.items():
        coordinates[axis] = read(index, [coordinates[axis]], coordinates[axis].shape)
    return coordinates, np.broadcast_to(0, virtual)[tuple(plain)].shape


def _aligned(coordinates: Sequence[Tensor], ndim: int) -> list[Tensor]:
    places = [shrunk(c).astype(np.int64) if known(c) else c for c in coordinates]
    return [reshape(c, (1,) * (ndim - c.ndim) + c.shape) for c in places]


def _independent_groups(places: list[Tensor]) -> list[tuple[list[int], list[int]]]:
    """Axes of the array, with the axes of the result along which their coordinates change."""
    groups: list[tuple[list[int], list[int]]] = []
    for axis, place in enumerate(places):
        axes, spans = {axis}, {each for each, n in enumerate(place.shape) if n > 1}
        for joined in [group for group in groups if spans.intersection(group[1])]:
            groups.remove(joined)
            axes, spans = axes.union(joined[0]), spans.union(joined[1])
        groups.append((sorted(axes), sorted(spans)))
    return sorted(groups)


def _flat(places: list[Tensor], shape: Sequence[int]) -> Tensor:
    flat = places[0] if places else np.zeros((), np.int64)
    for place, length in zip(places[1:], shape[1:], strict=True):
        flat = flat * length + place
    return flat


def _block(flat: Any, shape: Shape) -> tuple[int, int, int] | None:
    """The axis, start and stop of the slice that has exactly these places."""
    places = np.arange(math.prod(shape)).reshape(shape)
    for axis, start in enumerate(map(int, np.unravel_index(flat[0], shape)) if shape else ()):
        stop = start + len(flat) * shape[axis] // places.size
        if np.array_equal(flat, narrow(places, axis, start, stop).ravel()):
            return axis, start, stop
    return None


def _along(x: Value, index: Tensor, axis: int) -> Value:
    if known(index):
        start = int(index[0])
        if not np.array_equal(index, np.arange(start, start + len(index))):
            return x.take(index, axis)
        return narrow(x, axis, start, start + len(index))
    if not varies(index):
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
