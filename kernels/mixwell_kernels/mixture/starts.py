"""Seeds starts with k-means++, runs them side by side, and keeps each data set's best."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.mixture.columns import Columns, Table, stack_arguments, starts_program
from mixwell_kernels.mixture.engine import Engine, Rule, Watch
from mixwell_kernels.mixture.layout import Control, Records, Shape, Status
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Indices, Stack
from mixwell_kernels.mixture.sweeps import working_bytes
from mixwell_kernels.runtime import backend_for

BRIEF_TOL, BRIEF_ITERATIONS = 1e-5, 200
# Starts take these in turn. k-means makes a start good; fewer steps of it make starts differ.
_K_MEANS_STEPS = np.array([20, 1, 5, 1])
_GREEDY = np.array([True, True, False, False])
# A column's whole spread hides clusters that lie close beside far ones; its local scale does not.
_LOCAL_SCALES = np.array([False, True, True, False, True, False, False, True])
_WORKING_BYTES = {True: 1 << 30, False: 1 << 27}  # by whether the device is a GPU
_SEEDING_WORK = {True: 1 << 34, False: 1 << 26}  # cells that one launch compares, likewise


class Start(NamedTuple):
    set: Indices
    number: Indices
    trials: Indices


class FitStates(NamedTuple):
    """One fit for each data set, and how far it has come."""

    records: Records
    progress: Table
    wide: NDArray[np.bool_]
    path: str


def rule_for(
    options: FitOptions, shape: Shape, columns: Columns, sets: Indices, device: torch.device, brief: bool
) -> Rule:
    """A `brief` run goes just far enough to tell which start is best."""
    max_iter = min(options.max_iter, BRIEF_ITERATIONS) if brief else options.max_iter
    tol = max(options.tol, BRIEF_TOL) if brief else options.tol
    if options.reg_covar is not None:
        return Rule(max_iter, tol, options.reg_covar)
    floors = torch.from_numpy(columns.floors(shape.covariance_type)[sets])
    return Rule(max_iter, tol, floors=floors.to(device))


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


def best_starts(
    shape: Shape,
    sample: Stack,
    columns: Columns,
    options: FitOptions,
    starts: Indices,
    briefs: NDArray[np.bool_],
    on_progress: Watch,
) -> FitStates:
    """Run each data set's number of `starts`: briefly if it is marked in `briefs`, else to the end."""
    device, count = sample.device, len(sample.lengths)
    best = Records.zeros(shape, count, device)
    progress, wide, scores = np.zeros((count, len(Control))), np.zeros(count, bool), np.full(count, np.nan)
    longest = int(sample.lengths.max())
    fit_bytes = working_bytes(shape, longest, int(starts.min())) + 4 * longest
    together = max(1, _WORKING_BYTES[backend_for(device).gpu] // fit_bytes)

    for brief in np.unique(briefs):
        members = np.flatnonzero(briefs == brief)
        all_sets = np.repeat(members, starts[members])
        all_numbers = np.arange(len(all_sets)) - np.searchsorted(all_sets, all_sets)  # within each set
        for first in range(0, len(all_sets), together):
            sets, numbers = all_sets[first : first + together], all_numbers[first : first + together]
            engine = Engine(
                _seeded(shape, sample, columns, sets, numbers, options.seed, on_progress),
                sample,
                sets,
                rule_for(options, shape, columns, sets, device, brief),
                fits_per_set=starts[sets],
                iterations=-_K_MEANS_STEPS[numbers % len(_K_MEANS_STEPS)],
                on_progress=on_progress,
            )
            engine.run()
            score = engine.progress[:, Control.LOG_LIKELIHOOD]
            score = score - collapse_bonus(engine.records, sample, columns, sets, options)
            score[engine.progress[:, Control.STATUS] != Status.DONE] = -np.inf
            ranking = np.lexsort((-score, sets))
            winners = ranking[np.unique(sets[ranking], return_index=True)[1]]
            winners = winners[~(score[winners] <= scores[sets[winners]])]
            won = sets[winners]
            scores[won] = score[winners]
            progress[won], wide[won] = engine.progress[winners], engine.wide[winners]
            best.values[won] = engine.records.values[winners]
    return FitStates(best, progress, wide, engine.path)


def _seeded(
    shape: Shape,
    sample: Stack,
    columns: Columns,
    sets: Indices,
    numbers: Indices,
    seed: int,
    on_progress: Watch,
) -> Records:
    device, backend = sample.device, backend_for(sample.device)
    records = Records.zeros(shape, len(sets), device)
    local = _LOCAL_SCALES[numbers % len(_LOCAL_SCALES), None]
    whole = columns.for_type(columns.deviations, shape.covariance_type)[sets]
    near = columns.for_type(columns.local_scales, shape.covariance_type)[sets]
    scales = np.where(local, near, whole)
    variances = records.covariances if shape.diagonal else records.covariances.diagonal(dim1=2, dim2=3)
    variances.copy_(torch.from_numpy(scales[:, None]).to(device).square())
    trials = np.where(_GREEDY[numbers % len(_GREEDY)], 2 + int(math.log(shape.components)), 1)
    nearest = torch.empty(len(sets), int(sample.lengths[sets].max()), dtype=torch.float32, device=device)
    threads = 128 if backend.gpu else 1
    table = torch.from_numpy(np.stack(Start(set=sets, number=numbers, trials=trials), 1)).to(device)
    work = nearest.shape[1] * shape.components * shape.dim * int(trials.max())
    together = max(_SEEDING_WORK[backend.gpu] // work, backend.processors)
    for first in range(0, len(sets), together):
        on_progress(0)
        part = slice(first, first + together)
        backend.kernel(starts_program(sample.values.dtype), "seed_centres")(
            len(sets[part]),
            threads,
            8 * threads + 64,
            **stack_arguments(sample),
            means=torch.from_numpy(np.nan_to_num(columns.means)).to(device),
            inverse_scales=torch.from_numpy(1 / scales[part]).to(device),
            starts=table[part],
            nearest=nearest[part],
            records=records.values[part],
            nearest_stride=nearest.shape[1],
            components=shape.components,
            diagonal=shape.diagonal,
            seed=seed,
        )
    return records
