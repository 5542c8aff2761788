"""Compile, cache, load and launch: NVRTC for CUDA, ninja and C++ for the CPU."""

from mixwell_kernels.runtime.backend import Backend, Kernel
from mixwell_kernels.runtime.cache import statistics
from mixwell_kernels.runtime.devices import backend_for, select_device
from mixwell_kernels.runtime.program import Program

__all__ = ["Backend", "Kernel", "Program", "backend_for", "select_device", "statistics"]
