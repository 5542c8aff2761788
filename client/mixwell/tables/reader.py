"""Picks the columns and rows of a table file that can be fitted, and says what it left out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.tables.delimited import Column, RawTable, format_positions, mostly_numbers, normalize_name
from mixwell.tables.formats import read_file
from mixwell.tables.numerals import find_decimal_mark, is_missing, read_numbers, without_unit

_ROW_NAMES = re.compile(r"row[ ._]?(names?|number)?|index|id|#|unnamed: 0|.*[ ._]id", re.IGNORECASE)
_TOTAL = re.compile(r"\b((sub)?totals?|totale|sum|(zwischen)?summe|gesamt|ergebnis)\b", re.IGNORECASE)
_AVERAGE = re.compile(r"\b(mean|average)\b", re.IGNORECASE)
_SAMPLE_CELLS = 1000
_MIN_ROWS = 5  # with fewer, a column may count or a row may be the total by chance


@dataclass(frozen=True)
class ReadOptions:
    """The user's choices. None means to detect it from the file."""

    columns: list[str] | None = None
    group_by: str | None = None
    weights: str | None = None
    missing: str = "drop"
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    # With `optional`, only named columns are read: `columns`, and those of these that the file has.
    optional: Sequence[str] | None = None
    labels: Sequence[str] = ()  # columns to read as text
    sheet: str | None = None


@dataclass(frozen=True)
class Table:
    """Every row of the file's table. `used` marks those that can be fitted."""

    values: NDArray[Any]
    columns: list[str]
    used: NDArray[np.bool_]
    unit: str  # what `positions` counts: "line" or "row"
    positions: NDArray[np.int64]  # of each row in the file, from 1
    groups: list[str] | None
    weights: NDArray[Any] | None
    row_names: list[str] | None
    left_out: dict[str, str]  # columns, with the reason
    notes: list[str]
    places: dict[str, int] = field(default_factory=dict)  # in `values`, by each name that was asked for
    labels: dict[str, list[str]] = field(default_factory=dict)


def read_table(path: Path, options: ReadOptions) -> Table:
    try:
        raw = read_file(path, options.encoding, options.separator, options.header, options.sheet)
        return _TableBuilder(raw, options).build()
    except OSError as error:
        raise InvalidArgumentError(
            f"{path}: {error.strerror or error}; give the path of a readable file"
        ) from None
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{path}: {error}") from None


