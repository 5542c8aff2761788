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
from mixwell_server.base import memory
from mixwell_server.base.faults import EXIT_STATUS, Faults
from mixwell_server.cluster.parcel import Parcel
from mixwell_server.cluster.site import Cache, Site

_KEEP_SECONDS = 10.0
_cache = Cache()
_devices: set[torch.device] = set()  # that this process has used


@dataclass(frozen=True)
class Outcome:
    value: Parcel  # of the result, or of an exception
    device: str
    node: str
    first: bool  # of its process
    seconds: float
    em_rows: int
    compiles: int
    compile_seconds: float
    cache_hits: int
    memory: tuple[int, int]  # free and total


def perform(version: str, node: str, choice: str, work: Parcel, key: str, shared: Parcel | None) -> Outcome:
    """Errors are results, so that Ray repeats only units that were lost."""
    if version != __version__:
        raise PreconditionError(
            f"a Ray worker has Mixwell {__version__} and the server has {version}; install one release on all"
        )
    first, began, before = not _devices, time.monotonic(), vars(statistics).copy()
    _start_upkeep()
    try:
        backend = backend_for(select_device(choice))
    except KernelError as error:
        raise PreconditionError(f"the Ray worker on node {node[:12]} cannot use {choice}: {error}") from None
    if backend.device.type == "cuda":
        torch.cuda.set_device(backend.device)
    _devices.add(backend.device)
    here = Site(backend, _cache, key, shared)
    try:
        value = _attempt(here, work)
    except Exception as error:
        if Faults(backend).is_fatal(error):
            os._exit(EXIT_STATUS)  # Ray runs the unit again, in a new process
        value = Parcel.of(_portable(error))
    return Outcome(
        value,
        f"{backend.device.type} ({backend.name})",
        node,
        first,
        time.monotonic() - began,
        here.em_rows,
        statistics.compiles - before["compiles"],
        statistics.compile_seconds - before["compile_seconds"],
        statistics.hits - before["hits"],
        memory.memory_of(backend.device),
    )


def _attempt(here: Site, work: Parcel) -> Parcel:
    while True:
        unit, arguments = work.open()
        try:
            return Parcel.of(unit(here, *arguments))
        except (MemoryError, RuntimeError) as error:
            if not (memory.is_out_of_memory(error) and _cache.forget()):
                raise
        gc.collect()


def _portable(error: Exception) -> Exception:
    if memory.is_out_of_memory(error):
        return MemoryError(f"on a Ray worker: {error}")
    if isinstance(error, MixwellError | KernelError):
        return error
    fault = RuntimeError(f"on a Ray worker: {type(error).__name__}: {error}")
    fault.add_note("".join(traceback.format_exception(error)))
    return fault


def tidy(idle_seconds: float) -> None:
    """Drop idle inputs, and return their memory: Ray may lend this GPU to another process next."""
    if _cache.forget(idle_seconds):
        gc.collect()
    for device in _devices.copy():
        memory.give_back(device)


@functools.cache
def _start_upkeep() -> None:
    def keep_house() -> None:
        while True:
            time.sleep(_KEEP_SECONDS / 4)
            tidy(_KEEP_SECONDS)

    def relieve(device: torch.device) -> None:
        if _cache.forget():
            gc.collect()

    gc.freeze()
    memory.reliefs.append(relieve)
    threading.Thread(target=keep_house, name="mixwell-upkeep", daemon=True).start()
