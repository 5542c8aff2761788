"""The state of a set of chains."""

from dataclasses import dataclass, field

import torch

from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.trace import STATISTICS, TRACE_BYTES


@dataclass
class ChainState:
    """Everything that decides the next draws, besides the target."""

    sampler: Sampler
    seed: int
    team: int
    precision: str  # as it was asked for; the positions have the dtype in use
    positions: torch.Tensor
    metric: Metric  # float64
    step_sizes: torch.Tensor  # float64, (chains)
    iteration: int = 0
    warmed_up: bool = False
    chosen_start: bool = False  # the user gave the initial points
    warnings: list[str] = field(default_factory=list)
    informed: bool = False  # the points and the metric came from a variational fit
    path: str = "fused"  # or "batched"; like the team, it is fixed at creation

    @property
    def statistics_count(self) -> int:
        return len(STATISTICS) + len(self.sampler.extra_statistics)

    def longest_trace(self, thin: int) -> int:
        """The iterations whose kept draws fill one trace, or 0 if none are kept."""
        draw_bytes = self.positions.nbytes + 8 * len(self.positions) * self.statistics_count
        return max(1, TRACE_BYTES // draw_bytes) * thin
