"""Climbs from many starts to the peaks of a density; see climb.cu."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.density.base import Density
from mixwell_kernels.runtime import Backend, Kernel, Program

Array = NDArray[np.float64]

CLIMB_FIELDS = ("done", "height", "steps", "slope", "length", "pairs", "quiet")
_MEMORY = 6
_MOST_TRIALS = 150
_QUEUED_TRIALS = 10  # between looks at which climbs have ended
_TOLERANCE = 1e-3  # nats
_SAME_PEAK, _SAME_NATS = 0.5, 1.0  # in the scales, and in height: a spike can stand close to a wide peak
_THREADS = {True: 128, False: 1}
VECTORS = 5 + 2 * _MEMORY  # that each climb holds


class Peak(NamedTuple):
    point: Array
    height: float
    reached: bool  # otherwise the climb was still rising


def program(gpu: bool) -> Program:
    return Program.of("density/modes/climb.cu", THREADS=_THREADS[gpu], MEMORY=_MEMORY)


def prepare_climb(backend: Backend) -> Future[Kernel]:
    return backend.kernel_in_background(program(backend.gpu), "climb")


class Ends(NamedTuple):
    """Where climbs ended. Each has leading axes of data sets and of their climbs."""

    points: Array
    heights: Array  # -inf where a climb never found a density
    reached: NDArray[np.bool_]


def climb(
    density: Density, starts: Array, anchor: Array, scales: Array, evaluations: float
) -> Generator[None, None, list[Peak]]:
    """Distinct peaks, the highest first, of a float64 density. It yields between launches.

    `anchor` is a point with a density. It stops soon after `evaluations`, over all climbs.
    """
    ends = yield from climb_sets(density, starts[None], anchor[None], scales[None], evaluations)
    (found,), (heights,), (reached,) = ends
    left, peaks = np.argsort(-heights, kind="stable")[: np.isfinite(heights).sum()], []
    while len(left):
        same = is_same_peak(found[left], found[left[0]], scales) & (
            heights[left[0]] - heights[left] < _SAME_NATS
        )
        same[0] = True
        peaks.append(Peak(found[left[0]], heights[left[0]], bool(reached[left[same]].any())))
        left = left[~same]
    return peaks


def is_same_peak(points: Array, others: Array, scales: Array) -> NDArray[np.bool_]:
    return np.linalg.norm((points - others) / scales, axis=-1) < _SAME_PEAK


def climb_sets(
    density: Density, starts: Array, anchors: Array, scales: Array, evaluations: float
) -> Generator[None, None, Ends]:
    """From starts shaped (sets, climbs, dim). With several sets, ended climbs keep their places."""
    backend, (sets, size, dim), count = density.backend, starts.shape, starts[..., 0].size
    given = torch.from_numpy(np.vstack([anchors, scales, *starts])).to(backend.device)
    points, climbs = given[2 * sets :], given.new_zeros(count, len(CLIMB_FIELDS))
    vectors, active = given.new_zeros(count, 3 + 2 * _MEMORY, dim), torch.arange(count, device=given.device)
    fixed = {"climbs": climbs, "vectors": vectors, "anchors": given[:sets], "scales": given[sets : 2 * sets]}
    kernel, trials = backend.kernel(program(backend.gpu), "climb"), 0
    while len(active) and trials < _MOST_TRIALS and evaluations > 0:
        values, slopes = points.new_empty(len(active)), torch.empty_like(points)
        decide = kernel.bind(
            len(active), _THREADS[backend.gpu], **fixed,
            active=active, points=points, values=values, slopes=slopes, dim=dim, tolerance=_TOLERANCE,
            set_size=size,
        )  # fmt: skip
        # How long a set climbs must not depend on how many climb with it.
        queued = min(_QUEUED_TRIALS, 1 + density.points_between_checks // size)
        for _ in range(queued):
            density.evaluate_into(points, values, slopes)
            decide()
        trials, evaluations = trials + queued, evaluations - queued * len(active)
        going = (climbs[active, CLIMB_FIELDS.index("done")] == 0).nonzero()[:, 0]
        if sets == 1 or not len(going):
            active, points = active[going], points[going]
        yield
    ended = dict(zip(CLIMB_FIELDS, climbs.T.cpu().numpy().reshape(-1, sets, size), strict=True))
    heights = np.where(ended["steps"] > 0, ended["height"], -np.inf)
    return Ends(vectors[:, 0].cpu().numpy().reshape(starts.shape), heights, ended["done"] > 0)
