"""Whether the samples that a user brings came from the proposal. The weights alone cannot tell."""

import torch

from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.importance.proposal import Proposal
from mixwell_kernels.importance.tally import batch_rows
from mixwell_kernels.runtime import Backend

_FEWEST, _MOST_OWN_DRAWS = 100, 8192
_NOISE = 7  # standard errors


class SampleCheck:
    """Compares their mean with the proposal's, and their mean log density with that of its own draws."""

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
