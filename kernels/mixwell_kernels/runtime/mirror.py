"""Cheap ways to get a few results to the host: copies of small tensors, and memory that kernels write to.

Between a server's calls the processor's caches go cold, and one torch copy then costs as much as ten
calls to the driver.
"""

import threading
from typing import Any

import torch
from numpy.typing import NDArray

from mixwell_kernels.runtime.backend import Backend, HostBuffer


class Mirror:
    """Every `queue` overwrites `arrays`, which are complete after the back end's next synchronise."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._buffers: list[HostBuffer] = []
        self.arrays: list[NDArray[Any]] = []

    def queue(self, *sources: torch.Tensor) -> None:
        layout = [(source.dtype, source.shape) for source in sources]
        if layout != self._layout:
            pinned = self._backend.device.type == "cuda"
            copies = [torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=pinned) for x in sources]
            self._layout, self.arrays = layout, [copy.numpy() for copy in copies]
            self._buffers = [HostBuffer(copy.data_ptr(), copy.nbytes) for copy in copies]
        self._backend.copy_to_host(self._buffers, [source.contiguous() for source in sources])

    def read(self, source: torch.Tensor) -> NDArray[Any]:
        self.queue(source)
        self._backend.synchronize()
        return self.arrays[0]


class Mailbox:
    """A few doubles, which cost one synchronise to read. Pass `address` as a `u64`. One thread owns it."""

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


_thread = threading.local()


def mailbox_for(backend: Backend) -> Mailbox:
    """This thread's mailbox. It holds zeros, unless a call was interrupted before it collected."""
    boxes = vars(_thread).setdefault("mailboxes", {})
    if backend not in boxes:
        boxes[backend] = Mailbox(backend)
    return boxes[backend]
