"""Finds the table in a text file: its separator, header and rows."""

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.tables.numerals import is_number, is_text

_SEPARATORS = "\t;|, "  # commas and spaces also occur inside numbers, so they come last
_SAMPLE_ROWS = 300
_SUMMARY = re.compile(
    r"(grand |sub)?(totals?|totale|sum|summe|gesamt|mean|average)\b.{0,20}|合计|合計", re.IGNORECASE
)
_CENSORED = re.compile(r"\s*[<>\u2264\u2265]=?\s*-?[\d.,]+\s*")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?")

Column = Sequence[str] | NDArray[Any]  # an array only if the file says that it holds numbers


class Line(NamedTuple):
    number: int
    cells: list[str]


class RawTable(NamedTuple):
    """A file's columns, in any format. Only a text file has the last three fields."""

    names: list[str] | None  # None if there is no header
    columns: Sequence[Column]
    line_numbers: Sequence[int] = ()
    separator: str = ""
    notes: Sequence[str] = ()


def normalize_name(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def find_table(text: str, separator: str | None, header: bool | None, notes: list[str]) -> RawTable:
    """Adds to `notes` what it skipped or assumed."""
    if declared := re.match(r'"?sep=(.)"?(?=[\r\n])', text):
        separator, text = separator or declared[1], text[declared.end() :]
    guessed = separator is None
    separator = separator or _find_separator(text)
    lines = list(_split_lines(text, separator))
    sample = [line for line in lines[:_SAMPLE_ROWS] if any(map(is_number, line.cells))]
    if not sample:
        raise InvalidArgumentError(
            "it has no rows of numbers; check the export, and that --separator and --encoding suit it"
            if lines
            else "it is empty; export it again"
        )
    width = Counter(len(line.cells) for line in reversed(sample)).most_common(1)[0][0]
    sample = [line for line in sample if len(line.cells) == width]
    numeric = [j for j in range(width) if mostly_numbers([line.cells[j] for line in sample])]

    if '"' in text:
        _check_quotes(lines, separator, width, numeric)
    first, names = _find_header(lines, width, numeric, header)
    one_name = width == 2 and first > 0 and len(lines[first - 1].cells) == 1
    pairs = all(re.fullmatch(r"-?\d+,\d+(,\d+)?", ",".join(line.cells)) for line in sample)
    if guessed and separator in ", " and one_name and pairs:
        raise InvalidArgumentError(
            f"line {sample[0].number} could be one number or two; pass --separator {separator!r} for two, "
            "or --separator ';' for one"
        )
    skipped = [line.number for line in lines[:first] if line is not names]
    repeated = names.cells if names and header is None and any(map(is_text, names.cells)) else None
    body = [line for line in lines[first:] if line.cells != repeated]
    labels = Counter(map(_first_cell, body)) if body and _is_footer(body[-1], width, {}) else Counter()
    while body and _is_footer(body[-1], width, labels):
        skipped.append(body.pop().number)
    for line in body:
        if len(line.cells) < width or any(map(str.strip, line.cells[width:])):
            raise InvalidArgumentError(
                f"line {line.number} has {len(line.cells)} cells, and the table has {width}; mend or remove "
                f"that line, and quote text that holds {separator!r}"
            )
    if not body:
        raise InvalidArgumentError("it has no rows of numbers; check the export")
    if skipped:
        notes.append(f"skipped as titles, units or totals: {format_positions('line', sorted(skipped))}")
    if names is None:
        notes.append("found no header, so every row is data; pass --header if the first row holds names")
    columns = list(zip(*(line.cells[:width] for line in body), strict=True))
    numbers = [line.number for line in body]
    return RawTable(_names(names, columns) if names else None, columns, numbers, separator, notes)


def mostly_numbers(cells: list[str]) -> bool:
    return sum(map(is_number, cells)) > sum(map(is_text, cells))


def format_positions(noun: str, positions: list[int], limit: int = 12) -> str:
    """As in "lines 4, 7"."""
    rest = f" and {len(positions) - limit:,} more" if len(positions) > limit else ""
    return f"{noun}{'s' * (len(positions) > 1)} {', '.join(map(str, positions[:limit]))}{rest}"


def _split_lines(text: str, separator: str) -> Iterator[Line]:
    """The lines that hold anything, numbered as an editor would."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Line(number, cells)
            number = reader.line_num + 1
    except csv.Error as error:
        raise InvalidArgumentError(
            f"line {number} cannot be read ({error}); look for an unclosed quote"
        ) from None


def _check_quotes(lines: list[Line], separator: str, width: int, numeric: list[int]) -> None:
    """A stray quote turns the rows that follow it into one cell of text."""
    for line, following in itertools.zip_longest(lines, lines[1:]):
        if following and following.number == line.number + 1:
            continue
        for cell in line.cells:
            rows = [part.split(separator) for part in re.split(r"\r\n?|\n", cell)]
            whole = (row for row in rows if len(row) == width)
            if len(rows) > 1 and any(mostly_numbers([row[j] for j in numeric]) for row in whole):
                raise InvalidArgumentError(
                    f"line {line.number} opens a quote that takes in the rows after it; close or remove "
                    "the quote, or take the line breaks out of that cell"
                )


def _has_spaced_decimals(line: str) -> bool:
    """As in "1,5 2,25", which commas would also cut into cells."""
    words = line.split()
    with_commas = [word for word in words if "," in word]
    decimals = bool(with_commas) and all(map(_DECIMAL_COMMA.fullmatch, with_commas))
    return decimals and sum(map(is_number, words)) > 1


def _find_separator(text: str) -> str:
    """The first separator that gives most rows of numbers the same count of cells."""
    start = text[: 1 << 16]
    rows = [row for row in start.splitlines()[:_SAMPLE_ROWS] if any(map(str.isdigit, row))]
    spaced = 2 * sum(map(_has_spaced_decimals, rows)) > len(rows)
    for separator in _SEPARATORS.replace(",", "") if spaced else _SEPARATORS:
        lines = list(itertools.islice(_split_lines(start, separator), _SAMPLE_ROWS))
        lines = [line for line in lines if any(map(str.isdigit, "".join(line.cells)))]
        widths = Counter(len(cells) for _, cells in lines if len(cells) > 1 and any(map(is_number, cells)))
        if 2 * max(widths.values(), default=0) > len(lines):
            return separator
    return "\t"


def _find_header(
    lines: list[Line], width: int, numeric: list[int], header: bool | None
) -> tuple[int, Line | None]:
    """The index of the first line of data, and the line of names."""

    def is_heading(line: Line) -> bool:
        cells = [""] * (width - len(line.cells)) + line.cells
        words, numbers = (sum(test(cells[j]) for j in numeric) for test in (is_text, is_number))
        return len(line.cells) >= width - 1 and words > 0 and words >= numbers

    def is_data(index: int) -> bool:
        cells = lines[index].cells
        if len(cells) != width or is_heading(lines[index]) or not any(is_number(cells[j]) for j in numeric):
            return False
        # "Rows,60,,," above a header is a note that a spreadsheet padded.
        return all(cells) or not any(map(is_heading, lines[index + 1 : index + 6]))

    first = next(filter(is_data, range(len(lines))), len(lines))
    headings = [index for index in range(first) if is_heading(lines[index])]
    if not headings:
        if first == len(lines):
            return first, None
        # pandas names columns 0, 1, 2 when they have no names.
        cells = [cell.strip() for cell in lines[first].cells if cell.strip()]
        numbered = len(cells) > 1 and cells == list(map(str, range(len(cells))))
        return (first + 1, lines[first]) if header or (header is None and numbered) else (first, None)
    block = headings[-1:]
    while block[0] - 1 in headings and lines[block[0] - 1].number == lines[block[0]].number - 1:
        block.insert(0, block[0] - 1)
    # Group names above the header, and units below it, repeat themselves or leave gaps.
    names = max((lines[index] for index in block), key=lambda line: len({*map(str.strip, line.cells)} - {""}))
    # Below the names, a line that holds a value is a row with a bad cell, not a line of units.
    while (last := lines[block[-1]]) is not names and any(
        is_number(cell) or _CENSORED.fullmatch(cell) for j, cell in enumerate(last.cells) if j in numeric
    ):
        block.pop()
    return block[-1] + 1, None if header is False else names


def _first_cell(line: Line) -> str:
    return next(filter(None, map(str.strip, line.cells)))


def _is_footer(line: Line, width: int, labels: Mapping[str, int]) -> bool:
    """A label that other rows have too, such as "average", may be a group's name."""
    filled = [cell.strip() for cell in line.cells if cell.strip()]
    remark = width > 1 and len(filled) == 1 and is_text(filled[0]) and len(line.cells) == 1
    summary = bool(_SUMMARY.fullmatch(filled[0])) and labels.get(filled[0], 0) < 2
    return remark or filled[0].startswith("```") or summary


def _names(header: Line, columns: list[tuple[str, ...]]) -> list[str]:
    names = [normalize_name(cell) for cell in header.cells[: len(columns)]]
    if len(names) == len(columns):
        return names
    # R writes no name above its row names; other programs end rows, but not the header, with a separator.
    return ["", *names] if any(map(str.strip, columns[-1])) else [*names, ""]
