"""One EM fit whose rows are swept in parts, on other devices. Only parameters and sums travel."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mixwell_kernels.mixture.engine import Engine, Rule
from mixwell_kernels.mixture.layout import Records
from mixwell_kernels.mixture.rows import Rows, Stack


@dataclass(frozen=True, eq=False)
class Position:
    """Everything that decides a sweep, besides the rows."""

    records: Records
    controls: torch.Tensor
    real: torch.dtype


# Gives the sufficient statistics of each part, always in the same order.
SweepParts = Callable[[Position], Sequence[torch.Tensor]]


def cut(rows: Rows, parts: int) -> Iterator[Rows]:
    """Every `parts`-th row, so that each part has its share of the costly incomplete ones.

    Weights keep their scale, and so a part's need not have a mean of 1.
    """
    parts = min(parts, len(rows))
    for first in range(parts):
        yield dataclasses.replace(
            rows,
            values=rows.values[first::parts].contiguous(),
            weights=None if rows.weights is None else rows.weights[first::parts].contiguous(),
            complete=len(range(first, rows.complete, parts)),
            order=None,
        )


class SplitEngine(Engine):
    """Updates one fit from the sums of its parts. It never reads the rows of its stack."""

    def __init__(self, sweep_parts: SweepParts, *arguments: Any, **options: Any) -> None:
        self._sweep_parts = sweep_parts
        super().__init__(*arguments, **options)

    @property
    def path(self) -> str:
        return super().path.removesuffix("+streamed") + "+split"

    def accumulate(self) -> None:
        parts = self._sweep_parts(Position(self.records, self._controls, self.precision))
        self.statistics.copy_(sum(parts[1:], parts[0]))


class Part:
    """Rows that stay on a device between sweeps. No sweep depends on an earlier one."""

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self._stack = Stack.of([rows], device)
        self._engine: _PartEngine | None = None

    def sweep(self, position: Position) -> torch.Tensor:
        if self._engine is None or self._engine.shape != position.records.shape:
            records = position.records.to(self._stack.device, copy=True)
            self._engine = _PartEngine(records, self._stack, np.zeros(1, np.int64), Rule())
        self._engine.adopt(position)
        self._engine.accumulate()
        return self._engine.statistics.to("cpu", copy=True)


class _PartEngine(Engine):
    def adopt(self, position: Position) -> None:
        """Packs the records unchanged. `_load` would move the centres, which all parts must share."""
        if self._panels.dtype != position.real:
            self._load(position.real)
        self.records.values.copy_(position.records.values)
        self._controls.copy_(position.controls)
        repack = self._backend.kernel(self._update_program, "repack")
        repack(*self._update_grid, statistics=None, **self._update_arguments)
