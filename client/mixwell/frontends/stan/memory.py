"""Variables, kept as a table of where each element comes from.

An assignment makes no node. It only records, for each element, a known number or an element of a graph
value. A read then finds the simplest slices, gathers and joins that give those elements.
"""

import itertools
import math
from abc import ABC, abstractmethod
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixwell.frontends.stan.lanes import Frame, Ints, Mask, Scan
from mixwell.modeling import indexing
from mixwell.modeling.graph import Value
from mixwell.modeling.positions import Shape
from mixwell.modeling.tensors import Tensor, broadcast, concat, flatten, known, reshape, shrunk, where

KNOWN = -1  # the id of an element whose number is known
UNSET_INT = -(2**31)  # as in Stan
_FEW_RUNS = 32
Key = tuple[int | slice, ...]


class Cells(NamedTuple):
    """Two arrays of one shape."""

    values: NDArray[Any]
    ids: Ints | None = None  # in the pool; None if all are known


class Guard(NamedTuple):
    """The condition on parameters under which statements run."""

    frame: Frame
    condition: Value


class Pool:
    """Numbers the elements of all graph values that were assigned."""

    def __init__(self, has_draws: bool) -> None:
        self.has_draws = has_draws  # whether the lanes are draws
        self._values: list[Value] = []
        self._scans: list[Scan | None] = []  # in which each was made
        self._starts = np.zeros(64, np.int64)  # of each one's ids, and then of the next
        self._numbers: dict[int, int] = {}  # by node

    def cells(self, x: Tensor, scan: Scan | None) -> Cells:
        if known(x):
            return Cells(np.asarray(x))
        if (number := self._numbers.setdefault(x.node, len(self._values))) == len(self._values):
            self._values.append(x)
            self._scans.append(scan)
            if number + 1 == len(self._starts):
                self._starts = np.concatenate([self._starts, self._starts])
            self._starts[number + 1] = self._starts[number] + x.size
        ids = np.arange(*self._starts[number : number + 2]).reshape(x.shape)
        return Cells(np.broadcast_to(0, x.shape), ids)

    def _sources(self, ids: Any) -> Ints:
        return np.searchsorted(self._starts[: len(self._values)], ids, "right") - 1

    def made_in(self, scan: Scan, ids: Ints) -> list[Value]:
        numbers = np.unique(self._sources(ids[ids != KNOWN]))
        return [self._values[number] for number in numbers if self._scans[number] is scan]

    def restacked(self, ids: Ints, steps: Ints, stacked: dict[int, Value]) -> Ints:
        """The ids of a step's values, as ids of the scan's outputs, which `stacked` holds by node."""
        sources, ids = self._sources(ids), ids.copy()
        for node, output in stacked.items():
            own, value = sources == self._numbers[node], self._values[self._numbers[node]]
            self.cells(output, None)
            shift = self._starts[self._numbers[output.node]] - self._starts[self._numbers[node]]
            ids[own] += shift + steps[own] * value.size
        return ids

    def tensor(self, cells: Cells, rank: int, scan: Scan | None, wanted: Mask | None) -> Tensor:
        """`rank` axes are of lanes. Elements that are not wanted may be anything."""
        if cells.ids is None or not cells.ids.size or cells.ids.max() == KNOWN:
            return cells.values
        values, ids, mask = np.broadcast_arrays(cells.values, cells.ids, True if wanted is None else wanted)
        x = self._assemble(values, ids, None if wanted is None else mask, scan)
        return broadcast(x, (*x.shape[:rank], *ids.shape[rank:]))

    def _assemble(self, values: Any, ids: Ints, wanted: Mask | None, scan: Scan | None) -> Tensor:
        """Of a shape that broadcasts to that of `ids`."""
        if wanted is not None and not wanted.any():
            return np.zeros((1,) * ids.ndim, values.dtype)
        lowest, highest = self._sources([ids.min(), ids.max()])
        if lowest == highest:
            return self._from_source(lowest, values, ids, wanted, scan)
        sources = shrunk(_regular(self._sources(ids), wanted))
        if sources.size == 1:
            return self._from_source(sources.item(), values, ids, wanted, scan)
        if scan and sources.shape[0] > 1:
            result = None
            for source in np.unique(sources):
                own = np.broadcast_to(sources == source, ids.shape)
                piece = scan.entry(
                    self._from_source(source, values, ids, own if wanted is None else own & wanted, scan)
                )
                result = piece if result is None else where(scan.lifted(sources == source), piece, result)
            return result
        lanes = (1, *ids.shape[1:]) if scan else ids.shape
        if len(axes := [axis for axis, n in enumerate(sources.shape) if n > 1]) > 1:
            rows = (ids.shape[0], -1) if scan else (-1,)
            flat_wanted = None if wanted is None else wanted.reshape(rows)
            flat = self._assemble(values.reshape(rows), ids.reshape(rows), flat_wanted, scan)
            return reshape(flat, lanes)
        (axis,), labels = axes, sources.ravel()
        is_grouped = np.count_nonzero(np.diff(labels)) < max(_FEW_RUNS, 2 * len(np.unique(labels)))
        order = np.arange(len(labels)) if is_grouped else np.argsort(labels, kind="stable")
        pieces = []
        for start, stop in itertools.pairwise([0, *np.flatnonzero(np.diff(labels[order])) + 1, len(labels)]):
            own = order[start:stop]
            own_wanted = None if wanted is None else wanted.take(own, axis)
            piece = self._assemble(values.take(own, axis), ids.take(own, axis), own_wanted, scan)
            shape = (*lanes[:axis], stop - start, *lanes[axis + 1 :])
            pieces.append(broadcast(scan.entry(piece) if scan else piece, shape))
        return concat(pieces, axis) if is_grouped else concat(pieces, axis).take(np.argsort(order), axis)

    def _from_source(
        self, source: int, values: Any, ids: Ints, wanted: Mask | None, scan: Scan | None
    ) -> Tensor:
        if source == KNOWN:
            return _regular(values, wanted)
        x, places = self._values[source], shrunk(_regular(ids, wanted)) - self._starts[source]
        if not scan or places.shape[0] == 1:
            return _read(x, places)
        if self._scans[source] is scan:
            return flatten(x).take(scan.lifted(places))
        return scan.current(_read(x, places))


