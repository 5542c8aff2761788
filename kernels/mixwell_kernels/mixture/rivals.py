"""Restarts for stepwise EM, which by itself never leaves the optimum that its first piece chose.

The early pieces are kept. Each time that their rows have doubled, fresh starts are fitted to them,
and replace the running mixture if they do clearly better. Past a bounded size the rows are dropped.
"""

from dataclasses import dataclass, replace

import torch

from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.engine import Watch
from mixwell_kernels.mixture.fitting import Fit, fit
from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.mixture.scoring import score

MAX_ROWS = 1 << 14
MAX_CELLS = 1 << 21


@dataclass(frozen=True, eq=False)
class EarlyRows:
    values: torch.Tensor  # on the host
    weights: torch.Tensor
    due: float  # the total weight at which fresh starts are next tried
    seed: int

    @classmethod
    def after_fit(cls, dim: int, total_weight: float, seed: int) -> "EarlyRows":
        return cls(torch.empty(0, dim), torch.empty(0, dtype=torch.float64), 2 * total_weight, seed)

    @property
    def room(self) -> int:
        return min(MAX_ROWS, MAX_CELLS // self.values.shape[1]) - len(self.values)

    def with_piece(self, piece: Rows) -> "EarlyRows":
        kept = piece.sample(self.room, self.seed)
        weights = kept.weights_or_ones() * (piece.total_weight / len(piece))
        values = torch.cat([self.values, kept.values.cpu()])
        return replace(self, values=values, weights=torch.cat([self.weights, weights]))

    def contest(
        self, running: Mixture, reg_covar: float | None, device: torch.device, on_progress: Watch
    ) -> tuple["EarlyRows | None", Fit | None]:
        """What to keep from now on, and a fit that beats `running`, if one is due and found."""
        total = float(self.weights.sum())
        if total < self.due:
            return (self if self.room else None), None
        following = replace(self, due=2 * total, seed=(self.seed + 1) % 2**64) if self.room else None
        rows = Rows.of(self.values, self.weights, "marginalize")
        kind, count = running.covariance_type, running.components
        try:
            options = FitOptions((count,), (kind,), reg_covar=reg_covar, seed=self.seed)
            fresh = fit(rows, options, device, on_progress)
        except InputError:  # too few rows, say; the running mixture stands
            return following, None
        log_densities = score(running, Rows.of(self.values, None, "marginalize"), device).log_densities
        gain = (fresh.log_likelihood - float(log_densities.cpu() @ self.weights)) * len(rows) / total
        # Scoring the fresh fit on its own rows overstates its gain by about half its free parameters.
        wins = gain > Shape.of(running).free_parameters and not fresh.candidates[0].collapsed
        return following, fresh if wins else None
