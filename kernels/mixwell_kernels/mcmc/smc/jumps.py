"""Moves between modes that a search has found.

Tempering alone can lose a narrow mode: it holds little mass at the temperature at which the modes part, and
so gets few particles. A jump takes a point to the like place in another mode, by the affine map between the
two Laplace approximations, and is accepted by Metropolis's rule. It suits every temperature, since tempering
widens all modes alike.
"""

import math
from collections.abc import Generator

import numpy as np
import torch

from mixwell_kernels.density.base import Density
from mixwell_kernels.density.modes.mass import MAX_DENSE_DIM, Gaussian, laplace
from mixwell_kernels.density.modes.search import Known, find_peaks
from mixwell_kernels.density.spread import Spread

MAX_MODES = 16
_EXAMINED = 32  # peaks
_NEGLIGIBLE = 12.0  # nats below the heaviest mode
_PRIOR_DRAWS = 64
_ELEMENTS = 1 << 23  # of points times modes, at once
_NARROWING = 0.05  # a guess at a mode's width, from the prior's


def find_modes(
    density: Density, spread: Spread, seed: int, evaluations: float
) -> Generator[None, None, list[Gaussian]]:
    """The heaviest first. It yields between launches."""
    if density.target.dim > MAX_DENSE_DIM:
        return []
    noise = np.random.default_rng([seed, 1]).standard_normal((_PRIOR_DRAWS, density.target.dim))
    draws, scales = spread.centres + noise * spread.scales, _NARROWING * spread.scales
    heights = density.evaluate(torch.from_numpy(draws))[0].nan_to_num(-math.inf, -math.inf).cpu().numpy()
    peaks = yield from find_peaks(density, spread, Known(draws, heights, scales), seed, evaluations)
    peaks = [peak for peak in peaks if peak.reached]
    modes: list[tuple[float, Gaussian]] = []
    for peak in peaks if len(peaks) > 1 else ():
        if len(modes) < _EXAMINED and all(x.squared_distances(peak.point[None]) > 1 for _, x in modes):
            mode = laplace(density, peak.point, scales)
            modes.append((peak.height + mode.log_volume, mode))
            yield
    modes.sort(key=lambda pair: -pair[0])
    return [mode for log_mass, mode in modes[:MAX_MODES] if log_mass > modes[0][0] - _NEGLIGIBLE]


class Jumps:
    """Between two or more modes. A point belongs to the one whose approximation is highest there."""

    def __init__(self, modes: list[Gaussian], device: torch.device) -> None:
        roots = np.stack([(mode.place(np.eye(len(mode.mean))) - mode.mean) for mode in modes])
        parts = [mode.mean for mode in modes], roots, np.linalg.inv(roots), [x.log_volume for x in modes]
        self.means, self._roots, self._whiteners, self._log_volumes = (
            torch.from_numpy(np.array(part)).to(device) for part in parts
        )

    def _locate(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each point's mode, and its place there as standard scores."""
        scores = (points @ self._whiteners).sub_(self.means[:, None] @ self._whiteners)
        modes = (scores.square().sum(2) / 2 + self._log_volumes[:, None]).argmin(0)
        return modes, scores.take_along_dim(modes[None, :, None], 0)[0]

    def modes_of(self, points: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._locate(x)[0] for x in points.split(_ELEMENTS // self.means.numel())])

    def propose(self, points: torch.Tensor, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Also the log Jacobians, or -inf where the way back would be another."""
        parts = [self._propose(x, generator) for x in points.split(_ELEMENTS // self.means.numel())]
        return torch.cat([x for x, _ in parts]), torch.cat([x for _, x in parts])

    def _propose(self, points: torch.Tensor, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        count, (sources, scores) = len(self.means), self._locate(points)
        goals = (sources + torch.empty_like(sources).random_(1, count, generator=generator)) % count
        points = (scores @ self._roots).take_along_dim(goals[None, :, None], 0)[0] + self.means[goals]
        log_jacobians = self._log_volumes[goals] - self._log_volumes[sources]
        return points, log_jacobians.where(self._locate(points)[0] == goals, -math.inf)
