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
_kept: dict[Hashable, tuple[Any, float]] = {}  # with the time of its last use, oldest first
_lock = threading.Lock()


@dataclass
class Site:
    backend: Backend
    key: str = ""
    parcel: Parcel | None = None
    em_rows: int = 0  # for the server's metrics

    @contextlib.contextmanager
    def kept(self, build: Callable[[Any], T], *detail: Hashable) -> Iterator[T]:
        """What `build` makes of the unit's shared input. If the unit fails, it is not kept."""
        assert self.parcel
        key = self.key, self.backend.device, detail
        with _lock:
            found = _kept.pop(key, None)
        value = found[0] if found else build(self.parcel.open())
        yield value
        with _lock:
            _kept[key] = value, time.monotonic()
            if len(_kept) > _MOST_KEPT:
                del _kept[next(iter(_kept))]


def forget(idle_seconds: float = 0.0) -> bool:
    """Drop what has not been used for this long. Returns whether there was any."""
    with _lock:
        stale = [key for key, (_, used) in _kept.items() if time.monotonic() - used >= idle_seconds]
        for key in stale:
            del _kept[key]
    return bool(stale)
