"""Resampling with replacement from weighted rows that pass by once."""

import math

import numpy as np
import torch

MAX_RESAMPLED = 1 << 27


class Reservoir:
    """After each batch, every place holds an independent draw from all the rows so far."""

    def __init__(self, count: int, like: torch.Tensor, seed: int) -> None:
        self.values = like.new_empty(count, like.shape[1])
        self.rows = torch.empty(count, dtype=torch.int64, device=like.device)
        self._random = np.random.Generator(np.random.Philox(seed))
        self._log_total = -math.inf

    def offer(self, values: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor, log_unit: float) -> None:
        """`weights` are in units of exp(log_unit)."""
        mass = float(weights.sum())
        if not mass > 0:
            return
        log_mass = math.log(mass) + log_unit
        self._log_total = float(np.logaddexp(self._log_total, log_mass))
        taken = self._random.binomial(len(self.rows), min(1, math.exp(log_mass - self._log_total)))
        if not taken:
            return
        # In integers, since a GPU's running sum of floats differs from run to run.
        ends = (weights / mass * 2.0**61).long().cumsum(0)
        places = torch.from_numpy(self._random.choice(len(self.rows), taken, replace=False)).to(ends.device)
        points = torch.from_numpy(self._random.integers(int(ends[-1]), size=taken)).to(ends.device)
        chosen = torch.searchsorted(ends, points, right=True)
        self.values[places], self.rows[places] = values[chosen], rows[chosen]
