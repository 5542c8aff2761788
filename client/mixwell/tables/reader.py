"""Reads a CSV, TSV, Parquet or .npy file into the numbers to fit, and says what it left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.tables.delimited import find_table, list_places, mostly_numbers, tidy
from mixwell.tables.numerals import is_missing, mark_shown, read_numbers, without_unit

_ROW_NAMES = re.compile(r"row[ ._]?(names?|number)?|index|id|#|unnamed: 0|.*[ ._]id", re.IGNORECASE)
_TOTAL = re.compile(r"\b((sub)?totals?|totale|sum|(zwischen)?summe|gesamt|ergebnis)\b", re.IGNORECASE)
_AVERAGE = re.compile(r"\b(mean|average)\b", re.IGNORECASE)
_SAMPLE_CELLS = 1000
_LEAST_ROWS = 5  # before a counter or a total can be told from chance

Column = Sequence[str] | NDArray[Any]


@dataclass(frozen=True)
class Reading:
    """The user's choices. None means to find out from the file."""

    columns: list[str] | None = None
    group_by: str | None = None
    weights: str | None = None
    missing: str = "drop"
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None


@dataclass(frozen=True)
class Table:
    """Every row of the file's table. `used` marks those that can be fitted."""

    values: NDArray[Any]
    columns: list[str]
    used: NDArray[np.bool_]
    unit: str  # what `places` counts, from 1: "line" or "row"
    places: NDArray[np.int64]
    groups: list[str] | None
    weights: NDArray[Any] | None
    row_names: list[str] | None
    left_out: dict[str, str]  # columns, with the reason
    notes: list[str]


def read_table(path: Path, reading: Reading) -> Table:
    try:
        return _Source(path, reading).table()
    except OSError as error:
        raise InvalidArgumentError(
            f"{path}: {error.strerror or error}; give the path of a readable file"
        ) from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


