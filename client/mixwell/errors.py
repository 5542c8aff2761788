"""Errors and warnings. Each message names the argument, the cause and the remedy."""

import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType


class MixwellError(Exception):
    """Base of every refusal. `code` is the name of the matching gRPC status."""

    code = "UNKNOWN"


class InvalidArgumentError(MixwellError, ValueError):
    """An argument has the wrong shape, type or value."""

    code = "INVALID_ARGUMENT"


class ModelError(InvalidArgumentError):
    """A model's function cannot be turned into a graph. The message has the line and a remedy."""


class UnknownArgumentError(InvalidArgumentError, TypeError):
    """A call was given a keyword that it does not take."""


class NotFoundError(MixwellError, LookupError):
    """No resource or variable has that name."""

    code = "NOT_FOUND"


class LimitError(MixwellError):
    """A size is past a stated limit, or the work does not fit in memory."""

    code = "RESOURCE_EXHAUSTED"


class PreconditionError(MixwellError):
    """The call cannot work as things stand: a package or a compiler is missing, say."""

    code = "FAILED_PRECONDITION"


class UnavailableError(MixwellError, ConnectionError):
    """The server cannot be reached, or the connection is closed."""

    code = "UNAVAILABLE"


class UnauthenticatedError(MixwellError):
    """The server needs a token, and got none that it accepts."""

    code = "UNAUTHENTICATED"


class CancelledError(MixwellError):
    """The call was stopped before it finished."""

    code = "CANCELLED"


class DataLossError(MixwellError):
    """A file that holds a resource on the server is damaged."""

    code = "DATA_LOSS"


class MixwellWarning(UserWarning):
    """A result needs a second look."""


def error_for(code: str, message: str) -> MixwellError:
    """The exception for a gRPC status name."""
    error = next((kind for kind in MixwellError.__subclasses__() if kind.code == code), MixwellError)(message)
    error.code = code
    return error


def emit(messages: Iterable[str]) -> list[str]:
    """Warn with each message at the user's own line, and return them."""
    if not (listed := list(messages)):
        return listed
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    for message in listed:
        warnings.warn(message, MixwellWarning, stacklevel=level)
    return listed
