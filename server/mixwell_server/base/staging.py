"""Copies results to the host beside the device's other work, and not in line behind it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

# Torch keeps pinned memory for reuse and never gives it back, so only this much is ever asked for.
_PINNED_BYTES = 32 << 20
_pinned_buffers = threading.Semaphore(16)


def mark_queued_work(device: torch.device) -> Callable[[], None]:
    """A function with which any thread can wait for the work that this thread has queued so far."""
    if device.type != "cuda":
        return lambda: None
    return torch.cuda.current_stream(device).record_event().synchronize


@contextlib.contextmanager
def staging_buffer(device: torch.device, size: int) -> Iterator[torch.Tensor]:
    """Host bytes to copy into from `device`, again and again."""
    pinned = device.type == "cuda" and size <= _PINNED_BYTES and _pinned_buffers.acquire(blocking=False)
    try:
        yield torch.empty(size, dtype=torch.uint8, pin_memory=pinned)
    finally:
        if pinned:
            _pinned_buffers.release()


def stage(device: torch.device, tensors: Iterable[torch.Tensor], buffer: torch.Tensor) -> NDArray[np.uint8]:
    """The tensors' bytes, end to end in `buffer`. What a generator computes runs on the copy stream too,
    which does not wait for other streams: its inputs must be complete, and outlive this call."""
    filled = 0
    with _on_copy_stream(device):
        for tensor in tensors:
            content = tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
            buffer[filled : filled + len(content)].copy_(content, non_blocking=True)
            filled += len(content)
    return buffer[:filled].numpy()


@contextlib.contextmanager
def _on_copy_stream(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with torch.cuda.stream(stream := _copy_stream(device)):
        try:
            yield
        finally:
            stream.synchronize()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, since each stream has its own cache of memory. Its short kernels go first."""
    return torch.cuda.Stream(device, priority=-1)
