"""A program's text with its includes, and errors that point into it."""

import bisect
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mixwell.errors import InvalidArgumentError, LimitError, ModelError
from mixwell.frontends.stan.limits import MAX_INCLUDES, MAX_SOURCE_BYTES

_PIECES = re.compile(
    r'"[^"\n]*"|(?P<comment>//[^\n]*|/\*.*?(?:\*/|(?P<unclosed>\Z)))'
    r'|#include[ \t]*(?P<path>"[^"\n]*"|<[^>\n]*>|\'[^\'\n]*\'|[^\s;}]*)',
    re.DOTALL,
)
_SHOWN_COLUMNS = 120


class ProgramLimitError(LimitError, ModelError):
    """A Stan program is past one of the stated limits."""


@dataclass(frozen=True)
class _File:
    name: str
    text: str


class _Stretch(NamedTuple):
    start: int  # in the joined text
    file: _File
    offset: int  # in the file


class Source:
    """`text` has the includes in place and the comments blanked out. A position is an offset into it."""

    def __init__(self, program: str | os.PathLike[str], include_paths: Sequence[Path] = ()) -> None:
        self.text, self._includes = "", 0
        self._stretches: list[_Stretch] = []
        self._lines: dict[int, str] = {}
        self._folders = [folder.resolve() for folder in include_paths]
        if isinstance(program, str) and (not program.strip() or re.search(r"[{;\n]|#include", program)):
            text = re.sub(r"\r\n?", "\n", program.removeprefix("\ufeff"))
            self._append(_File("program", text), ())
        else:
            path = Path(program)
            self._folders.insert(0, path.absolute().parent.resolve())
            self._append(_File(path.name, _read(path)), (path.resolve(),))

    def _append(self, file: _File, open_files: tuple[Path, ...]) -> None:
        if len(self.text) + len(file.text) > MAX_SOURCE_BYTES:
            raise _too_long(file.name)
        self._stretches.append(_Stretch(len(self.text), file, 0))
        pieces, done = [self.text], 0
        for match in _PIECES.finditer(file.text):
            if match["comment"] is None and match["path"] is None:
                continue
            pieces += [file.text[done : match.start()], " " * len(match[0])]
            done = match.end()
            if match["unclosed"] is not None or match["path"] is not None:
                self.text = "".join(pieces)
                at = len(self.text) - len(match[0])
                if match["path"] is None:
                    raise self.error(at, "this comment never ends; close it with */")
                path = self._find(match["path"].strip("\"'<>"), at, open_files)
                self._append(_File(path.name, _read(path)), (*open_files, path))
                self._stretches.append(_Stretch(len(self.text), file, done))
                pieces = [self.text]
        self.text = "".join([*pieces, file.text[done:], " "])

    def _find(self, name: str, at: int, open_files: tuple[Path, ...]) -> Path:
        self._includes += 1
        if self._includes > MAX_INCLUDES:
            raise self.limit(at, f"the program passes the limit of {MAX_INCLUDES} includes; join some files")
        for folder in self._folders if name.isprintable() else ():
            # As in stanc, a name that starts with a slash is within the folder too.
            path = Path(os.path.realpath(folder / name.lstrip("/")))
            if not any(path.is_relative_to(allowed) for allowed in self._folders):
                raise self.error(
                    at, f"{name} is outside the program's folder; name its own folder in include_paths"
                )
            if path in open_files:
                raise self.error(at, f"{name} includes itself; remove this line")
            if os.path.isfile(path):
                return path
        raise self.error(
            at, f"there is no file {name!r} to include; put it beside the program, or pass include_paths"
        )

    def _locate(self, at: int) -> tuple[_File, int, int]:
        """The file, the line's number and the offset in the file."""
        start, file, offset = self._stretches[bisect.bisect(self._stretches, at, key=lambda x: x.start) - 1]
        offset = min(offset + at - start, len(file.text.rstrip()))
        return file, file.text.count("\n", 0, offset) + 1, offset

    def line(self, at: int) -> str:
        """Such as "model.stan:12"."""
        if at not in self._lines:
            file, number, _ = self._locate(at)
            self._lines[at] = f"{file.name}:{number}"
        return self._lines[at]

    def describe(self, at: int, problem: str) -> str:
        file, number, offset = self._locate(at)
        start = file.text.rfind("\n", 0, offset) + 1
        column, first = offset - start, max(start, offset - _SHOWN_COLUMNS // 2)
        first = start if column < _SHOWN_COLUMNS else first
        line = file.text[first : first + 2 * _SHOWN_COLUMNS].partition("\n")[0]
        shown = "".join(x if x.isprintable() else " " for x in line)
        return f"{file.name}:{number}:{column + 1}: {problem}\n    {shown}\n    {' ' * (offset - first)}^"

    def error(self, at: int, problem: str) -> ModelError:
        return ModelError(self.describe(at, problem))

    def limit(self, at: int, problem: str) -> ProgramLimitError:
        return ProgramLimitError(self.describe(at, problem))


def _read(path: Path) -> str:
    """Outside comments and strings a program is ASCII, so a byte of another encoding does no harm."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_SOURCE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InvalidArgumentError(
            f"program is {str(path)[:200]!r}, which cannot be read ({cause}); pass the path of a Stan file, "
            "or its text"
        ) from None


def _too_long(name: str) -> ProgramLimitError:
    return ProgramLimitError(
        f"{name}: the program passes the limit of {MAX_SOURCE_BYTES:,} characters; pass long tables as data"
    )
