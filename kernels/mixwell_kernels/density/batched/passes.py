"""The passes over the rows: their programs, their data, and the slots in which they leave their sums."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.density.batched.scalar_code import HEADER, statements
from mixwell_kernels.density.batched.split import Likelihood, Split
from mixwell_kernels.density.batched.tiling import Tiling, choose_tiling
from mixwell_kernels.runtime import Backend, Program
from mixwell_kernels.runtime.loaded import LoadedWriter

_VALUE, _VIOLATIONS = -2, -1  # see Sum in exchange.cu
_SHORT_SUM = 24  # slots that one thread adds up
_PACKED_ELEMENTS = 1 << 23  # at a time


class Slots(NamedTuple):
    """Where a pass leaves its sums. RowsArgs in rows.cu describes each field."""

    value_slot: int
    violation_slot: int
    dense_slot: int
    group_slot: int
    group_span: int


@dataclass(frozen=True, eq=False)
class Pass:
    """The first pass of a likelihood makes all sums but those of the other groupings."""

    split: Split
    likelihood: Likelihood
    tiling: Tiling
    number: int
    slots: Slots

    @property
    def summed(self) -> list[int]:
        """The effects whose groups its rows are sorted by."""
        effects, groupings = self.likelihood.effects, self.likelihood.groupings
        return [k for k, effect in enumerate(effects) if effect.groups is groupings[self.number]]

    @property
    def row_size(self) -> int:
        return sum(self.tiling.strides) + len(self.likelihood.columns) + len(self.likelihood.groupings)

    @functools.cached_property
    def order(self) -> NDArray[Any]:
        """The rows, run after run. The last is repeated to fill the last stages."""
        rows, groupings = self.likelihood.rows, self.likelihood.groupings
        order = np.argsort(groupings[self.number].values, kind="stable") if groupings else np.arange(rows)
        return np.pad(order, (0, self.tiling.padded_rows - rows), mode="edge")

    def program(self, dtype: torch.dtype) -> Program:
        likelihood, tiling = self.likelihood, self.tiling
        first, loaded = self.split.first_input(likelihood), LoadedWriter()
        program = Program.of(
            "density/batched/rows.cu", self._prelude(loaded), real=dtype,
            PREDICTORS=len(likelihood.predictors), SHARED=len(likelihood.shared),
            EFFECTS=len(likelihood.effects), COLUMNS=len(likelihood.columns),
            SETTINGS=len(likelihood.settings), GROUPINGS=len(likelihood.groupings),
            FEATURES=sum(tiling.strides), FIRST_INPUT=first, SHARED_INPUT=first + likelihood.coefficients,
            SORTED_BY=self.number, LEADS=self.number == 0, CAN_VIOLATE=likelihood.violations.literal != 0,
            STAGE_ROWS=tiling.stage_rows, HALVES=tiling.halves, TILES=tiling.tiles, BUFFERS=tiling.buffers,
            CHAIN_WARPS=tiling.chain_warps, ROW_WARPS=tiling.row_warps, FEATURE_WARPS=tiling.feature_warps,
            RESIDENT=tiling.resident,
        )  # fmt: skip
        return program.with_values(loaded.finish())

    def _prelude(self, loaded: LoadedWriter) -> str:
        likelihood, strides, summed = self.likelihood, self.tiling.strides, self.summed
        places = self.split.places(likelihood)
        first_effect = len(likelihood.predictors) + len(likelihood.shared)
        predictors = effects = ""
        for k, predictor in enumerate(likelihood.predictors):
            matrix = likelihood.matrices.index(predictor.matrix)
            start, stride = sum(strides[:matrix]), strides[matrix]
            predictors += f" DO({k}, {start}, {stride}, {predictor.node.size}, {places[k]})"
        for k, effect in enumerate(likelihood.effects):
            grouping = likelihood.groupings.index(effect.groups)
            number = summed.index(k) if k in summed else -1
            effects += f" DO({k}, {grouping}, {places[first_effect + k]}, {number})"
        inputs = [*likelihood.varying, *likelihood.columns, *likelihood.settings]
        leaves = {likelihood.leaves[source]: f"x[{k} * STRIDE]" for k, source in enumerate(inputs)}
        lines, names = statements(
            leaves, [*likelihood.slopes, likelihood.value, likelihood.violations], loaded
        )
        return "\n".join(
            [
                HEADER,
                f"#define EACH_PREDICTOR(DO){predictors}",
                f"#define EACH_EFFECT(DO){effects}",
                "template <int STRIDE> MW_INLINE void row(const real* x, real* y) {",
                *lines,
                *(f"  y[{k} * STRIDE] = {name};" for k, name in enumerate(names)),
                "}",
            ]
        )

    def arguments(self, backend: Backend, dtype: torch.dtype) -> dict[str, Any]:
        """Those of rows.cu that never change."""
        settings = [setting.value for setting in self.likelihood.settings]
        return self.slots._asdict() | {
            "stages": self._stages(backend, dtype),
            "settings": torch.tensor(settings, dtype=torch.float64, device=backend.device),
            "rows": self.likelihood.rows,
            "slice_stages": self.tiling.slice_stages,
            "lanes": self.tiling.lanes,
        }

    def _stages(self, backend: Backend, dtype: torch.dtype) -> torch.Tensor:
        likelihood, length, host = self.likelihood, self.tiling.stage_rows, self.split.model.host
        rows = self.tiling.arrange(torch.from_numpy(self.order)).view(-1, length)
        stages = torch.zeros(len(rows), self.row_size, length, dtype=dtype, device=backend.device)
        place = 0
        for column, stride in zip(likelihood.matrices, self.tiling.strides, strict=True):
            matrix, part = column.values(host), stages[:, place : place + stride]
            part = part.view(-1, length, stride) if backend.gpu else part.transpose(1, 2)
            count = max(1, _PACKED_ELEMENTS // (length * stride))
            for picked, packed in zip(rows.split(count), part.split(count), strict=True):
                chosen = matrix.index_select(0, picked.flatten()).to(dtype).to(backend.device)
                packed[..., : matrix.shape[1]] = chosen.view(len(picked), length, -1)
            place += stride
        for k, column in enumerate(likelihood.columns, place):
            stages[:, k] = column.values(host)[rows].to(dtype)
        integers = stages.view(torch.int32 if dtype == torch.float32 else torch.int64)
        for k, grouping in enumerate(likelihood.groupings, place + len(likelihood.columns)):
            integers[:, k] = torch.from_numpy(grouping.values)[rows].to(integers.dtype)
        return stages

    def group_sums(self) -> list[NDArray[Any]]:
        """For each effect that it sums, the rows of `Passes.sums`."""
        likelihood, sums = self.likelihood, []
        places = self.split.places(likelihood)[len(likelihood.varying) - len(likelihood.effects) :]
        for number, k in enumerate(self.summed):
            effect, run_rows = likelihood.effects[k], self.tiling.padded_rows // self.tiling.runs
            counts = np.bincount(effect.groups.values[self.order], minlength=effect.node.size)
            ends, groups = np.cumsum(counts), np.arange(effect.node.size)
            slots = self.slots.group_slot + number * self.slots.group_span + groups
            first = slots + (ends - counts) // run_rows
            end = np.where(counts, slots + (ends - 1) // run_rows + 1, first)
            sums.append(np.stack([places[k] + groups, first, end], 1))
        return sums


class Passes:
    """All the passes of a model, for one number of chains and one precision."""

    def __init__(self, split: Split, capacity: int, backend: Backend, dtype: torch.dtype) -> None:
        self._split, self._gpu = split, backend.gpu
        tilings = [choose_tiling(each, capacity, backend, dtype) for each in split.likelihoods]
        *earlier, self._lanes = itertools.accumulate((tiling.lanes for tiling in tilings), initial=0)
        self.all: list[Pass] = []
        self.slots = 3 * self._lanes
        for likelihood, tiling, lane in zip(split.likelihoods, tilings, earlier, strict=True):
            dense_slot = self.slots
            self.slots += _dense_inputs(likelihood) * tiling.lanes
            for number in range(likelihood.passes):
                sizes = [x.node.size for x in likelihood.effects if x.groups is likelihood.groupings[number]]
                span = max(sizes, default=0) + tiling.runs
                slots = Slots(2 * lane, 2 * self._lanes + lane, dense_slot, self.slots, span)
                self.slots += len(sizes) * span
                self.all.append(Pass(split, likelihood, tiling, number, slots))

    def sums(self) -> tuple[torch.Tensor, int]:
        """CollectArgs' `sums` and `long_count`. Slots that no pass writes must hold zeros."""
        lanes = self._lanes
        parts = [np.array([[_VALUE, 0, 2 * lanes], [_VIOLATIONS, 2 * lanes, 3 * lanes]])]
        for each in self.all:
            dense = np.arange(_dense_inputs(each.likelihood) * (each.number == 0))
            first = each.slots.dense_slot + dense * each.tiling.lanes
            inputs = dense + self._split.first_input(each.likelihood)
            parts += [np.stack([inputs, first, first + each.tiling.lanes], 1), *each.group_sums()]
        sums = np.concatenate(parts)
        long = (sums[:, 2] - sums[:, 1] > _SHORT_SUM) & self._gpu
        return torch.from_numpy(np.concatenate([sums[long], sums[~long]]).astype(np.int32)), int(long.sum())


def _dense_inputs(likelihood: Likelihood) -> int:
    return likelihood.coefficients + len(likelihood.shared)
