"""A few doubles of host memory that kernels write to, for results that the caller waits for anyway.

Reading them costs one synchronise, where a device tensor would cost an allocation and a copy too.
"""

import threading

import torch

from mixwell_kernels.runtime.backend import Backend


class Mailbox:
    """Pass `address` to a kernel as a `u64`. One thread owns it."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Every CUDA device sees pinned memory at its host address.
        memory = torch.zeros(4, dtype=torch.float64, device="cpu", pin_memory=backend.device.type == "cuda")
        self.address, self._values = memory.data_ptr(), memory.numpy()

    def collect(self) -> list[float]:
        """Wait for this thread's kernels, return what they wrote, and leave zeros."""
        self._backend.synchronize()
        values = self._values.tolist()
        self._values.fill(0)
        return values


class _Mailboxes(threading.local):
    def __init__(self) -> None:
        self.by_backend: dict[Backend, Mailbox] = {}


_own = _Mailboxes()


def mailbox_for(backend: Backend) -> Mailbox:
    """This thread's mailbox. It holds zeros, unless a call was interrupted before it collected."""
    boxes = _own.by_backend
    if backend not in boxes:
        boxes[backend] = Mailbox(backend)
    return boxes[backend]
