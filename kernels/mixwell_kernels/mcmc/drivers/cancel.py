"""Lets another thread abandon a launch of one long transition, which cannot be made any shorter."""

import contextlib
from collections.abc import Iterator

import torch

# A gradient of this many instructions hides the test of the brake. Below it, the kernel looks only
# between chains, and the longest trajectory still ends in a fraction of a second.
COSTLY_INSTRUCTIONS = 2000
_PERIOD_INSTRUCTIONS = 1 << 18  # a GPU reads the brake over the bus


def brake_period(instructions: float) -> int:
    """Gradients between two looks at the brake."""
    return max(1, int(_PERIOD_INSTRUCTIONS // max(instructions, 1)))


class Brake:
    """A word of host memory that sample.cu reads at `address`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self.address, self._word = memory.data_ptr(), memory.numpy()
        self.obeyed = False

    def pull(self) -> None:
        self._word[0] = 1

    @contextlib.contextmanager
    def armed(self, *written: torch.Tensor | None) -> Iterator[None]:
        """Waits for the launch inside. If the brake was pulled, sets `obeyed` and puts `written` back."""
        backups = [(tensor, tensor.clone()) for tensor in written if tensor is not None]
        with self._aside():
            yield
        self.obeyed = bool(self._word[0])
        if self.obeyed:
            self._word[0] = 0
            for tensor, backup in backups:
                tensor.copy_(backup)

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        """A stream of its own, so that other threads' short launches do not queue behind this one."""
        if self._device.type != "cuda":
            yield
            return
        stream = torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()