def _read(x: Value, places: Ints) -> Tensor:
    if places.size == x.size and np.array_equal(places.ravel(), np.arange(x.size)):
        return x.reshape(places.shape)
    # On a flat array, since NumPy misreads some long arrays whose last axis has length 1.
    coordinates = [each.reshape(places.shape) for each in np.unravel_index(places.ravel(), x.shape)]
    return indexing.read(x, coordinates, places.shape)


def _regular(table: Any, wanted: Mask | None) -> Any:
    """An entry that is not wanted copies a wanted one of another step, so that steps look alike."""
    if wanted is None or wanted.all():
        return table
    first = np.take_along_axis(table, wanted.argmax(0)[None], 0)
    return np.where(wanted, table, np.where(wanted.any(0), first, table[wanted][0]))


class Variable(ABC):
    """Elements are named by the number of a lane of `frame`, and a row-major place. These broadcast."""

    def __init__(
        self, frame: Frame, shape: Shape, is_int: bool, guard: Guard | None, lengths: Ints | None
    ) -> None:
        self.frame, self.shape, self.size = frame, shape, math.prod(shape)
        self.is_int, self.dtype = is_int, np.int64 if is_int else np.float64
        self.guard = guard  # under which it was declared
        self.lengths = lengths  # of its first axis in each lane of `lengths_frame`, if they differ
        self.lengths_frame = frame

    @abstractmethod
    def read(self, lanes: Ints, places: Ints, wanted: Mask | None) -> Cells: ...

    @abstractmethod
    def write(self, lanes: Ints, places: Ints, cells: Cells) -> None:
        """All are flat, and of one length. Of two updates at one place, the last stays."""

    def add(self, lanes: Ints, places: Ints, amounts: Ints) -> None:
        """Flat, known integers, to known ones."""
        raise NotImplementedError

    @abstractmethod
    def is_known(self) -> bool:
        """Whether no element comes from the graph."""


