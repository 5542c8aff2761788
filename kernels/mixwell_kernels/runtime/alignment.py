"""The memory layout that kernels with 16-byte accesses need (see piece.cuh)."""

import torch


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and starts on a 16-byte boundary, else a copy that does."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
