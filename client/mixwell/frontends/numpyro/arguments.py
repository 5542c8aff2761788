"""The arguments of a model's function: by name for `with_data`, and as flat inputs for a batch."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from mixwell.modeling.new_data import checked_copies
from mixwell.modeling.symbolic import Inputs

_KEYWORDS = "**"  # among the inputs, lists the arguments that are passed by keyword


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    positional: tuple[str, ...]  # a name for each of `args`
    names: tuple[str, ...]  # all that may be given a value

    @classmethod
    def of(cls, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Arguments":
        while isinstance(fn, Messenger) and fn.fn is not None:
            fn = fn.fn
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        by_place = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
        by_keyword = [x.name for x in parameters if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
        named = by_place[: len(args)]
        positional = (*named, *(f"args[{place}]" for place in range(len(named), len(args))))
        return cls(args, kwargs, positional, tuple(dict.fromkeys([*named, *by_keyword, *kwargs])))

    def updated(self, data: Mapping[str, Any]) -> "Arguments":
        given = checked_copies(data, self.names, "the arguments of the model's function")
        args = tuple(given.pop(name, x) for name, x in zip(self.positional, self.args, strict=True))
        return replace(self, args=args, kwargs=self.kwargs | given)

    def inputs(self) -> Inputs:
        """Arrays and floats are data, also within dicts. What is no number goes in a tuple."""
        inputs: dict[str, Any] = {_KEYWORDS: tuple(self.kwargs)}

        def add(name: str, x: Any) -> None:
            if type(x) is dict:
                inputs[name] = list(x)
                for key, entry in x.items():
                    add(f"{name}[{key!r}]", entry)
            elif isinstance(x, float | np.floating):
                inputs[name] = np.array(x, np.float64)
            elif _is_plain_array(x):
                inputs[name] = _in_64_bits(x)
            else:
                inputs[name] = x if isinstance(x, int | np.integer) else (x,)

        for name, x in (*zip(self.positional, self.args, strict=True), *self.kwargs.items()):
            add(name, x)
        return inputs

    def from_inputs(self, inputs: Inputs) -> tuple[list[Any], dict[str, Any]]:
        """The reverse of `inputs`, for any arguments that come from the same call by `updated`."""

        def value(name: str) -> Any:
            if type(x := inputs[name]) is list:
                return {key: value(f"{name}[{key!r}]") for key in x}
            return widened(x[0]) if type(x) is tuple else x

        return [value(name) for name in self.positional], {name: value(name) for name in inputs[_KEYWORDS]}


def _is_plain_array(x: Any) -> bool:
    """A pandas or masked array is not: its methods, such as `std`, differ from those of JAX's arrays."""
    is_array = isinstance(x, jax.Array) or type(x) is np.ndarray
    return is_array and isinstance(x.dtype, np.dtype) and x.dtype.kind in "fiub"


def _in_64_bits(x: Any) -> Any:
    array = np.asarray(x)
    return array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype), copy=False)


def widened(x: Any) -> Any:
    """Copies of arguments, in 64 bits. `jax.tree.map` would change the order of a dict."""
    if type(x) is dict:
        return {key: widened(entry) for key, entry in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(widened, x))
    if not (isinstance(x, jax.Array) or type(x) is np.ndarray) or not jnp.issubdtype(x.dtype, jnp.number):
        return x
    array = _in_64_bits(x).copy()
    return jnp.asarray(array) if isinstance(x, jax.Array) else array
