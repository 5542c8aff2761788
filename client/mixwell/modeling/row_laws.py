"""How lengths and constants follow the number of rows, as found from traces at several row counts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]  # the row count of each data set
PerSet = Callable[[Rows], NDArray[Any]]  # to an array whose first axis is that of the data sets

_TOLERANCE = 1e-11
# A constant is followed if one of these functions of it is affine in n. So n - 1, 1 / n, sqrt(n),
# 1 / sqrt(n - 1) and log(n) all are. Each comes with its inverse.
_FORMS: list[tuple[Callable[[Any], Any], Callable[[Any], Any]]] = [
    (lambda x: x, lambda x: x),
    (np.reciprocal, np.reciprocal),
    (lambda x: x * np.abs(x), lambda x: np.sign(x) * np.sqrt(np.abs(x))),
    (lambda x: 1 / (x * np.abs(x)), lambda x: np.sign(x) / np.sqrt(np.abs(x))),
    (np.exp, np.log),
    (lambda x: np.exp(-x), lambda x: -np.log(x)),
]


class NotPaddable(Exception):
    """The graph depends on the number of rows in a way that padding is not known to keep."""


class Length(NamedTuple):
    """`per_row * rows + offset`: an axis's length, or a node's attribute."""

    per_row: int
    offset: int

    def at(self, rows: Any) -> Any:
        return self.per_row * rows + self.offset


def fit_length(counts: Sequence[int], lengths: Sequence[int]) -> Length:
    if len(set(lengths)) == 1:
        return Length(0, lengths[0])
    per_row = (lengths[1] - lengths[0]) // (counts[1] - counts[0])
    law = Length(per_row, lengths[0] - per_row * counts[0])
    if per_row < 1 or any(law.at(n) != length for n, length in zip(counts, lengths, strict=True)):
        raise NotPaddable(f"the lengths {lengths} are not affine in the row counts {counts}")
    return law


def all_equal(arrays: Sequence[NDArray[Any]]) -> bool:
    return all(np.array_equal(arrays[0], other, equal_nan=True) for other in arrays[1:])


def fit_constant(counts: Sequence[int], arrays: Sequence[NDArray[Any]]) -> PerSet:
    """For arrays of one shape. The first two decide the law, and the rest check it."""
    if all_equal(arrays):
        return lambda rows: np.broadcast_to(arrays[0], (len(rows), *arrays[0].shape))
    seen = np.array(arrays, np.float64)
    for forward, inverse in _FORMS:
        law = _through_first_two(counts, seen, forward, inverse)
        if _close(law(np.array(counts)), seen):
            return law
    raise NotPaddable("a constant changes with the number of rows, by no known law")


def fit_progression(
    counts: Sequence[int], arrays: Sequence[NDArray[Any]], axis: int, length: Length
) -> Callable[[Rows, int], NDArray[Any]]:
    """For arrays such as `arange(n)`, which change by equal steps along their axis of rows.

    The result takes row counts and a capacity. Its padding repeats the last true row.
    """
    firsts, steps = [], []
    for array in arrays:
        values = np.moveaxis(array, axis, -1).astype(np.float64)
        if values.shape[-1] < 2 or not np.isfinite(values).all():
            raise NotPaddable("a constant with an axis of rows has no step")
        firsts.append(values[..., :1])
        steps.append((values[..., -1:] - values[..., :1]) / (values.shape[-1] - 1))
        if not _close(firsts[-1] + steps[-1] * np.arange(values.shape[-1]), values):
            raise NotPaddable("a constant with an axis of rows does not change by equal steps")
    first, step = fit_constant(counts, firsts), fit_constant(counts, steps)

    def padded(rows: Rows, capacity: int) -> NDArray[Any]:
        places = true_places(length, rows, capacity).reshape(len(rows), *[1] * (arrays[0].ndim - 1), -1)
        return np.moveaxis(first(rows) + step(rows) * places, -1, axis + 1)

    return padded


def true_places(length: Length, rows: Rows, capacity: int) -> NDArray[np.int64]:
    """For each data set and each place on a padded axis, that place, or the last true one if it is sooner."""
    return np.minimum(np.arange(length.at(capacity)), length.at(rows)[:, None] - 1)


def _through_first_two(counts: Sequence[int], seen: NDArray[Any], forward: Any, inverse: Any) -> PerSet:
    def law(rows: Rows) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            first, second = forward(seen[0]), forward(seen[1])
            slope = (second - first) / (counts[1] - counts[0])
            return np.asarray(inverse(first + np.multiply.outer(rows - counts[0], slope)))

    return law


def _close(found: NDArray[Any], wanted: NDArray[Any]) -> bool:
    if not np.isfinite(wanted).all():
        return False
    slack = _TOLERANCE * (np.abs(wanted) + 1e-3 * np.abs(wanted).max(initial=0))
    return bool((np.abs(found - wanted) <= slack).all())
