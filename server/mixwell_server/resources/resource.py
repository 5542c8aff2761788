"""What every kind of server-side state has: an id, an owner and a saved form."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

FORMAT_VERSION = 1
CHANGING = "state"  # the one part of a resource that is written again at each change
TARGET = "target"  # a field of this name, and tensors named "target/...", never change


@dataclass(frozen=True)
class Snapshot:
    """A resource's whole state: JSON values, and tensors on the CPU that later calls do not change."""

    fields: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    format_version: int = FORMAT_VERSION


Pieces = dict[str, Callable[[], Snapshot]]


def joined(parts: Iterable[Snapshot]) -> Snapshot:
    fields, tensors, version = {}, {}, FORMAT_VERSION
    for part in parts:
        fields.update(part.fields)
        tensors.update(part.tensors)
        version = min(version, part.format_version)
    return Snapshot(fields, tensors, version)


def split_target(snapshot: Snapshot) -> Pieces:
    if TARGET not in snapshot.fields:
        return {CHANGING: lambda: snapshot}
    fields = dict(snapshot.fields)
    fixed = {name: tensor for name, tensor in snapshot.tensors.items() if name.startswith(f"{TARGET}/")}
    target = Snapshot({TARGET: fields.pop(TARGET)}, fixed)
    own = Snapshot(fields, {name: tensor for name, tensor in snapshot.tensors.items() if name not in fixed})
    return {TARGET: lambda: target, CHANGING: lambda: own}


class Resource(ABC):
    """The registry sets `id`, `owner` and `create_time`. Between any two calls it may replace the object
    with one restored from its snapshot."""

    kind: ClassVar[str]
    uses_device: ClassVar[bool] = True  # whether it may hold device memory between calls
    id: str
    owner: str
    create_time: float
    temporary = False
    deleted = False

    @property
    def busy(self) -> bool:
        """Whether it works in the background. It then stays in memory, and does not expire."""
        return False

    def interrupt(self) -> None:  # noqa: B027
        """From any thread: have the call that holds it come to its next checkpoint soon."""

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    def parts(self) -> Pieces:
        """The snapshot in named pieces. Each but CHANGING is written once, so must never change."""
        return split_target(self.snapshot())

    @classmethod
    def restored_bytes(cls, snapshot: Snapshot) -> int:
        """Roughly the device memory that `restore` takes."""
        return cls.uses_device * sum(tensor.nbytes for tensor in snapshot.tensors.values())

    @classmethod
    @abstractmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        """A resource that behaves, bit for bit, as the saved one would have."""
