"""Fits mixtures to convergence: one data set or thousands, one model or a choice by BIC."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mixwell_kernels.errors import InputError
from mixwell_kernels.mixture.columns import GAP_ROWS, Columns, Table
from mixwell_kernels.mixture.engine import Engine, Rule, Watch, failure, start_compiling, unwatched
from mixwell_kernels.mixture.findings import (
    EMPTY_WEIGHT,
    Candidate,
    Fit,
    degeneracies,
    name_columns,
    with_candidates,
)
from mixwell_kernels.mixture.layout import Control, Records, Shape, Status
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.prior import Prior
from mixwell_kernels.mixture.rows import Indices, Rows, Stack
from mixwell_kernels.mixture.search import FitStates, Problem, Search, collapse_bonus
from mixwell_kernels.mixture.split import SplitEngine, SweepParts
from mixwell_kernels.mixture.sweeps import working_bytes
from mixwell_kernels.runtime import backend_for

_GROUP_BYTES = 1 << 30  # for the data sets that are fitted together


def fit(
    rows: Rows,
    options: FitOptions,
    device: torch.device,
    on_progress: Watch = unwatched,
    sweep_parts: SweepParts | None = None,
) -> Fit:
    """`sweep_parts` takes over the passes over all rows, which then never come to the device."""
    shapes = _possible(options.shapes(rows.dim), rows, options)
    (result,) = _Group([rows], shapes, options, device, on_progress, sweep_parts).choose()
    if isinstance(result, InputError):
        raise result
    return result


def fit_batch(
    sets: Sequence[Rows], options: FitOptions, device: torch.device, on_progress: Watch = unwatched
) -> list[Fit | InputError]:
    """Each data set's fit, or its error. A fit has the same bits in any batch, and alone."""
    results: dict[int, Fit | InputError] = {}
    alike: dict[tuple[int, torch.dtype, bool, tuple[Shape, ...]], list[int]] = {}
    # The same lists, by all that decides which one a data set joins
    known: dict[tuple[torch.Size, torch.dtype, bool], list[int]] = {}
    shapes_of = functools.cache(options.shapes)
    for index, rows in enumerate(sets):
        size, dtype, incomplete = key = rows.values.shape, rows.values.dtype, rows.most_missing > 0
        try:
            if key not in known:
                shapes = _possible(shapes_of(size[1]), rows, options)
                known[key] = alike.setdefault((size[1], dtype, incomplete, shapes), [])
        except InputError as error:
            results[index] = error.with_traceback(None)
        else:
            known[key].append(index)
    for (*_, shapes), members in alike.items():
        for group in _groups_that_fit(members, sets, shapes):
            chosen = [sets[index] for index in group]
            found = _Group(chosen, shapes, options, device, on_progress, None).choose()
            results.update(zip(group, found, strict=True))
    return [results[index] for index in range(len(sets))]


def _possible(shapes: list[Shape], rows: Rows, options: FitOptions) -> tuple[Shape, ...]:
    if options.init is not None:
        rows.check_columns(options.init)
    if options.prior:
        options.prior.check(shapes[0], rows)
    possible = tuple(shape for shape in shapes if shape.components <= len(rows))
    if not possible:
        raise InputError(
            f"X has {len(rows)} rows that count, fewer than n_components={min(options.n_components)}; "
            "use fewer components, or more rows"
        )
    return possible


def _groups_that_fit(
    members: list[int], sets: Sequence[Rows], shapes: Sequence[Shape]
) -> Iterator[list[int]]:
    largest = max(shapes, key=lambda shape: shape.statistics)
    gap_bytes = 40 * GAP_ROWS * largest.dim
    # The gaps of the columns are measured, and their memory is freed, before the fits take theirs.
    beside = functools.cache(lambda rows: max(working_bytes(largest, rows), gap_bytes))
    group: list[int] = []
    size = 0
    for index in members:
        own = sets[index].values.nbytes + beside(len(sets[index]))
        if group and size + own > _GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(index)
        size += own
    yield group


class _Outcome(NamedTuple):
    """Of one model on one data set."""

    result: Fit | InputError
    candidate: Candidate
    criterion: float = math.inf  # the BIC, without what a collapsed component gains from the floor


