"""Refuses work that cannot fit, before it starts, and gives unused memory back."""

import contextlib
import ctypes
import threading
from collections.abc import Callable

import torch

from mixwell.errors import LimitError
from mixwell_kernels.runtime import backend_for, host_memory
from mixwell_kernels.runtime.host_memory import ALWAYS_FITS, Space

HOST = torch.device("cpu")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_DELETE = "delete resources that you no longer need"

# Each frees what it can of a device on which work does not fit.
reclaimers: list[Callable[[torch.device], None]] = []
_reclaiming = threading.Lock()


def require_memory(device: torch.device, size: int, what: str, remedy: str = "use a smaller size") -> None:
    if size > ALWAYS_FITS and (free := _free_if_short(device, size)) is not None:
        raise LimitError(
            f"{what} would take {size / 2**30:,.2f} GiB of {device} memory, and {free / 2**30:,.2f} GiB "
            f"is free; {remedy}, or {_DELETE}"
        )


def require_headroom(what: str) -> None:
    """Many things that are each too small to be checked must not fill the host together."""
    if (free := host_memory.free_if_short(0)) is not None:
        raise LimitError(f"{what} would leave only {free / 2**30:,.2f} GiB of host memory free; {_DELETE}")


def _free_if_short(device: torch.device, size: int) -> int | None:
    if device == HOST:
        return host_memory.free_if_short(size)
    free, total = memory_of(device)
    if 0.9 * free < size <= 0.9 * total:
        _reclaim(device)
        free = memory_of(device).free
    return free if size > 0.9 * free else None


def _reclaim(device: torch.device = HOST) -> None:
    if _reclaiming.acquire(blocking=False):
        try:
            for reclaim in reclaimers:
                reclaim(device)
            if device == HOST:
                release_cached(device)
        finally:
            _reclaiming.release()


host_memory.reclaimers.append(_reclaim)


def memory_of(device: torch.device) -> Space:
    """On the host, within the limits of the process and of its cgroups."""
    return host_memory.space() if device == HOST else Space(*backend_for(device).memory())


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
