"""What all calls share, and its upkeep from start to end."""

import asyncio
import contextlib
import gc
import logging
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from mixwell.errors import DataLossError, LimitError, MixwellError, UnavailableError
from mixwell_kernels.runtime import Backend
from mixwell_server.base import memory, metrics
from mixwell_server.base.faults import Faults
from mixwell_server.base.limits import MAX_OPEN_CALLS, MAX_OWNER_CALLS
from mixwell_server.base.turns import Turns
from mixwell_server.calls.ledger import Ledger
from mixwell_server.jobs.runner import Runner
from mixwell_server.resources.job import Job
from mixwell_server.resources.registry import Registry, Slot
from mixwell_server.resources.retention import Retention
from mixwell_server.store import Store

if TYPE_CHECKING:
    from mixwell_server.calls.transaction import Transaction

STOPPING = "the server is stopping; repeat the request once it is back"
_SPARE_CALLS = 32  # beyond the limits, for calls that end work or free memory
_SWEEP_SECONDS = 5.0
_USE_SLACK_SECONDS = 60.0
_IDLE_UNDER_PRESSURE_SECONDS = 1.0
_CHECKPOINT_SECONDS = 20.0
# A short call gives up the GIL at every launch and copy, and by default waits 5 ms to get it back.
_SWITCH_SECONDS = 0.0005
_log = logging.getLogger("mixwell_server.core")


class Core:
    def __init__(self, backend: Backend, retention: Retention, state_dir: Path | None = None) -> None:
        self.backend, self.stopping = backend, False
        self.store = Store(state_dir) if state_dir else None
        self.registry, self.ledger = Registry(backend.device, self.store, retention), Ledger(self.store)
        self.turns = Turns(2 if backend.gpu else max(2, backend.processors // 4))
        self.faults = Faults(backend)
        self.runner = Runner(backend, self.registry, self.turns, self.faults)
        self._calls: set[Transaction] = set()
        self._calls_by_owner: defaultdict[str, set[Transaction]] = defaultdict(set)
        self._last_call, self._tidy = time.monotonic(), True
        self._interrupted_jobs: list[Slot] = []
        self._damaged_jobs: set[Slot] = set()
        if self.store:
            resources, requests, messages = self.store.take_contents()
            self.registry.recall(resources)
            self.ledger.recall(requests, messages)
            self._interrupted_jobs = [
                self.registry.find(Job, row.id, row.owner) for row in resources if row.busy
            ]

    def admit(self, call: "Transaction", frees: bool) -> None:
        """There is no queue: a call starts at once, or is refused."""
        if self.stopping or self.faults.fatal:
            raise UnavailableError(STOPPING)
        own, spare = self._calls_by_owner[call.owner], _SPARE_CALLS * frees
        if len(own) >= MAX_OWNER_CALLS + spare or len(self._calls) >= MAX_OPEN_CALLS + spare:
            raise LimitError(
                f"you have {len(own):,} calls open and the server has {len(self._calls):,}; the limits are "
                f"{MAX_OWNER_CALLS:,} and {MAX_OPEN_CALLS:,}. Try again when some have ended"
            )
        own.add(call)
        self._calls.add(call)

    def has_only_one_call(self) -> bool:
        """And no job or disk that it might have to wait for."""
        return len(self._calls) == 1 and not self.store and not self.runner.unfinished()

    def dismiss(self, call: "Transaction") -> None:
        self._calls.discard(call)
        self._calls_by_owner[call.owner].discard(call)
        self._last_call, self._tidy = time.monotonic(), False

    async def run(self, stop: asyncio.Event) -> None:
        """Resume jobs, and keep house until `stop` is set. A fatal fault of the device sets it too."""
        loop, retention = asyncio.get_running_loop(), self.registry.retention
        self.faults.on_fatal = lambda: loop.call_soon_threadsafe(stop.set)
        memory.reliefs.append(self._relieve)
        disk = self.store.space if self.store else None
        metrics.watch_load(self._calls.__len__, self.runner.unfinished, disk)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # a full collection would walk all of torch, with the GIL held
        spans = (span for span in (retention.ttl, retention.idle, retention.lease) if span)
        period, chore = min(_SWEEP_SECONDS, min(spans) / 4), self._resume_jobs
        stopped = asyncio.ensure_future(stop.wait())
        while not stop.is_set():
            doing = asyncio.ensure_future(asyncio.to_thread(chore))
            await asyncio.wait([doing, stopped], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([stopped], timeout=period)
            chore = self._sweep

    def _relieve(self, device: torch.device) -> None:
        # Without a store, offloading would only add to a shortage on the host.
        helps = self.store or device == self.backend.device
        if helps and self.registry.offload(_IDLE_UNDER_PRESSURE_SECONDS):
            gc.collect()

    def _resume_jobs(self) -> None:
        """One that cannot resume is tried again later; a damaged one, once a call has read it."""
        for slot in self._interrupted_jobs.copy():
            if slot in self._damaged_jobs and slot.resource is None and not slot.deleted:
                continue
            try:
                if not slot.deleted:
                    self.runner.resume(self.registry.load(Job, slot), slot)
                self._interrupted_jobs.remove(slot)
            except Exception as error:
                _log.error("a job cannot resume", extra={"job": slot.id, "cause": str(error)})
                if isinstance(error, DataLossError):
                    self._damaged_jobs.add(slot)

    def _sweep(self) -> None:
        retention = self.registry.retention
        try:
            self._resume_jobs()
            self.registry.expire()
            self.registry.store_uses(min(_USE_SLACK_SECONDS, (retention.ttl or 1e9) / 10))
            offloaded = retention.idle is not None and self.registry.offload(retention.idle)
            quiet = time.monotonic() - self._last_call > 1 and not self._calls
            if self.runner.unfinished():
                self._tidy, quiet = False, False
            if offloaded or (quiet and not self._tidy):
                self._tidy = True
                gc.collect()
                memory.give_back(self.backend.device)
        except Exception as error:
            if not self.faults.is_fatal(error):
                _log.error("upkeep failed", exc_info=error)

    async def drain(self, grace: float) -> None:
        """Refuse new calls. Running ones get `grace` seconds, and then save how far they have come."""
        self.stopping = True
        await asyncio.to_thread(self.runner.stop)
        await self._until_none(self._calls.copy(), 0 if self.faults.fatal else grace)
        for call in self._calls.copy():
            call.stop(UnavailableError, STOPPING)
        # Without a store there is nothing to save, and only a moment to tell the callers.
        saving = self.store and not self.faults.fatal
        await self._until_none(self._calls.copy(), 0.2)
        await self._until_none({call for call in self._calls.copy() if call.unsaved and saving})
        with contextlib.suppress(MixwellError):
            await asyncio.to_thread(self.registry.store_uses, 1.0)

    async def _until_none(self, calls: set["Transaction"], seconds: float = _CHECKPOINT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not calls.isdisjoint(self._calls.copy()) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
