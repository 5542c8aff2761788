"""Sizes of grids, tiles and padding, and the alignment that 16-byte accesses need (see piece.cuh)."""

import torch


def ceil_div(n: int, divisor: int) -> int:
    return -(-n // divisor)


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def next_power_of_two(n: int) -> int:
    return 1 << max(0, n - 1).bit_length()


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and starts on a 16-byte boundary, else a copy that does."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
