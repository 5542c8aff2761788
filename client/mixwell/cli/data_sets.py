"""Turns table files into targets: columns become the model's data, for each file or group."""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.cli.levels import Levels, find_levels, look_alike_notes, numbering_notes
from mixwell.cli.table_text import CONTROL_CHARACTERS, check_choices
from mixwell.errors import InvalidArgumentError, MixwellError
from mixwell.modeling.targets import Target
from mixwell.tables.reader import ReadOptions, Table, read_table

_ONES = "1"  # among the columns of a matrix, an intercept
_UNKNOWN = -1  # the number of a label that the model's coords lack


@dataclass(frozen=True)
class DataFlags:
    group_by: str | None = None
    columns: list[str] = field(default_factory=list)
    index: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: bool | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class DataSet:
    """A file, or one group in it."""

    file: Path
    group: str | None
    rows: int
    target: Target | MixwellError


@dataclass(frozen=True)
class DataSets:
    sets: list[DataSet]
    levels: dict[str, list[str]]  # of each index, the label that each number stands for
    notes: list[str]  # what was left out or assumed
    stale_dims: frozenset[str] = frozenset()  # the model's dims whose coords may not describe these data

    def only_target(self) -> Target:
        (only,) = self.sets
        if isinstance(only.target, MixwellError):
            raise only.target
        self.print_notes()
        return only.target

    def print_notes(self) -> None:
        numbered = [
            f"{name} counts from 0 through: {', '.join(labels)}" for name, labels in self.levels.items()
        ]
        for note in self.notes + numbered:
            print(CONTROL_CHARACTERS.sub("?", note), file=sys.stderr)


def read_sets(target: Target, files: list[Path], flags: DataFlags) -> DataSets:
    """A bad file among several is a set that holds its error."""
    separator = "\t" if flags.separator in ("tab", "\\t") else flags.separator
    check_choices("drop", separator, flags.decimal)
    mapping = _Mapping(target, flags)
    options = ReadOptions(
        mapping.required, flags.group_by, None, "drop", flags.encoding, separator, flags.decimal,
        flags.header, mapping.optional, list(mapping.indices.values()), flags.sheet,
    )  # fmt: skip
    tables: list[Table | MixwellError] = []
    for file in files:
        try:
            tables.append(read_table(file, options))
        except InvalidArgumentError as error:
            tables.append(error)
    found = {name for table in tables if isinstance(table, Table) for name in table.places}
    tables = [mapping.checked(file, table, found) for file, table in zip(files, tables, strict=True)]
    if len(files) == 1 and isinstance(tables[0], MixwellError):
        raise tables[0]
    good = [table for table in tables if isinstance(table, Table)]
    levels = mapping.levels(good)
    numbers = {name: {label: at for at, label in enumerate(x.labels)} for name, x in levels.items()}
    sets, notes = [], []
    for file, table in zip(files, tables, strict=True):
        if isinstance(table, MixwellError):
            sets.append(DataSet(file, None, 0, table))
            continue
        notes += [f"{file}: {note}" for note in table.notes]
        arrays = mapping.arrays(table, numbers)
        for group, rows in _groups(table):
            own = {name: x[rows] for name, x in arrays.items()}
            problem = mapping.problem(table, rows, own, levels)
            sets.append(DataSet(file, group, len(rows), problem or target.with_data(**own)))
    notes += numbering_notes(levels)
    groups = [group for table in good for group in table.groups or ()]
    for labels in [*(x.labels for x in levels.values()), groups]:
        notes += look_alike_notes(labels)
    labelled = {name: x.labels for name, x in levels.items()}
    return DataSets(sets, labelled, list(dict.fromkeys(notes)), mapping.stale_dims(good, levels))


def _groups(table: Table) -> Iterator[tuple[str | None, NDArray[np.int64]]]:
    if table.groups is None:
        yield None, np.flatnonzero(table.used)
        return
    members: dict[str, list[int]] = {group: [] for group in table.groups if group}
    for row in np.flatnonzero(table.used).tolist():
        members[table.groups[row]].append(row)
    yield from ((group, np.array(rows, np.int64)) for group, rows in members.items())


