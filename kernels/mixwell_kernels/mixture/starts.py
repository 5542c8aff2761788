"""Seeds starts with k-means++."""

import math
from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.mixture.columns import Columns, stack_arguments, starts_program
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.layout import Records, Shape
from mixwell_kernels.mixture.rows import Indices, Stack
from mixwell_kernels.runtime import backend_for

# Starts take these in turn. k-means makes a start good; fewer steps of it make starts differ.
_K_MEANS_STEPS = np.array([12, 1, 5, 1])
_GREEDY = np.array([True, True, False, False])
# A column's whole spread hides clusters that lie close beside far ones; its local scale does not.
_LOCAL_SCALES = np.array([False, True, True, False, True, False, False, True])
_SEEDING_WORK = {True: 1 << 34, False: 1 << 26}  # cells that one launch compares, on a GPU and on the CPU


class Start(NamedTuple):
    set: Indices
    number: Indices
    trials: Indices


def k_means_steps(numbers: Indices) -> Indices:
    return _K_MEANS_STEPS[numbers % len(_K_MEANS_STEPS)]


def seeded(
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
