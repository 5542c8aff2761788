"""A program's data: from a dict or Stan's JSON, to arrays of the declared sizes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.frontends.stan.parser import LARGEST_INT
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.wire.arguments import as_array

_NOT_FINITE = {sign + word for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}


def read_data(data: Any) -> Mapping[str, Any]:
    if not isinstance(data, str | os.PathLike):
        if not hasattr(data, "items"):
            raise InvalidArgumentError(
                f"data is a {type(data).__name__}; pass a dict, or the path of a JSON file"
            )
        return dict(data.items())
    name = str(data)[:200]
    try:
        values = json.loads(Path(data).read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InvalidArgumentError(
            f"data is {name!r}, which cannot be read ({error.strerror}); name a JSON file"
        ) from None
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(
            f"{name} is not JSON ({error}); write it with write_stan_json, of cmdstanr or CmdStanPy"
        ) from None
    if not isinstance(values, dict):
        raise InvalidArgumentError(f'{name} is not a JSON object; give each value a name, as in {{"N": 3}}')
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"it has {name[:80]!r} twice")
        values[name] = value
    return values


def declared_array(data: Mapping[str, Any], name: str, shape: Shape, is_int: bool) -> NDArray[Any]:
    """`name` is like "x.1" for a part of a tuple."""
    whole, *parts = name.split(".")
    if whole not in data and 0 in shape:
        return np.zeros(shape, np.int64 if is_int else np.float64)
    try:
        value = data[whole]
        for part in parts:
            value = value[part] if isinstance(value, Mapping) else value[int(part) - 1]
    except (LookupError, TypeError):
        raise Unsupported(f"the data have no {name}; add it") from None
    try:
        array = as_array(name, _with_numbers(value, name, []))
    except InvalidArgumentError as error:
        raise Unsupported(str(error)) from None
    if array.shape != shape and (array.size or 0 not in shape):
        found, wanted = (
            f"the sizes {list(x)}" if x else "no sizes, as one number" for x in (array.shape, shape)
        )
        remedy = "write it as a list of one" if shape == (1,) and not array.shape else "correct one"
        raise Unsupported(f"{name} is declared with {wanted}, but the data have it with {found}; {remedy}")
    if is_int and (wrong := ~((array == np.trunc(array * 1.0)) & (np.abs(array * 1.0) <= LARGEST_INT))).any():
        index = np.argwhere(wrong)[0]
        raise Unsupported(
            f"{name} must hold integers of 32 bits, but "
            f"{name}{(index + 1).tolist() or ''} is {array[tuple(index)]}"
        )
    return array.astype(np.int64 if is_int else np.float64).reshape(shape)


def _with_numbers(value: Any, name: str, index: list[int]) -> Any:
    """Stan's JSON spells the numbers that JSON lacks as strings."""
    if isinstance(value, str) and value.lower() in _NOT_FINITE:
        return float(value)
    if value is None or isinstance(value, str):
        found = "null" if value is None else f"the text {value[:40]!r}"
        raise Unsupported(f"{name}{index or ''} is {found}; give a number, or leave missing values out")
    if not isinstance(value, list) or all(type(x) in (int, float) for x in value):
        return value
    return [_with_numbers(x, name, [*index, at]) for at, x in enumerate(value, 1)]
