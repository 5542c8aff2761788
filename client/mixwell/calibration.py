"""The result of simulation-based calibration: ranks, their test, and their plot."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.draws import UnknownVariableError
from mixwell.errors import MixwellError, emit
from mixwell.export import element_labels, import_extra
from mixwell.uniformity import RankTest
from mixwell.wire.arguments import as_count, as_names

FALSE_ALARM_RATE = 0.01  # for all quantities together
_NAMED = 5
_COLUMNS = 3


class Calibration:
    """Where the simulated truths fall among their posteriors' draws.

    `ranks` has, for each variable, an array (fit, ...) of whole numbers from 0 to `max_rank`. `p_values` has
    the test of each element, and each must be above `threshold`. `failures` has the error of each simulated
    data set that could not be fitted, by its number; those have no ranks.
    """

    def __init__(
        self,
        ranks: dict[str, NDArray[np.int64]],
        max_rank: int,
        failures: dict[int, MixwellError],
        notes: list[str],
        seed: int,
    ) -> None:
        self.ranks, self.max_rank, self.failures, self.seed = ranks, max_rank, failures, seed
        self._fits = len(next(iter(ranks.values())))
        test = RankTest(self._fits, max_rank)
        self.p_values = {
            name: np.array([test.p_value(x) for x in each.reshape(self._fits, -1).T]).reshape(each.shape[1:])
            for name, each in ranks.items()
        }
        elements = sorted(self._elements(list(ranks)), key=lambda element: element[1])
        self.threshold = FALSE_ALARM_RATE / len(elements)
        uneven = [f"{label} (p = {p:.1g})" for label, p, _ in elements if p <= self.threshold]
        self.passed = not uneven and not failures
        problems = []
        if uneven:
            more = f" and {len(uneven) - _NAMED:,} more" * (len(uneven) > _NAMED)
            problems.append(
                f"The ranks of {', '.join(uneven[:_NAMED])}{more} are not uniform. Either the sampler is "
                "biased here, or the fitted model is not the simulated one; plot() shows the direction."
            )
        if failures:
            number, error = next(iter(failures.items()))
            problems.append(
                f"{len(failures):,} of {len(failures) + self._fits:,} simulated data sets could not be "
                f"fitted, so the calibration does not pass; failures has their errors. Set {number}: {error}"
            )
        self.warnings = emit(problems + notes)

    def _elements(self, names: Sequence[str]) -> Iterator[tuple[str, float, NDArray[Any]]]:
        for name in names:
            ranks = self.ranks[name]
            labels, columns = element_labels(name, ranks.shape[1:]), ranks.reshape(self._fits, -1).T
            yield from zip(labels, self.p_values[name].ravel().tolist(), columns, strict=True)

    def plot(self, variables: str | Sequence[str] | None = None, panels: int = 9) -> Any:
        """A matplotlib figure of the elements with the smallest p-values: the ranks' ECDF less the uniform's.

        A curve leaves its band just when that element fails.
        """
        pyplot, names = import_extra("matplotlib.pyplot", "plot"), as_names(variables) or list(self.ranks)
        if unknown := [name for name in names if name not in self.ranks]:
            raise UnknownVariableError(
                f"variables has {unknown[0]!r}, which has no ranks; choose from {list(self.ranks)}"
            )
        shown = sorted(self._elements(names), key=lambda element: element[1])[: as_count("panels", panels)]
        test = RankTest(self._fits, self.max_rank)
        x = np.concatenate([[0], test.fractions, [1]])

        def difference(below: NDArray[Any]) -> NDArray[Any]:
            return np.pad(below / self._fits - test.fractions, 1)

        band = list(map(difference, test.band(self.threshold)))
        columns, rows = min(len(shown), _COLUMNS), math.ceil(len(shown) / _COLUMNS)
        figure = pyplot.figure(figsize=(3 * columns + 0.4, 2 * rows + 0.4), layout="constrained")
        for place, (label, p, ranks) in enumerate(shown):
            axes = figure.add_subplot(rows, columns, place + 1)
            axes.fill_between(x, *band, color="0.88", linewidth=0)
            axes.plot(x, difference(test.below(ranks)), color="C0" if p > self.threshold else "C3")
            axes.set_title(f"{label}, p = {p:.2g}", fontsize="medium", parse_math=False)
            axes.margins(x=0)
        figure.supxlabel("fractional rank", fontsize="medium")
        figure.supylabel("ECDF difference", fontsize="medium")
        return figure

    def __repr__(self) -> str:
        return (
            f"<Calibration of {', '.join(self.ranks)}: {'passed' if self.passed else 'failed'}, "
            f"{self._fits:,} fits, {len(self.warnings)} warnings>"
        )
