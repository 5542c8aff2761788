"""An exact test that ranks are uniform, by a simultaneous band around their empirical distribution.

The statistic is the smallest pointwise binomial tail probability along the distribution function, as in
Säilynoja, Bürkner and Vehtari (2022). Its null distribution comes from a recursion, with no simulation.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_SMALLEST = 1e-12  # rounding hides p-values below this
_BISECTIONS = 30


class RankTest:
    """For `count` independent ranks, each one of 0, ..., `largest`."""

    def __init__(self, count: int, largest: int) -> None:
        self._count, self._largest = count, largest
        self.fractions = np.arange(1, largest + 1) / (largest + 1)  # the expected share below each cut
        k, shares = np.arange(count + 1), self.fractions[:, None]
        log_factorials = np.concatenate([[0.0], np.cumsum(np.log(k[1:]))])
        log_choices = log_factorials[-1] - log_factorials - log_factorials[::-1]
        masses = np.exp(log_choices + k * np.log(shares) + (count - k) * np.log1p(-shares))
        # (cut, k): the smaller tail probability of finding k ranks below that cut
        self._tails = np.minimum(masses.cumsum(1), masses[:, ::-1].cumsum(1)[:, ::-1])
        rate = count / (largest + 1)
        self._bin_masses = np.exp(k * np.log(rate) - rate - log_factorials)
        self._total_mass = np.exp(count * np.log(count) - count - log_factorials[-1])

    def below(self, ranks: NDArray[Any]) -> NDArray[np.int64]:
        """How many ranks lie below each cut."""
        return np.bincount(ranks, minlength=self._largest + 1).cumsum()[:-1]

    def p_value(self, ranks: NDArray[Any]) -> float:
        return self._chance_of_leaving(self._tails[np.arange(self._largest), self.below(ranks)].min())

    def band(self, level: float) -> tuple[NDArray[Any], NDArray[Any]]:
        """The least and most ranks below each cut. Uniform ranks leave it with at most this probability."""
        low, high = level / (2 * self._largest), level  # the first is right by Bonferroni's inequality
        for _ in range(_BISECTIONS):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if self._chance_of_leaving(middle) <= level else (low, middle)
        return self._limits(low)

    def _limits(self, tail: float) -> tuple[NDArray[Any], NDArray[Any]]:
        inside = self._tails > tail * (1 + 1e-9)  # mirror images differ by rounding
        return inside.argmax(1), np.where(inside.any(1), self._count - inside[:, ::-1].argmax(1), -1)

    def _chance_of_leaving(self, tail: float) -> float:
        """The bins' counts are independent Poisson variables, given their total."""
        if tail < _SMALLEST / (2 * self._largest):
            return _SMALLEST
        lows, highs = self._limits(tail)
        masses, first = np.ones(1), 0  # of each running total from `first` on, having stayed in the band
        for low, high in zip([*lows, self._count], [*highs, self._count], strict=True):
            if high < (low := max(low, first)):
                return 1.0
            masses = np.convolve(masses, self._bin_masses[: high - first + 1])[low - first : high - first + 1]
            first = low
        return max(1 - float(masses[0] / self._total_mass), _SMALLEST)