class _Mapping:
    """Which columns give which of the model's data."""

    def __init__(self, target: Target, flags: DataFlags) -> None:
        self._data, self._labels = target._named_data(), target._labels()
        if not self._data:
            raise InvalidArgumentError(
                "the model has no named data for a table to replace; give it some, with data= or pm.Data"
            )
        self._columns = dict(self._parsed("--columns", text) for text in flags.columns)
        self.indices: dict[str, str] = {}
        for name, columns in (self._parsed("--index", text) for text in flags.index):
            if len(columns) > 1:
                raise InvalidArgumentError(f"--index gives {name!r} {len(columns)} columns; give it one")
            self.indices[name] = columns[0]
        self._kept = {self._known("--keep", name.strip()) for text in flags.keep for name in text.split(",")}
        named = [*self._columns, *self.indices, *self._kept]
        if twice := [name for name in named if named.count(name) > 1]:
            raise InvalidArgumentError(f"--columns, --index and --keep name {twice[0]!r} twice; choose one")
        self.required = [x for columns in self._columns.values() for x in columns if x != _ONES]
        self.optional = [
            name for name, x in self._data.items() if name not in named and (x is None or _shape(x))
        ]

    def _known(self, flag: str, name: str) -> str:
        if name not in self._data:
            raise InvalidArgumentError(
                f"{flag} names {name!r}, which is not among the model's data; choose from {list(self._data)}"
            )
        return name

    def _parsed(self, flag: str, text: str) -> tuple[str, list[str]]:
        name, _, listed = text.partition("=")
        name = self._known(flag, name.strip())
        columns = next(csv.reader([listed or name], skipinitialspace=True))
        shape = _shape(self._data[name])
        if len(columns) > 1 and len(shape) == 1:
            raise InvalidArgumentError(
                f"{flag} gives {name!r} {len(columns)} columns, but the model has it as a vector; give it one"
            )
        return name, columns

    def _sources(self, table: Table) -> dict[str, list[str]]:
        return self._columns | {name: [name] for name in self.optional if name in table.places}

    def checked(self, file: Path, table: Table | MixwellError, found: set[str]) -> Table | MixwellError:
        """Data that go by row must all come from the file, or its rows would meet those of the model's own.

        `found` has the columns that any file has.
        """
        if isinstance(table, MixwellError):
            return table
        replaced = [*self._sources(table), *self.indices]
        lengths = {_shape(self._data[name])[:1] for name in replaced} - {()}
        for name in self.optional:
            shape = _shape(self._data[name])
            if name not in replaced and (name in found or shape[:1] in lengths):
                example = f"{name}=A,B" if len(shape) > 1 else f"{name}=COLUMN"
                return InvalidArgumentError(
                    f"{file}: no column is named like the model's {name!r}; pass --columns {example}, or "
                    f"--keep {name} if it is the same in every fit"
                )
            if name in replaced and shape[1:] not in ((), (1,)):
                return InvalidArgumentError(
                    f"{file}: the model's {name!r} has shape {shape}, which one column cannot fill; name its "
                    f"columns, as in --columns {name}=A,B"
                )
        return table

    def _row_dims(self, tables: list[Table]) -> set[str | None]:
        """The first dim of each array that the tables replace."""
        replaced = [*self.indices, *(name for table in tables for name in self._sources(table))]
        return {dim for name in replaced for dim in (self._labels.dims.get(name) or ())[:1]}

    def levels(self, tables: list[Table]) -> dict[str, Levels]:
        """Of all files together, so that a number means one label in every fit."""
        rows = self._row_dims(tables)
        coords = {dim: x for dim, x in self._labels.coords.items() if dim not in rows}
        levels = {}
        for name, column in self.indices.items():
            labels = {table.labels[column][row] for table in tables for row in np.flatnonzero(table.used)}
            levels[name] = find_levels(name, column, labels, coords)
        return levels

    def stale_dims(self, tables: list[Table], levels: dict[str, Levels]) -> frozenset[str]:
        """Those of the rows and, if an index was numbered without the coords, any that it may run along."""
        dims, followed = set(self._labels.coords), {x.dim for x in levels.values()}
        return frozenset(dims - followed if None in followed else dims & self._row_dims(tables))

    def problem(
        self, table: Table, rows: NDArray[np.int64], data: dict[str, NDArray[Any]], levels: dict[str, Levels]
    ) -> MixwellError | None:
        """Why these rows, whose arrays are `data`, cannot be fitted."""
        if not len(rows):
            return InvalidArgumentError("every row has a missing cell; fill some in")
        for name, column in self.indices.items():
            if len(unknown := rows[data[name] == _UNKNOWN]):
                return InvalidArgumentError(
                    f"{table.unit} {table.positions[unknown[0]]} has {table.labels[column][unknown[0]]!r} in "
                    f"column {column!r}, which is not among the model's coords of {levels[name].dim!r}; "
                    "correct it, or add it to those coords"
                )
        return None

    def arrays(self, table: Table, numbers: dict[str, dict[str, int]]) -> dict[str, NDArray[Any]]:
        """With all rows of the table. `numbers` has the number of each label of each index."""
        arrays, ones = {}, np.ones(len(table.used))
        for name, columns in self._sources(table).items():
            matrix = np.stack([ones if x == _ONES else table.values[:, table.places[x]] for x in columns], 1)
            is_matrix = len(columns) > 1 or len(_shape(self._data[name])) > 1
            arrays[name] = _typed_like(self._data[name], matrix if is_matrix else matrix[:, 0], table.used)
        for name, column in self.indices.items():
            arrays[name] = np.array([numbers[name].get(label, _UNKNOWN) for label in table.labels[column]])
        return arrays


def _shape(value: Any) -> tuple[int, ...]:
    """Empty for a number, a setting, or anything else that no column could replace."""
    try:
        return tuple(value.shape if hasattr(value, "shape") else np.shape(value))
    except ValueError:
        return ()


def _typed_like(own: Any, values: NDArray[Any], used: NDArray[np.bool_]) -> NDArray[Any]:
    """Whole numbers are integers or flags where the model's own are, since it may index by them."""
    dtype = str(own.dtype if hasattr(own, "dtype") else np.asarray(own).dtype).lower()
    kept = values[used]
    if "bool" in dtype and np.isin(kept, (0, 1)).all():
        return values == 1
    if "int" in dtype and (kept % 1 == 0).all() and np.abs(kept).max() < 2**53:
        return np.where(np.isnan(values), 0, values).clip(-(2**53), 2**53).astype(np.int64)
    return values.astype(np.float64)
