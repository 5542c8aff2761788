"""Long work runs in time slices, so that however much of it there is, a short call shares with only a few."""

import threading
import time
from collections.abc import Callable

from mixwell_server.base.fair_queue import FairQueue

SHORT_SECONDS = 0.25  # a call never waits for a slice in its first moments
SLICE_SECONDS = 0.1
_POLL_SECONDS = 0.05
# Long work pauses between two launches for a short call, which would else wait for one at each of its own.
_PAUSE_SECONDS = 0.005  # at most
_PAUSE_POLL_SECONDS = 0.0002
_BETWEEN_PAUSES_SECONDS = 0.02


class TimeSlices:
    """At most `slots` pieces of long work run at once. The others wait here, in a `FairQueue`."""

    def __init__(self, slots: int, shared_slots: int | None = None) -> None:
        self._queue = FairQueue(slots, shared_slots)
        self._granted: dict[object, threading.Event] = {}  # of those that wait
        self._short_calls: dict[object, float] = {}  # with the time at which each stops being short
        self._next_pause = 0.0
        self._lock = threading.Lock()

    def acquire(self, work: object, owner: str, check_cancelled: Callable[[], None]) -> float:
        """Give up any slot, and wait for one. Returns when to do so again, by `time.monotonic`."""
        self._short_calls.pop(work, None)
        with self._lock:
            granted = self._granted[work] = threading.Event()
            self._queue.request(work, owner, time.monotonic())
            self._grant()
        try:
            while not granted.wait(_POLL_SECONDS):
                check_cancelled()
                with self._lock:
                    self._grant()  # a holder may be overdue
        except BaseException:
            self.release(work)
            raise
        return time.monotonic() + SLICE_SECONDS

    def release(self, work: object) -> None:
        self._short_calls.pop(work, None)
        with self._lock:
            if work in self._queue:
                self._granted.pop(work, None)
                self._queue.leave(work, time.monotonic())
                self._grant()

    def note_short_call(self, call: object, until: float) -> None:
        """It counts until then, or until it acquires or releases a slot."""
        self._short_calls[call] = until

    def pause_for_short_calls(self) -> None:
        """Long work calls this between launches."""
        if not self._short_calls or (now := time.monotonic()) < self._next_pause:
            return
        calls = [call for call, until in self._short_calls.copy().items() if until > now]
        while any(call in self._short_calls for call in calls) and time.monotonic() < now + _PAUSE_SECONDS:
            time.sleep(_PAUSE_POLL_SECONDS)
        self._next_pause = time.monotonic() + _BETWEEN_PAUSES_SECONDS

    def _grant(self) -> None:
        for work in self._queue.grant(time.monotonic()):
            self._granted.pop(work).set()
