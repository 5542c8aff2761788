"""Adds up the rows of factors in *cliques*: the sets of elements over which one step of the sum is taken."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixwell.modeling.discrete.enumeration import digits, strides
from mixwell.modeling.discrete.factors import Factor, added
from mixwell.modeling.discrete.lookups import Ints, equal_rows
from mixwell.modeling.graph import Value
from mixwell.modeling.indexing import read
from mixwell.modeling.tensors import concat, literal, transpose

_MAX_AXES = 8  # of a node


@dataclass(frozen=True, eq=False)
class _Placement:
    """Rows of one factor, whose elements have the same places in their cliques."""

    factor: int
    rows: Ints
    cliques: Ints  # of each row
    places: tuple[int, ...]


class Cliques:
    """Of one form. Their elements lie in *blocks*, and a table has an axis for each block, then one of cliques."""

    def __init__(self, elements: Ints, blocks: Sequence[tuple[int, ...]]) -> None:
        """`elements` is (cliques, places), with -1 in a vacant place. Each block lists its places' sizes."""
        self.elements, self.count = elements, len(elements)
        self.shape = tuple(map(math.prod, blocks))
        self._sizes = tuple(size for block in blocks for size in block)
        self._block_of = [number for number, block in enumerate(blocks) for _ in block]
        self._placements: list[_Placement] = []

    def place(self, number: int, factor: Factor, rows: Ints, cliques: Ints) -> None:
        """Each of these rows of a factor belongs to a clique that holds all its elements."""
        places = (self.elements[cliques][:, None, :] == factor.elements[rows][:, :, None]).argmax(2)
        for chosen in equal_rows(places):
            own = tuple(places[chosen[0]].tolist())
            self._placements.append(_Placement(number, rows[chosen], cliques[chosen], own))

    def pieces(self, tables: Sequence[Value]) -> list[Value]:
        """Values that add up to the cliques' table. Each has length 1 on the axes along which it only repeats."""
        together: dict[object, list[_Placement]] = defaultdict(list)
        for each in self._placements:
            if literal(tables[each.factor]) != 0:
                fills_all = np.bincount(each.cliques, minlength=self.count).all()
                together[each if fills_all else each.places].append(each)
        by_shape: dict[tuple[int, ...], list[Value]] = defaultdict(list)
        for group in together.values():
            table, rows, cliques = (
                tables[group[0].factor],
                group[0].rows,
                np.concatenate([x.cliques for x in group]),
            )
            if len(group) > 1:
                table = concat([columns(tables[x.factor], x.rows) for x in group], 1)
                rows = np.arange(len(cliques))
            piece = self._in_blocks(self._by_clique(table, rows, cliques), group[0].places)
            by_shape[piece.shape].append(piece)
        return [added(pieces) for pieces in by_shape.values()]

    def _by_clique(self, table: Value, rows: Ints, cliques: Ints) -> Value:
        counts = np.bincount(cliques, minlength=self.count)
        is_even, each = (counts == counts[0]).all(), int(counts[0])
        if table.shape[1] == 1:
            return table * each if is_even else table.graph.value(counts > 0).where(table * counts, 0.0)
        if is_even and each == 1:
            return columns(table, rows[np.argsort(cliques)])
        if is_even and (np.diff(cliques) >= 0).all():
            return columns(table, rows).reshape((table.shape[0], self.count, each)).sum(2)
        return columns(table, rows).group_sums(cliques, self.count, 1)

    def _in_blocks(self, table: Value, places: tuple[int, ...]) -> Value:
        touched = {self._block_of[place] for place in places}
        spanned = [place for place, block in enumerate(self._block_of) if block in touched]
        sizes, count = tuple(self._sizes[place] for place in spanned), table.shape[1]
        shape = (*(n if block in touched else 1 for block, n in enumerate(self.shape)), count)
        if list(places) == spanned:
            return table.reshape(shape)
        own = tuple(self._sizes[place] for place in places)
        if len(spanned) >= _MAX_AXES:
            return table.take(strides(own) @ digits(sizes)[[spanned.index(x) for x in places]]).reshape(shape)
        table = transpose(table.reshape((*own, count)), [*np.argsort(places).tolist(), len(places)])
        table = table.reshape((*(self._sizes[x] if x in places else 1 for x in spanned), count))
        return table.broadcast((*sizes, count)).reshape(shape)

    def marginals(self, joint: Value) -> Iterator[tuple[int, Ints, Value]]:
        """From the cliques' log probabilities: a factor's number, some of its rows, and theirs."""
        joint = joint.broadcast((*self.shape, self.count)).reshape((math.prod(self.shape), self.count))
        for each in self._placements:
            own = tuple(self._sizes[place] for place in each.places)
            combination = strides(own) @ digits(self._sizes)[list(each.places)]
            grouped = np.argsort(combination, kind="stable").reshape(math.prod(own), -1)
            yield each.factor, each.rows, columns(joint.take(grouped).reduce("logsumexp", 1), each.cliques)


def columns(table: Value, chosen: Ints) -> Value:
    """Of a table that may have one column for all."""
    key = [np.arange(table.shape[0])[:, None], chosen[None] * (table.shape[1] > 1)]
    return read(table, key, (table.shape[0], len(chosen)))


def in_order(parts: Sequence[tuple[Ints, Value]]) -> Value:
    """Joins tables that each have some columns of a whole, at the places given."""
    places = np.concatenate([own for own, _ in parts])
    return columns(concat([table for _, table in parts], 1), np.argsort(places))
