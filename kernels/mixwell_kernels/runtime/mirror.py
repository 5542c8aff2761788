"""Host copies of small device tensors that are read again and again.

Between a server's calls the processor's caches go cold, and one torch copy then costs as much as ten
calls to the driver.
"""

from typing import Any

import torch
from numpy.typing import NDArray

from mixwell_kernels.runtime.backend import Backend


class Mirror:
    """Every `queue` overwrites `arrays`, which are complete after the back end's next synchronise."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._layout: list[tuple[torch.dtype, torch.Size]] = []
        self._places: list[tuple[int, int]] = []  # addresses and sizes
        self.arrays: list[NDArray[Any]] = []

    def queue(self, *sources: torch.Tensor) -> None:
        layout = [(source.dtype, source.shape) for source in sources]
        if layout != self._layout:
            pinned = self._backend.device.type == "cuda"
            copies = [
                torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned) for dtype, shape in layout
            ]
            self._layout, self.arrays = layout, [copy.numpy() for copy in copies]
            self._places = [(copy.data_ptr(), copy.nbytes) for copy in copies]
        packed = [source.contiguous() for source in sources]
        self._backend.copy_to_host(
            [(*place, x.data_ptr()) for place, x in zip(self._places, packed, strict=True)]
        )

    def read(self, source: torch.Tensor) -> NDArray[Any]:
        self.queue(source)
        self._backend.synchronize()
        return self.arrays[0]
