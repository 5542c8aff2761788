"""A Gaussian mixture on the device, in float64, for draws that a model's compiled density then weighs."""

import torch

from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.importance.tally import batch_rows
from mixwell_kernels.runtime import Backend, Program

NOISE_PROGRAM = Program.of("importance/noise.cu")
_PASS_ELEMENTS = 1 << 22
_FEWEST, _MOST_OWN_DRAWS = 100, 8192
_NOISE = 7  # standard errors


class Proposal:
    def __init__(self, mixture: Mixture, backend: Backend) -> None:
        self._backend, self._diagonal, self._dim = backend, mixture.diagonal, mixture.dim
        kept = mixture.weights > 0
        self._cumulative_weights = mixture.weights[kept].cumsum(0).to(backend.device)
        self._means, self._scales, self._whiteners, self._log_peaks = (
            part[kept].to(backend.device)
            for part in (mixture.means, mixture.scales, mixture.whiteners, mixture.log_peaks)
        )

    def draw(self, seed: int, first: int, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The seed's draws from number `first` on, and their log densities."""
        noise = self._means.new_empty(rows, self._dim)
        components = torch.empty(rows, dtype=torch.int64, device=noise.device)
        threads, block_quads = (128, 128) if self._backend.gpu else (1, 8192)
        self._backend.kernel(NOISE_PROGRAM, "noise")(
            -(-rows * -(-self._dim // 4) // block_quads), threads,
            cumulative_weights=self._cumulative_weights, noise=noise, components=components,
            count=len(self._means), first=first, rows=rows, dim=self._dim, block_quads=block_quads, seed=seed,
        )  # fmt: skip
        if len(self._means) == 1:
            return self._placed(0, noise), self._log_peaks[0] - 0.5 * noise.square().sum(1)
        for component in components.unique().tolist():
            own = (components == component).nonzero()[:, 0]
            noise[own] = self._placed(component, noise[own])
        return noise, self.log_density(noise)

    def _placed(self, component: int, noise: torch.Tensor) -> torch.Tensor:
        scale = self._scales[component]
        return (noise * scale if self._diagonal else noise @ scale.T).add_(self._means[component])

    def log_density(self, points: torch.Tensor) -> torch.Tensor:
        group = max(1, _PASS_ELEMENTS // points.numel())
        total = points.new_full((len(points),), -torch.inf)
        for means, whiteners, log_peaks in zip(
            *(part.split(group) for part in (self._means, self._whiteners, self._log_peaks)), strict=True
        ):
            offsets = points - means[:, None]
            white = offsets.mul_(whiteners[:, None]) if self._diagonal else offsets @ whiteners.mT
            total = total.logaddexp((log_peaks[:, None] - 0.5 * white.square_().sum(2)).logsumexp(0))
        return total


class SampleCheck:
    """Whether a user's samples came from the proposal, which the weights alone cannot tell.

    It compares their mean with the proposal's, and their mean log density with that of its own draws.
    """

    def __init__(self, proposal: Mixture, backend: Backend) -> None:
        self._proposal, self._count = proposal, 0
        self._own_draws = min(max(batch_rows(backend, 16 * proposal.dim), _FEWEST), _MOST_OWN_DRAWS)
        self._sums: torch.Tensor | float = 0.0

    def add(self, points: torch.Tensor, log_q: torch.Tensor) -> None:
        self._count += len(points)
        self._sums = self._sums + torch.cat([points.sum(0), log_q.sum()[None]])

    def warnings(self, source: Proposal) -> list[str]:
        if (n := self._count) < _FEWEST:
            return []
        means, (exact, deviations) = torch.as_tensor(self._sums).cpu() / n, self._proposal.moments
        shifts = ((means[:-1] - exact) / deviations).abs()
        own = source.draw(0, 0, self._own_draws)[1].cpu()
        gap = float(means[-1] - own.mean())
        if shifts.max() > _NOISE / n**0.5:
            cause = f"the mean of column {shifts.argmax()} is off by {shifts.max():.2g} standard deviations"
        elif abs(gap) > _NOISE * own.std() * (1 / n + 1 / len(own)) ** 0.5:
            cause = f"they are spread {'less' if gap > 0 else 'more'} widely than it, in some direction"
        else:
            return []
        return [
            f"the samples are not independent draws from the proposal: {cause}. The estimates cannot be "
            "trusted. Pass draws in unconstrained coordinates, or pass n in their place"
        ]
