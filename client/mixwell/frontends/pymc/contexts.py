"""Context managers within which PyTensor runs."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import pytensor
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from mixwell.modeling.refusals import FROM_ZERO, Place, refusing

_flags_lock = threading.RLock()


@contextlib.contextmanager
def in_python() -> Iterator[None]:
    """PyTensor would spend seconds compiling code that runs once. Its flags are process-wide."""
    flags = pytensor.config.change_flags(cxx="", mode="FAST_COMPILE", traceback__limit=0)
    with _flags_lock, flags, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        # PyTensor looks for BLAS once, and with no compiler it would settle on having none.
        blas = vars(pytensor.config._config_var_dict["blas__ldflags"])
        unsettled = "val" not in blas
        try:
            yield
        finally:
            if unsettled:
                blas.pop("val", None)


@contextlib.contextmanager
def watching_reads() -> Iterator[list[str]]:
    """Lists the named shared variables that this thread reads with `get_value` or `eval`."""
    names: list[str] = []
    thread = threading.get_ident()

    def watched(method: Callable[..., Any]) -> Callable[..., Any]:
        def read(variable: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                names.extend(
                    x.name for x in ancestors([variable]) if isinstance(x, SharedVariable) and x.name
                )
            return method(variable, *args, **kwargs)

        return read

    with _flags_lock:
        get_value, evaluate = SharedVariable.get_value, Variable.eval
        SharedVariable.get_value, Variable.eval = watched(get_value), watched(evaluate)
        try:
            yield names
        finally:
            SharedVariable.get_value, Variable.eval = get_value, evaluate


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
