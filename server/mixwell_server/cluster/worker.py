"""A unit's life in a worker process."""

import functools
import gc
import os
import threading
import time
import traceback
from dataclasses import dataclass

import torch

from mixwell.errors import MixwellError, PreconditionError
from mixwell.version import __version__
from mixwell_kernels import KernelError
from mixwell_kernels.runtime import backend_for, select_device, statistics
from mixwell_server.base import memory, metrics
from mixwell_server.base.faults import EXIT_STATUS, Faults
from mixwell_server.cluster.context import Cache, Payload, UnitContext

_KEEP_SECONDS = 10.0
_cache = Cache()
_devices: set[torch.device] = set()  # that this process has used


@dataclass(frozen=True)
class Outcome:
    value: Payload  # of the result, or of an exception
    device: str
    node: str
    first_of_process: bool
    seconds: float
    counts: list[float]  # one for each of metrics.FORWARDED
    compiling: dict[str, float]  # what it added to each of the runtime's statistics
    memory: memory.Space


def perform(version: str, node: str, choice: str, work: Payload, key: str, shared: Payload | None) -> Outcome:
    """Errors are results, so that Ray repeats only units that were lost."""
    if version != __version__:
        raise PreconditionError(
            f"a Ray worker has Mixwell {__version__} and the server has {version}; install one release on all"
        )
    first, began, before = not _devices, time.monotonic(), vars(statistics).copy()
    counts_before = _counts()
    _start_upkeep()
    try:
        backend = backend_for(select_device(choice))
    except KernelError as error:
        raise PreconditionError(f"the Ray worker on node {node[:12]} cannot use {choice}: {error}") from None
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device)
    _devices.add(backend.device)
    try:
        value = _attempt(UnitContext(backend, _cache, key, shared), work)
    except Exception as error:
        if Faults(backend).is_fatal(error):
            os._exit(EXIT_STATUS)  # Ray runs the unit again, in a new process
        value = Payload.of(_picklable(error))
    return Outcome(
        value,
        f"{backend.device.type} ({backend.name})",
        node,
        first,
        time.monotonic() - began,
        [now - earlier for now, earlier in zip(_counts(), counts_before, strict=True)],
        {name: now - before[name] for name, now in vars(statistics).items()},
        memory.memory_of(backend.device),
    )


def _counts() -> list[float]:
    return [metric.samples[0].value for counter in metrics.FORWARDED for metric in counter.collect()]


def _attempt(context: UnitContext, work: Payload) -> Payload:
    while True:
        function, arguments = work.open()
        try:
            return Payload.of(function(context, *arguments))
        except (MemoryError, RuntimeError) as error:
            if not (memory.is_out_of_memory(error) and _cache.forget()):
                raise
        gc.collect()


def _picklable(error: Exception) -> Exception:
    if memory.is_out_of_memory(error):
        return MemoryError(f"on a Ray worker: {error}")
    if isinstance(error, MixwellError | KernelError):
        return error
    fault = RuntimeError(f"on a Ray worker: {type(error).__name__}: {error}")
    fault.add_note("".join(traceback.format_exception(error)))
    return fault


def release_idle(idle_seconds: float) -> None:
    """Drop idle inputs, and return their memory: Ray may lend this GPU to another process next."""
    if _cache.forget(idle_seconds):
        gc.collect()
    for device in _devices.copy():
        memory.release_cached(device)


@functools.cache
def _start_upkeep() -> None:
    def sweep() -> None:
        while True:
            time.sleep(_KEEP_SECONDS / 4)
            release_idle(_KEEP_SECONDS)

    def reclaim(device: torch.device) -> None:
        if _cache.forget():
            gc.collect()

    gc.freeze()
    memory.reclaimers.append(reclaim)
    threading.Thread(target=sweep, name="mixwell-upkeep", daemon=True).start()
