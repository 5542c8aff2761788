"""A second estimate of each group's evidence, by bridge sampling (Meng and Wong 1996).

The tempering's error grows with the length of its path. A bridge between the final particles and normals
that are fitted to the pilot's has an error that depends only on how well those fit. Its terms are bounded, so
a poor fit shows as scatter between the groups.
"""

import math
from collections.abc import Callable

import torch

MAX_BRIDGE_DIM = 128
_POINTS_PER_COORDINATE = 4  # of the pilot's, at least, in a mode that gets a normal


class FittedNormals:
    """A mixture, with one component for each mode that holds enough of the points."""

    def __init__(self, points: torch.Tensor, modes: torch.Tensor) -> None:
        """Both are on the CPU, where these few sums are quickest."""
        dim = points.shape[1]
        self.components: list[tuple[int, torch.Tensor, torch.Tensor]] = []  # count, mean, Cholesky factor
        for mode in modes.unique():
            if len(own := points[modes == mode]) >= _POINTS_PER_COORDINATE * (dim + 2):
                factor, failed = torch.linalg.cholesky_ex(own.T.cov().view(dim, dim))
                if not failed and factor.isfinite().all():
                    self.components.append((len(own), own.mean(0), factor))
        self._total = sum(count for count, _, _ in self.components)

    def draw_like(self, points: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        noise = torch.empty_like(points).normal_(generator=generator)
        choices = points.new_empty(len(points), 1).uniform_(0, self._total, generator=generator)
        draws, passed = noise, 0
        for count, mean, factor in self.components:
            own = torch.addmm(mean.to(noise.device), noise, factor.T.to(noise.device))
            draws, passed = own.where(choices >= passed, draws), passed + count
        return draws

    def log_density(self, points: torch.Tensor) -> torch.Tensor:
        dim, parts = points.shape[1], []
        for count, mean, factor in self.components:
            whitener = torch.linalg.solve_triangular(factor, torch.eye(dim).double(), upper=False)
            scores = (points - mean.to(points.device)) @ whitener.T.to(points.device)
            log_peak = math.log(count / self._total) - float(factor.diagonal().log().sum())
            parts.append(log_peak - (scores.square_().sum(1) + dim * math.log(2 * math.pi)) / 2)
        return torch.stack(parts).logsumexp(0)


def bridged_evidences(
    log_posterior: Callable[[torch.Tensor], torch.Tensor],
    particles: torch.Tensor,
    normals: FittedNormals,
    guess: float,
    generator: torch.Generator,
) -> list[float]:
    """`particles` are (groups, size, dim). `guess` is a log evidence; a poor one only adds to the scatter."""
    points = particles.flatten(0, 1)
    at_particles, at_draws = (
        (log_posterior(x) - normals.log_density(x) - guess).view(particles.shape[:2])
        for x in (points, normals.draw_like(points, generator))
    )
    ratios = at_draws.sigmoid().mean(1) / at_particles.neg().sigmoid().mean(1)
    return (guess + ratios.log()).tolist()
