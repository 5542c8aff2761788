"""Fits mixtures to convergence: one data set or thousands, one model or a choice by BIC."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.columns import GAP_ROWS, Columns
from mixwell_kernels.mixture.engine import Engine, Rule, Watch, failure, unwatched
from mixwell_kernels.mixture.findings import degeneracies, name_columns
from mixwell_kernels.mixture.layout import Control, Records, Shape, Status
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Indices, Rows, Stack
from mixwell_kernels.mixture.split import SplitEngine, SweepParts
from mixwell_kernels.mixture.starts import BRIEF_TOL, Standing, best_starts, collapse_bonus, rule_for
from mixwell_kernels.mixture.step import check_columns
from mixwell_kernels.mixture.sweeps import working_bytes

_WAVE_BYTES = 1 << 30  # for the data sets that are fitted together


@dataclass(frozen=True)
class Candidate:
    """One row of the table that a model was chosen from. A model that failed has NaN."""

    n_components: int
    covariance_type: str
    log_likelihood: float
    bic: float
    converged: bool
    collapsed: bool


@dataclass(frozen=True, eq=False)
class Fit:
    mixture: Mixture
    log_likelihood: float  # the total, of these parameters
    bic: float
    converged: bool
    iterations: int
    starts: int
    total_weight: float
    floors: torch.Tensor  # each column's default variance floor, for later updates
    warnings: tuple[str, ...]
    precision: torch.dtype
    path: str
    candidates: tuple[Candidate, ...] = ()
    device: str = ""  # if another process did the work


def fit(
    rows: Rows,
    options: FitOptions,
    device: torch.device,
    watch: Watch = unwatched,
    sweep_parts: SweepParts | None = None,
) -> Fit:
    """`sweep_parts` takes over the passes over all rows, which then never come to the device."""
    shapes = _possible(options.shapes(rows.dim), rows, options)
    (result,) = _Wave([rows], options, device, watch, sweep_parts).choose(shapes)
    if isinstance(result, InputError):
        raise result
    return result


def fit_batch(
    sets: Sequence[Rows], options: FitOptions, device: torch.device, watch: Watch = unwatched
) -> list[Fit | InputError]:
    """Each data set's fit, or its error. A fit has the same bits in any batch, and alone."""
    results: dict[int, Fit | InputError] = {}
    groups: dict[tuple[int, torch.dtype, bool, tuple[Shape, ...]], list[int]] = {}
    shapes_by_dim: dict[int, list[Shape]] = {}
    for index, rows in enumerate(sets):
        try:
            if rows.dim not in shapes_by_dim:
                shapes_by_dim[rows.dim] = options.shapes(rows.dim)
            shapes = _possible(shapes_by_dim[rows.dim], rows, options)
        except InputError as error:
            results[index] = error.with_traceback(None)
        else:
            groups.setdefault((rows.dim, rows.values.dtype, rows.most_missing > 0, shapes), []).append(index)
    for (*_, shapes), members in groups.items():
        for wave in _waves(members, sets, shapes):
            found = _Wave([sets[index] for index in wave], options, device, watch).choose(shapes)
            results.update(zip(wave, found, strict=True))
    return [results[index] for index in range(len(sets))]


def _possible(shapes: list[Shape], rows: Rows, options: FitOptions) -> tuple[Shape, ...]:
    if options.init is not None:
        check_columns(options.init, rows)
    possible = tuple(shape for shape in shapes if shape.components <= len(rows))
    if not possible:
        raise InputError(
            f"X has {len(rows)} rows that count, fewer than n_components={min(options.n_components)}; "
            "use fewer components, or more rows"
        )
    return possible


def _waves(members: list[int], sets: Sequence[Rows], shapes: Sequence[Shape]) -> Iterator[list[int]]:
    largest = max(shapes, key=lambda shape: shape.statistics)
    gap_bytes = 40 * GAP_ROWS * largest.dim
    wave: list[int] = []
    size = 0
    for index in members:
        own = sets[index].values.nbytes + working_bytes(largest, len(sets[index])) + gap_bytes
        if wave and size + own > _WAVE_BYTES:
            yield wave
            wave, size = [], 0
        wave.append(index)
        size += own
    yield wave


