"""What `with_data` does for every kind of target: it checks names, and copies values."""

import argparse
import copy
import dataclasses
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from mixwell.errors import InvalidArgumentError
from mixwell.optional_types import is_of


def checked_copies(data: Mapping[str, Any], names: Collection[str], kind: str) -> dict[str, Any]:
    """`kind` says what the names are. Values are not checked, so that in a batch a bad set fails alone."""
    for name in data:
        if name not in names:
            remedy = f"use one of {list(names)}" if names else "this target has none, so make a new target"
            raise InvalidArgumentError(f"with_data was given {name!r}, which is not among {kind}; {remedy}")
    return {name: _copied(value) for name, value in data.items()}


def _copied(value: Any) -> Any:
    """The user may fill one buffer with each data set in turn."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is dict:
        return {key: _copied(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(map(_copied, value))
    if isinstance(value, SimpleNamespace | argparse.Namespace):
        return _with_copied_fields(value, vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _with_copied_fields(value, [field.name for field in dataclasses.fields(value)])
    if is_of(value, "torch", "Tensor"):
        return value.detach().clone()
    if is_of(value, "pandas", "DataFrame", "Series"):
        return value.copy()
    if isinstance(value, Mapping) or hasattr(value, "tocoo") or hasattr(value, "__array__"):
        immutable = isinstance(value, np.generic) or type(value).__module__.startswith("jax")
        return value if immutable else copy.deepcopy(value)
    return value


def _with_copied_fields(record: Any, names: Collection[str]) -> Any:
    other = copy.copy(record)
    for name in names:
        if hasattr(record, name):
            object.__setattr__(other, name, _copied(getattr(record, name)))  # it may be frozen
    return other
