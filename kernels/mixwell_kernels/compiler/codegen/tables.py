"""Lays folded data out in the order in which the generated loops read it.

The layout depends on shapes alone, so new data of the same shape needs no new code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.lowering.scalars import Expr, Grouping, Index, Kind, Scalars
from mixwell_kernels.errors import LimitError

MAX_TABLE_ELEMENTS = 1 << 30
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
    lanes = lanes if gpu else _CPU_RUNS
    by_group = np.argsort(index, kind="stable")
    turn, lane = np.divmod(np.arange(len(index)), lanes)
    share, longer = divmod(len(index), lanes)
    rows = by_group[lane * share + np.minimum(lane, longer) + turn]
    slots = index[rows] + (lane if gpu else 0)
    sorted_slots = np.sort(slots)
    counts = np.bincount(index, minlength=groups)
    ends = np.cumsum(counts)
    first = sorted_slots[np.minimum(ends - counts, len(index) - 1)]
    return Ordering(rows, slots, np.concatenate([first, np.where(counts, sorted_slots[ends - 1] + 1, first)]))


@dataclass
class _Table:
    dtype: type
    size: int = 1
    fillers: list[tuple[int, Callable[[], NDArray[Any]]]] = field(default_factory=list)  # by offset

    def pack(self) -> torch.Tensor:
        packed: NDArray[Any] = np.zeros(self.size, self.dtype)
        for offset, fill in self.fillers:
            values = fill()
            packed[offset : offset + values.size].reshape(values.shape)[...] = values
        return torch.from_numpy(packed)


class Tables:
    """Gives out offsets while code is written. `pack` fills them in."""

    def __init__(self, interpreter: Interpreter, team: int, gpu: bool) -> None:
        self._interpreter, self._team, self._gpu = interpreter, team, gpu
        self._constants, self._indices = _Table(np.float64), _Table(np.int32)
        self._offsets: dict[Any, int] = {}
        self._orderings: dict[Grouping, Ordering] = {}

    def entry(self, expr: Expr, grouping: Grouping | None) -> tuple[int, list[Expr]]:
        """The offset of a datum's or a lookup's table, and its axes, slowest first."""
        # Neighbouring lanes read neighbouring addresses; on the CPU, the innermost loop does.
        axes = sorted(expr.free, key=lambda v: (self._gpu and v.shared, v.depth))
        grouping = grouping if any(v.shared for v in axes) else None

        def fill() -> NDArray[Any]:
            grids = np.ix_(*(self._turns(variable, grouping) for variable in axes))
            values = self._read(expr, dict(zip(axes, grids, strict=True)))
            return np.broadcast_to(values, [variable.extent for variable in axes])

        size = math.prod(variable.extent for variable in axes)
        table = self._indices if expr.op is Kind.LOOKUP else self._constants
        return self._reserve((expr, grouping), table, size, fill), axes

    def ordering(self, grouping: Grouping, part: Literal["rows", "slots", "bounds"]) -> int:
        """The offset, among the indices, of one field of an `Ordering`."""
        size = 2 * grouping.groups if part == "bounds" else grouping.labels.size
        key = part, grouping
        return self._reserve(key, self._indices, size, lambda: getattr(self._ordering(grouping), part))

    def pack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The float64 constants and the int32 indices."""
        return self._constants.pack(), self._indices.pack()

    @property
    def bytes(self) -> int:
        return 8 * self._constants.size + 4 * self._indices.size

    def _reserve(self, key: Any, table: _Table, size: int, fill: Callable[[], NDArray[Any]]) -> int:
        if key not in self._offsets:
            offset = table.size + (-table.size % _ALIGNMENT if size >= _ALIGNMENT else 0)
            if offset + size > MAX_TABLE_ELEMENTS:
                raise LimitError(
                    f"the model reads more than the limit of {MAX_TABLE_ELEMENTS:,} data elements; use "
                    "less data"
                )
            self._offsets[key], table.size = offset, offset + size
            table.fillers.append((offset, fill))
        return self._offsets[key]

    def _ordering(self, grouping: Grouping) -> Ordering:
        if grouping not in self._orderings:
            index = self._interpreter.fold(grouping.labels).long().numpy()
            self._orderings[grouping] = order_rows(index, grouping.groups, self._team, self._gpu)
        return self._orderings[grouping]

    def _turns(self, variable: Expr, grouping: Grouping | None) -> Integers:
        return self._ordering(grouping).rows if grouping and variable.shared else np.arange(variable.extent)

    def _read(self, entry: Expr, variables: dict[Expr, Any]) -> Any:
        node, flat = entry.detail
        values = self._interpreter.fold(node).reshape(-1).numpy()[self._evaluate(flat, variables)]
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
