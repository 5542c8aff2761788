"""Long work runs in time slices, so that however much of it there is, a short call shares with only a few."""

import threading
import time
from collections import deque
from collections.abc import Callable

SHORT_SECONDS = 0.25  # a call never waits for a slice in its first moments
_SLICE_SECONDS = 0.1
# A holder that overstays is compiling, or waiting for something, and loses its slot.
_OVERDUE_SECONDS = 0.5
_POLL_SECONDS = 0.05


class TimeSlices:
    """At most `slots` holders run at once. The others wait, first come, first served."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._holders: dict[object, float] = {}  # with the time at which each one's slice began
        self._waiting: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    def acquire(self, holder: object, check_cancelled: Callable[[], None]) -> float:
        """Give up any slot, and queue for one. Returns when to do so again, by `time.monotonic`."""
        woken = threading.Event()
        with self._lock:
            self._holders.pop(holder, None)
            self._waiting.append(woken)
            self._wake_first()
        try:
            while not self._try_slot(holder, woken):
                woken.wait(_POLL_SECONDS)
                woken.clear()
                check_cancelled()
        finally:
            with self._lock:
                self._waiting.remove(woken)
                self._wake_first()
        return time.monotonic() + _SLICE_SECONDS

    def release(self, holder: object) -> None:
        if holder in self._holders:
            with self._lock:
                self._holders.pop(holder, None)
                self._wake_first()

    def _try_slot(self, holder: object, woken: threading.Event) -> bool:
        now = time.monotonic()
        with self._lock:
            if self._waiting[0] is not woken:
                return False
            self._holders = {other: at for other, at in self._holders.items() if now - at < _OVERDUE_SECONDS}
            if len(self._holders) < self._slots:
                self._holders[holder] = now
            return holder in self._holders

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()
