"""What all calls share, and which of them may start. A call starts at once, or is refused."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixwell.errors import LimitError, UnavailableError
from mixwell_kernels.runtime import Backend
from mixwell_server.base.faults import Faults
from mixwell_server.base.limits import MAX_OPEN_CALLS, MAX_OWNER_CALLS, MAX_WAITING_CALLS
from mixwell_server.base.quotas import Quotas
from mixwell_server.base.time_slices import TimeSlices
from mixwell_server.calls.ledger import Ledger
from mixwell_server.cluster.pool import Hardware, Pool
from mixwell_server.jobs.job import Job
from mixwell_server.jobs.runner import Runner
from mixwell_server.resources.recent_targets import RecentTargets
from mixwell_server.resources.registry import Registry
from mixwell_server.resources.retention import Retention
from mixwell_server.store.folder import Store

STOPPING = "the server is stopping; repeat the request once it is back"
_SPARE_CALLS = 32  # beyond the limits, for calls that end work or free memory
_FEW_CALLS = 8  # the last eighth of the server's open calls is for owners who have fewer


class Admission:
    def __init__(self, faults: Faults) -> None:
        self.stopping = False
        self.calls: set[Any] = set()  # the open ones' transactions
        self.last_end = 0.0  # of any call, by `time.monotonic`
        self._by_owner: defaultdict[str, set[object]] = defaultdict(set)
        self._waiting = Counter[str]()
        self._lock = threading.Lock()
        self._faults = faults

    def admit(self, call: object, owner: str, frees: bool = False) -> None:
        if self.stopping or self._faults.fatal:
            raise UnavailableError(STOPPING)
        own, spare = self._by_owner[owner], _SPARE_CALLS * frees
        kept_back = 0 if frees or len(own) < _FEW_CALLS else MAX_OPEN_CALLS // 8
        if len(own) >= MAX_OWNER_CALLS + spare or len(self.calls) >= MAX_OPEN_CALLS + spare - kept_back:
            raise LimitError(
                f"you have {len(own):,} calls open and the server has {len(self.calls):,}; the limits are "
                f"{MAX_OWNER_CALLS:,} and {MAX_OPEN_CALLS - kept_back:,}. Try again when some have ended"
            )
        own.add(call)
        self.calls.add(call)

    def dismiss(self, call: object, owner: str) -> None:
        self.calls.discard(call)
        self._by_owner[owner].discard(call)
        self.last_end = time.monotonic()

    def abort_revoked(self) -> None:
        """On the event loop: end the calls whose tokens are no longer accepted."""
        for call in self.calls.copy():
            if call.abort and call.is_revoked and call.is_revoked():
                call.abort()

    @contextlib.contextmanager
    def waiting_place(self, owner: str, resource_id: str) -> Iterator[None]:
        """So that calls which wait for one busy resource cannot use up their owner's open calls."""
        with self._lock:
            if self._waiting[owner] >= MAX_WAITING_CALLS:
                raise LimitError(
                    f"{resource_id} is busy, and {MAX_WAITING_CALLS} of your calls, the limit, are waiting "
                    "for resources; try again later"
                )
            self._waiting[owner] += 1
        try:
            yield
        finally:
            with self._lock:
                self._waiting[owner] -= 1


def _time_slices(hardware: Hardware) -> TimeSlices:
    backend, least = hardware.backend, 2 if hardware.cluster else 1  # a holder may be waiting for workers
    if backend.gpu:
        return TimeSlices(least)  # launches queue, so a second slot would double a short call's wait
    # Two holders split a few cores unevenly, so there owners take turns instead.
    return TimeSlices(max(2, backend.processors // 4), max(least, backend.processors // 4))


class Core:
    def __init__(
        self,
        backend: Backend,
        retention: Retention,
        folder: Path | None = None,
        cluster: Pool | None = None,
        quotas: Quotas | None = None,
    ) -> None:
        self.hardware = Hardware(backend, cluster)
        self.store = Store(folder) if folder else None
        self.registry = Registry(self.hardware, self.store, retention, quotas or Quotas())
        self.ledger = Ledger(self.store)
        self.recent_targets = RecentTargets()
        self.time_slices = _time_slices(self.hardware)
        self.faults = Faults(backend)
        self.admission = Admission(self.faults)
        self.runner = Runner(self.registry, self.time_slices, self.faults)
        if self.store:
            saved = self.store.take_contents()
            self.registry.recall(saved.resources)
            self.ledger.recall(saved.requests, saved.messages)
            unfinished = (row for row in saved.resources if row.busy)
            self.runner.interrupted = [self.registry.find(Job, row.id, row.owner) for row in unfinished]

    def has_only_one_call(self) -> bool:
        """And no job or disk that it might have to wait for."""
        return len(self.admission.calls) == 1 and not self.store and not self.runner.unfinished()
