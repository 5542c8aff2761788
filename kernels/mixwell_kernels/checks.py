"""Argument checks that the kernel families share."""

import secrets

import numpy as np
import torch

from mixwell_kernels.errors import InputError, LimitError

FLOAT_TYPES = (torch.float32, torch.float64)


def check_float(name: str, tensor: torch.Tensor, like: torch.Tensor | None = None) -> None:
    """Require float32 or float64, and the dtype and device of `like` if it is given."""
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} is a {type(tensor).__name__}; convert it with torch.as_tensor")
    if tensor.dtype not in FLOAT_TYPES:
        raise InputError(f"{name} has dtype {tensor.dtype}; convert it to float32 or float64")
    if like is not None and (tensor.dtype != like.dtype or tensor.device != like.device):
        raise InputError(
            f"{name} is {tensor.dtype} on {tensor.device}; convert it to {like.dtype} on {like.device}, "
            "like the other arguments"
        )


def check_shape(name: str, tensor: torch.Tensor, *shape: int | str) -> None:
    """Require a shape. A string stands for any positive length and names that axis."""
    fits = tensor.ndim == len(shape) and all(
        got > 0 if isinstance(wanted, str) else got == wanted
        for got, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        expected = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
        empty = " with no empty axis" if tensor.numel() == 0 else ""
        raise InputError(f"{name} has shape {tuple(tensor.shape)}; it must have shape ({expected}){empty}")


def check_tensor(
    name: str, tensor: torch.Tensor, *shape: int | str, like: torch.Tensor | None = None
) -> None:
    """`check_float`, and then `check_shape`."""
    check_float(name, tensor, like)
    check_shape(name, tensor, *shape)


def check_finite(name: str, tensor: torch.Tensor | None) -> None:
    """Name the first NaN or infinity. Waits for the device; allocates only when it fails."""
    if tensor is None or tensor.numel() == 0 or not tensor.is_floating_point():
        return
    if torch.stack(torch.aminmax(tensor.detach())).isfinite().all():
        return
    first = int((~tensor.isfinite()).flatten().to(torch.uint8).argmax())
    index = [int(i) for i in np.unravel_index(first, tensor.shape)]
    value = tensor[tuple(index)].item()
    raise InputError(
        f"{name}{index or ''} is {'NaN' if value != value else value}; remove or replace values "
        "that are not finite"
    )


def check_range(name: str, value: int, low: int, limit: int) -> None:
    """Require low <= value <= limit. Too small is bad input; too large is past a limit."""
    if not hasattr(value, "__index__"):
        raise InputError(f"{name} is {value!r}; it must be an integer")
    if value < low:
        raise InputError(f"{name} is {value}; it must be at least {low}")
    if value > limit:
        raise LimitError(f"{name} is {value:,}, past the limit of {limit:,}; use at most that")


def resolve_seed(seed: int | None) -> int:
    """Return a valid 64-bit seed: the one given, or a fresh one."""
    if seed is None:
        return secrets.randbits(63)
    if not hasattr(seed, "__index__") or not 0 <= seed < 2**64:
        raise InputError(f"seed is {seed}; it must be an integer from 0 to 2**64 - 1")
    return seed
