"""Refuses work that cannot fit, before it starts, and gives unused memory back."""

import contextlib
import ctypes
import resource
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from mixwell.errors import LimitError
from mixwell_kernels.runtime import backend_for

HOST = torch.device("cpu")
# Asking the device costs more than a small allocation does.
_ALWAYS_FITS = 16 << 20
# The limit, the use, and the name in memory.stat of the use that can be reclaimed: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
CGROUP = Path("/sys/fs/cgroup")

# Each frees what it can of a device on which work does not fit.
reclaimers: list[Callable[[torch.device], None]] = []
_reclaiming = threading.Lock()
_reserved: dict[object, int] = {}


class Space(NamedTuple):
    free: int  # bytes
    total: int


def require_memory(device: torch.device, size: int, what: str, remedy: str = "use a smaller size") -> None:
    if size <= _ALWAYS_FITS:
        return
    free, total = memory_of(device)
    if 0.9 * free < size <= 0.9 * total and _reclaiming.acquire(blocking=False):
        try:
            for reclaim in reclaimers:
                reclaim(device)
        finally:
            _reclaiming.release()
        free = memory_of(device).free
    if size > 0.9 * free:
        raise LimitError(
            f"{what} would take {size / 2**30:,.2f} GiB of {device} memory, and {free / 2**30:,.2f} GiB "
            f"is free; {remedy}, or delete resources that you no longer need"
        )


def memory_of(device: torch.device) -> Space:
    """On the host, within the container's limit and the process's."""
    if device != HOST:
        return Space(*backend_for(device).memory())
    machine = psutil.virtual_memory()
    bounds = [Space(machine.available, machine.total), *_container_bounds(), *_process_bounds()]
    free = min(bound.free for bound in bounds) - sum(_reserved.copy().values())
    return Space(max(0, free), min(bound.total for bound in bounds))


def reserve(holder: object, size: int) -> None:
    """Count host memory that `holder` has yet to fill, and that the system still shows as free."""
    if size:
        _reserved[holder] = size
    else:
        _reserved.pop(holder, None)


def _container_bounds() -> Iterator[Space]:
    for limit_file, use_file, reclaimable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads "max"
            limit, use = (int((CGROUP / name).read_text()) for name in (limit_file, use_file))
            lines = (CGROUP / limit_file).with_name("memory.stat").read_text().splitlines()
            yield Space(limit - use + int(dict(map(str.split, lines))[reclaimable]), limit)


def _process_bounds() -> Iterator[Space]:
    for kind, use in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Space(limit - getattr(psutil.Process().memory_info(), use, 0), limit)


def keep_freed_buffers() -> None:
    """Start glibc's two thresholds at the ceilings that it would move them to over time.

    Below those, each call's message buffers go back to the system and are faulted in again, which in a
    virtual machine costs more than a step does. Call it before any thread starts.
    """
    with contextlib.suppress(AttributeError):  # only glibc has it
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        # Each thread's own arena would keep that much too, where `release_cached` cannot reach it.
        mallopt(_M_ARENA_MAX, 1)


def release_cached(device: torch.device) -> None:
    """Return what the allocators cache to the driver and the system."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    """Torch's CPU allocator raises a plain RuntimeError."""
    on_host = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_host or isinstance(error, MemoryError | torch.OutOfMemoryError)
