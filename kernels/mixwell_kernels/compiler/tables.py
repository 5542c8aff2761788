"""Lays folded data out in the order in which the generated loops read it.

The layout depends on shapes alone, so new data of the same shape needs no new code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.compiler.graph import Node
from mixwell_kernels.compiler.interpret import Interpreter
from mixwell_kernels.compiler.scalars import Expr, Index, affine_parts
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


Grouping = tuple[Node, int]  # an index and its number of groups


class Tables:
    """Gives out offsets while code is written. `pack` fills them in."""

    def __init__(self, folder: Interpreter, team: int, gpu: bool) -> None:
        self._folder, self._team, self._gpu = folder, team, gpu
        self._offsets: dict[Any, int] = {}
        self._fillers: dict[bool, list[tuple[int, Callable[[], NDArray[Any]]]]] = {False: [], True: []}
        self._sizes = {False: 1, True: 1}  # by whether the table holds integers
        self._orderings: dict[Grouping, Ordering] = {}

    def entry(self, expr: Expr, grouping: Grouping | None) -> tuple[int, list[Expr]]:
        """The offset of a constant's or a lookup's table, and its axes, slowest first."""
        # Neighbouring lanes read neighbouring addresses; on the CPU, the innermost loop does.
        axes = sorted(expr.free, key=lambda v: (self._gpu and v.detail[1] == 0, v.detail[1]))
        grouping = grouping if any(v.detail[1] == 0 for v in axes) else None

        def fill() -> NDArray[Any]:
            grids = np.ix_(*(self._turns(variable, grouping) for variable in axes))
            values = self._read(expr, dict(zip(axes, grids, strict=True)))
            return np.broadcast_to(values, [variable.extent for variable in axes])

        size = math.prod(variable.extent for variable in axes)
        return self._reserve((expr, grouping), expr.op == "lookup", size, fill), axes

    def ordering(self, grouping: Grouping, part: str) -> int:
        """The offset, among the integers, of one field of an `Ordering`."""
        size = 2 * grouping[1] if part == "bounds" else grouping[0].size
        return self._reserve((part, grouping), True, size, lambda: getattr(self._ordering(grouping), part))

    def pack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The float64 constants and the int32 indices."""
        packed: dict[bool, NDArray[Any]] = {
            False: np.zeros(self._sizes[False]),
            True: np.zeros(self._sizes[True], np.int32),
        }
        for integer, fillers in self._fillers.items():
            for offset, fill in fillers:
                values = fill()
                packed[integer][offset : offset + values.size].reshape(values.shape)[...] = values
        return torch.from_numpy(packed[False]), torch.from_numpy(packed[True])

    @property
    def bytes(self) -> int:
        return 8 * self._sizes[False] + 4 * self._sizes[True]

    def _reserve(self, key: Any, integer: bool, size: int, fill: Callable[[], NDArray[Any]]) -> int:
        if key not in self._offsets:
            offset = self._sizes[integer] + (-self._sizes[integer] % _ALIGNMENT if size >= _ALIGNMENT else 0)
            if offset + size > MAX_TABLE_ELEMENTS:
                raise LimitError(
                    f"the model reads more than the limit of {MAX_TABLE_ELEMENTS:,} data elements; use "
                    "less data"
                )
            self._offsets[key], self._sizes[integer] = offset, offset + size
            self._fillers[integer].append((offset, fill))
        return self._offsets[key]

    def _ordering(self, grouping: Grouping) -> Ordering:
        if grouping not in self._orderings:
            index = self._folder.fold(grouping[0]).long().numpy()
            self._orderings[grouping] = order_rows(index, grouping[1], self._team, self._gpu)
        return self._orderings[grouping]

    def _turns(self, variable: Expr, grouping: Grouping | None) -> Integers:
        return (
            self._ordering(grouping).rows
            if grouping and variable.detail[1] == 0
            else np.arange(variable.extent)
        )

    def _read(self, entry: Expr, variables: dict[Expr, Any]) -> Any:
        node, flat = entry.detail
        values = self._folder.fold(node).reshape(-1).numpy()[self._evaluate(flat, variables)]
        return values.astype(np.int64) if entry.op == "lookup" else values

    def _evaluate(self, index: Index, variables: dict[Expr, Any]) -> Any:
        if isinstance(index, int) or index.op == "affine":
            parts, offset = affine_parts(index)
            return sum((factor * self._evaluate(atom, variables) for atom, factor in parts.items()), offset)
        if index.op == "variable":
            return variables[index]
        if index.op == "lookup":
            return self._read(index, variables)
        dividend = self._evaluate(index.args[0], variables)
        return dividend // index.detail if index.op == "quotient" else dividend % index.detail
