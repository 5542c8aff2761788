"""Runs jobs in the background, in turns of about a second."""

import contextlib
import logging
import threading
import time
from collections import deque
from dataclasses import dataclass

import torch

from mixwell.errors import CancelledError, LimitError
from mixwell_kernels.runtime import Backend
from mixwell_server.base import metrics
from mixwell_server.base.faults import Faults
from mixwell_server.base.limits import MAX_UNFINISHED_JOBS
from mixwell_server.base.turns import Turns
from mixwell_server.resources.job import Job, Save, State
from mixwell_server.resources.registry import Registry, Slot
from mixwell_server.store import DiskError

_THREADS = 3  # more than one, so that a job of huge fits does not hold up the rest
_TURN_SECONDS = 1.0
_FIRST_TURN = {True: 512, False: 4}  # entries, by whether the device is a GPU
_LONGEST_TURN = 16384
_DISK_RETRY_SECONDS = 1.0
# A server that dies in a job's turn may have been killed by that job, or from outside. So a job that keeps
# seeing it waits ever longer first: deaths from outside then fall in the wait, and do not count.
_WAITS_AFTER_DEATHS = (0, 0, 0, 2, 4, 8, 16, 32)
_log = logging.getLogger("mixwell_server.jobs")


@dataclass(eq=False)
class _Run:
    job: Job
    slot: Slot
    count: int  # the entries of its next turn
    deaths: int | None = None  # the job's when it resumed, until it finishes a turn

    @property
    def suspect(self) -> bool:
        return bool(self.job.strikes or self.deaths)


class Runner:
    """Owners take turns, and so do each owner's jobs. Every thread has a CUDA stream of its own, so
    calls need not wait for it."""

    def __init__(self, backend: Backend, registry: Registry, turns: Turns, faults: Faults) -> None:
        self._backend, self._registry, self._turns, self._faults = backend, registry, turns, faults
        on_cuda = backend.device.type == "cuda"
        self._streams = [torch.cuda.Stream(backend.device) if on_cuda else None for _ in range(_THREADS)]
        self._waiting: dict[str, deque[_Run]] = {}
        self._running: set[_Run] = set()
        self._resting: set[_Run] = set()
        self._lock = threading.Lock()
        self._stopping = False

    def unfinished(self, owner: str | None = None) -> int:
        with self._lock:
            runs = [*self._running, *self._resting, *(run for runs in self._waiting.values() for run in runs)]
        return sum(not run.job.ended and owner in (None, run.job.owner) for run in runs)

    def require_room(self, owner: str) -> None:
        if self.unfinished(owner) >= MAX_UNFINISHED_JOBS:
            raise LimitError(
                f"you have {MAX_UNFINISHED_JOBS:,} unfinished jobs, the limit; wait for some, cancel some, "
                "or put more data sets in each"
            )

    def submit(self, job: Job, slot: Slot) -> None:
        self._enqueue(_Run(job, slot, _FIRST_TURN[self._backend.gpu]))

    def resume(self, job: Job, slot: Slot) -> None:
        """Take up a job that an earlier server left unfinished."""
        run = _Run(job, slot, 1 if job.deaths > 1 else _FIRST_TURN[self._backend.gpu], job.deaths)
        cause = f"the server died in {job.deaths} turns of it in a row, perhaps for want of memory"
        if job.deaths >= len(_WAITS_AFTER_DEATHS):
            _log.error("a job failed", extra={"job": job.id, "cause": cause})
            job.end(State.FAILED, f"{cause}; try entry {len(job.results)} with fewer rows", self._saver(run))
        elif wait := _WAITS_AFTER_DEATHS[job.deaths]:
            job.delay = f"it waits {wait} s, because {cause}"
            with self._lock:
                self._resting.add(run)
            timer = threading.Timer(wait, self._enqueue, [run])
            timer.daemon = True
            timer.start()
        else:
            self._enqueue(run)

    def _enqueue(self, run: _Run) -> None:
        with self._lock:
            self._resting.discard(run)
            self._waiting.setdefault(run.job.owner, deque()).append(run)
            self._hire()

    def stop(self) -> None:
        """Turns that are under way are dropped. If the device has failed, their jobs are suspects."""
        with self._lock:
            self._stopping, running = True, list(self._running)
        for run in running:
            with contextlib.suppress(DiskError):
                if self._faults.fatal:
                    run.job.blame(self._faults.fatal, self._saver(run))
                if (deaths := run.deaths) is not None and run.job.deaths > deaths:
                    run.job.set_deaths(deaths, self._saver(run))

    def _saver(self, run: _Run) -> Save:
        return lambda: self._registry.commit([run.slot])

    def _hire(self) -> None:
        while self._streams and (run := self._next()):
            arguments = run, self._streams.pop()
            threading.Thread(target=self._work, args=arguments, name="mixwell-jobs", daemon=True).start()

    def _next(self) -> _Run | None:
        if self._stopping or not self._waiting:
            return None
        owner, runs = next(iter(self._waiting.items()))
        # A suspect runs alone, so that another fault is known to be its own.
        if self._running and any(run.suspect for run in (runs[0], *self._running)):
            return None
        self._running.add(run := runs.popleft())
        del self._waiting[owner]
        if runs:
            self._waiting[owner] = runs
        return run

    def _work(self, run: _Run | None, stream: torch.cuda.Stream | None) -> None:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            while run:
                self._take(run)
                if self._faults.fatal:
                    return  # `stop` finds the job among the running
                with self._lock:
                    self._running.remove(run)
                    if not run.job.ended:
                        self._waiting.setdefault(run.job.owner, deque()).append(run)
                    if not (run := self._next()):
                        self._streams.append(stream)
                    self._hire()

    def _take(self, run: _Run) -> None:
        job, start = run.job, time.monotonic()
        due = start

        def check() -> None:
            if job.ended or self._stopping or self._faults.fatal:
                raise CancelledError

        def watch(rows: int) -> None:
            nonlocal due
            metrics.EM_ROWS.inc(rows)
            check()
            if time.monotonic() >= due:
                due = self._turns.take(run, check)

        try:
            if run.deaths == job.deaths:  # counted beforehand, since a dying process saves nothing
                with contextlib.suppress(DiskError):
                    job.set_deaths(job.deaths + 1, self._saver(run))
            job.take_turn(run.count, self._backend.device, watch, self._saver(run))
            run.deaths = None
            # A shorter turn would queue for just as long.
            growth = min(8, _TURN_SECONDS / max(time.monotonic() - start - job.queued_seconds, 1e-3))
            run.count = max(1, min(_LONGEST_TURN, round(run.count * growth)))
        except CancelledError:
            pass
        except Exception as error:
            if not (isinstance(error, DiskError) or self._faults.is_fatal(error)):
                _log.error("a job failed", exc_info=error, extra={"job": job.id})
                with contextlib.suppress(DiskError):
                    job.end(State.FAILED, f"{type(error).__name__}: {error}"[:1000], self._saver(run))
            if not job.ended:
                time.sleep(_DISK_RETRY_SECONDS)
        finally:
            self._turns.leave(run)
            run.slot.last_use = time.time()
