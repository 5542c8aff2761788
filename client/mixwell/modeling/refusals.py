"""How a front end refuses a model: a ModelError with the place in the user's code, a cause and a remedy."""

import contextlib
import linecache
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mixwell.errors import MixwellError, ModelError

Frames = Iterable[tuple[str, int]]  # file paths and line numbers, innermost first
FROM_ZERO = "Indices start at 0: subtract 1 from labels that start at 1"
_MIXWELL = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Unsupported(Exception):
    """Raised by a rule, with a cause and a remedy. The front end knows the place, and adds it."""


class Place(NamedTuple):
    name: str = ""  # such as "model.py:12" or "the variable 'y'"; empty if it is not known
    text: str = ""  # the line of code

    def error(self, problem: str) -> ModelError:
        return ModelError(f"{self.name or 'the model'}: {problem}" + f"\n    {self.text}".rstrip())


def user_line(frames: Frames, libraries: tuple[str, ...]) -> Place:
    """The innermost line that is not Mixwell's, and whose path starts with none of `libraries`."""
    for path, number in frames:
        if not path.startswith((_MIXWELL, *libraries)):
            return Place(f"{os.path.basename(path)}:{number}", linecache.getline(path, number).strip())
    return Place()


def frames_of(error: Exception) -> Frames:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)][::-1]


@contextlib.contextmanager
def refusing(
    locate: Callable[[Frames], Place], explain: Callable[[Exception], str]
) -> Iterator[None]:
    """Turns whatever is raised into a refusal.

    `explain` words an error of the library or of the user's code.
    """
    try:
        yield
    except MixwellError:
        raise
    except Unsupported as error:
        raise locate(frames_of(error)).error(str(error)) from None
    except Exception as error:
        raise locate(frames_of(error)).error(f"{type(error).__name__}: {explain(error)}") from error
