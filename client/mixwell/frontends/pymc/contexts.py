"""Context managers within which PyTensor runs."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import pytensor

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


def explaining(place: str, remedy: str = "") -> contextlib.AbstractContextManager[None]:
    """The user's code has already run, so a refusal names a variable and not a line."""
    return refusing(lambda _: Place(place), _explain, remedy)


def _explain(error: Exception) -> str:
    problem = str(error).partition("\nApply node")[0][:400]
    if isinstance(error, IndexError):
        return f"{problem}. {FROM_ZERO}"
    if "broadcast" in problem:
        return f"{problem} After pm.set_data, check that predictors and observations have the same length"
    return problem
