"""What all calls share, and which of them may start. A call starts at once, or is refused."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from mixwell.errors import LimitError, UnavailableError
from mixwell_kernels.runtime import Backend
from mixwell_server.base.faults import Faults
from mixwell_server.base.limits import MAX_OPEN_CALLS, MAX_OWNER_CALLS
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


class Admission:
    def __init__(self, faults: Faults) -> None:
        self.stopping = False
        self.calls: set[Any] = set()  # the open ones' transactions
        self.last_end = 0.0  # of any call, by `time.monotonic`
        self._by_owner: defaultdict[str, set[object]] = defaultdict(set)
        self._faults = faults

    def admit(self, call: object, owner: str, frees: bool = False) -> None:
        if self.stopping or self._faults.fatal:
            raise UnavailableError(STOPPING)
        own, spare = self._by_owner[owner], _SPARE_CALLS * frees
        if len(own) >= MAX_OWNER_CALLS + spare or len(self.calls) >= MAX_OPEN_CALLS + spare:
            raise LimitError(
                f"you have {len(own):,} calls open and the server has {len(self.calls):,}; the limits are "
                f"{MAX_OWNER_CALLS:,} and {MAX_OPEN_CALLS:,}. Try again when some have ended"
            )
        own.add(call)
        self.calls.add(call)

    def dismiss(self, call: object, owner: str) -> None:
        self.calls.discard(call)
        self._by_owner[owner].discard(call)
        self.last_end = time.monotonic()


class Core:
    def __init__(
        self, backend: Backend, retention: Retention, folder: Path | None = None, cluster: Pool | None = None
    ) -> None:
        self.hardware = Hardware(backend, cluster)
        self.store = Store(folder) if folder else None
        self.registry = Registry(self.hardware, self.store, retention)
        self.ledger = Ledger(self.store)
        self.recent_targets = RecentTargets()
        self.time_slices = TimeSlices(2 if backend.gpu else max(2, backend.processors // 4))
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
