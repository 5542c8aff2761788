"""Pareto-smoothed importance sampling over batches of weighted rows, which are not kept.

Only rows that may be among the heaviest are set aside. The rest go into running sums, so that the
raw and the smoothed estimates are both sums of positive parts, and nothing cancels.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.checks import check_range
from mixwell_kernels.errors import InputError
from mixwell_kernels.importance.moments import Estimates, Moments
from mixwell_kernels.importance.pareto import smooth_tail, tail_length, trusted_k
from mixwell_kernels.runtime import Backend

MAX_RESAMPLED = 1 << 27
_BATCH_BYTES = {True: 64 << 20, False: 4 << 20}  # on a GPU, and on the CPU
_ROW_BYTES = 32  # a row's log weight and weight, with working copies


class UnusableWeightsError(InputError):
    """A weight is NaN or infinite, or all are zero."""


@dataclass(frozen=True)
class Wanted:
    """What to return besides estimates."""

    resample: int = 0  # draws with replacement, by the smoothed weights
    log_weights: bool = False
    seed: int = 0

    def bytes_needed(self, backend: Backend, n: int, width: int) -> int:
        check_range("resample", self.resample, 0, MAX_RESAMPLED)
        rows = 6 * tail_length(n) + 3 * self.resample
        return 4 * _BATCH_BYTES[backend.gpu] + 8 * rows * (width + 2) + 16 * n * self.log_weights


@dataclass(frozen=True)
class SmoothedEstimate:
    raw: Estimates
    smoothed: Estimates
    pareto_k: float
    n: int
    resampled: torch.Tensor | None  # (resample, width)
    resampled_rows: torch.Tensor | None
    log_weights: torch.Tensor | None  # smoothed and normalised, (n,)
    precision: str = "float64"  # of the log densities; sums are float64
    warnings: list[str] = field(default_factory=list)

    @property
    def reliable(self) -> bool:
        return self.pareto_k <= trusted_k(self.n)


class _Rows(NamedTuple):
    values: torch.Tensor
    log_weights: torch.Tensor
    numbers: torch.Tensor

    def take(self, places: torch.Tensor) -> "_Rows":
        return _Rows(self.values[places], self.log_weights[places], self.numbers[places])


def batch_rows(backend: Backend, row_bytes: int) -> int:
    return max(1, _BATCH_BYTES[backend.gpu] // max(row_bytes, _ROW_BYTES))


class _Reservoir:
    """Resamples in one pass: after each batch, every place holds an independent draw from all rows so far."""

    def __init__(self, count: int, like: torch.Tensor, seed: int) -> None:
        self.values = like.new_empty(count, like.shape[1])
        self.rows = torch.empty(count, dtype=torch.int64, device=like.device)
        self._random = np.random.Generator(np.random.Philox(seed))
        self._log_total = -math.inf

    def offer(self, rows: _Rows, weights: torch.Tensor, log_unit: float) -> None:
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
        self.values[places], self.rows[places] = rows.values[chosen], rows.numbers[chosen]


class Tally:
    """Takes `n` rows in order. A log weight of -inf is a weight of zero."""

    def __init__(self, backend: Backend, n: int, wanted: Wanted) -> None:
        check_range("resample", wanted.resample, 0, MAX_RESAMPLED)
        self._backend, self._n, self._wanted, self._tail_length = backend, n, wanted, tail_length(n)
        self._seen = 0
        self._cutoff = -math.inf  # rows above it are set aside
        self._heavy: list[_Rows] = []
        self._light: Moments | None = None
        self._centre: torch.Tensor | None = None
        self._reservoir: _Reservoir | None = None
        self._log_weights = torch.empty(n * wanted.log_weights, dtype=torch.float64, device=backend.device)

    def add(self, values: torch.Tensor, log_weights: torch.Tensor) -> None:
        """`values` are (rows, width), and `log_weights` float64. Both may be overwritten afterwards."""
        first, self._seen = self._seen, self._seen + len(values)
        if self._wanted.log_weights:
            self._log_weights[first : self._seen] = log_weights
        rows = _Rows(values, log_weights, torch.arange(first, self._seen, device=values.device))
        above = (log_weights <= self._cutoff).logical_not_().nonzero()[:, 0]  # NaN too
        waiting = len(above) + sum(len(heavy.numbers) for heavy in self._heavy)
        if waiting > 2 * self._tail_length or self._seen == self._n:
            self._raise_cutoff(rows, above)
        elif len(above):
            self._heavy.append(rows.take(above))
        self._add_light(rows)

    def _raise_cutoff(self, rows: _Rows, above: torch.Tensor) -> None:
        """To the heaviest weight outside the tail, counting the newest rows."""
        earlier = _joined(self._heavy or [rows.take(above[:0])])
        candidates = torch.cat([earlier.log_weights, rows.log_weights[above]])
        if not len(candidates):
            return
        highest, places = candidates.topk(min(self._tail_length + 1, len(candidates)), sorted=False)
        low, high = torch.stack(highest.aminmax()).tolist()
        if not high < math.inf:
            raise UnusableWeightsError("an importance weight is NaN or infinite")
        if self._centre is None:
            best = int(places[highest.argmax()]) - len(earlier.numbers)
            heaviest = earlier.values[best] if best < 0 else rows.values[above[best]]
            self._centre = heaviest.double().nan_to_num(0, 0, 0)
        if len(highest) > self._tail_length:
            self._cutoff = low
        self._add_light(earlier)
        self._heavy = [x.take((x.log_weights > self._cutoff).nonzero()[:, 0]) for x in (earlier, rows)]

    def _add_light(self, rows: _Rows) -> None:
        if self._cutoff > -math.inf and len(rows.numbers):
            heavy = rows.log_weights > self._cutoff
            weights = (rows.log_weights - self._cutoff).exp_().masked_fill_(heavy, 0)
            self._light = self._moments(rows, weights, self._cutoff).plus(self._light)
            self._offer(rows, weights, self._cutoff)

    def _moments(self, rows: _Rows, weights: torch.Tensor, log_unit: float) -> Moments:
        assert self._centre is not None
        return Moments.of(self._backend, rows.values, weights, self._centre, log_unit)

    def _offer(self, rows: _Rows, weights: torch.Tensor, log_unit: float) -> None:
        if count := self._wanted.resample:
            self._reservoir = self._reservoir or _Reservoir(count, rows.values, self._wanted.seed)
            self._reservoir.offer(rows, weights, log_unit)

    def finish(self) -> SmoothedEstimate:
        if self._centre is None:
            raise UnusableWeightsError("every importance weight is zero")
        tail = _joined(self._heavy)
        tail = tail.take(tail.log_weights.argsort(stable=True))
        smoothed, pareto_k = smooth_tail(tail.log_weights, self._cutoff)
        estimates = []
        for log_weights in tail.log_weights, smoothed:
            peak = float(log_weights[-1]) if len(log_weights) else self._cutoff
            weights = (log_weights - peak).exp()
            estimates.append(self._moments(tail, weights, peak).plus(self._light).estimates(self._n))
        self._offer(tail, weights, peak)
        if self._wanted.log_weights:
            self._log_weights[tail.numbers] = smoothed
            self._log_weights -= estimates[1].log_evidence + math.log(self._n)
        reservoir = self._reservoir
        return SmoothedEstimate(
            raw=estimates[0],
            smoothed=estimates[1],
            pareto_k=pareto_k,
            n=self._n,
            resampled=reservoir.values if reservoir else None,
            resampled_rows=reservoir.rows if reservoir else None,
            log_weights=self._log_weights if self._wanted.log_weights else None,
        )


def _joined(parts: list[_Rows]) -> _Rows:
    return _Rows(*map(torch.cat, zip(*parts, strict=True)))
