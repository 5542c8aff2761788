"""Numbers as people write them: either decimal mark, thousands marks, and words for a missing value."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MISSING = frozenset((
    "", "na", "n/a", "n.a.", "nan", "null", "none", "nil", "<na>", "missing", "?", "-", "--", ".",
    "\u2013", "\u2014", "\\n", "#n/a", "#nv", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!",
))  # fmt: skip
_INFINITE = re.compile(r"[+-]?(inf|infinity|\u221e)")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_UNIT_START = re.compile(r"(?<=\d)\s?(?:[^\W\d_]|°)")
_MAX_LENGTH_WITH_UNIT = 64
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "\u2019": "'", "\u200b": None, "\ufeff": None} | dict.fromkeys("%$€£¥\0")
)
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?\d)([1-9]\d{{0,2}}([{other} ']\d{{3}})+|\d*)(\{mark}\d*)?(e[+-]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
_TO_PLAIN = {mark: str.maketrans({mark: "."} | dict.fromkeys(other + " '")) for mark, other in (".,", ",.")}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def read_number(cell: str, mark: str) -> float | None:
    """The cell's value with this decimal mark: NaN if it is missing, None if it is not a number."""
    if is_missing(cell):
        return math.nan
    text = unicodedata.normalize("NFKC", cell).translate(_SYMBOLS).strip().lower()
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + (negative[1] or negative[2])
    if _INFINITE.fullmatch(text):
        return -math.inf if text.startswith("-") else math.inf
    return float(text.translate(_TO_PLAIN[mark])) if _NUMBER_PATTERNS[mark].fullmatch(text) else None


def is_number(cell: str) -> bool:
    return not is_missing(cell) and any(read_number(cell, mark) is not None for mark in ".,")


def is_text(cell: str) -> bool:
    return not is_missing(cell) and not is_number(cell)


def without_unit(cells: Sequence[str]) -> list[str] | None:
    """The cells without their unit, as in `18.7 mm`. None unless every value has the same unit."""
    numbers, units = [], set()
    for cell in cells:
        if is_missing(cell):
            numbers.append(cell)
            continue
        if len(cell) > _MAX_LENGTH_WITH_UNIT or is_number(cell) or not (parts := _split_unit(cell)):
            return None
        numbers.append(parts[0])
        units.add(parts[1])
    return numbers if len(units) == 1 else None


def _split_unit(cell: str) -> tuple[str, str] | None:
    """The longest number and its unit, which may hold digits too, as `m/s2` does."""
    cell = cell.strip()
    starts = [found.start() for found in _UNIT_START.finditer(cell)]
    return next(((cell[:at], cell[at:].strip()) for at in reversed(starts) if is_number(cell[:at])), None)


def find_decimal_mark(cells: Sequence[str]) -> str | None:
    """The decimal mark, from the first cell that can be read in only one way."""
    for cell in cells:
        if "." in cell or "," in cell:
            marks = [mark for mark in ".," if read_number(cell, mark) is not None]
            if len(marks) == 1:
                return marks[0]
    return None


def read_numbers(cells: Sequence[str], mark: str) -> NDArray[np.float64] | int:
    """The values of a column, or the index of its first cell that is not a number."""
    joined = "".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        try:
            return np.array([float(cell.replace(mark, ".")) for cell in cells])
        except ValueError:
            pass
    known = {cell: read_number(cell, mark) for cell in set(cells)}
    values = [known[cell] for cell in cells]
    return values.index(None) if None in values else np.array(values)
