"""Loads kernels as shared libraries and spreads their blocks over the cores."""

import _ctypes
import contextlib
import ctypes
import itertools
import os
import platform
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from mixwell_kernels.errors import ToolchainError
from mixwell_kernels.runtime import blas, cxx, host_memory, loaded
from mixwell_kernels.runtime.backend import Backend, Kernel, Memory
from mixwell_kernels.runtime.program import Program
from mixwell_kernels.runtime.signature import Signature

_libraries = itertools.count()
_NO_LIMIT = contextlib.nullcontext()


class _Launch(ctypes.Structure):
    """mw::Launch in platform.cuh."""

    _fields_ = [(name, ctypes.c_int64) for name in ("next", "blocks", "threads", "shared")]


def _fill(library: ctypes.CDLL, symbol: str, content: bytes) -> None:
    (ctypes.c_char * len(content)).in_dll(library, symbol).raw = content


def _remedy(error: OSError) -> str:
    """For a library that the loader refused."""
    if any(words in str(error) for words in ("failed to map segment", "not permitted", "Permission denied")):
        return "set TMPDIR to a folder that allows execution"
    return (
        f"`{cxx.compiler()}` builds for other libraries than this machine's. Name another compiler in CXX, "
        "such as /usr/bin/g++"
    )


class CpuKernel(Kernel):
    def __init__(self, backend: "CpuBackend", program: Program, name: str) -> None:
        super().__init__(Signature(program, name, backend.device))
        self._backend = backend
        # A private copy: it has loaded numbers of its own, and another process may evict the cached file.
        # The loader knows libraries by path, so no name is used twice.
        with tempfile.NamedTemporaryFile(prefix=f"mixwell-{next(_libraries)}-", suffix=".so") as file:
            file.write(backend.compile(program))
            file.flush()
            try:
                library = ctypes.CDLL(file.name)
            except OSError as error:
                raise ToolchainError(f"a compiled kernel did not load ({error}); {_remedy(error)}") from error
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        if program.loaded:
            _fill(library, loaded.SYMBOL, program.loaded.content())
        self._uses_blas = hasattr(library, blas.SYMBOL)
        if self._uses_blas:
            _fill(library, blas.SYMBOL, blas.addresses())
        self._function = library[name]
        self._function.argtypes, self._function.restype = [ctypes.c_char_p, ctypes.c_void_p], None
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def _launch(self, blocks: int, threads: int, shared: int, packed: bytes) -> None:
        with blas.ONE_THREAD if self._uses_blas else _NO_LIMIT:
            self._run_blocks(blocks, threads, shared, packed)

    def _run_blocks(self, blocks: int, threads: int, shared: int, packed: bytes) -> None:
        # Every thread takes blocks from one counter. The caller works too, so a launch finishes
        # even while other launches hold the whole pool.
        launch = _Launch(0, blocks, threads, shared)
        arguments = packed, ctypes.byref(launch)
        extra = min(blocks, self._backend.processors) - 1
        workers = [self._backend.pool.submit(self._function, *arguments) for _ in range(extra)]
        try:
            self._function(*arguments)
        finally:
            for worker in workers:
                if not worker.cancel():
                    worker.result()


class CpuBackend(Backend):
    gpu = False
    shared_limit = 1 << 30

    def __init__(self) -> None:
        super().__init__()
        cxx.compiler()
        self.device, self.name = torch.device("cpu"), _processor_name()
        self.processors = torch.get_num_threads()
        self._start_pool()
        os.register_at_fork(after_in_child=self._start_pool)

    def _start_pool(self) -> None:
        self.pool = ThreadPoolExecutor(max(1, self.processors - 1), "mixwell-cpu")

    def compile(self, program: Program) -> bytes:
        return cxx.compile_library(program)

    def _load(self, program: Program, name: str) -> Kernel:
        return CpuKernel(self, program, name)

    def synchronize(self) -> None:
        """CPU launches return when they are done."""

    def memory(self) -> Memory:
        return Memory(*host_memory.space())


def _processor_name() -> str:
    description = Path("/proc/cpuinfo")
    for line in description.read_text().splitlines() if description.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
