"""Long work takes turns, so that however much of it there is, a short call shares with only a few."""

import threading
import time
from collections import deque
from collections.abc import Callable

SHORT_SECONDS = 0.25  # work never waits for a turn in its first moments
_TURN_SECONDS = 0.1
# A holder that overstays is compiling, or waiting for something, and loses its seat.
_OVERDUE_SECONDS = 0.5
_POLL_SECONDS = 0.05


class Turns:
    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._seated: dict[object, float] = {}
        self._waiting: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def take(self, worker: object, check: Callable[[], None]) -> float:
        """Join the back of the queue, and wait for a seat unless `check` raises.

        Returns the time, by `time.monotonic`, at which to come again.
        """
        called = threading.Event()
        with self._lock:
            self._seated.pop(worker, None)
            self._waiting.append(called)
            self._waiting[0].set()
        try:
            while not self._sit(worker, called):
                called.wait(_POLL_SECONDS)
                called.clear()
                check()
        finally:
            with self._lock:
                self._waiting.remove(called)
                self._call_next()
        return time.monotonic() + _TURN_SECONDS

    def leave(self, worker: object) -> None:
        if worker in self._seated:
            with self._lock:
                self._seated.pop(worker, None)
                self._call_next()

    def _sit(self, worker: object, called: threading.Event) -> bool:
        now = time.monotonic()
        with self._lock:
            if self._waiting[0] is not called:
                return False
            self._seated = {other: at for other, at in self._seated.items() if now - at < _OVERDUE_SECONDS}
            if len(self._seated) < self._seats:
                self._seated[worker] = now
            return worker in self._seated

    def _call_next(self) -> None:
        if self._waiting:
            self._waiting[0].set()
