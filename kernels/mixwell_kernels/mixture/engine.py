"""Runs many EM fits of one shape side by side. The device decides when each one ends."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import COVARIANCE_TYPES
from mixwell_kernels.mixture.layout import Control, Records, Shape, Status
from mixwell_kernels.mixture.rows import Indices, Rows, Stack
from mixwell_kernels.mixture.sweeps import Sweep, plan_sweeps
from mixwell_kernels.mixture.tiling import tiling_for
from mixwell_kernels.runtime import Backend, Launch, Program, backend_for, ceil_div
from mixwell_kernels.runtime.backend import HostBuffer
from mixwell_kernels.runtime.cpu_loop import CpuLoop, Stage

# Called between launches with the rows read since the last call. It raises if the caller has cancelled.
Watch = Callable[[int], None]

_LONGEST_BURST = 16  # iterations launched before the host reads their progress
_BURST_WORK = {True: 2e11, False: 2e9}  # instructions, by whether the device is a GPU
_CPU_BLOCK_WORK = 1 << 16  # numbers that make it worth waking another core
_SMALL_FIT_WORK = 4e6  # instructions in an iteration that a second core would not speed up
_OPTIONAL_TENSORS = dict.fromkeys(("row_weights", "partials", "log_densities", "labels", "probabilities"))
_WORK_MATRIX_BYTES = 40 << 10
_ONLY_SET = np.zeros(1, np.int64)


def unwatched(rows: int) -> None:
    """The `Watch` of a caller who only waits."""


@dataclass(frozen=True, eq=False)
class Rule:
    """How parameters are updated, and when that stops. The fields are arguments of update.cu."""

    max_iter: int = 1
    tol: float = 0.0
    reg_covar: float = 0.0
    floors: torch.Tensor | None = None  # (fits, dim): the least variance that a column may have left
    step_size: float = 1.0  # the share of the new statistics in the update
    closes: bool = True  # a last sweep measures the final parameters' likelihood
    accelerated: bool = False  # with momentum, so that the iterates are not EM's
    priors: torch.Tensor | None = None  # a row for each fit, if they are variational


@functools.cache
def update_program(real: torch.dtype, team: int, variational: bool = False) -> Program:
    return Program.of("mixture/update.cu", real=real, TEAM=team, VARIATIONAL=variational)


def _update_team(backend: Backend, shape: Shape) -> int:
    return (8 if shape.dim <= 8 else 128) if backend.gpu else 1


@functools.lru_cache(256)
def start_compiling(
    backend: Backend, shape: Shape, stored: torch.dtype, real: torch.dtype, variational: bool
) -> None:
    """An engine would compile its two programs one after the other, and only once the starts are made."""
    backend.kernel_in_background(tiling_for(backend, shape, stored, real).program, "sweep")
    backend.kernel_in_background(update_program(real, _update_team(backend, shape), variational), "merge")


def failure(status: float, reg_covar: float = 0.0) -> InputError | None:
    """The error that a fit's status stands for."""
    if status == Status.SINGULAR:
        return InputError(
            f"a covariance is not positive definite with reg_covar={reg_covar:g}: a component has too "
            "few distinct rows, or columns depend on each other. Raise reg_covar, leave it at its default, "
            "or use fewer components"
        )
    if status == Status.ASYMMETRIC:
        return InputError("a covariance is not symmetric; pass covariance matrices, not factors of them")
    if status == Status.OVERFLOWED:
        return InputError("X has values whose squared distances overflow float64; rescale its columns")
    return None


