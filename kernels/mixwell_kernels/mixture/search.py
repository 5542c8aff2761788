"""Finds each data set's best start: in rounds, until enough starts agree.

A round's starts run briefly. Those that are far behind, or that repeat another, then stop, and the rest go on
until they can be ranked. Every choice rests on the data set's own starts, so a batch does not change a fit.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.mixture.columns import Columns, Table
from mixwell_kernels.mixture.engine import Engine, Rule, Watch
from mixwell_kernels.mixture.layout import Control, Records, Shape, Status
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Indices, Stack
from mixwell_kernels.mixture.starts import k_means_steps, seeded
from mixwell_kernels.mixture.sweeps import working_bytes
from mixwell_kernels.runtime import backend_for

_FIRST_TOL, _RANKING_ITERATIONS = 1e-3, 200
_RANKING_TOL, _ASKED_RANKING_TOL = 1e-4, 1e-5  # the second is for a caller who chose n_init
_HOPELESS, _SAME = 0.1, 1e-6  # gaps in the log-likelihood of a row
# Gaps in units of chance: the standard deviation of the log-likelihood that a fit gains from noise.
_AGREEING, _FAR_BEHIND = 1.0, 10.0
_VOTES, _RUGGED_VOTES = 2, 8  # starts that must agree with the best; the second, if any ended far behind
_LEAST_ROUND, _LARGEST_ROUND = 4, 32
_FREE_WORK, _UPDATE_ROWS = 3e6, 256  # instructions for an iteration of a round; an M-step's cost, in rows
_WORKING_BYTES = {True: 1 << 30, False: 1 << 27}  # by whether the device is a GPU


class FitStates(NamedTuple):
    """One fit for each data set, and how far it has come."""

    records: Records
    progress: Table
    wide: NDArray[np.bool_]
    path: str


@dataclass(frozen=True, eq=False)
class Problem:
    """One model of several data sets."""

    shape: Shape
    sample: Stack  # the rows on which starts compete
    columns: Columns
    options: FitOptions
    priors: Table | None  # a row for each data set

    def rule(self, sets: Indices, tol: float = 0.0, max_iter: float = math.inf) -> Rule:
        """The caller's, or a looser one."""
        options, device = self.options, self.sample.device
        floors = self.columns.floors(self.shape.covariance_type)
        return Rule(
            max_iter=int(min(options.max_iter, max_iter)),
            tol=max(options.tol, tol),
            reg_covar=options.reg_covar or 0.0,
            floors=torch.from_numpy(floors[sets]).to(device) if options.reg_covar is None else None,
            accelerated=options.init is None,
            priors=None if self.priors is None else torch.from_numpy(self.priors[sets]).to(device),
        )


def collapse_bonus(
    records: Records, stack: Stack, columns: Columns, sets: Indices, options: FitOptions
) -> Table:
    """The part of each fit's log-likelihood per row that it owes to the variance floor.

    A collapsed component has whatever density the floor allows. Fits are compared as if it were as
    wide as the gap between the column's values, or, if it holds very few rows, as a cluster.
    """
    shape, bonus = records.shape, np.zeros(len(sets))
    collapsed = records.floored.amax((1, 2)).nonzero()[:, 0]
    if not len(collapsed):
        return bonus
    weights, floored = (field[collapsed].cpu().numpy() for field in (records.weights, records.floored))
    fits = collapsed.cpu().numpy()
    own = sets[fits]
    floors = options.reg_covar or columns.floors(shape.covariance_type)[own, None]
    few_rows = weights * stack.lengths[own, None] < 2 * (1 + (1 if shape.diagonal else shape.dim))
    bins = columns.gaps[own, None] ** 2 / (2 * math.pi)
    fair = np.where(few_rows[..., None], columns.local_scales[own, None] ** 2, bins)
    gains = 0.5 * np.log(np.maximum(1, fair / floors)) * ~columns.constant[own, None]
    bonus[fits] = (weights * (floored * gains).sum(2)).sum(1)
    return bonus