class _Source:
    """A file's columns: arrays where it has types, and text where it has none."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._reading, self._separator = reading, ""
        self._notes: list[str] = []
        self._columns: Sequence[Column]
        with path.open("rb") as file:
            magic = file.peek(6)[:6]
            if magic == b"\x93NUMPY" or path.suffix.lower() == ".npy":
                names, self._columns = _read_npy(path)
            elif magic.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
                names, self._columns = _read_parquet(path)
            else:
                cells = find_table(file.read(), reading.encoding, reading.separator, reading.header)
                names, self._columns, self._notes = cells.names, cells.columns, cells.notes
                self._separator, self._places = cells.separator, np.array(cells.lines)
        if not self._columns or not len(self._columns[0]):
            raise InvalidArgumentError("it has no rows; export it again")
        self._unit = "line" if self._separator else "row"
        if not self._separator:
            self._places = np.arange(1, len(self._columns[0]) + 1)
        self._given = names
        self._names = _distinct([name or str(j) for j, name in enumerate(names or [""] * len(self._columns))])
        named = {self._find("--columns", name) for name in reading.columns or ()}
        self._columns = [
            (_bare(column) or column) if j in named else column for j, column in enumerate(self._columns)
        ]
        self._numeric = [j for j, column in enumerate(self._columns) if _is_numeric(column)]
        self._marks = {
            j: mark_shown(column)
            for j in self._numeric
            if not isinstance(column := self._columns[j], np.ndarray)
        }

    def table(self) -> Table:
        reading = self._reading
        group = None if reading.group_by is None else self._find("--group-by", reading.group_by)
        weight = None if reading.weights is None else self._find("--weights", reading.weights)
        left_out: dict[str, str] = {}
        row_names = None
        if reading.columns:
            chosen = [self._find("--columns", name) for name in reading.columns]
        else:
            chosen = []
            for j, name in enumerate(self._names):
                if j in (group, weight):
                    continue
                if reason := self._unfit(j):
                    if reason != "empty" or (self._given and self._given[j]):
                        left_out[name] = reason
                    if reason == "text" and _bare(self._columns[j]):
                        self._notes.append(
                            f"column {name!r} is left out, though it may be numbers with a unit; "
                            "name it in --columns to fit it"
                        )
                    if reason == "row names" and row_names is None:
                        row_names = self._text(j)
                else:
                    chosen.append(j)
        if not chosen:
            raise InvalidArgumentError(
                f"it has no column of measurements among {self._names}; name some with --columns"
            )

        values = np.stack([self._numbers(j) for j in chosen], 1)
        weights = None if weight is None else self._numbers(weight)
        groups = None if group is None else self._text(group)
        used = self._usable(values, chosen, weights, groups)
        columns = [self._names[j] for j in chosen]
        return Table(
            values, columns, used, self._unit, self._places, groups, weights, row_names, left_out, self._notes
        )

    def _usable(
        self, values: NDArray[Any], chosen: list[int], weights: NDArray[Any] | None, groups: list[str] | None
    ) -> NDArray[np.bool_]:
        gaps, total = np.isnan(values), np.zeros(len(values), bool)
        total[-1] = self._unit == "line" and _ends_with_total(values)
        if self._reading.missing == "error" and gaps.any():
            row, column = np.argwhere(gaps)[0]
            raise InvalidArgumentError(
                f"{self._place(row, chosen[column])} is missing; pass --missing drop or --missing marginalize"
            )
        reasons = {
            "it is the total of the others": total,
            "it is a subtotal": _subtotals(values, self._labelled(_TOTAL)),
            "of missing cells": gaps.all(1) if self._reading.missing == "marginalize" else gaps.any(1),
        }
        if weights is not None:
            reasons["the weight is missing"] = np.isnan(weights)
        if groups is not None:
            reasons["the group is blank"] = np.array([not group for group in groups])
        used = np.ones(len(values), bool)
        for reason, rows in reasons.items():
            if places := self._places[rows & used].tolist():
                self._notes.append(f"left out because {reason}: {list_places(self._unit, places)}")
            used &= ~rows
        if not used.any():
            raise InvalidArgumentError(
                "every row has a missing cell; choose other --columns, or pass --missing marginalize"
            )
        doubtful = used & (self._labelled(_TOTAL) | self._labelled(_AVERAGE))
        if places := self._places[doubtful].tolist():
            self._notes.append(
                f"fitted, though labelled like a total or an average: {list_places(self._unit, places)}; "
                "remove any that sum up other rows"
            )
        return used

    def _labelled(self, words: re.Pattern[str]) -> NDArray[np.bool_]:
        """The rows of a text file whose first column of text has one of these words."""
        column = next((each for j, each in enumerate(self._columns) if j not in self._numeric), ())
        labels = {cell for cell in set(column) if words.search(cell)} if self._unit == "line" else set()
        return np.array([cell in labels for cell in column]) if labels else np.zeros(len(self._places), bool)

    def _find(self, flag: str, wanted: str) -> int:
        for key in tidy, _loosely:
            found = [j for j, name in enumerate(self._names) if key(name) == key(wanted)]
            if len(found) == 1:
                return found[0]
        raise InvalidArgumentError(
            f"{flag} names {wanted!r}, which is not a column; choose from {self._names}"
        )

    def _unfit(self, j: int) -> str | None:
        """Why a column is no measurement, if it is not."""
        column, name = self._columns[j], self._given[j] if self._given else None
        if np.isnan(column).all() if isinstance(column, np.ndarray) else all(map(is_missing, column)):
            return "empty"
        if (name == "" and j == 0) or (name and _ROW_NAMES.fullmatch(name) and not self._has_fractions(j)):
            return "row names"
        if j not in self._numeric:
            return "text"
        if self._given is None and self._unit == "row":
            return None
        steps = np.diff(self._numbers(j))
        counts = len(steps) >= _LEAST_ROWS and (steps[:-1] == 1).all() and not self._has_fractions(j)
        return "row names" if counts else None

    def _has_fractions(self, j: int) -> bool:
        column = self._columns[j]
        values = column if isinstance(column, np.ndarray) else read_numbers(column, self._mark(j))
        return not isinstance(values, int) and bool((values % 1 > 0).any())

    def _mark(self, j: int) -> str:
        """The decimal mark that a column shows, or else the one that the others do."""
        shown = set(self._marks.values()) - {None}
        if mark := self._reading.decimal or self._marks.get(j) or (shown.pop() if len(shown) == 1 else None):
            return mark
        doubtful = ",." if self._separator == ";" else ","
        for row, cell in enumerate(self._columns[j] if j in self._numeric else ()):
            if any(mark in cell for mark in doubtful) and not is_missing(cell):
                raise InvalidArgumentError(
                    f"{self._place(row, j)} is {cell!r}, whose mark could be for decimals or for thousands; "
                    "pass --decimal . or --decimal ,"
                )
        return "."

    def _numbers(self, j: int) -> NDArray[Any]:
        column = self._columns[j]
        values = column if isinstance(column, np.ndarray) else read_numbers(column, self._mark(j))
        if isinstance(values, int):
            raise InvalidArgumentError(
                f"{self._place(values, j)} is {column[values][:40]!r}, which is not a number; "
                "correct it, make it NA, or leave the column out with --columns"
            )
        if np.isinf(values).any():
            raise InvalidArgumentError(
                f"{self._place(np.isinf(values).argmax(), j)} is infinite; correct it, or make it NA"
            )
        return values

    def _text(self, j: int) -> list[str]:
        column = self._columns[j]
        if isinstance(column, np.ndarray):
            return ["" if value != value else str(value) for value in column.tolist()]
        return list(map(tidy, column))

    def _place(self, row: Any, j: int) -> str:
        return f"{self._unit} {self._places[row]}, column {self._names[j]!r}"


def _read_npy(path: Path) -> tuple[list[str] | None, list[Column]]:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
            raise ValueError(f"its shape is {array.shape}")
    except (ValueError, EOFError, AttributeError) as error:
        raise InvalidArgumentError(
            f"it is no .npy table ({error}); save a (rows, columns) array of numbers"
        ) from None
    if array.dtype.names:
        return list(array.dtype.names), [_typed(array[name]) for name in array.dtype.names]
    return None, [_typed(column) for column in (array.T if array.ndim == 2 else [array])]


def _read_parquet(path: Path) -> tuple[list[str], list[Column]]:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(path).read()
    except ArrowException as error:
        raise InvalidArgumentError(f"it is no Parquet file ({error}); export it again") from None
    names = ["index" if name.startswith("__index_level_") else tidy(name) for name in table.column_names]
    return names, list(map(_from_arrow, table.columns))


def _from_arrow(column: Any) -> Column:
    from pyarrow import types

    if types.is_dictionary(column.type):  # to_numpy would give its nulls some category's value
        column = column.cast(column.type.value_type)
    if types.is_integer(column.type) and column.null_count:  # floats would merge long ids
        return ["" if value is None else str(value) for value in column.to_pylist()]
    return _typed(column.to_numpy(zero_copy_only=False))


def _typed(column: NDArray[Any]) -> Column:
    if column.dtype.kind in "fiu":
        return column
    if column.dtype.kind in "mM":  # tolist would make numbers of nanoseconds
        return ["" if cell == "NaT" else cell for cell in map(str, column)]
    return ["" if value is None else str(value) for value in column.tolist()]


def _bare(column: Column) -> list[str] | None:
    """`12 kg` looks like `12 Jan`, so units are dropped only from columns that the user names."""
    return None if isinstance(column, np.ndarray) else without_unit(column)


def _is_numeric(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return True
    filled = [cell for cell in column if cell]
    return mostly_numbers(filled[:: 1 + len(filled) // _SAMPLE_CELLS])


def _ends_with_total(values: NDArray[Any]) -> bool:
    last, rest = values[-1], values[:-1]
    if len(rest) < _LEAST_ROWS or np.isnan(last).all():
        return False
    given = ~np.isnan(last)
    sums, largest = np.nansum(rest[:, given], 0), np.abs(np.nan_to_num(rest[:, given])).max(0)
    return bool(np.allclose(last[given], sums, rtol=1e-4, atol=0) and (np.abs(sums) > largest).any())


def _subtotals(values: NDArray[Any], labelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The labelled rows that hold the sums of the rows since the last of them."""
    found, first = np.zeros(len(values), bool), 0
    for row in np.flatnonzero(labelled).tolist():
        given = ~np.isnan(values[row])
        if row > first and given.any():
            sums = np.nansum(values[first:row, given], 0)
            found[row] = np.allclose(values[row, given], sums, rtol=1e-4, atol=0)
        first = row + 1
    return found


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.-]+", " ", tidy(name).casefold())


def _distinct(names: list[str]) -> list[str]:
    return [f"{name}.{j}" if name in names[:j] else name for j, name in enumerate(names)]
