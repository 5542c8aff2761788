"""What a device offers to the kernel families."""

import contextvars
import ctypes
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mixwell_kernels.runtime.program import Program
from mixwell_kernels.runtime.signature import Signature

_LOADED_KERNELS = 512


class Memory(NamedTuple):
    available: int  # bytes that new tensors can take
    total: int


class HostBuffer(NamedTuple):
    address: int  # pinned, if the device is a GPU
    nbytes: int


class Kernel(ABC):
    """A loaded entry point. On CUDA it runs on torch's current stream."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature

    def __call__(self, blocks: int, threads: int = 1, shared: int = 0, /, **arguments: Any) -> None:
        """Run `blocks` blocks with `shared` bytes each. A CPU block is one thread."""
        if blocks > 0:
            self._launch(blocks, threads, shared, self._signature.pack(arguments))

    def bind(self, blocks: int, threads: int = 1, shared: int = 0, /, **arguments: Any) -> "Launch":
        """The same launch, checked and packed once, to be made many times."""
        return Launch(self, blocks, threads, shared, self._signature.pack(arguments), arguments)

    @abstractmethod
    def _launch(self, blocks: int, threads: int, shared: int, packed: bytes) -> None: ...

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        """How many blocks one processor holds at once."""
        return 1


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    blocks: int
    threads: int
    shared: int
    packed: bytes
    arguments: Mapping[str, Any]  # keeps alive the tensors that `packed` points to
    leaf: bool = False  # no later launch of its graph depends on it

    def __call__(self) -> None:
        self.kernel._launch(self.blocks, self.threads, self.shared, self.packed)


class Backend(ABC):
    """One device. Choose a code path by `gpu`, not by the tensor: tests emulate a GPU on the CPU."""

    device: torch.device
    name: str  # the device's model
    gpu: bool
    processors: int  # multiprocessors, or cores
    shared_limit: int  # bytes of shared memory that one block may ask for

    def __init__(self) -> None:
        self.kernel = functools.lru_cache(_LOADED_KERNELS)(self._load)

    @abstractmethod
    def _load(self, program: Program, name: str) -> Kernel:
        """Compile `program`, or find it in the cache, and return its entry point `name`."""

    def kernel_in_background(self, program: Program, name: str) -> Future[Kernel]:
        """So that several programs compile side by side."""
        thread = ThreadPoolExecutor(1, "mixwell-compile")
        kernel = thread.submit(contextvars.copy_context().run, self.kernel, program, name)
        thread.shutdown(wait=False)
        return kernel

    def graph(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """A function that makes the launches in order. On CUDA it costs one launch."""

        def replay() -> None:
            for launch in launches:
                launch()

        return replay

    def copy_to_host(self, buffers: Sequence[HostBuffer], sources: Sequence[torch.Tensor]) -> None:
        """Queue copies of contiguous tensors behind this thread's kernels."""
        for buffer, source in zip(buffers, sources, strict=True):
            ctypes.memmove(buffer.address, source.data_ptr(), buffer.nbytes)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the kernels that this thread has launched."""

    @abstractmethod
    def memory(self) -> Memory: ...
