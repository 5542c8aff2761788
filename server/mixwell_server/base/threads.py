"""The threads that handlers run on.

Each thread that has computed holds memory of its own in malloc, OpenMP and cuBLAS. The standard pool
uses all its threads in rotation and never ends one; this one reuses the latest, and ends the rest.
"""

import contextlib
import queue
import threading
from collections.abc import Callable

_IDLE_SECONDS = 5.0

Task = Callable[[], None]


class ThreadPool:
    """Has no queue and no limit: the dispatcher bounds the calls. A task must not raise."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Task]] = []

    def submit(self, task: Task) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            try:
                threading.Thread(target=self._work, args=(inbox,), name="mixwell-call", daemon=True).start()
            except RuntimeError as error:
                raise MemoryError(str(error)) from None
        inbox.put(task)

    def _work(self, inbox: queue.SimpleQueue[Task]) -> None:
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with contextlib.suppress(ValueError):  # a task is on its way
                    if self._idle != [inbox]:
                        self._idle.remove(inbox)
                        return
            else:
                self._idle.append(inbox)
