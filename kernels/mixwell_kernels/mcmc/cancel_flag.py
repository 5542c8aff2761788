"""Lets another thread abandon a long launch, such as one of a single slow transition."""

import contextlib
from collections.abc import Iterator

import torch


class CancelFlag:
    """A word of host memory that drivers/fused.cu reads at `address`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._word = memory.numpy()
        self.address = memory.data_ptr()
        self.undone = False  # whether the last watched launch was

    def set(self) -> None:
        self._word[0] = 1

    @contextlib.contextmanager
    def watch(self, *written: torch.Tensor | None) -> Iterator[None]:
        """Waits for the launch inside. If the flag was set, clears it and puts `written` back."""
        backups = [(tensor, tensor.clone()) for tensor in written if tensor is not None]
        with self._own_stream():
            yield
        self.undone = bool(self._word[0])
        if self.undone:
            self._word[0] = 0
            for tensor, backup in backups:
                tensor.copy_(backup)

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """So that other threads' short launches do not queue behind this one."""
        if self._device.type != "cuda":
            yield
            return
        stream = torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
