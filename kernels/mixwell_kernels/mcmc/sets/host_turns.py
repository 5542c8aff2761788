"""Lets the threads of a batch do their host work one after another."""

import contextlib
import threading
from collections.abc import Iterator


class HostTurns:
    """Every torch operation gives up the GIL. If several threads run small ones, each operation then wakes
    another thread, which takes far longer than the operation does. So they take turns, and give way only
    while their chains move."""

    def __init__(self, at_once: int) -> None:
        self._free = threading.BoundedSemaphore(at_once)

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._free:
            yield

    @contextlib.contextmanager
    def given_up(self) -> Iterator[None]:
        """Inside `taken`."""
        self._free.release()
        try:
            yield
        finally:
            self._free.acquire()
