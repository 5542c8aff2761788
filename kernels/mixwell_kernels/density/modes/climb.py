"""Climbs from many starts to the peaks of a density; see climb.cu."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.density.base import Density, compile_in_background
from mixwell_kernels.runtime import Backend, Kernel, Program

Array = NDArray[np.float64]

CLIMB_FIELDS = ("done", "height", "steps", "slope", "length", "pairs", "quiet")
_MEMORY = 6
_MOST_TRIALS = 150
_QUEUED_TRIALS = 10  # between looks at which climbs have ended
_TOLERANCE = 1e-3  # nats
_SAME_PEAK = 0.5  # in the scales
_THREADS = {True: 128, False: 1}
VECTORS = 5 + 2 * _MEMORY  # that each climb holds


class Peak(NamedTuple):
    point: Array
    height: float
    reached: bool  # otherwise the climb was still rising


def program(gpu: bool) -> Program:
    return Program.of("density/modes/climb.cu", THREADS=_THREADS[gpu], MEMORY=_MEMORY)


def prepare_climb(backend: Backend) -> Future[Kernel]:
    return compile_in_background(backend, program(backend.gpu), "climb")


def climb(
    density: Density, starts: Array, anchor: Array, scales: Array, evaluations: float
) -> Generator[None, None, list[Peak]]:
    """Distinct peaks, the highest first, of a float64 density. It yields between launches.

    `anchor` is a point with a density. It stops soon after `evaluations`, over all climbs.
    """
    backend, (count, dim) = density.backend, starts.shape
    given = torch.from_numpy(np.vstack([anchor, scales, starts])).to(backend.device)
    points, climbs = given[2:], given.new_zeros(count, len(CLIMB_FIELDS))
    vectors, active = given.new_empty(count, 3 + 2 * _MEMORY, dim), torch.arange(count, device=given.device)
    fixed = {"climbs": climbs, "vectors": vectors, "anchor": given[0], "scales": given[1]}
    kernel, trials = backend.kernel(program(backend.gpu), "climb"), 0
    while len(active) and trials < _MOST_TRIALS and evaluations > 0:
        values, slopes = points.new_empty(len(active)), torch.empty_like(points)
        decide = kernel.bind(
            len(active), _THREADS[backend.gpu], **fixed,
            active=active, points=points, values=values, slopes=slopes, dim=dim, tolerance=_TOLERANCE,
        )  # fmt: skip
        queued = min(_QUEUED_TRIALS, 1 + density.points_between_checks // len(active))
        for _ in range(queued):
            density.evaluate_into(points, values, slopes)
            decide()
        trials, evaluations = trials + queued, evaluations - queued * len(active)
        going = (climbs[active, CLIMB_FIELDS.index("done")] == 0).nonzero()[:, 0]
        active, points = active[going], points[going]
        yield
    ended = dict(zip(CLIMB_FIELDS, climbs.T.cpu().numpy(), strict=True))
    found = vectors[:, 0].cpu().numpy()
    left = np.flatnonzero(ended["steps"])
    left, peaks = left[np.argsort(-ended["height"][left], kind="stable")], []
    while len(left):
        same = np.linalg.norm((found[left] - found[left[0]]) / scales, axis=1) < _SAME_PEAK
        same[0] = True
        peaks.append(Peak(found[left[0]], ended["height"][left[0]], bool(ended["done"][left[same]].any())))
        left = left[~same]
    return peaks
