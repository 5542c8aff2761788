"""What the server does besides calls: it resumes jobs, expires and offloads resources, and at last drains."""

import asyncio
import contextlib
import gc
import logging
import sys
import time

import torch

from mixwell.errors import MixwellError, UnavailableError
from mixwell_server.base import memory, metrics
from mixwell_server.calls.core import STOPPING, Core
from mixwell_server.calls.transaction import Transaction

_SWEEP_SECONDS = 5.0
_USE_SLACK_SECONDS = 60.0
_IDLE_UNDER_PRESSURE_SECONDS = 1.0
_LAST_SAVE_SECONDS = 20.0
# A short call gives up the GIL at every launch and copy, and by default waits 5 ms to get it back.
_SWITCH_SECONDS = 0.0005
_log = logging.getLogger("mixwell_server.core")


class Upkeep:
    def __init__(self, core: Core) -> None:
        self._core, self._registry, self._admission = core, core.registry, core.admission
        self._device = core.hardware.backend.device
        self._last_job = 0.0  # when one was last seen unfinished, by `time.monotonic`
        self._last_release = 0.0  # of cached memory

    async def run(self, stop: asyncio.Event) -> None:
        """Until `stop` is set. A fatal fault of the device sets it too."""
        core, loop, retention = self._core, asyncio.get_running_loop(), self._registry.retention
        core.faults.on_fatal = lambda: loop.call_soon_threadsafe(stop.set)
        memory.reclaimers.append(self._reclaim)
        disk = core.store.space if core.store else None
        metrics.watch_load(self._admission.calls.__len__, core.runner.unfinished, disk)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # a full collection would walk all of torch, with the GIL held
        spans = (span for span in (retention.ttl, retention.idle, retention.lease) if span)
        period, step = min(_SWEEP_SECONDS, min(spans) / 4), core.runner.resume_interrupted
        stopped = asyncio.ensure_future(stop.wait())
        while not stop.is_set():
            running = asyncio.ensure_future(asyncio.to_thread(step))
            await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([stopped], timeout=period)
            step = self._sweep

    def _reclaim(self, device: torch.device) -> None:
        # Without a store, offloading would only add to a shortage on the host.
        helps = self._core.store or device == self._device
        moved = helps and self._registry.offload(_IDLE_UNDER_PRESSURE_SECONDS)
        if device == memory.HOST:
            self._core.recent_targets.clear()
        if moved or device == memory.HOST:  # a graph refers to itself, so its data wait for a collection
            gc.collect()

    def _sweep(self) -> None:
        core, retention = self._core, self._registry.retention
        try:
            core.runner.resume_interrupted()
            self._registry.expire()
            self._registry.store_uses(min(_USE_SLACK_SECONDS, (retention.ttl or 1e9) / 10))
            offloaded = retention.idle is not None and self._registry.offload(retention.idle)
            now, last_call = time.monotonic(), self._admission.last_end
            quiet = now - last_call > 1 and not self._admission.calls
            if core.runner.unfinished():
                self._last_job, quiet = now, False
            if offloaded or (quiet and max(last_call, self._last_job) > self._last_release):
                self._last_release = now
                gc.collect()
                memory.release_cached(self._device)
        except Exception as error:
            if not core.faults.is_fatal(error):
                _log.error("upkeep failed", exc_info=error)

    async def drain(self, grace: float) -> None:
        """Refuse new calls. Running ones get `grace` seconds, and then save how far they have come."""
        core, calls = self._core, self._admission.calls
        self._admission.stopping = True
        await asyncio.to_thread(core.runner.stop)
        await self._wait_for(calls.copy(), 0 if core.faults.fatal else grace)
        for call in calls.copy():
            call.stop(UnavailableError, STOPPING)
        # Without a store there is nothing to save, and only a moment to tell the callers.
        saving = core.store and not core.faults.fatal
        await self._wait_for(calls.copy(), 0.2)
        await self._wait_for({call for call in calls.copy() if call.unsaved and saving}, _LAST_SAVE_SECONDS)
        with contextlib.suppress(MixwellError):
            await asyncio.to_thread(self._registry.store_uses, 1.0)

    async def _wait_for(self, calls: set[Transaction], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not calls.isdisjoint(self._admission.calls.copy()) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
