"""Turns a sheet of an Excel workbook into tab-separated text, in which each row keeps its number."""

import csv
import datetime
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mixwell.errors import InvalidArgumentError
from mixwell.tables.delimited import normalize_name
from mixwell.tables.numerals import is_number
from mixwell.tables.packed import ZIP_SIGNATURE

MAX_WORKBOOK_CELLS = 20_000_000
WORKBOOK_SIGNATURES = ZIP_SIGNATURE, b"\xd0\xcf\x11\xe0"

Sheets = Iterator[
    tuple[str, bool, Iterable[Sequence[Any]]]
]  # each one's name, whether it is hidden, and rows


def sheet_text(content: bytes, sheet: str | None) -> str:
    """Of the named sheet, or of the only visible one that has numbers."""
    names, found = [], {}
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            for name, hidden, rows in (_xlsx if content.startswith(ZIP_SIGNATURE) else _xls)(content):
                names.append(name)
                if _loose(name) == _loose(sheet) if sheet else not hidden:
                    found[name] = _cells(rows)
    except InvalidArgumentError:
        raise
    except Exception as error:  # the libraries let many kinds through
        raise InvalidArgumentError(
            f"it is no readable Excel workbook ({error}); save it as .xlsx with no password, or as CSV"
        ) from None
    if sheet and not found:
        raise InvalidArgumentError(f"--sheet names {sheet!r}, which is not a sheet; choose from {names}")
    tables = {name: rows for name, rows in found.items() if sum(any(map(is_number, x)) for x in rows) > 1}
    if len(tables) > 1:
        raise InvalidArgumentError(f"the sheets {list(tables)} all hold numbers; choose one with --sheet")
    rows = next(iter((tables or found).values()), [])
    width, text = max(map(len, rows), default=0), io.StringIO()
    _check_cells(width * len(rows))
    csv.writer(text, delimiter="\t").writerows([*row, *[""] * (width - len(row))] for row in rows)
    return text.getvalue()


def _loose(name: str) -> str:
    return normalize_name(name).casefold()


def _xlsx(content: bytes) -> Sheets:
    import openpyxl

    for sheet in openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
        sheet.reset_dimensions()  # some programs write wrong ones
        yield sheet.title, sheet.sheet_state != "visible", sheet.iter_rows(values_only=True)


def _xls(content: bytes) -> Sheets:
    import xlrd

    book = xlrd.open_workbook(file_contents=content, logfile=io.StringIO(), ragged_rows=True)

    def value(cell: Any) -> Any:
        if cell.ctype == xlrd.XL_CELL_DATE:
            return xlrd.xldate_as_datetime(cell.value, book.datemode)
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        return bool(cell.value) if cell.ctype == xlrd.XL_CELL_BOOLEAN else cell.value

    for sheet in book.sheets():
        yield sheet.name, bool(sheet.visibility), (list(map(value, row)) for row in sheet.get_rows())


def _cells(rows: Iterable[Sequence[Any]]) -> list[list[str]]:
    table, count = [], 0
    for row in rows:
        _check_cells(count := count + max(len(row), 1))
        cells = list(map(_text, row))
        while cells and not cells[-1]:
            cells.pop()
        table.append(cells)
    while table and not table[-1]:
        table.pop()
    return table


def _text(value: Any) -> str:
    if isinstance(value, float):
        text = str(int(value)) if value.is_integer() and abs(value) < 1e15 else repr(value)
        return text + "0" * bool(re.search(r"\.\d{3}$", text))  # so that its point is no thousands mark
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else " ".join(str(value).splitlines())


def _check_cells(count: int) -> None:
    if count > MAX_WORKBOOK_CELLS:
        raise InvalidArgumentError(
            f"a sheet spans over {MAX_WORKBOOK_CELLS:,} cells, the limit; delete stray cells, or use CSV"
        )
