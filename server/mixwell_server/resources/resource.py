"""What every kind of server-side state has: an id, an owner, a lock and a saved form."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Snapshot:
    """A resource's whole state: JSON values, and tensors on the CPU that later calls do not change."""

    fields: dict[str, Any]
    tensors: dict[str, torch.Tensor]
    format_version: int = FORMAT_VERSION


class Resource(ABC):
    """The registry sets `id`, `owner` and the times when it takes a resource in."""

    kind: ClassVar[str]
    id: str
    owner: str
    create_time: float
    last_use: float
    temporary = False
    deleted = False

    def __init__(self) -> None:
        self.lock = threading.Lock()

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    @classmethod
    @abstractmethod
    def restore(cls, snapshot: Snapshot, device: torch.device) -> Self:
        """A resource that behaves, bit for bit, as the saved one would have."""
