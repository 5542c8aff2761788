"""Mixwell's kernels: tensors in, tensors out, on CUDA or the CPU."""

from mixwell_kernels.errors import CompileError, InputError, KernelError, LimitError, ToolchainError

__all__ = [
    "CompileError",
    "InputError",
    "KernelError",
    "LimitError",
    "ToolchainError",
]
