"""A model's data as tensors: converting it, following where it goes, and noticing common mistakes."""

# ruff: noqa: SIM905 (lists of names read better as words)

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mixwell.errors import InvalidArgumentError
from mixwell.frontends.torch.memory import address_of, unexpanded
from mixwell.wire.arguments import as_array
from mixwell.wire.data import Data

# These insist on one dtype, where the rest of torch promotes.
_STRICT = """matmul __matmul__ __rmatmul__ mm mv bmm dot inner einsum linear tensordot binary_cross_entropy
    binary_cross_entropy_with_logits""".split()
_INDEXING = {"index", "index_select", "index_put", "index_put_", "take"}


def data_arrays(data: Mapping[str, Any] | None, *functions: Callable[..., Any] | None) -> dict[str, Any]:
    """Leaves out what is not numbers, such as a frame's text columns, unless a function names it."""
    arrays = {}
    for name, value in data.items() if data is not None else ():
        try:
            arrays[name] = _array(name, value)
        except InvalidArgumentError:
            if any(name in inspect.signature(function).parameters for function in functions if function):
                raise
    return arrays


def data_tensors(data: Mapping[str, Any] | None, *functions: Callable[..., Any] | None) -> dict[str, Any]:
    """Copies of `data_arrays`."""
    return {
        name: torch.from_numpy(np.array(x, order="C")) if isinstance(x, np.ndarray) else x
        for name, x in data_arrays(data, *functions).items()
    }


def _array(name: str, value: Any) -> Any:
    """Python's integers, flags and strings pass through, to serve as sizes and settings."""
    if value is None or isinstance(value, int | str):
        return value
    array = value.download() if isinstance(value, Data) else as_array(f"data[{name!r}]", value)
    return np.asarray(array, {"f": np.float64, "b": np.bool_}.get(array.dtype.kind, np.int64))


class Promotion(TorchFunctionMode):
    """Lets integer outcomes, and float32 or integer matrices, meet float64 parameters."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        strict = getattr(func, "__name__", "") in _STRICT
        if strict and any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves(args)):
            args = tree_map_only(torch.Tensor, _promoted, args)
        return func(*args, **(kwargs or {}))


def _promoted(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype == torch.float64 or tensor.is_complex():
        return tensor
    return unexpanded(tensor).double().expand(tensor.shape)


class DataFlow:
    """Knows which tensors were computed from which named data."""

    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.indices: set[str] = set()  # the names of the data from which indices were made
        self._origins: dict[int, tuple[str, torch.Tensor]] = {}  # the tensor keeps its address in use

    def add(self, name: str, tensor: torch.Tensor) -> None:
        if address := address_of(tensor):
            self._origins.setdefault(address, (name, tensor))

    def origin(self, tensor: Any) -> str | None:
        known = self._origins.get(address_of(tensor)) if isinstance(tensor, torch.Tensor) else None
        return known[0] if known else None

    def follow(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if name := next(filter(None, map(self.origin, operands)), None):
            for result in results:
                if isinstance(result, torch.Tensor):
                    self.add(name, result)

    def note_indices(self, op: str, operands: Sequence[Any]) -> None:
        for tensor in operands if op in _INDEXING else ():
            if (name := self.origin(tensor)) and tensor.dtype in (torch.int32, torch.int64):
                self.indices.add(name)

    def inspect(self, place: str, op: str, constants: Sequence[Any], result: Any) -> None:
        """Two things that torch allows, and that seldom mean what was intended."""
        for tensor in constants:
            if (name := self.origin(tensor)) is None or not tensor.numel():
                continue
            if op in _INDEXING and tensor.dtype in (torch.int32, torch.int64) and tensor.min() < 0:
                self.warnings.append(
                    f"{place}: an index made from {name!r} is {int(tensor.min())}, which counts from the "
                    "end. If it marks a missing category, drop those rows."
                )
            size = unexpanded(tensor).numel()
            if size > 2 and op not in _INDEXING and getattr(result, "shape", None) == (size, size):
                self.warnings.append(
                    f"{place}: the {size} values of {name!r} are broadcast to {size} x {size}, as happens "
                    f"when shape ({size}, 1) meets ({size},). Unless you want all pairs, flatten the column."
                )
