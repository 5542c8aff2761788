"""Runs jobs in the background, in turns of about a second, and resumes those of an earlier server."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from mixwell.errors import CancelledError, DataLossError, LimitError
from mixwell_kernels.runtime.host_memory import release_claim
from mixwell_kernels.runtime.requester import working_for
from mixwell_server.base import metrics
from mixwell_server.base.faults import Faults
from mixwell_server.base.time_slices import TimeSlices
from mixwell_server.jobs.job import Job, Save, State
from mixwell_server.jobs.work import Turn
from mixwell_server.resources.registry import Handle, Registry
from mixwell_server.store.folder import DiskError

_TURN_SECONDS = 1.0
_OWNER_TURNS = 3  # under way at once
# A fit cannot be put down and taken up again. So one that outlasts its turn goes on in time slices, and
# its place goes to the owner's next job. Each such fit keeps its memory, so they are bounded too.
_OVERRUN_SECONDS = 2.0
_OWNER_THREADS = 8
_MAX_TURN_ENTRIES = 16384
_DISK_RETRY_SECONDS = 1.0
# Seconds, by crash count. A server that dies in a job's turn may have been killed by that job, or from
# outside. So the job waits ever longer first: kills from outside then fall in the wait, and do not count.
_WAITS_AFTER_CRASHES = (0, 0, 0, 2, 4, 8, 16, 32)
_log = logging.getLogger("mixwell_server.jobs")


@dataclass(eq=False)
class _Run:
    job: Job
    handle: Handle
    save: Save
    count: int  # the entries of its next turn
    resumed_crash_count: int | None = None  # the job's when it resumed, until it finishes a turn
    overran: bool = False  # its present turn

    @property
    def suspect(self) -> bool:
        """Whether it may be what failed the device, or killed the server."""
        return bool(self.job.device_faults or self.resumed_crash_count)


@dataclass(eq=False)
class _TurnRequester:
    owner: str
    check_stopped: Callable[[], None]

    def raise_if_stopped(self) -> None:
        self.check_stopped()


class Runner:
    """Each owner has threads of their own, on which their jobs take turns; time slices share the device
    between them. Every thread has a CUDA stream of its own, so calls need not wait for it."""

    def __init__(self, registry: Registry, time_slices: TimeSlices, faults: Faults) -> None:
        self._registry, self._time_slices, self._faults = registry, time_slices, faults
        backend = registry.hardware.backend
        self._gpu, self._device = backend.gpu, backend.device
        self._idle_streams: list[torch.cuda.Stream | None] = []  # reused: torch caches memory for each
        self._waiting: dict[str, deque[_Run]] = {}  # by owner
        self._running: set[_Run] = set()
        self._delayed: set[_Run] = set()
        self.interrupted: list[Handle] = []  # jobs that an earlier server left unfinished
        self._damaged: set[Handle] = set()
        self._lock = threading.Lock()
        self._stopping = False

    def unfinished(self, owner: str | None = None) -> int:
        with self._lock:
            runs = [*self._running, *self._delayed, *(run for runs in self._waiting.values() for run in runs)]
        resuming = (handle for handle in self.interrupted.copy() if handle not in self._damaged)
        handles = {*(run.handle for run in runs if not run.job.ended), *resuming}
        return sum(not handle.deleted and owner in (None, handle.owner) for handle in handles)

    def require_room(self, owner: str) -> None:
        if (count := self.unfinished(owner)) >= (quota := self._registry.usage.quotas.jobs):
            metrics.QUOTA_REFUSALS.labels("jobs").inc()
            raise LimitError(
                f"you have {count:,} unfinished jobs, and your quota is {quota:,}; wait for some, cancel "
                "some, or put more data sets in each. The operator can raise --quota-jobs"
            )

    def submit(self, job: Job, handle: Handle) -> None:
        count = min(job.first_turn_entries(self._gpu), _MAX_TURN_ENTRIES)
        self._enqueue(_Run(job, handle, self._saver(handle), count))

    def cancel(self, job: Job, handle: Handle) -> None:
        """A job commits outside any call's transaction, since the runner changes it too."""
        job.end(State.CANCELLED, self._saver(handle))

    def resume_interrupted(self) -> None:
        """One that cannot resume is tried again next time; a damaged one, once a call has read it."""
        for handle in self.interrupted.copy():
            if handle in self._damaged and handle.resource is None and not handle.deleted:
                continue
            try:
                if not handle.deleted:
                    self._resume(self._registry.load(Job, handle), handle)
                self.interrupted.remove(handle)
            except Exception as error:
                _log.error("a job cannot resume", extra={"job": handle.id, "cause": str(error)})
                if isinstance(error, DataLossError):
                    self._damaged.add(handle)

    def stop(self) -> None:
        """Turns that are under way are dropped. If the device has failed, their jobs are suspects."""
        with self._lock:
            self._stopping, running = True, list(self._running)
        for run in running:
            with contextlib.suppress(DiskError):
                if self._faults.fatal:
                    run.job.count_device_fault(self._faults.fatal, run.save)
                if (crashes := run.resumed_crash_count) is not None and run.job.crash_count > crashes:
                    run.job.update(run.save, crash_count=crashes)

    def _saver(self, handle: Handle) -> Save:
        return lambda: self._registry.commit([handle])

    def _resume(self, job: Job, handle: Handle) -> None:
        crashes = job.crash_count
        run = _Run(
            job,
            handle,
            self._saver(handle),
            1 if crashes > 1 else job.work.first_turn_entries(self._gpu),
            crashes,
        )
        cause = f"the server died in {crashes} turns of it in a row, perhaps for want of memory"
        if crashes >= len(_WAITS_AFTER_CRASHES):
            _log.error("a job failed", extra={"job": job.id, "cause": cause})
            job.end(State.FAILED, run.save, f"{cause}; try entry {len(job.results)} with fewer rows")
        elif wait := _WAITS_AFTER_CRASHES[crashes]:
            job.delay = f"it waits {wait} s, because {cause}"
            with self._lock:
                self._delayed.add(run)
            timer = threading.Timer(wait, self._enqueue, [run])
            timer.daemon = True
            timer.start()
        else:
            self._enqueue(run)

    def _enqueue(self, run: _Run) -> None:
        run.job.reserve_results()
        with self._lock:
            self._delayed.discard(run)
            self._waiting.setdefault(run.job.owner, deque()).append(run)
            self._start_threads()

    def _start_threads(self) -> None:
        while run := self._next():
            if not self._idle_streams:
                on_cuda = self._device.type == "cuda"
                self._idle_streams.append(torch.cuda.Stream(self._device) if on_cuda else None)
            arguments = run, self._idle_streams.pop()
            threading.Thread(target=self._work, args=arguments, name="mixwell-jobs", daemon=True).start()

    def _next(self) -> _Run | None:
        """The first job of the first owner who has a place for it. That owner then goes to the back."""
        if self._stopping or (owner := next(filter(self._has_place, self._waiting), None)) is None:
            return None
        runs = self._waiting[owner]
        # A suspect runs alone, so that another fault is known to be its own.
        if self._running and any(run.suspect for run in (runs[0], *self._running)):
            return None
        self._running.add(run := runs.popleft())
        del self._waiting[owner]
        if runs:
            self._waiting[owner] = runs
        return run

    def _has_place(self, owner: str) -> bool:
        own = [run for run in self._running if run.job.owner == owner]
        return len(own) < _OWNER_THREADS and sum(not run.overran for run in own) < _OWNER_TURNS

    def _work(self, run: _Run | None, stream: torch.cuda.Stream | None) -> None:
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            while run:
                self._take_turn(run)
                if self._faults.fatal:
                    return  # `stop` finds the job among the running
                with self._lock:
                    self._running.remove(run)
                    run.overran = False
                    if not run.job.ended:
                        self._waiting.setdefault(run.job.owner, deque()).append(run)
                    if not (run := self._next()):
                        self._idle_streams.append(stream)
                    self._start_threads()

    def _take_turn(self, run: _Run) -> None:
        job = run.job
        start = slice_ends = time.monotonic()

        def raise_if_stopped() -> None:
            if job.ended or self._stopping or self._faults.fatal:
                raise CancelledError

        def check_cancelled() -> None:
            nonlocal slice_ends
            raise_if_stopped()
            if not run.overran and time.monotonic() - start > _OVERRUN_SECONDS:
                with self._lock:
                    run.overran = True
                    self._start_threads()
            if time.monotonic() >= slice_ends:
                slice_ends = self._time_slices.acquire(run, job.owner, raise_if_stopped)
            self._time_slices.pause_for_short_calls()

        requester = _TurnRequester(job.owner, raise_if_stopped)
        try:
            if run.resumed_crash_count == job.crash_count:  # counted first: a dying process saves nothing
                with contextlib.suppress(DiskError):
                    job.update(run.save, crash_count=job.crash_count + 1)
            check_cancelled()  # preparing its entries takes a slice too
            turn = Turn(self._registry.hardware, check_cancelled)
            earlier = len(job.results)
            with working_for(requester):
                job.take_turn(run.count, turn, run.save)
            run.count = min(run.count, len(job.results) - earlier)
            run.resumed_crash_count = None
            # Time in the cluster's queue does not count: a shorter turn would queue for just as long.
            growth = min(8, _TURN_SECONDS / max(time.monotonic() - start - turn.queued_seconds, 1e-3))
            run.count = max(1, min(_MAX_TURN_ENTRIES, round(run.count * growth)))
        except CancelledError:
            pass
        except Exception as error:
            if not (isinstance(error, DiskError) or self._faults.is_fatal(error)):
                _log.error("a job failed", exc_info=error, extra={"job": job.id})
                with contextlib.suppress(DiskError):
                    job.end(State.FAILED, run.save, f"{type(error).__name__}: {error}"[:1000])
            if not job.ended:
                time.sleep(_DISK_RETRY_SECONDS)
        finally:
            release_claim(requester)
            self._time_slices.release(run)
            run.handle.last_use = time.time()