class Store(Variable):
    """A variable's own memory: a whole tensor as it was assigned, or a table, or both."""

    def __init__(
        self,
        pool: Pool,
        frame: Frame,
        shape: Shape,
        is_int: bool,
        guard: Guard | None,
        whole: Tensor = None,
        lengths: Ints | None = None,
    ) -> None:
        super().__init__(frame, shape, is_int, guard, lengths)
        self._pool = pool
        if whole is None:
            whole = np.broadcast_to(UNSET_INT if is_int else math.nan, (1,) * frame.rank + shape)
        self.assign(whole)

    def assign(self, whole: Tensor) -> None:
        self._whole = np.asarray(whole, self.dtype) if known(whole) else whole
        self._table: Cells | None = None  # with one row, or one for each lane
        self._is_private = False  # whether the table may be changed in place

    def is_known(self) -> bool:
        return known(self._whole) if self._table is None else self._table.ids is None

    def whole(self) -> Tensor:
        if self._whole is None:
            assert self._table
            frame, self._is_private = self.frame, False
            shaped = (x if x is None else x.reshape(frame.shape + self.shape) for x in self._table)
            valid = (
                None
                if frame.valid is None
                else frame.valid.reshape(frame.valid.shape + (1,) * len(self.shape))
            )
            self._whole = self._pool.tensor(Cells(*shaped), frame.rank, frame.scan, valid)  # type: ignore[arg-type]
        return self._whole

    def _rows(self) -> Cells:
        if self._table is None:
            is_shared = math.prod(self._whole.shape[: self.frame.rank]) == 1
            shape, rows = (
                (self._whole.shape, 1) if is_shared else (self.frame.shape + self.shape, self.frame.size)
            )
            values, ids = self._pool.cells(self._whole, self.frame.scan)
            values = np.broadcast_to(values, shape).reshape(rows, self.size).astype(self.dtype, copy=False)
            self._table = Cells(
                values, ids if ids is None else np.broadcast_to(ids, shape).reshape(values.shape)
            )
        return self._table

    def _private_rows(self) -> Cells:
        table = self._rows()
        if not self._is_private:
            shape = self.frame.size, self.size
            # A loop that runs one iteration after another reads and writes one place in all lanes.
            order: Literal["C", "F"] = "F" if self._pool.has_draws else "C"
            copies = (x if x is None else np.array(np.broadcast_to(x, shape), order=order) for x in table)
            table = self._table = Cells(*copies)  # type: ignore[arg-type]
        self._whole, self._is_private = None, True
        return table

    def read(self, lanes: Ints, places: Ints, wanted: Mask | None) -> Cells:
        values, ids = self._rows()
        index = (0, places) if len(values) == 1 else (lanes, places)
        return Cells(values[index], ids if ids is None else ids[index])

    def write(self, lanes: Ints, places: Ints, cells: Cells) -> None:
        values, ids = self._private_rows()
        values[lanes, places] = cells.values
        if ids is None and cells.ids is not None and (cells.ids != KNOWN).any():
            self._table = Cells(values, ids := np.full(values.shape, KNOWN))
        if ids is not None:
            ids[lanes, places] = KNOWN if cells.ids is None else cells.ids

    def add(self, lanes: Ints, places: Ints, amounts: Ints) -> None:
        np.add.at(self._private_rows().values, (lanes, places), amounts)

    def read_block(self, key: Key) -> Any:
        """The same slices in every lane, of a known variable."""
        lanes = (slice(None),) * self.frame.rank
        if self._whole is not None:
            return self._whole[lanes + key]
        return self._rows().values.reshape(self.frame.shape + self.shape)[lanes + key].copy("K")

    def write_block(self, frame: Frame, key: Key, x: Any) -> None:
        """As `read_block`, from a frame with no mask and at most one lane for each of the variable's."""
        table = self._private_rows().values
        if frame is self.frame:
            table.reshape(frame.shape + self.shape)[(slice(None),) * frame.rank + key] = x
        else:
            rows = frame.filled(x).reshape(frame.size, *x.shape[frame.rank :])
            block = table.reshape(len(table), *self.shape)[(slice(None), *key)]
            block[frame.flat(frame.ids(self.frame))] = rows
