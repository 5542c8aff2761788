"""Turns what users pass into values that fit the wire, or says why it cannot."""

import numbers
import secrets
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError, LimitError
from mixwell.optional_types import from_torch, is_of

UINT32 = 2**32 - 1
_FLOATS = np.dtype("<f4"), np.dtype("<f8")
Seed: TypeAlias = "int | np.random.Generator | np.random.RandomState | np.random.SeedSequence | None"


def as_array(name: str, value: Any) -> NDArray[Any]:
    """A NumPy array, torch tensor, data frame or list as an array with a dtype that the wire has."""
    if type(value) is np.ndarray and value.dtype in _FLOATS:  # a batch has thousands
        return value
    try:
        if is_of(value, "torch", "Tensor"):
            value = from_torch(value)
        elif np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(np.float64), np.nan)
        array = np.asarray(value)
        if array.dtype == object and array.ndim and not any(isinstance(x, str | bytes) for x in array.flat):
            # Frames of mixed or nullable numeric columns arrive as objects.
            frame = hasattr(value, "isna")
            array = value.to_numpy(np.float64, na_value=np.nan) if frame else array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InvalidArgumentError(f"{name} is not a rectangular array of numbers: {error}") from None
    kind, size = array.dtype.kind, array.dtype.itemsize
    if kind not in "fiub":
        found = type(value).__name__ if kind == "O" and not array.ndim else f"values of dtype {array.dtype}"
        raise InvalidArgumentError(
            f"{name} must be an array of real numbers, not {found}; convert or drop them"
        )
    if kind == "f":
        return array.astype("<f4" if size <= 4 else "<f8", copy=False)
    if kind == "b" or array.dtype in (np.uint8, np.int32):
        return array
    return array.astype("<f8" if kind == "u" and array.max(initial=0) >= 2**63 else "<i8", copy=False)


def as_count(name: str, value: Any, low: int = 1, high: int = 2**63 - 1) -> int:
    """A whole number. 1e6 counts as one."""
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < low:
        raise InvalidArgumentError(f"{name} is {value!r}; it must be a whole number, at least {low}")
    if value > high:
        raise LimitError(f"{name} is {value:,}, past the limit of {high:,}; use at most that")
    return int(value)


def as_number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool | str | bytes):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"{name} is {value!r}; it must be a number")


def as_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{name} is {value!r}; it must be a string")
    return value


def as_names(variables: Any, argument: str = "variables") -> list[str]:
    """From one name, several, or None."""
    several = isinstance(variables, list | tuple | set)
    listed = variables if several else [] if variables is None else [variables]
    return [as_text(f"each of {argument}", name) for name in listed]


def optional(convert: Any, name: str, value: Any, *bounds: int) -> Any:
    """One of these conversions, for an argument that may be None."""
    return None if value is None else convert(name, value, *bounds)


def as_seed(seed: Any) -> int:
    """The seed given, one drawn from a NumPy generator or seed sequence, or a fresh one."""
    if isinstance(seed, np.random.RandomState):
        return int(seed.randint(2**63, dtype=np.uint64))
    if isinstance(seed, np.random.Generator | np.random.BitGenerator | np.random.SeedSequence):
        return int(np.random.default_rng(seed).integers(2**63))
    return secrets.randbits(63) if seed is None else as_count("seed", seed, 0, 2**64 - 1)
