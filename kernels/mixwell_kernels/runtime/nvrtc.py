"""CUDA source to machine code. Needs neither a GPU nor a CUDA toolkit."""

import functools
import sys
from pathlib import Path

from mixwell_kernels.errors import ToolchainError
from mixwell_kernels.runtime import cache
from mixwell_kernels.runtime.child import run_compiler
from mixwell_kernels.runtime.program import SOURCE_ROOT, Program

_FLAGS = ("--std=c++17", "--device-as-default-execution-space", "--minimal")


@functools.cache
def version() -> str:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise ToolchainError(
            "NVRTC, the CUDA compiler library, was not found. Install a CUDA build of torch, or run "
            f"`pip install cuda-bindings nvidia-cuda-nvrtc` ({error})"
        ) from error
    return f"{major}.{minor}"


def compile_cubin(program: Program, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90", through the cache."""
    flags = (*_FLAGS, f"--gpu-architecture={architecture}")
    script = Path(__file__).with_name("nvrtc_main.py")
    command = [sys.executable, "-P", str(script), *flags, f"--include-path={SOURCE_ROOT}"]
    key = program.key("nvrtc", version(), *flags)
    return cache.fetch(key, lambda: run_compiler(command, program.source, program.text().encode()))
