"""Runs jobs in the background, in turns of about a second."""

import contextlib
import functools
import logging
import threading
import time
from collections import deque

import torch

from mixwell.errors import CancelledError
from mixwell_kernels.runtime import Backend
from mixwell_server import metrics
from mixwell_server.resources.job import Job, State

_TURN_SECONDS = 1.0
_FIRST_TURN = {True: 512, False: 4}  # entries, by whether the device is a GPU
_LONGEST_TURN = 16384
_log = logging.getLogger(__name__)


class Runner:
    """One thread, alive while there are jobs. It has its own CUDA stream, so calls need not wait for it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._stream = torch.cuda.Stream(backend.device) if backend.device.type == "cuda" else None
        self._waiting: deque[tuple[Job, int]] = deque()  # each with the entries of its next turn
        self._lock = threading.Lock()
        self._working = False

    def submit(self, job: Job) -> None:
        with self._lock:
            self._waiting.append((job, _FIRST_TURN[self._backend.gpu]))
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name="mixwell-jobs").start()

    def _work(self) -> None:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            while turn := self._next_turn():
                self._take(*turn)

    def _next_turn(self) -> tuple[Job, int] | None:
        with self._lock:
            self._working = bool(self._waiting) and not _exiting()
            return self._waiting.popleft() if self._working else None

    def _take(self, job: Job, count: int) -> None:
        def watch(rows: int) -> None:
            metrics.EM_ROWS.inc(rows)
            if job.ended or _exiting():
                raise CancelledError

        start = time.perf_counter()
        try:
            job.take_turn(count, self._backend.device, watch)
        except CancelledError:
            return
        except Exception as error:
            if not _exiting():
                _log.error("%s failed", job.id, exc_info=error)
                job.end(State.FAILED, f"{type(error).__name__}: {error}"[:1000])
            return
        if not job.ended:
            growth = min(8, _TURN_SECONDS / (time.perf_counter() - start))
            with self._lock:
                self._waiting.append((job, max(1, min(_LONGEST_TURN, round(count * growth)))))


def _exiting() -> bool:
    return not threading.main_thread().is_alive()


@functools.cache
def runner_for(backend: Backend) -> Runner:
    return Runner(backend)