class _Wave:
    """Data sets that are on the device together."""

    def __init__(
        self,
        sets: list[Rows],
        options: FitOptions,
        device: torch.device,
        watch: Watch,
        sweep_parts: SweepParts | None = None,
    ) -> None:
        self._sets, self._options, self._device, self._watch = sets, options, device, watch
        self._engine = functools.partial(SplitEngine, sweep_parts) if sweep_parts else Engine
        self._stack = self._sample = Stack.left(sets[0], device) if sweep_parts else Stack.of(sets, device)
        size = options.sample_rows(sets[0].dim)
        self._sampled = self._stack.lengths > size
        if self._sampled.any() or self._stack.streamed:
            self._sample = Stack.of([rows.sample(size, options.seed) for rows in sets], device, resident=True)
        self._columns = Columns.of(self._sample, sets)
        self._indices = np.arange(len(sets))

    def choose(self, shapes: Sequence[Shape]) -> list[Fit | InputError]:
        best: list[tuple[Fit | InputError, float]] = []
        tables: list[list[Candidate]] = [[] for _ in self._sets]
        for shape in shapes:
            rivals = list(self._results(shape))
            for table, (result, _, collapsed) in zip(tables, rivals, strict=True):
                table.append(_candidate(shape, result, collapsed))
            scored = [(result, criterion) for result, criterion, _ in rivals]
            best = [
                min(pair, key=lambda entry: entry[1]) for pair in zip(best or scored, scored, strict=True)
            ]
        return [
            result if isinstance(result, InputError) else _with_table(result, table, len(rows), self._options)
            for (result, _), table, rows in zip(best, tables, self._sets, strict=True)
        ]

    def _converge(self, shape: Shape, starts: Indices) -> Standing:
        options, count = self._options, len(self._sets)
        if options.init is not None:
            rule = rule_for(options, shape, self._columns, self._indices, self._device)
            engine = self._engine(
                Records.of(options.init, count, self._device),
                self._stack,
                self._indices,
                rule,
                watch=self._watch,
            )
            engine.run()
            return Standing(engine.records, engine.progress, engine.wide, engine.path)

        briefs = (starts > 1) | self._sampled
        standing = best_starts(shape, self._sample, self._columns, options, starts, briefs, self._watch)
        progress = standing.progress
        settled = ~self._sampled & (progress[:, Control.CONVERGED] > 0) & (options.tol >= BRIEF_TOL)
        unfinished = np.flatnonzero(briefs & ~settled & (progress[:, Control.STATUS] == Status.DONE))
        if not len(unfinished):
            return standing
        engine = self._engine(
            Records(shape, standing.records.values[unfinished]),
            self._stack,
            unfinished,
            rule_for(options, shape, self._columns, unfinished, self._device),
            iterations=np.where(self._sampled, 0, progress[:, Control.ITERATION])[unfinished],
            watch=self._watch,
        )
        engine.run()
        standing.records.values[unfinished] = engine.records.values
        progress[unfinished], standing.wide[unfinished] = engine.progress, engine.wide
        return dataclasses.replace(standing, path=engine.path)

    def _results(self, shape: Shape) -> Iterator[tuple[Fit | InputError, float, bool]]:
        """Each data set's fit, the BIC that it is judged by, and whether a component collapsed."""
        options, columns = self._options, self._columns
        sizes = zip(self._stack.lengths.tolist(), self._sample.lengths.tolist(), strict=True)
        starts = np.array([options.starts(shape, *size) for size in sizes])
        standing = self._converge(shape, starts)
        records = Records(shape, standing.records.values.cpu())
        if options.init is None:
            records = _sorted(records)
        bonus = collapse_bonus(records, self._stack, columns, self._indices, options)
        floored, floors = records.floored.numpy() > 0, columns.floors(shape.covariance_type)
        for index, (rows, mixture) in enumerate(zip(self._sets, records.mixtures(), strict=True)):
            progress, unseen = standing.progress[index], np.isnan(columns.means[index])
            error = failure(progress[Control.STATUS], Rule(reg_covar=options.reg_covar or 0.0))
            if unseen.any():
                blank = name_columns(np.flatnonzero(unseen), options.column_names)
                error = InputError(f"X has no values in {blank}; drop it")
            if error:
                yield error, math.inf, False
                continue
            floor = floors[index] if options.reg_covar is None else float(options.reg_covar)
            warnings = degeneracies(
                mixture, floored[index], columns.constant[index], floor, len(rows), options.column_names
            )
            if not progress[Control.CONVERGED]:
                warnings.append(
                    f"EM did not converge to tol={options.tol:g} in max_iter={options.max_iter} iterations; "
                    "raise max_iter or tol, or use fewer components"
                )
            log_likelihood = float(progress[Control.LOG_LIKELIHOOD]) * rows.total_weight
            result = Fit(
                mixture=mixture,
                log_likelihood=log_likelihood,
                bic=shape.free_parameters * math.log(rows.total_weight) - 2 * log_likelihood,
                converged=bool(progress[Control.CONVERGED]),
                iterations=int(progress[Control.ITERATION]),
                starts=int(starts[index]),
                total_weight=rows.total_weight,
                floors=torch.from_numpy(floors[index]),
                warnings=tuple(warnings),
                precision=torch.float64 if standing.wide[index] else torch.float32,
                path=standing.path,
            )
            collapsed = bool((floored[index] & ~columns.constant[index]).any())
            yield result, result.bic + 2 * bonus[index] * rows.total_weight, collapsed


def _sorted(records: Records) -> Records:
    """Components by their means' first column, empty ones last, so that seeds agree on the labels."""
    keys = records.means[:, :, 0].where(records.weights > 0, math.inf)
    order = keys.argsort(dim=1, stable=True)
    return Records(records.shape, records.values.take_along_dim(order[:, :, None], 1))


def _candidate(shape: Shape, result: Fit | InputError, collapsed: bool) -> Candidate:
    if isinstance(result, InputError):
        return Candidate(shape.components, shape.covariance_type, math.nan, math.nan, False, collapsed)
    return Candidate(
        shape.components,
        shape.covariance_type,
        result.log_likelihood,
        result.bic,
        result.converged,
        collapsed,
    )


def _with_table(chosen: Fit, table: list[Candidate], rows: int, options: FitOptions) -> Fit:
    notes = []
    if len(table) > 1 and chosen.total_weight < rows / 2:
        notes.append(
            f"BIC counts weights as rows, and these {rows:,} rows weigh only {chosen.total_weight:g}; scale "
            "sample_weight to a mean of 1 unless the weights are counts"
        )
    if passed := [row for row in table if row.bic < chosen.bic]:
        notes.append(
            f"n_components={passed[0].n_components} ({passed[0].covariance_type}) has a lower BIC only "
            "through a collapsed component, and was passed over; fit it alone to see it"
        )
    if len(set(options.n_components)) > 2 and chosen.mixture.components == max(options.n_components):
        notes.append(
            f"BIC chose the largest n_components on offer, {max(options.n_components)}; try larger ones"
        )
    return dataclasses.replace(chosen, candidates=tuple(table), warnings=(*chosen.warnings, *notes))