class Search:
    """After `run`, `tried` counts each data set's starts."""

    def __init__(self, problem: Problem, most_starts: Indices, on_progress: Watch) -> None:
        self._problem, self._most_starts, self._on_progress = problem, most_starts, on_progress
        count, device = len(most_starts), problem.sample.device
        self.ranking_tol = _RANKING_TOL if problem.options.n_init is None else _ASKED_RANKING_TOL
        self.tried = np.zeros(count, np.int64)
        self._scores = np.full((count, most_starts.max()), np.nan)  # of each start that has run
        self._best_scores = np.full(count, np.nan)
        progress, wide = np.zeros((count, len(Control))), np.zeros(count, bool)
        self._best = FitStates(Records.zeros(problem.shape, count, device), progress, wide, "")

    def run(self) -> FitStates:
        shape, sample, options = self._problem.shape, self._problem.sample, self._problem.options
        room, longest = _WORKING_BYTES[backend_for(sample.device).gpu], options.sample_rows(shape.dim)
        largest = min(
            max(room // (working_bytes(shape, longest, _LEAST_ROUND) + 4 * longest), 1), _LARGEST_ROUND
        )
        free = _FREE_WORK // ((sample.lengths + _UPDATE_ROWS) * shape.row_cost)
        least = np.maximum(_LEAST_ROUND, free if options.n_init is None else self._most_starts).astype(
            np.int64
        )
        while len(members := np.flatnonzero((self.tried < self._most_starts) & ~self._agreed())):
            sizes = np.maximum(least, self.tried // 2).clip(max=largest)
            sizes, longest = np.minimum(sizes, self._most_starts - self.tried), int(sample.lengths.max())
            fit_bytes = working_bytes(shape, longest, int(sizes[members].min())) + 4 * longest
            together = max(1, room // (fit_bytes * int(sizes.max())))
            for first in range(0, len(members), together):
                self._round(members[first : first + together], sizes)
        return self._best

    def _agreed(self) -> NDArray[np.bool_]:
        shape, sample, options = self._problem.shape, self._problem.sample, self._problem.options
        chance = math.sqrt(shape.free_parameters / 2) / sample.lengths
        with np.errstate(invalid="ignore"):  # where every start has failed
            gaps = (self._best_scores[:, None] - self._scores) / chance[:, None]
        needed = np.where((gaps > _FAR_BEHIND).any(1), _RUGGED_VOTES, _VOTES)
        return ((gaps <= _AGREEING).sum(1) >= needed) & (options.n_init is None)

    def _round(self, members: Indices, sizes: Indices) -> None:
        problem = self._problem
        shape, sample, options = problem.shape, problem.sample, problem.options
        sets = np.repeat(members, sizes[members])
        numbers = self.tried[sets] + np.arange(len(sets)) - np.searchsorted(sets, sets)
        self.tried[members] += sizes[members]

        records = seeded(shape, sample, problem.columns, sets, numbers, options.seed, self._on_progress)
        first = self._engine(records, sets, sizes, -k_means_steps(numbers))
        first.run()
        order = np.lexsort((-(scores := self._score(first, sets)), sets))
        sets, numbers, scores = sets[order], numbers[order], scores[order]
        leaders = np.searchsorted(sets, sets)
        with np.errstate(invalid="ignore"):
            is_repeat = (np.diff(scores, prepend=np.inf) > -_SAME) & (leaders < np.arange(len(sets)))
            is_behind = np.fmax(scores[leaders], self._best_scores[sets]) - scores > _HOPELESS
        self._scores[sets, numbers] = scores
        if not len(going := np.flatnonzero(~is_repeat & ~is_behind)):
            return

        records, progress = Records(shape, records.values[order[going]]), first.progress[order[going]].T
        second = self._engine(
            records,
            sets[going],
            sizes,
            progress[Control.ITERATION],
            progress[Control.LOG_LIKELIHOOD],
        )
        second.run()
        scores[going] = self._score(second, sets[going])
        originals = np.maximum.accumulate(np.where(is_repeat, 0, np.arange(len(sets))))
        self._scores[sets, numbers] = scores[originals]
        self._keep_best(second, sets[going], scores[going])

    def _engine(
        self,
        records: Records,
        sets: Indices,
        sizes: Indices,
        iterations: Table | Indices,
        log_likelihoods: Table | None = None,
    ) -> Engine:
        """For the first stage, or with the log-likelihoods that it reached, for the second."""
        is_first = log_likelihoods is None
        rule = self._problem.rule(sets, _FIRST_TOL if is_first else self.ranking_tol, _RANKING_ITERATIONS)
        return Engine(
            records,
            self._problem.sample,
            sets,
            replace(rule, closes=not is_first),
            fits_per_set=sizes[sets],
            iterations=iterations,
            log_likelihoods=-math.inf if log_likelihoods is None else log_likelihoods,
            on_progress=self._on_progress,
        )

    def _score(self, engine: Engine, sets: Indices) -> Table:
        problem, progress = self._problem, engine.progress
        bonus = collapse_bonus(engine.records, problem.sample, problem.columns, sets, problem.options)
        has_failed = progress[:, Control.STATUS] > Status.DONE
        return np.where(has_failed, -np.inf, progress[:, Control.LOG_LIKELIHOOD] - bonus)

    def _keep_best(self, engine: Engine, sets: Indices, scores: Table) -> None:
        ranking = np.lexsort((-scores, sets))
        winners = ranking[np.unique(sets[ranking], return_index=True)[1]]
        winners = winners[~(scores[winners] <= self._best_scores[sets[winners]])]
        best, won = self._best._replace(path=engine.path), sets[winners]
        best.progress[won], best.wide[won] = engine.progress[winners], engine.wide[winners]
        best.records.values[won] = engine.records.values[winners]
        self._best, self._best_scores[won] = best, scores[winners]
