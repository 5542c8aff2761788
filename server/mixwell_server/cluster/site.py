"""Where a unit runs: a device, and a cache that saves time but never decides a result."""

import contextlib
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from mixwell_kernels.runtime import Backend
from mixwell_server.cluster.parcel import Parcel

T = TypeVar("T")
_MOST_KEPT = 8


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
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]

    def forget(self, idle_seconds: float = 0.0) -> bool:
        """Drop what has not been used for this long. Returns whether there was any."""
        with self._lock:
            stale = [key for key, (_, used) in self._kept.items() if time.monotonic() - used >= idle_seconds]
            for key in stale:
                del self._kept[key]
        return bool(stale)


@dataclass
class Site:
    backend: Backend
    cache: Cache
    key: str = ""
    parcel: Parcel | None = None
    em_rows: int = 0  # for the server's metrics

    @contextlib.contextmanager
    def kept(self, build: Callable[[Any], T], *detail: Hashable) -> Iterator[T]:
        """What `build` makes of the unit's shared input. If the unit fails, it is not kept."""
        assert self.parcel
        key = self.key, self.backend.device, detail
        if (value := self.cache.take(key)) is None:
            value = build(self.parcel.open())
        yield value
        self.cache.put(key, value)
