"""Lays folded data out in the order in which the generated loops read it.

No value reaches the code, and no count of rows does; see layout.py. So one layout serves many data sets of
one shape. Every array here has a leading axis of data sets, of length 1 where they share it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.compiler.codegen.layout import Sizes
from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.graph.model import Model
from mixwell_kernels.compiler.graph.nodes import Node
from mixwell_kernels.compiler.lowering.scalars import Expr, Grouping, Index, Kind, Scalars
from mixwell_kernels.errors import LimitError
from mixwell_kernels.runtime import host_memory, round_up

MAX_TABLE_ELEMENTS = 1 << 30
CPU_TILE = 256  # rows
_CPU_PADDING = 8  # keeps the columns of a tile in different sets of the cache
_ALIGNMENT = 32
# On the CPU, neighbouring rows come from this many runs, so that they seldom add to the same group.
_CPU_RUNS = 8

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Ordering:
    """Rows sorted by group, cut into one run for each lane, and interleaved."""

    rows: Integers  # the row at each place in the loop
    slots: Integers  # where each place adds its value
    bounds: Integers  # each group's first slot, then each group's end


def order_rows(index: Integers, groups: int, lanes: int, gpu: bool) -> Ordering:
    (sets, count), lanes = index.shape, lanes if gpu else _CPU_RUNS
    turn, lane = np.divmod(np.arange(count), lanes)
    share, longer = divmod(count, lanes)
    rows = np.argsort(index, 1, kind="stable")[:, lane * share + np.minimum(lane, longer) + turn]
    slots = _taken(index, rows) + (lane if gpu else 0)
    sorted_slots = np.sort(slots, 1)
    counts = np.bincount((index + groups * np.arange(sets)[:, None]).ravel(), minlength=sets * groups)
    ends = np.cumsum(counts := counts.reshape(sets, groups), 1)
    first = _taken(sorted_slots, np.minimum(ends - counts, count - 1))
    return Ordering(
        rows, slots, np.hstack([first, np.where(counts, _taken(sorted_slots, ends - 1) + 1, first)])
    )


def _taken(values: NDArray[Any], places: Integers) -> NDArray[Any]:
    """Each data set's values, (sets, n), at its own places."""
    if len(values) == 1:
        return values[0][places]
    return values[np.arange(len(values)).reshape(-1, *[1] * (places.ndim - 1)), places]


class _Reader:
    """The data of some data sets, as the tables' entries read them."""

    def __init__(self, interpreter: Interpreter, team: int, gpu: bool) -> None:
        self._interpreter, self._team, self._gpu = interpreter, team, gpu
        self._orderings: dict[Grouping, Ordering] = {}

    def values(self, node: Node) -> NDArray[Any]:
        folded = self._interpreter.fold_each(node)
        return folded.reshape(len(folded), -1).numpy()

    def ordering(self, grouping: Grouping) -> Ordering:
        if grouping not in self._orderings:
            index = self.values(grouping.labels).astype(np.int64)
            self._orderings[grouping] = order_rows(index, grouping.groups, self._team, self._gpu)
        return self._orderings[grouping]

    def entries(self, entry: Expr, axes: list[Expr], grouping: Grouping | None) -> NDArray[Any]:
        """At every turn of the loops over `axes`."""
        grids = {}
        for place, variable in enumerate(axes):
            turns = (
                self.ordering(grouping).rows
                if grouping and variable.shared
                else np.arange(variable.extent)[None]
            )
            grids[variable] = turns.reshape(len(turns), *(-1 if k == place else 1 for k in range(len(axes))))
        values = self._read(entry, grids)
        return np.broadcast_to(values, (len(values), *(variable.extent for variable in axes)))

    def _read(self, entry: Expr, variables: dict[Expr, Any]) -> Any:
        node, flat = entry.detail
        places = self._evaluate(flat, variables) + np.zeros((1,) * (1 + len(variables)), np.int64)
        values = _taken(self.values(node), places)
        return values.astype(np.int64) if entry.op is Kind.LOOKUP else values

    def _evaluate(self, index: Index, variables: dict[Expr, Any]) -> Any:
        if isinstance(index, int) or index.op is Kind.AFFINE:
            parts, offset = Scalars.parts(index)
            return sum((factor * self._evaluate(atom, variables) for atom, factor in parts.items()), offset)
        if index.op is Kind.VARIABLE:
            return variables[index]
        if index.op is Kind.LOOKUP:
            return self._read(index, variables)
        dividend = self._evaluate(index.args[0], variables)
        return dividend // index.detail if index.op is Kind.QUOTIENT else dividend % index.detail


