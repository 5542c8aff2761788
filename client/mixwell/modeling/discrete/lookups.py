"""Tables in which few distinct values repeat, as the rate before and after a change point does.

A *table* holds a node's values at each setting of the latents, along a new first axis. Any axis along which it
only repeats may have length 1. It is a known array, a graph value, or a `Lookup`.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.indexing import read
from mixwell.modeling.tensors import Tensor, apply, concat, flatten, known, lift, shrunk

Ints = NDArray[np.int64]
Table = Any
_GAIN = 4  # elements for each distinct value, from which it pays to compute only those
_BLOCK, _LAST_BLOCK = 4, 8  # elements that one level of a reduction combines


@dataclass(frozen=True, eq=False)
class Lookup:
    source: Value
    index: Ints  # row-major places in `source`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @functools.cached_property
    def value(self) -> Value:
        """An index that only slices, transposes or repeats leaves no gather."""
        return read(self.source, np.unravel_index(self.index, self.source.shape), self.shape)


def as_tensor(table: Table) -> Tensor:
    return table.value if isinstance(table, Lookup) else table


def as_lookup(table: Lookup | Value) -> Lookup:
    return table if isinstance(table, Lookup) else Lookup(table, np.arange(table.size).reshape(table.shape))


def selected(graph: Graph, table: Table, settings: Ints, rows: Ints) -> Value:
    """`table[settings, rows]`, of a table with two axes. It keeps length 1 on an axis where it can."""
    key = tuple(shrunk(x * (n > 1)) for x, n in zip((settings, rows), table.shape, strict=True))
    if isinstance(table, Lookup):
        return Lookup(table.source, shrunk(table.index[key])).value
    if known(table):
        return lift(graph, shrunk(table[key]))
    return read(table, key, np.broadcast_shapes(*(x.shape for x in key)))


def _factorized(array: NDArray[Any]) -> tuple[Ints, NDArray[Any]]:
    """A code for each element, flat, and the value of each code. It hashes, where NumPy would sort."""
    import pandas  # slow to import

    return pandas.factorize(array.ravel(), use_na_sentinel=False)


def distinct(columns: Sequence[Ints]) -> tuple[Ints, Ints]:
    """Of the tuples of these arrays, which broadcast together: a flat place of each, and each element's tuple."""
    codes = np.zeros((), np.int64)
    for column in sorted({id(x): x for x in columns if x.size > 1}.values(), key=np.size):
        keys = codes * (int(column.max()) + 2) + column  # a column may hold -1
        codes = _factorized(keys)[0].reshape(keys.shape)
    codes = np.broadcast_to(codes, np.broadcast_shapes(*(x.shape for x in columns)))
    places = np.empty(codes.max(initial=-1) + 1, np.int64)
    places[codes.ravel()] = np.arange(codes.size)
    return places, codes


def equal_rows(matrix: Ints) -> list[Ints]:
    """The numbers of a matrix's rows, in one increasing array for each distinct row."""
    if not matrix.size:
        return [np.arange(len(matrix))] if len(matrix) else []
    codes = distinct(list(matrix.T))[1]
    return np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def repeats(table: Table) -> bool:
    """Whether it may have few distinct values, in a pattern that no broadcast expresses."""
    if isinstance(table, Lookup):
        return _GAIN * table.source.size <= table.index.size
    return known(table) and table.size > len(table) >= _GAIN


def apply_once_each(graph: Graph, op: str, operands: Sequence[Table]) -> Lookup | None:
    """An elementwise operation, computed for each distinct tuple of operands. None if they are too many."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    most = math.prod(shape) // _GAIN
    if not any(map(repeats, operands)) or any(isinstance(x, Value) and x.size > most for x in operands):
        return None
    sources, indices = map(list, zip(*map(_coded, operands), strict=True))
    if op == "where" and known(operands[0]):  # the branch that is not taken makes no tuple distinct
        indices[1:] = np.where(operands[0], indices[1], 0), np.where(operands[0], 0, indices[2])
    places, codes = distinct(indices)
    if len(places) > most:
        return None
    chosen = (shrunk(np.broadcast_to(index, shape).flat[places]) for index in indices)
    inputs = [lift(graph, read(source, [at], at.shape)) for source, at in zip(sources, chosen, strict=True)]
    return Lookup(apply(op, *inputs).broadcast(places.shape), shrunk(codes))


def _coded(table: Table) -> tuple[Tensor, Ints]:
    """A vector of values, and the table as places in it."""
    if isinstance(table, np.ndarray):
        codes, values = _factorized(table)
        return values, codes.reshape(table.shape)
    lookup = as_lookup(table)
    return flatten(lookup.source), lookup.index


def reduce_once_each(op: str, source: Value, index: Ints) -> Lookup:
    """A reduction over the last axis of an index, as a tree whose equal branches are computed once.

    Two settings of a change point differ in one run of rows, so they share most branches.
    """
    source = flatten(source)
    while (length := index.shape[-1]) > 1:
        block = length if length <= _LAST_BLOCK else _BLOCK
        if missing := -length % block:
            widths = [(0, 0)] * (index.ndim - 1) + [(0, missing)]
            index = np.pad(index, widths, constant_values=source.size)
            source = concat([source, np.array([0.0 if op == "sum" else -math.inf])], 0)
        blocks = index.reshape(-1, block)
        places, codes = distinct(list(blocks.T))
        source, index = source.take(blocks[places]).reduce(op, 1), codes.reshape(*index.shape[:-1], -1)
    return Lookup(source, shrunk(index[..., 0]))