class Engine:
    """Updates `records` in place. Fit i is one of `fits_per_set[i]` that read data set `sets[i]`.

    Float32 rows get float32 terms for as long as those are accurate. A fit for which they are not
    goes on in float64 once the others have ended, and `wide` records that.

    `host_records`, if given, is refreshed whenever `progress` is, within the same wait for the device.
    """

    # These are bound at their first use, and again after each `_load`.
    _cpu_loop: CpuLoop | None
    _bound_sweeps: list[Launch]
    _bound_updates: list[Launch]

    def __init__(
        self,
        records: Records,
        stack: Stack,
        sets: Indices,
        rule: Rule,
        *,
        fits_per_set: Indices | int = 1,
        iterations: NDArray[Any] | int = 0,
        log_likelihoods: NDArray[np.float64] | float = -np.inf,
        on_progress: Watch = unwatched,
        host_records: Records | None = None,
    ) -> None:
        self.records, self.stack, self.rule, self.shape = records, stack, rule, records.shape
        self._sets, self._fits_per_set, self.on_progress = sets, fits_per_set, on_progress
        self._backend, self._host_records = backend_for(stack.device), host_records
        self.progress = np.zeros((len(sets), len(Control)))  # the controls, as the host last saw them
        self.progress[:, Control.ITERATION] = iterations
        self.progress[:, Control.LOG_LIKELIHOOD] = log_likelihoods  # of the parameters before `records`
        self.statistics = self._empty(len(sets), self.shape.statistics)
        self._proposals = torch.empty_like(records.values)
        self._momentum = {
            name: torch.empty_like(records.values) if rule.accelerated else None
            for name in ("last_proposals", "extrapolations")
        }
        self._snapshots, self._previous = self._empty(len(sets), len(Control)), self._empty(len(sets))
        self.wide = np.full(len(sets), stack.least_precision == torch.float64)
        self._load(self.precision)

    @classmethod
    def single(
        cls,
        records: Records,
        rows: Rows,
        rule: Rule,
        on_progress: Watch = unwatched,
        host_records: Records | None = None,
    ) -> Self:
        """For one fit of one data set, on the device of `records`."""
        stack = Stack.of([rows], records.values.device)
        return cls(records, stack, _ONLY_SET, rule, on_progress=on_progress, host_records=host_records)

    @property
    def precision(self) -> torch.dtype:
        """Of the first fit's terms."""
        return torch.float64 if self.wide[0] else torch.float32

    @property
    def path(self) -> str:
        return "fused" + "+marginalized" * bool(self.stack.most_missing) + "+streamed" * self.stack.streamed

    @property
    def nbytes(self) -> int:
        """Roughly the device memory that it holds, beside the rows."""
        copies = 4 if self.rule.accelerated else 2
        return copies * self.records.values.nbytes + sum(
            tensor.nbytes for tensor in (self.statistics, self._partials, self._panels)
        )

    def restart(self) -> None:
        """Begin again at iteration 0, from what `records` hold now. No fit may have been promoted."""
        self.progress = np.zeros_like(self.progress)
        self.progress[:, Control.LOG_LIKELIHOOD] = -np.inf
        self._controls.copy_(torch.from_numpy(self.progress), non_blocking=True)
        for launch in self._bound_starts:
            launch()

    def run(self) -> None:
        """Iterate until every fit ends."""
        burst, active = 1, np.arange(len(self._sets))
        while True:
            if burst > 1 and not self._backend.gpu:
                self._cpu_loop = self._cpu_loop or self._loop_over_fits()
                self._cpu_loop(active, burst)
            else:
                for _ in range(burst):
                    self.accumulate()
                    self.update()
            self.read_progress()
            active = np.flatnonzero(self.progress[:, Control.STATUS] <= Status.CLOSING)
            if len(active):
                burst = min(2 * burst, self._longest_burst(active))
            elif self.promote_to_float64():
                burst = 1
            else:
                return

    def _longest_burst(self, active: Indices) -> int:
        backend, lengths = self._backend, self.stack.lengths[self._sets[active]]
        if self.stack.streamed:
            return 1
        if not backend.gpu:
            # A burst gives each fit one core. The two sweeps of incomplete data share their partial sums.
            is_small = lengths.max() * self.shape.row_cost <= _SMALL_FIT_WORK
            fills_cores = lengths.max() * backend.processors <= lengths.sum()
            if self.stack.most_missing or not (is_small or fills_cores):
                return 1
        work = float(lengths.sum()) * self.shape.row_cost
        left = self.rule.max_iter - self.progress[active, Control.ITERATION].min() + self.rule.closes
        return max(1, int(min(_LONGEST_BURST, left, _BURST_WORK[backend.gpu] // work)))

    def _loop_over_fits(self) -> CpuLoop:
        ((_, (sweep,)),), (fits, size) = self.sweeps, self.statistics.shape
        rows = self._bind(sweep, self.stack.values, row_weights=self.stack.weights, partials=self._partials)
        arguments = self._update_arguments | {"statistics": self.statistics, "stretch": self.shape.components}
        updates = [kernel.bind(fits, *self._update_grid[1:], **arguments) for kernel in self._updates]
        one_each = np.arange(fits + 1)
        merges = [] if self._partials is self.statistics else [self._bind_merge(sweep, size, add=False)]
        stages = [Stage(launch, one_each) for launch in (*merges, *updates)]
        return CpuLoop(self._backend, [Stage(rows, sweep.chunks.firsts.numpy()), *stages])

    def accumulate(self) -> None:
        """Sum the statistics of all rows under the present parameters."""
        if self._bound_sweeps:
            for launch in self._bound_sweeps:
                launch()
            return
        # Each launch is made as soon as it is bound, so the device works while the next one is.
        launches = []
        for launch in self._bind_sweeps():
            launch()
            if not self.stack.streamed:
                launches.append(launch)
        self._bound_sweeps = launches

    def _bind_sweeps(self) -> Iterator[Launch]:
        add = False
        for segment, sweeps in self.sweeps:
            x, row_weights = self.stack.on_device(segment)
            for sweep in sweeps:
                yield self._bind(sweep, x, row_weights=row_weights, partials=self._partials)
                width = 32 if self._backend.gpu else ceil_div(_CPU_BLOCK_WORK * len(self._sets), sweep.blocks)
                if self._partials is not self.statistics:
                    yield self._bind_merge(sweep, width, add)
                add = True
            if self.stack.streamed:
                self.on_progress(0)

    def _bind_merge(self, sweep: Sweep, width: int, add: bool) -> Launch:
        fits, size = self.statistics.shape
        return self._merge.bind(
            ceil_div(fits * size, width),
            128 if self._backend.gpu else 1,
            partials=self._partials,
            first_chunks=sweep.chunks.firsts,
            controls=self._controls,
            statistics=self.statistics,
            fits=fits,
            size=size,
            width=width,
            add=add,
        )

    def launch(self, sweep: Sweep, x: torch.Tensor, **tensors: torch.Tensor | None) -> None:
        self._bind(sweep, x, **tensors)()

    def _bind(self, sweep: Sweep, x: torch.Tensor, **tensors: torch.Tensor | None) -> Launch:
        arguments = self._model_arguments | _OPTIONAL_TENSORS | tensors
        grid = sweep.blocks, sweep.threads, sweep.shared
        return sweep.kernel.bind(*grid, x=x, chunks=sweep.chunks.table, **arguments)

    def update(self) -> None:
        """The M-step from `statistics`, and the test of convergence."""
        self._bound_updates = self._bound_updates or self._bind_updates(self.statistics)
        for launch in self._bound_updates:
            launch()

    def _bind_updates(self, statistics: torch.Tensor | None) -> list[Launch]:
        """Without statistics, they take the records as they stand."""
        grid, arguments = self._update_grid, self._update_arguments
        return [kernel.bind(*grid, statistics=statistics, **arguments) for kernel in self._updates]

    def read_progress(self) -> None:
        """Wait for the device, and refresh `progress`."""
        before, self.progress = self.progress, np.empty_like(self.progress)
        buffers, sources = [HostBuffer(self.progress.ctypes.data, self.progress.nbytes)], [self._controls]
        if (host := self._host_records) is not None:
            # The copy into `progress` waits for the device, since that memory is not pinned. So it goes last.
            buffers.insert(0, HostBuffer(host.values.data_ptr(), host.values.nbytes))
            sources.insert(0, self.records.values)
        self._backend.copy_to_host(buffers, sources)
        self._backend.synchronize()
        steps = self.progress[:, Control.ITERATION] - before[:, Control.ITERATION]
        self.on_progress(int((steps * self.stack.lengths[self._sets]).sum()))

    def promote_to_float64(self) -> bool:
        """Restart in float64 the fits that wait for it, if there are any."""
        waiting = self.progress[:, Control.STATUS] == Status.IMPRECISE
        if waiting.any():
            self.wide |= waiting
            self.progress[waiting, Control.STATUS] = Status.RUNNING
            self.progress[waiting, Control.RECENTRED] = 0
            self._load(torch.float64)
        return bool(waiting.any())

    def _empty(self, *size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.float64, device=self.stack.device)

    def _load(self, real: torch.dtype) -> None:
        """Lay out the work for one precision, and pack the parameters for the first sweep."""
        backend, shape, fits = self._backend, self.shape, len(self._sets)
        tiling = tiling_for(backend, shape, self.stack.values.dtype, real)
        self._controls = torch.from_numpy(self.progress).to(backend.device, copy=True, non_blocking=True)
        self._panels = torch.zeros(fits, tiling.panels.panel_stride, dtype=real, device=backend.device)
        self._model_arguments: dict[str, Any] = {  # which sweeps and updates both take
            "records": self.records.values,
            "controls": self._controls,
            "panels": self._panels,
            "components": shape.components,
            "dim": shape.dim,
            "panel_stride": tiling.panels.panel_stride,
        }
        self.sweeps = [
            (segment, plan_sweeps(shape, tiling, self.stack, self._sets, self._fits_per_set, segment))
            for segment in self.stack.segments()
        ]
        blocks = [sweep.blocks for _, sweeps in self.sweeps for sweep in sweeps]
        # Where each fit has one block in all, its sums are the statistics, and there is nothing to merge.
        self._partials = self.statistics if blocks == [fits] else self._empty(max(blocks), shape.statistics)

        team, threads = _update_team(backend, shape), 128 if backend.gpu else 1
        self._update_program = program = update_program(real, team, self.rule.priors is not None)
        self._merge = backend.kernel(program, "merge")
        self._updates = backend.kernel(program, "propose"), backend.kernel(program, "advance")
        work_bytes = 8 * shape.matrix * (threads // team)
        shared_work = not shape.diagonal and work_bytes <= _WORK_MATRIX_BYTES
        teams = fits * shape.components
        if not backend.gpu:
            teams = min(teams, ceil_div(8 * teams * shape.record, _CPU_BLOCK_WORK))
        self._update_grid = ceil_div(teams * team, threads), threads, work_bytes * shared_work
        self._update_arguments = {
            **self._model_arguments,
            **tiling.panels._asdict(),
            **vars(self.rule),
            **self._momentum,
            "proposals": self._proposals,
            "snapshots": self._snapshots,
            "previous": self._previous,
            "fits": fits,
            "type": COVARIANCE_TYPES.index(shape.covariance_type),
            "shared_work": shared_work,
            "stretch": ceil_div(fits * shape.components, teams),
        }
        self._cpu_loop, self._bound_sweeps, self._bound_updates = None, [], []
        self._bound_starts = self._bind_updates(None)
        for launch in self._bound_starts:
            launch()