Fill = Callable[[_Reader], NDArray[Any]]


@dataclass(eq=False)
class _Sheet:
    """Columns of one length, interleaved in blocks of rows. So only its start depends on the length."""

    rows: int
    block: int  # rows
    pitch: int  # between the columns of a block
    fills: list[Fill] = field(default_factory=list)
    start: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return -(-self.rows // self.block), len(self.fills), self.pitch

    def pack(self, packed: NDArray[Any], reader: _Reader) -> None:
        blocks = packed[:, self.start : self.start + math.prod(self.shape)].reshape(-1, *self.shape)
        for column, fill in enumerate(self.fills):
            padded = np.zeros((len(values := fill(reader)), self.shape[0] * self.block), packed.dtype)
            padded[:, : self.rows] = values
            blocks[:, :, column, : self.block] = padded.reshape(len(values), -1, self.block)


@dataclass
class _Zone:
    size: int = 0
    largest: int = 0  # of its entries
    fills: list[tuple[int, Fill]] = field(default_factory=list)  # by offset

    def reserve(self, size: int, fill: Fill) -> int:
        offset = round_up(self.size, _ALIGNMENT if size >= _ALIGNMENT else 1)
        self.size, self.largest = offset + size, max(self.largest, size)
        self.fills.append((offset, fill))
        return offset


class _Table:
    """Entries of fixed sizes, then those whose sizes depend on the rows, then the sheets."""

    def __init__(self, name: str, dtype: type) -> None:
        self.name, self._dtype = name, dtype
        self.fixed, self.long = _Zone(), _Zone()
        self.sheets: dict[Any, _Sheet] = {}
        self.size = 0

    def long_start(self) -> int:
        return round_up(self.fixed.size + 1, _ALIGNMENT)

    def finish(self) -> None:
        self.size = self.long_start() + self.long.size
        for sheet in self.sheets.values():
            sheet.start = round_up(self.size, _ALIGNMENT)
            self.size = sheet.start + math.prod(sheet.shape)
        if self.size > MAX_TABLE_ELEMENTS:
            raise LimitError(
                f"the model reads more than the limit of {MAX_TABLE_ELEMENTS:,} data elements; use less data"
            )

    def largest_entry(self) -> int:
        return max(self.fixed.largest, self.long.largest, *(sheet.rows for sheet in self.sheets.values()))

    def pack(self, reader: _Reader, sets: int) -> torch.Tensor:
        packed: NDArray[Any] = np.zeros((sets, round_up(self.size, _ALIGNMENT)), self._dtype)
        for zone, start in (self.fixed, 0), (self.long, self.long_start()):
            for offset, fill in zone.fills:
                values = fill(reader)
                place = packed[:, start + offset :][:, : values[0].size]
                place.reshape(sets, *values.shape[1:])[...] = values
        for sheet in self.sheets.values():
            sheet.pack(packed, reader)
        return torch.from_numpy(packed)


class Tables:
    """Gives the C++ that reads an entry, while code is written. `pack` fills the entries in.

    In a shared loop that C++ may use `first`, a tile's first row, `t`, the turn within the tile, and `at`.
    """

    def __init__(self, model: Model, sizes: Sizes, team: int, gpu: bool) -> None:
        self._interpreter, self._sizes, self._team, self._gpu = model.host, sizes, team, gpu
        self._constants, self._indices = _Table("constants", np.float64), _Table("indices", np.int32)
        if len(tuned := model.initial_tuned()):
            self._constants.fixed.reserve(len(tuned), lambda _: tuned.numpy()[None])
        self._addresses: dict[Any, str] = {}
        self.solver_record_at: int | None = None  # its place among the indices

    def entry(
        self, expr: Expr, grouping: Grouping | None, name: Callable[[Expr], str], in_tiles: bool
    ) -> str:
        """A datum or a lookup. `name` gives that of a loop's variable. A sheet needs a loop `in_tiles`."""
        # Neighbouring lanes read neighbouring addresses; on the CPU, the innermost loop does.
        axes = sorted(expr.free, key=lambda v: (self._gpu and v.shared, v.depth))
        grouping = grouping if any(v.shared for v in axes) else None
        extents = [variable.extent for variable in axes]

        def fill(reader: _Reader) -> NDArray[Any]:
            return reader.entries(expr, axes, grouping)

        table = self._indices if expr.op is Kind.LOOKUP else self._constants
        if len(axes) == 1 and axes[0].shared and in_tiles and not self._sizes.is_fixed(extents[0]):
            return self._column((expr, grouping, "column"), table, extents[0], grouping, fill)
        address = self._start((expr, grouping), table, extents, fill)
        for place, variable in enumerate(axes):
            stride, turn = math.prod(extents[place + 1 :]), "at" if variable.shared else name(variable)
            address += f" + {turn}" if stride == 1 else f" + {self._sizes(stride)} * {turn}"
        return f"{table.name}[{address}]"

    def whole(self, node: Node) -> str:
        """A pointer to all of a tensor of data, in row-major order."""
        start = self._start(node, self._constants, node.shape, lambda reader: reader.values(node))
        return f"constants + {start}"

    def solver_record(self) -> str:
        """A pointer to the one entry that code writes. Every kernel has the tables, so it is no argument."""
        if self.solver_record_at is None:
            self.solver_record_at = self._indices.fixed.reserve(2, lambda _: np.zeros((1, 2), np.int32))
        return f"reinterpret_cast<ode::Record*>(const_cast<int*>(indices) + {self.solver_record_at})"

    def ordering(self, grouping: Grouping, part: Literal["rows", "slots"]) -> str:
        """This place's entry of one field of an `Ordering`."""

        def fill(reader: _Reader) -> NDArray[Any]:
            return getattr(reader.ordering(grouping), part)

        return self._column((part, grouping), self._indices, grouping.labels.size, grouping, fill)

    def bounds(self, grouping: Grouping) -> str:
        """A pointer to those of an `Ordering`."""
        start = self._start(
            grouping, self._indices, (2, grouping.groups), lambda reader: reader.ordering(grouping).bounds
        )
        return f"indices + {start}"

    def finish(self) -> None:
        self._constants.finish()
        self._indices.finish()

    def pack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The float64 constants and the int32 indices, of the model's own data."""
        constants, indices = self.pack_sets(self._interpreter, 1)
        return constants[0], indices[0]

    def pack_sets(self, interpreter: Interpreter, sets: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The same, with a row for each of the interpreter's data sets."""
        # While an entry is filled in, its addresses, its values and a padded copy exist side by side.
        working = 3 * 8 * max(self._constants.largest_entry(), self._indices.largest_entry())
        host_memory.require(sets * (self.bytes + working), "the model's data", "use less data")
        reader = _Reader(interpreter, self._team, self._gpu)
        return self._constants.pack(reader, sets), self._indices.pack(reader, sets)

    @property
    def bytes(self) -> int:
        return 8 * self._constants.size + 4 * self._indices.size

    def _start(self, key: Any, table: _Table, shape: Sequence[int], fill: Fill) -> str:
        if key not in self._addresses:
            if all(map(self._sizes.is_fixed, shape)):
                self._addresses[key] = str(table.fixed.reserve(math.prod(shape), fill))
            else:
                offset = self._sizes.loaded.size(table.long.reserve(math.prod(shape), fill))
                self._addresses[key] = f"{self._sizes.later(table.long_start)} + {offset}"
        return self._addresses[key]

    def _column(self, key: Any, table: _Table, rows: int, grouping: Grouping | None, fill: Fill) -> str:
        if self._sizes.is_fixed(rows):
            return f"{table.name}[{self._start(key, table, [rows], fill)} + at]"
        if (name := (table.name, rows, grouping)) not in self._addresses:
            block = self._team if self._gpu else CPU_TILE
            made = table.sheets[name] = _Sheet(rows, block, block if self._gpu else block + _CPU_PADDING)
            self._addresses[name] = self._sizes.loaded.size(lambda: made.start)
        sheet = table.sheets[name]
        if key not in self._addresses:
            start, width = self._addresses[name], self._sizes.later(lambda: len(sheet.fills) * sheet.pitch)
            own = len(sheet.fills) * sheet.pitch
            place = f"Team::lane())[t * {width} + {own}]" if self._gpu else f"{own})[t]"
            self._addresses[key] = f"({table.name} + {start} + u32(first) / {sheet.block} * {width} + {place}"
            sheet.fills.append(fill)
        return self._addresses[key]