class _TableBuilder:
    """Throughout, `j` is the index of a column in the file."""

    def __init__(self, raw: RawTable, options: ReadOptions) -> None:
        if not raw.columns or not len(raw.columns[0]):
            raise InvalidArgumentError("it has no rows; export it again")
        self._options, self._header, self._separator = options, raw.names, raw.separator
        self._notes = list(raw.notes)
        self._unit = "line" if raw.separator else "row"
        self._positions = np.array(raw.line_numbers or range(1, len(raw.columns[0]) + 1))
        names = [name or str(j) for j, name in enumerate(raw.names or [""] * len(raw.columns))]
        self._names = [f"{name}.{j}" if name in names[:j] else name for j, name in enumerate(names)]
        self._columns = list(raw.columns)
        self._asked = [*(options.columns or ()), *filter(self._matches, options.optional or ())]
        self._named = [self._column_index("--columns", name) for name in self._asked]
        for j in self._named:
            self._columns[j] = _without_unit(raw.columns[j]) or raw.columns[j]
        self._numeric = [j for j, column in enumerate(self._columns) if _is_numeric(column)]
        self._decimal_marks = {
            j: find_decimal_mark(column)
            for j in self._numeric
            if not isinstance(column := self._columns[j], np.ndarray)
        }

    def build(self) -> Table:
        options = self._options
        group = None if options.group_by is None else self._column_index("--group-by", options.group_by)
        weight = None if options.weights is None else self._column_index("--weights", options.weights)
        if options.optional is not None and not self._named:
            raise InvalidArgumentError(
                f"none of its columns {self._names} is named like the model's data {list(options.optional)}; "
                "rename them, or pass --columns NAME=COLUMN"
            )
        candidates = [] if self._named else [j for j in range(len(self._names)) if j not in (group, weight)]
        rejected = {j: reason for j in candidates if (reason := self._reason_to_reject(j))}
        chosen = self._named or [j for j in candidates if j not in rejected]
        if not chosen:
            raise InvalidArgumentError(
                f"it has no column of measurements among {self._names}; name some with --columns"
            )
        # An empty column with no name comes from a separator at the end of each line.
        left_out = {
            self._names[j]: reason
            for j, reason in rejected.items()
            if reason != "empty" or (self._header and self._header[j])
        }
        row_names = next((self._text(j) for j, reason in rejected.items() if reason == "row names"), None)
        self._notes += [
            f"column {self._names[j]!r} is left out, though it may be numbers with a unit; "
            "name it in --columns to fit it"
            for j, reason in rejected.items()
            if reason == "text" and _without_unit(self._columns[j])
        ]

        values = np.stack([self._numbers(j) for j in chosen], 1)
        weights = None if weight is None else self._numbers(weight)
        groups = None if group is None else self._text(group)
        labels = {name: self._text(self._column_index("--index", name)) for name in options.labels}
        used = self._usable_rows(values, chosen, weights, groups, labels)
        places = {name: place for place, name in enumerate(self._asked)}
        names, unit, notes = [self._names[j] for j in chosen], self._unit, self._notes
        return Table(
            values, names, used, unit, self._positions, groups, weights, row_names, left_out, notes, places,
            labels,
        )  # fmt: skip

    def _usable_rows(
        self,
        values: NDArray[Any],
        chosen: list[int],
        weights: NDArray[Any] | None,
        groups: list[str] | None,
        labels: dict[str, list[str]],
    ) -> NDArray[np.bool_]:
        missing, total = np.isnan(values), np.zeros(len(values), bool)
        total[-1] = self._unit == "line" and _ends_with_total(values)
        if self._options.missing == "error" and missing.any():
            row, column = np.argwhere(missing)[0]
            raise InvalidArgumentError(
                f"{self._cell_name(row, chosen[column])} is missing; "
                "pass --missing drop or --missing marginalize"
            )
        reasons = {
            "it is the total of the others": total,
            "it is a subtotal": _subtotals(values, self._labelled(_TOTAL)),
            "of missing cells": missing.all(1) if self._options.missing == "marginalize" else missing.any(1),
        }
        if weights is not None:
            reasons["the weight is missing"] = np.isnan(weights)
        if groups is not None:
            reasons["the group is blank"] = np.array([not group for group in groups])
        for name, cells in labels.items():
            reasons[f"{name!r} is blank"] = np.array([not cell for cell in cells])
        used = np.ones(len(values), bool)
        for reason, rows in reasons.items():
            if positions := self._positions[rows & used].tolist():
                self._notes.append(f"left out because {reason}: {format_positions(self._unit, positions)}")
            used &= ~rows
        if not used.any():
            remedy = ", or pass --missing marginalize" if self._options.optional is None else ""
            empty = [self._names[j] for j, gaps in zip(chosen, missing.T, strict=True) if gaps.all()]
            cause = f", since column {empty[0]!r} is empty" if empty else ""
            raise InvalidArgumentError(f"every row has a missing cell{cause}; choose other --columns{remedy}")
        doubtful = used & (self._labelled(_TOTAL) | self._labelled(_AVERAGE))
        if positions := self._positions[doubtful].tolist():
            self._notes.append(
                "fitted, though labelled like a total or an average: "
                f"{format_positions(self._unit, positions)}; remove any that sum up other rows"
            )
        return used

    def _labelled(self, words: re.Pattern[str]) -> NDArray[np.bool_]:
        """The rows of a text file whose first column of text has one of these words."""
        column = next((each for j, each in enumerate(self._columns) if j not in self._numeric), ())
        labels = {cell for cell in set(column) if words.search(cell)} if self._unit == "line" else set()
        return np.array([cell in labels for cell in column] or [False] * len(self._positions))

    def _matches(self, name: str) -> bool:
        return any(loose_name(each) == loose_name(name) for each in self._names)

    def _column_index(self, flag: str, name: str) -> int:
        for key in normalize_name, loose_name:
            found = [j for j, each in enumerate(self._names) if key(each) == key(name)]
            if len(found) == 1:
                return found[0]
        if found:
            raise InvalidArgumentError(
                f"{name!r} could be any of the columns {[self._names[j] for j in found]}; give {flag} one of "
                "them, spelled as it is"
            )
        raise InvalidArgumentError(f"{flag} names {name!r}, which is not a column; choose from {self._names}")

    def _reason_to_reject(self, j: int) -> str | None:
        """Why a column does not hold measurements; None if it does."""
        column, name = self._columns[j], self._header[j] if self._header else None
        if np.isnan(column).all() if isinstance(column, np.ndarray) else all(map(is_missing, column)):
            return "empty"
        if (name == "" and j == 0) or (name and _ROW_NAMES.fullmatch(name) and not self._has_fractions(j)):
            return "row names"
        if j not in self._numeric:
            return "text"
        if self._header is None and self._unit == "row":
            return None
        steps = np.diff(self._numbers(j))
        is_counter = len(steps) >= _MIN_ROWS and (steps[:-1] == 1).all() and not self._has_fractions(j)
        return "row names" if is_counter else None

    def _has_fractions(self, j: int) -> bool:
        values = self._parse(j)
        return not isinstance(values, int) and bool((values % 1 > 0).any())

    def _decimal_mark(self, j: int) -> str:
        """The decimal mark that a column shows, or else the one that the others do."""
        shown = set(self._decimal_marks.values()) - {None}
        others = shown.pop() if len(shown) == 1 else None
        if mark := self._options.decimal or self._decimal_marks.get(j) or others:
            return mark
        doubtful = ",." if self._separator == ";" else ","
        for row, cell in enumerate(self._columns[j] if j in self._numeric else ()):
            if any(mark in cell for mark in doubtful) and not is_missing(cell):
                raise InvalidArgumentError(
                    f"{self._cell_name(row, j)} is {cell!r}, whose mark could be for decimals or for "
                    "thousands; pass --decimal . or --decimal ,"
                )
        return "."

    def _parse(self, j: int) -> NDArray[Any] | int:
        """The values, or the first row that is not a number."""
        column = self._columns[j]
        return column if isinstance(column, np.ndarray) else read_numbers(column, self._decimal_mark(j))

    def _numbers(self, j: int) -> NDArray[Any]:
        values = self._parse(j)
        if isinstance(values, int):
            raise InvalidArgumentError(
                f"{self._cell_name(values, j)} is {self._columns[j][values][:40]!r}, which is not a "
                "number; correct it, make it NA, or leave the column out with --columns"
            )
        if np.isinf(values).any():
            raise InvalidArgumentError(
                f"{self._cell_name(np.isinf(values).argmax(), j)} is infinite; correct it, or make it NA"
            )
        return values

    def _text(self, j: int) -> list[str]:
        column = self._columns[j]
        if isinstance(column, np.ndarray):
            # A column of whole numbers is stored as floats if it has gaps, and must give the same labels.
            return ["" if value != value else str(value).removesuffix(".0") for value in column.tolist()]
        return list(map(normalize_name, column))

    def _cell_name(self, row: Any, j: int) -> str:
        return f"{self._unit} {self._positions[row]}, column {self._names[j]!r}"


def _without_unit(column: Column) -> list[str] | None:
    """`12 kg` looks like `12 Jan`, so units are dropped only from columns that the user names."""
    return None if isinstance(column, np.ndarray) else without_unit(column)


def _is_numeric(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return True
    filled = [cell for cell in column if cell]
    return mostly_numbers(filled[:: 1 + len(filled) // _SAMPLE_CELLS])


def _ends_with_total(values: NDArray[Any]) -> bool:
    last, rest = values[-1], values[:-1]
    if len(rest) < _MIN_ROWS or np.isnan(last).all():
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


def loose_name(name: str) -> str:
    return re.sub(r"[\s_.-]+", " ", normalize_name(name).casefold())
