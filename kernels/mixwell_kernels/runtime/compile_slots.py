"""How many compilers run at once: a few, and only as many as there is memory for."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator

from mixwell_kernels.runtime import host_memory

MAX_COMPILERS = min(max(6, os.cpu_count() or 1), 16)  # a cold call starts up to six side by side
USUAL_BYTES = 256 << 20  # what a compiler is taken to need, until it has taken more
_POLL_SECONDS = 0.05


class CompileSlots:
    """First come, first served. One compiler may always start, since it may need less than is usual."""

    def __init__(self) -> None:
        self.running: dict[object, bool] = {}  # oldest first, with whether each must be alone
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def slot(self, compiler: object, alone: bool = False) -> Iterator[None]:
        try:
            with self._changed:
                self._waiting.append(compiler)
                while self._waiting[0] is not compiler or not self._has_room(alone):
                    self._changed.wait(_POLL_SECONDS)
                self.running[self._waiting.popleft()] = alone
                host_memory.reserve(compiler, USUAL_BYTES)
                self._changed.notify_all()
            yield
        finally:
            with self._changed:
                if compiler in self._waiting:
                    self._waiting.remove(compiler)
                self.running.pop(compiler, None)
                host_memory.reserve(compiler, 0)
                self._changed.notify_all()

    def _has_room(self, alone: bool) -> bool:
        if not self.running:
            return True
        if alone or any(self.running.values()) or len(self.running) >= MAX_COMPILERS:
            return False
        return host_memory.usable(host_memory.shared_space().free - host_memory.reserved()) >= USUAL_BYTES
