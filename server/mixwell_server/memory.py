"""Refuses work that cannot fit, before it starts."""

import psutil
import torch

from mixwell.errors import LimitError
from mixwell_kernels.runtime import backend_for

HOST = torch.device("cpu")
# Asking the device costs more than a small allocation does.
_ALWAYS_FITS = 16 << 20


def require_memory(device: torch.device, size: int, what: str, remedy: str = "use a smaller size") -> None:
    if size <= _ALWAYS_FITS:
        return
    free = psutil.virtual_memory().available if device == HOST else backend_for(device).memory()[0]
    if size > 0.9 * free:
        raise LimitError(
            f"{what} would take {size / 2**30:,.2f} GiB of {device} memory, and {free / 2**30:,.2f} GiB "
            f"is free; {remedy}, or delete resources that you no longer need"
        )
