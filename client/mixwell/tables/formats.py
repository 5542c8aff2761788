"""Reads the columns of a CSV or TSV file, which may be compressed, or of an Excel, Parquet or .npy file."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.tables.delimited import Column, RawTable, find_table, normalize_name
from mixwell.tables.packed import unpacked
from mixwell.tables.workbooks import WORKBOOK_SIGNATURES, sheet_text

# A table has too few letters to tell one single-byte encoding from another, so only the commonest is listed.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "cp1252",
)


def read_file(
    path: Path, encoding: str | None, separator: str | None, header: bool | None, sheet: str | None
) -> RawTable:
    with path.open("rb") as file:
        magic = file.peek(6)[:6]
        if magic == b"\x93NUMPY" or path.suffix.lower() == ".npy":
            return _read_npy(path)
        if magic.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path)
        content = unpacked(file.read())
    if content.startswith(WORKBOOK_SIGNATURES):
        return find_table(sheet_text(content, sheet), "\t", header, [])
    notes: list[str] = []
    return find_table(_decode(content, encoding, notes), separator, header, notes)


def _decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    """Detects the encoding if none is given. Adds to `notes` where the result is only a guess."""
    errors, problem = "strict", ""
    if not encoding:
        import chardet

        # The only accent may be in the last row. Trailing NULs or Ctrl-Z would look like binary data.
        length = len(content.rstrip(b"\0\x1a")) or 1
        found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=length, compat_names=False)
        if not (encoding := found["encoding"]):  # so it is with many control characters, too
            encoding = "utf-8"
            problem = (
                "it does not look like text; save the table as plain CSV or as Parquet, or pass --encoding"
            )
        elif encoding in ("utf-8", "cp1252"):
            errors = "backslashreplace"  # escapes keep different names different
        if encoding == "cp1252" and not content.isascii():
            notes.append(
                "it is not UTF-8, and was read as Windows-1252; if names look wrong, pass --encoding"
            )
    try:
        return content.decode(encoding, errors).lstrip("\ufeff").rstrip("\x1a")
    except (UnicodeError, LookupError) as error:
        problem = problem or f"it cannot be read as {encoding} ({error}); pass another --encoding"
        raise InvalidArgumentError(problem) from None


def _read_npy(path: Path) -> RawTable:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        if array.ndim not in ((1,) if array.dtype.names else (1, 2)):
            raise ValueError(f"its shape is {array.shape}")
    except (ValueError, EOFError, AttributeError) as error:
        raise InvalidArgumentError(
            f"it is no .npy table ({error}); save a (rows, columns) array of numbers"
        ) from None
    if array.dtype.names:
        return RawTable(list(array.dtype.names), [_from_numpy(array[name]) for name in array.dtype.names])
    return RawTable(None, [_from_numpy(column) for column in (array.T if array.ndim == 2 else [array])])


def _read_parquet(path: Path) -> RawTable:
    from pyarrow import ArrowException, parquet

    try:
        table = parquet.ParquetFile(path).read()
    except ArrowException as error:
        raise InvalidArgumentError(f"it is no Parquet file ({error}); export it again") from None
    names = ["index" if x.startswith("__index_level_") else normalize_name(x) for x in table.column_names]
    return RawTable(names, list(map(_from_arrow, table.columns)))


def _from_arrow(column: Any) -> Column:
    from pyarrow import types

    if types.is_dictionary(column.type):  # to_numpy would give its nulls some category's value
        column = column.cast(column.type.value_type)
    if types.is_integer(column.type) and column.null_count:  # floats would merge long ids
        return ["" if value is None else str(value) for value in column.to_pylist()]
    return _from_numpy(column.to_numpy(zero_copy_only=False))


def _from_numpy(column: NDArray[Any]) -> Column:
    if column.dtype.kind in "fiu":
        return column
    if column.dtype.kind in "mM":  # tolist would make numbers of nanoseconds
        return ["" if cell == "NaT" else cell for cell in map(str, column)]
    return ["" if value is None else str(value) for value in column.tolist()]
