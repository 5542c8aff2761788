"""Finds the back end of a device."""

import os
import re
import threading
from pathlib import Path

import torch

from mixwell_kernels.errors import InputError, ToolchainError
from mixwell_kernels.runtime.backend import Backend
from mixwell_kernels.runtime.cpu import CpuBackend

backends: dict[torch.device, Backend] = {}
_creating = threading.Lock()


def backend_for(device: torch.device) -> Backend:
    if (known := backends.get(device)) is not None:
        return known
    if device.type == "cuda" and device.index is None:
        return backend_for(torch.device("cuda", torch.cuda.current_device()))
    with _creating:
        if device not in backends:
            backends[device] = _create(device)
        return backends[device]


def _create(device: torch.device) -> Backend:
    if device.type == "cpu":
        return CpuBackend()
    if device.type != "cuda":
        raise InputError(f"the tensors are on {device}; move them to a CUDA device or the CPU")
    try:
        from mixwell_kernels.runtime.cuda import CudaBackend
    except ImportError as error:
        raise ToolchainError(
            "CUDA kernels need the driver bindings; run `pip install cuda-bindings`"
        ) from error
    return CudaBackend(device)


def select_device(choice: str) -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N".

    "auto" means the CPU only on a machine with no GPU. A GPU that is there but unusable is an
    error, so that nobody runs slowly by accident.
    """
    named = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", choice)
    if not named:
        raise InputError(f"device is {choice!r}; use auto, cpu, cuda or cuda:N")
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available() and not _has_visible_card()):
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise ToolchainError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch, "
            "or choose the device `cpu`"
        )
    if not torch.cuda.is_available():
        raise ToolchainError(
            f"no usable GPU was found. Install an NVIDIA driver for CUDA {torch.version.cuda} (in a "
            "container, the NVIDIA Container Toolkit too), or choose the device `cpu`"
        )
    index, count = int(named[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"device is {choice}, but this machine has cuda:0 to cuda:{count - 1}")
    return torch.device("cuda", index)


def _has_visible_card() -> bool:
    """Whether an NVIDIA device is attached that the user has not hidden on purpose."""
    return "CUDA_VISIBLE_DEVICES" not in os.environ and any(Path("/dev").glob("nvidia[0-9]*"))
