"""What the commands that read users' tables share: their flags, and safe ways to show the files' text."""

import re
import sys

from mixwell.errors import InvalidArgumentError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FORMULA_STARTS = tuple("=+-@\t\r\n\uff1d\uff0b\uff0d\uff20")


def check_choices(missing: str, separator: str | None, decimal: str | None) -> None:
    if missing not in ("drop", "marginalize", "error"):
        raise InvalidArgumentError(f"--missing is {missing!r}; use drop, marginalize or error")
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InvalidArgumentError(f"--separator is {separator!r}; give one character, or tab")
    if decimal not in (None, ".", ","):
        raise InvalidArgumentError(f"--decimal is {decimal!r}; give a point or a comma")


def say(text: str) -> None:
    """Files supply some of the text, so it must neither drive the terminal nor fail to encode."""
    encoding = sys.stdout.encoding or "utf-8"
    print(CONTROL_CHARACTERS.sub("?", text).encode(encoding, "backslashreplace").decode(encoding))


def as_cell_text(cell: str) -> str:
    """A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    formula = cell.lstrip(" ").startswith(_FORMULA_STARTS) and not re.fullmatch(r"-\d+(\.\d+)?", cell)
    return "'" + cell if formula else cell
