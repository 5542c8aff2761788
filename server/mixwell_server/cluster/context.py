"""What a unit is given: its values in transit, a device, and a cache that never decides a result."""

import contextlib
import io
import pickle
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.runtime import Backend

T = TypeVar("T")
_MAX_CACHED = 8


@dataclass(frozen=True, eq=False)
class Payload:
    """A pickle with its tensors beside it, as arrays that Ray maps without a copy.

    Torch would pickle the whole storage of a view, and the device that it was on. An unopened payload
    costs a worker nothing, so one that is cached there can be sent with every unit.
    """

    pickled: bytes
    arrays: list[NDArray[Any]]

    @classmethod
    def of(cls, value: Any) -> "Payload":
        arrays: list[NDArray[Any]] = []

        class Packer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if not isinstance(part, torch.Tensor):
                    return None
                arrays.append(part.contiguous().numpy(force=True))
                return len(arrays) - 1

        Packer(file := io.BytesIO()).dump(value)
        return cls(file.getvalue(), arrays)

    def open(self) -> Any:
        """Tensors come out as copies on the host: Ray's arrays are read-only, and may be unaligned."""
        arrays = self.arrays

        class Unpacker(pickle.Unpickler):
            def persistent_load(self, index: int) -> torch.Tensor:
                return torch.from_numpy(np.array(arrays[index], order="C"))

        return Unpacker(io.BytesIO(self.pickled)).load()


class Cache:
    """What units have built from their shared inputs. A value is taken out while it is in use."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Any, float]] = {}  # with the time of its last use, oldest first
        self._lock = threading.Lock()

    def take(self, key: Hashable) -> Any:
        with self._lock:
            return self._kept.pop(key, (None, 0.0))[0]

    def put(self, key: Hashable, value: Any) -> None:
        with self._lock:
            self._kept[key] = value, time.monotonic()
            if len(self._kept) > _MAX_CACHED:
                del self._kept[next(iter(self._kept))]

    def forget(self, idle_seconds: float = 0.0) -> bool:
        """Drop what has not been used for this long. Returns whether there was any."""
        with self._lock:
            stale = [key for key, (_, used) in self._kept.items() if time.monotonic() - used >= idle_seconds]
            for key in stale:
                del self._kept[key]
        return bool(stale)


@dataclass
class UnitContext:
    backend: Backend
    cache: Cache
    key: str = ""  # of the shared input
    shared: Payload | None = None

    @contextlib.contextmanager
    def cached(self, build: Callable[[Any], T], *detail: Hashable) -> Iterator[T]:
        """What `build` makes of the unit's shared input. If the unit fails, it is not cached."""
        assert self.shared
        key = self.key, self.backend.device, detail
        if (value := self.cache.take(key)) is None:
            value = build(self.shared.open())
        yield value
        self.cache.put(key, value)
