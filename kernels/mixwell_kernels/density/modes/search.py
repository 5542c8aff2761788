"""Finds modes with much mass that a set of draws has missed."""

import math
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from mixwell_kernels.density.base import Density
from mixwell_kernels.density.modes.climb import VECTORS, Peak, climb
from mixwell_kernels.density.modes.mass import Gaussian, laplace, log_mass_of_draws, log_mass_within
from mixwell_kernels.density.modes.starts import wide_starts
from mixwell_kernels.density.spread import Array, Spread
from mixwell_kernels.errors import CheckCancelled

MAX_DIM = 16_384
KNOWN_DRAWS = 1024  # are enough
_FEWEST_STARTS, _MOST_STARTS = 24, {True: 256, False: 128}
_START_ELEMENTS = 1 << 19
_TRIALS_FOR_EACH = 50
_FREE_INSTRUCTIONS = {True: 2e9, False: 2e7}  # a few milliseconds, on a GPU and on the CPU
_WEIGHED, _WEIGHED_UNREACHED = 8, 2  # peaks
_HOPELESS_NATS = 20  # below the draws, besides 3 for each coordinate, which a wider mode could make up
_VALLEY_POINTS, _VALLEY_NATS = 32, 0.1
_VISITED = 0.2  # of the draws that its mass is due
_WORTH_A_WARNING = 0.02  # of all mass
_STREAM = 0x6D6F646573

T = TypeVar("T")


class Known(NamedTuple):
    """Draws from the modes that a sampler or a fit has found."""

    draws: Array  # (n, dim)
    log_densities: Array
    scales: Array  # the usual width of a mode in each coordinate
    log_mass: float | None = None  # of those modes, if the draws are not from the density itself


class MissedModes(NamedTuple):
    number: int
    share: float  # of all mass; more likely too low than too high
    coordinate: str  # in which the heaviest lies furthest from the draws

    def chain_warning(self) -> str:
        return (
            f"A search from starts as wide as the prior found {self}, which the chains have missed, so do "
            "not trust these draws. Use sampler=mx.SMC(), which weighs separate modes."
        )

    def __str__(self) -> str:
        modes = "another mode" if self.number == 1 else f"{self.number} other modes"
        share = f"about {self.share:.0%}" if self.share < 0.99 else "nearly all"
        return f"{modes}, with {share} of the mass, far off in {self.coordinate}"


class Findings(NamedTuple):
    modes: int  # that have mass, visited or not; 0 if there was no search
    missed: MissedModes | None = None


def search_bytes(dim: int) -> int:
    return 8 * VECTORS * max(_START_ELEMENTS, _FEWEST_STARTS * dim) * (dim <= MAX_DIM)


def hopeless_height(usual: Any, dim: int) -> Any:
    """Below it, a peak cannot have much mass beside draws whose log densities are usually that."""
    return usual - _HOPELESS_NATS - 3 * dim


def find_peaks(
    density: Density, spread: Spread, known: Known, seed: int, evaluations: float
) -> Generator[None, None, list[Peak]]:
    """It takes about that many `evaluations` of the density, or more if they are cheap."""
    target, gpu = density.target, density.backend.gpu
    if target.dim > MAX_DIM:
        return []
    evaluations = max(evaluations, _FREE_INSTRUCTIONS[gpu] / (target.instructions(1) + 100 * target.dim))
    count = min(int(evaluations / _TRIALS_FOR_EACH), _MOST_STARTS[gpu], _START_ELEMENTS // target.dim)
    count = max(count, _FEWEST_STARTS)
    starts = wide_starts(spread, known.draws, known.scales, count, np.random.default_rng([seed, _STREAM]))
    anchor, evaluations = (
        known.draws[known.log_densities.argmax()],
        max(evaluations, count * _TRIALS_FOR_EACH),
    )
    return (yield from climb(density, starts, anchor, known.scales, evaluations))


def weigh_modes(
    density: Density, spread: Spread, known: Known, seed: int, evaluations: float
) -> Generator[None, None, Findings]:
    """It yields between launches."""
    peaks = yield from find_peaks(density, spread, known, seed, evaluations)
    floor = hopeless_height(np.median(known.log_densities), density.target.dim)
    peaks = [peak for peak in peaks if peak.height > floor]
    if len(peaks) < 2:
        return Findings(len(peaks))
    reached, unreached = ([peak for peak in peaks if peak.reached == wanted] for wanted in (True, False))
    random, log_known = np.random.default_rng([seed, _STREAM, 1]), known.log_mass
    weighed: list[tuple[float, Gaussian]] = []  # each with its mass over that of the known modes
    for peak in reached[:_WEIGHED] + unreached[:_WEIGHED_UNREACHED]:
        with np.errstate(all="ignore"):
            if log_known is None:
                log_known = log_mass_of_draws(density, known.draws, known.log_densities, known.scales)
            if all(_is_apart(density, peak, other) for _, other in weighed):
                region = laplace(density, peak.point, known.scales)
                ratio = math.exp(min(log_mass_within(density, region, random) - log_known, 600))
                if peak.reached or ratio > 1:  # a point on a slope counts only if it outweighs the draws
                    weighed.append((ratio, region))
        yield
    most = max((ratio for ratio, _ in weighed), default=0)
    modes = max(1, sum(ratio > _WORTH_A_WARNING * most for ratio, _ in weighed))
    missed = [(ratio, x) for ratio, x in weighed if x.holds(known.draws).mean() < _VISITED * min(ratio, 1)]
    total = sum(ratio for ratio, _ in missed)
    # Draws in a negligible mode make the known mass seem far too small. Their peaks' masses are not affected.
    visited = max(1, sum(ratio for ratio, x in weighed if all(x is not other for _, other in missed)))
    if (share := total / (visited + total)) < _WORTH_A_WARNING:
        return Findings(modes)
    heaviest = max(missed, key=lambda pair: pair[0])[1]
    gaps = np.abs(heaviest.mean - np.median(known.draws, 0)) / known.scales
    count = sum(ratio > 0.01 * total for ratio, _ in missed)
    return Findings(
        modes, MissedModes(count, share, density.target.model.coordinate_name(int(gaps.argmax())))
    )


def _is_apart(density: Density, peak: Peak, other: Gaussian) -> bool:
    """Whether a valley lies between them. Along a ridge, climbs end at many points."""
    if other.holds(peak.point[None])[0]:
        return False
    between = peak.point + np.linspace(0, 1, _VALLEY_POINTS)[:, None] * (other.mean - peak.point)
    heights = density.evaluate(torch.from_numpy(between))[0].cpu().numpy()
    return not heights.min() > min(heights[0], heights[-1]) - _VALLEY_NATS


def finished(search: Generator[None, None, T], check_cancelled: CheckCancelled) -> T:
    """The result of a search, for a caller that does not yield."""
    try:
        while True:
            next(search)
            check_cancelled()
    except StopIteration as stop:
        return stop.value
