"""The bytes that a resource counts for in its owner's quotas."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch

from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.density.target import Target

_NODE_BYTES = 1000  # of a graph: as it was sent, and as it was checked
_PLAIN = {str, int, float, bool, type(None)}


class Footprint(NamedTuple):
    """What it takes while it is in use, wherever it is now. Each field has the name of its quota."""

    device: int = 0
    memory: int = 0  # on the host
    disk: int = 0

    @classmethod
    def on_device(cls, size: int) -> "Footprint":
        return cls(device=size, disk=size)

    @classmethod
    def on_host(cls, size: int) -> "Footprint":
        return cls(memory=size, disk=size)

    def plus(self, other: "Footprint", times: int = 1) -> "Footprint":
        return Footprint(
            self.device + times * other.device,
            self.memory + times * other.memory,
            self.disk + times * other.disk,
        )


def tensor_bytes(value: Any) -> int:
    """Of the tensors and arrays in a value, through its dataclasses, dicts, lists and tuples."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return 0
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.nbytes
    if isinstance(value, TargetSpec):
        return tensor_bytes(value.tensors) + _NODE_BYTES * len(value.fields.get("nodes", ()))
    if isinstance(value, dict):
        return sum(map(tensor_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(tensor_bytes, value))
    if dataclasses.is_dataclass(value):
        return sum(map(tensor_bytes, [getattr(value, name) for name in _field_names(kind)]))
    return 0


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def target_footprint(spec: TargetSpec, target: Target, compiled: bool) -> Footprint:
    """A compiled target has its data on the device too, as they are once they have been folded."""
    sent, folded = tensor_bytes(spec), target.model.host.folded_bytes
    return Footprint(device=compiled * max(sent, folded), memory=max(sent, folded), disk=sent)
