"""How many compilers run at once: a few, and only as many as there is memory for."""

import contextlib
import os
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from mixwell_kernels.runtime import host_memory
from mixwell_kernels.runtime.requester import current_requester

MAX_COMPILERS = min(max(6, os.cpu_count() or 1), 16)  # a cold call starts up to six side by side
USUAL_BYTES = 256 << 20  # what a compiler is taken to need, until it has taken more
_POLL_SECONDS = 0.05


class _Compile(NamedTuple):
    compiler: object
    owner: str
    alone: bool


class CompileSlots:
    """The owner with the fewest compilers goes next, and owners with equally many take turns.

    One compiler may always start, since it may need less than is usual.
    """

    def __init__(self) -> None:
        self.running: list[_Compile] = []
        self._waiting: dict[str, deque[_Compile]] = {}  # by owner, with the one served last at the end
        self._changed = threading.Condition()

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(map(len, self._waiting.values()))

    @contextlib.contextmanager
    def slot(self, compiler: object, alone: bool = False) -> Iterator[None]:
        requester = current_requester.get()
        own = _Compile(compiler, requester.owner if requester else "", alone)
        with self._changed:
            (queue := self._waiting.setdefault(own.owner, deque())).append(own)
            try:
                while self._next() is not own or not self._has_room(own):
                    self._changed.wait(_POLL_SECONDS)
            finally:
                queue.remove(own)
                del self._waiting[own.owner]
                if queue:
                    self._waiting[own.owner] = queue
                self._changed.notify_all()
            self.running.append(own)
            host_memory.reserve(compiler, USUAL_BYTES)
        try:
            yield
        finally:
            with self._changed:
                self.running.remove(own)
                host_memory.reserve(compiler, 0)
                self._changed.notify_all()

    def _next(self) -> _Compile:
        counts = Counter(each.owner for each in self.running)
        return self._waiting[min(self._waiting, key=counts.__getitem__)][0]

    def _has_room(self, wanted: _Compile) -> bool:
        if not self.running:
            return True
        if wanted.alone or any(each.alone for each in self.running):
            return False
        # Compiles can take minutes, so an owner's first does not wait for those of others to end.
        if len(self.running) >= MAX_COMPILERS and any(each.owner == wanted.owner for each in self.running):
            return False
        return host_memory.usable(host_memory.shared_space().free - host_memory.reserved()) >= USUAL_BYTES