class _Group:
    """Data sets that are on the device together."""

    def __init__(
        self,
        sets: list[Rows],
        shapes: Sequence[Shape],
        options: FitOptions,
        device: torch.device,
        watch: Watch,
        split: SweepParts | None,
    ) -> None:
        self._sets, self._shapes, self._options = sets, shapes, options
        self._device, self._on_progress = device, watch
        engine = functools.partial(SplitEngine, split) if split else Engine
        self._engine = functools.partial(engine, on_progress=watch)
        self._stack = self._sample = Stack.of(sets, device, streamed=True if split else None)
        size = options.sample_rows(sets[0].dim)
        self._sampled = self._stack.lengths > size
        if self._sampled.any() or self._stack.streamed:
            samples = [rows.sample(size, options.seed) for rows in sets]
            self._sample = Stack.of(samples, device, streamed=False)
        dtypes = self._stack.values.dtype, self._stack.least_precision
        start_compiling(backend_for(device), shapes[0], *dtypes, options.prior is not None)
        self._columns = Columns.of(self._sample, sets)
        self._indices = np.arange(len(sets))

    def choose(self) -> list[Fit | InputError]:
        """Each data set's fit of the least BIC. Of the others, only their rows of the table are kept."""
        if len(shapes := self._shapes) == 1:
            return [outcome.result for outcome in self._outcomes(shapes[0])]
        best: dict[int, _Outcome] = {}
        tables: list[list[Candidate]] = [[] for _ in self._sets]
        for shape in shapes:
            for index, outcome in enumerate(self._outcomes(shape)):
                tables[index].append(outcome.candidate)
                if index not in best or outcome.criterion < best[index].criterion:
                    best[index] = outcome
        return [
            with_candidates(fit, table, len(rows), self._options) if isinstance(fit, Fit) else fit
            for (fit, *_), table, rows in zip(best.values(), tables, self._sets, strict=True)
        ]

    def _run_on_all_rows(
        self, records: Records, sets: Indices, rule: Rule, iterations: Table | int = 0
    ) -> FitStates:
        engine = self._engine(records, self._stack, sets, rule, iterations=iterations)
        engine.run()
        return FitStates(records, engine.progress, engine.wide, engine.path)

    def _converge(self, shape: Shape) -> tuple[FitStates, Indices]:
        """Also the number of starts that each data set had."""
        options, everyone = self._options, self._indices
        priors = np.stack([options.prior.row(shape, rows) for rows in self._sets]) if options.prior else None
        problem = Problem(shape, self._sample, self._columns, options, priors)
        if options.init is not None:
            records = Records.of(options.init, len(everyone), self._device)
            return self._run_on_all_rows(records, everyone, problem.rule(everyone)), np.ones_like(everyone)
        sizes = zip(self._stack.lengths.tolist(), self._sample.lengths.tolist(), strict=True)
        search = Search(problem, np.array([options.most_starts(shape, *x) for x in sizes]), self._on_progress)
        states = search.run()
        progress = states.progress
        has_converged = (progress[:, Control.CONVERGED] > 0) & (options.tol >= search.ranking_tol)
        progress[:, Control.CONVERGED] = has_converged
        has_ended = ~self._sampled & (has_converged | (progress[:, Control.ITERATION] >= options.max_iter))
        if not len(unfinished := np.flatnonzero(~has_ended & (progress[:, Control.STATUS] == Status.DONE))):
            return states, search.tried
        iterations = np.where(self._sampled, 0, progress[:, Control.ITERATION])[unfinished]
        records = Records(shape, states.records.values[unfinished])
        done = self._run_on_all_rows(records, unfinished, problem.rule(unfinished), iterations)
        states.records.values[unfinished] = records.values
        progress[unfinished], states.wide[unfinished] = done.progress, done.wide
        return states._replace(path=done.path), search.tried

    def _take_expected_weights(self, states: FitStates, prior: Prior) -> list[dict[str, Any]]:
        """Turn variational fits into plain mixtures. Returns the fields of each `Fit` that only they have."""
        totals = np.array([rows.total_weight for rows in self._sets])
        counts = states.records.weights.cpu().numpy() * totals[:, None]
        bounds = states.progress[:, Control.LOG_LIKELIHOOD] * totals
        states.records.weights.copy_(torch.from_numpy(prior.expected_weights(counts)))
        measured = self._run_on_all_rows(states.records, self._indices, Rule(max_iter=0)).progress
        states.progress[:, Control.LOG_LIKELIHOOD] = measured[:, Control.LOG_LIKELIHOOD]
        pairs = zip(bounds.tolist(), counts.tolist(), strict=True)
        return [{"lower_bound": bound, "counts": tuple(own)} for bound, own in pairs]

    def _outcomes(self, shape: Shape) -> Iterator[_Outcome]:
        options, columns, model = self._options, self._columns, (shape.components, shape.covariance_type)
        states, starts = self._converge(shape)
        variational = self._take_expected_weights(states, options.prior) if options.prior else None
        records = states.records
        if options.init is None and not options.prior:  # a Dirichlet process has an order of its own
            records = _sorted(records)
        bonus = collapse_bonus(records, self._stack, columns, self._indices, options)
        floored, floors = (records.floored > 0).cpu().numpy(), columns.floors(shape.covariance_type)
        # With thousands of data sets, a NumPy call for each would take longer than its fit.
        unseen = np.isnan(columns.means)
        has_blank = np.any(unseen, axis=1)
        has_collapsed = np.any(floored & ~columns.constant[:, None], axis=(1, 2))
        has_empty = records.weights.cpu().numpy().min(1) * self._stack.lengths < 2 * EMPTY_WEIGHT
        is_odd = has_collapsed | has_empty | columns.constant.any(1)
        own_floors, progress = torch.from_numpy(floors).unbind(), states.progress
        totals = [rows.total_weight for rows in self._sets]
        log_likelihoods = (progress[:, Control.LOG_LIKELIHOOD] * totals).tolist()
        converged, collapsed = (progress[:, Control.CONVERGED] > 0).tolist(), has_collapsed.tolist()
        iterations, tried = progress[:, Control.ITERATION].astype(np.int64).tolist(), starts.tolist()
        precisions = [torch.float64 if wide else torch.float32 for wide in states.wide.tolist()]
        has_failed = (has_blank | (progress[:, Control.STATUS] > Status.IMPRECISE)).tolist()
        bonuses, free = bonus.tolist(), shape.free_parameters
        for index, (total, mixture) in enumerate(zip(totals, records.mixtures(), strict=True)):
            if has_failed[index]:
                error = failure(progress[index, Control.STATUS], options.reg_covar or 0.0)
                if has_blank[index] or error is None:
                    blank = name_columns(np.flatnonzero(unseen[index]), options.column_names)
                    error = InputError(f"X has no values in {blank}; drop it")
                yield _Outcome(error, Candidate(*model, math.nan, math.nan, converged=False, collapsed=False))
                continue
            warnings = []
            if is_odd[index]:
                floor = floors[index] if options.reg_covar is None else float(options.reg_covar)
                counted = None if variational else len(self._sets[index])
                warnings = degeneracies(
                    mixture, floored[index], columns.constant[index], floor, counted, options.column_names
                )
            if not converged[index]:
                warnings.append(
                    f"EM did not converge to tol={options.tol:g} in max_iter={options.max_iter} iterations; "
                    "raise max_iter or tol, or use fewer components"
                )
            log_likelihood = log_likelihoods[index]
            bic = free * math.log(total) - 2 * log_likelihood
            candidate = Candidate(*model, log_likelihood, bic, converged[index], collapsed[index])
            result = Fit(
                mixture=mixture,
                log_likelihood=log_likelihood,
                bic=bic,
                converged=converged[index],
                iterations=iterations[index],
                starts=tried[index],
                total_weight=total,
                floors=own_floors[index],
                warnings=tuple(warnings),
                precision=precisions[index],
                path=states.path,
                candidates=(candidate,),
                **(variational[index] if variational else {}),
            )
            yield _Outcome(result, candidate, bic + 2 * bonuses[index] * total)


def _sorted(records: Records) -> Records:
    """Components by their means' first column, empty ones last, so that seeds agree on the labels."""
    keys = records.means[:, :, 0].where(records.weights > 0, math.inf)
    order = keys.argsort(dim=1, stable=True)
    return Records(records.shape, records.values.take_along_dim(order[:, :, None], 1))
