"""Context managers within which PyTensor runs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mixwell.modeling.patches import overridden, wrapped
from mixwell.modeling.refusals import FROM_ZERO, Place, refusing

# PyTensor looks for BLAS once, when that setting is first read. With no compiler, it would find none.
_SETTINGS = {"cxx": "", "mode": "FAST_COMPILE", "traceback__limit": 0, "blas__ldflags": ""}


@contextlib.contextmanager
def in_python() -> Iterator[None]:
    """PyTensor would spend seconds compiling code that runs once. `change_flags` is for all threads."""
    with overridden(pytensor.config, _SETTINGS), np.errstate(all="ignore"):
        yield


@contextlib.contextmanager
def watching_reads() -> Iterator[list[str]]:
    """Lists the named shared variables that this thread reads with `get_value` or `eval`."""
    names: list[str] = []

    def read(method: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
        names.extend(x.name for x in ancestors([variable]) if isinstance(x, SharedVariable) and x.name)
        return method(variable, *args, **kwargs)

    with wrapped(SharedVariable, "get_value", read), wrapped(Variable, "eval", read):
        yield names


def explaining(place: str) -> contextlib.AbstractContextManager[None]:
    """The user's code has already run, so a refusal names a variable and not a line."""
    return refusing(lambda _: Place(place), _explain)


def _explain(error: Exception) -> str:
    problem = str(error).partition("\nApply node")[0][:400]
    if isinstance(error, IndexError):
        return f"{problem}. {FROM_ZERO}"
    if "broadcast" in problem:
        return f"{problem} After pm.set_data, check that predictors and observations have the same length"
    return problem
