"""Loads and launches kernels through the CUDA driver, in torch's context and on its stream."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any, cast

import torch
from cuda.bindings import driver

from mixwell_kernels.errors import DeviceError, ToolchainError
from mixwell_kernels.runtime import loaded, nvrtc
from mixwell_kernels.runtime.backend import Backend, HostBuffer, Kernel, Launch, Memory
from mixwell_kernels.runtime.program import Program
from mixwell_kernels.runtime.signature import Signature

_FUNCTION = driver.CUfunction_attribute


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DeviceError(f"the CUDA driver failed with {result[0].name}")
    return result[-1]


class _Context:
    """Makes a device's primary context current, and puts another device's back afterwards."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


def _unload(context: _Context, module: Any) -> None:
    with context:
        driver.cuCtxSynchronize()
        driver.cuModuleUnload(module)


def _fill(module: Any, content: bytes, device: int) -> None:
    """It has finished when this returns, since the kernel may be launched on any stream."""
    found = driver.cuModuleGetGlobal(module, loaded.SYMBOL.encode())
    _checked(found)
    stream = torch.cuda.Stream(device)
    _checked(driver.cuMemcpyHtoDAsync(found[1], content, len(content), stream.cuda_stream))
    stream.synchronize()


class CudaKernel(Kernel):
    def __init__(self, backend: "CudaBackend", program: Program, name: str) -> None:
        super().__init__(Signature(program, name, backend.device))
        cubin = nvrtc.compile_cubin(program, backend.architecture)
        self._context, self._index = backend.context, backend.device.index
        with self._context:
            module = _checked(driver.cuModuleLoadData(cubin))
            weakref.finalize(self, _unload, self._context, module).atexit = False
            self._function = _checked(driver.cuModuleGetFunction(module, name.encode()))
            if program.loaded:
                _fill(module, program.loaded.content(), self._index)
            declared = _FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            static = _checked(driver.cuFuncGetAttribute(declared, self._function))
            dynamic = _FUNCTION.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, dynamic, backend.shared_limit - static))

    def _launch(self, blocks: int, threads: int, shared: int, packed: bytes) -> None:
        parameters = ctypes.c_char_p(packed)  # an array of one pointer, to the struct
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        with self._context:
            _checked(
                driver.cuLaunchKernel(
                    self._function, blocks, 1, 1, threads, 1, 1, shared, stream,
                    ctypes.addressof(parameters), 0,
                )
            )  # fmt: skip

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        with self._context:
            count = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, shared)
        return max(1, int(_checked(count)))


def _destroy(context: _Context, executable: Any) -> None:
    with context:
        driver.cuGraphExecDestroy(executable)  # the driver lets replays in flight finish


class CudaGraph:
    """Built node by node, since capturing a stream fails if another thread synchronises the device."""

    def __init__(self, backend: "CudaBackend", launches: Sequence[Launch]) -> None:
        self._context, self._index, self._launches = backend.context, backend.device.index, launches
        with self._context:
            graph = _checked(driver.cuGraphCreate(0))
            try:
                before: list[Any] = []
                for launch in launches:
                    node = self._add(graph, before, launch)
                    before = before if launch.leaf else [node]
                self._executable = _checked(driver.cuGraphInstantiate(graph, 0))
            finally:
                driver.cuGraphDestroy(graph)
        weakref.finalize(self, _destroy, self._context, self._executable).atexit = False

    @staticmethod
    def _add(graph: Any, before: list[Any], launch: Launch) -> Any:
        node, parameters = driver.CUDA_KERNEL_NODE_PARAMS(), ctypes.c_char_p(launch.packed)
        node.func, node.kernelParams = cast(CudaKernel, launch.kernel)._function, ctypes.addressof(parameters)
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
        node.sharedMemBytes = launch.shared
        return _checked(driver.cuGraphAddKernelNode(graph, before, len(before), node))

    def __call__(self) -> None:
        with self._context:
            _checked(driver.cuGraphLaunch(self._executable, torch._C._cuda_getCurrentRawStream(self._index)))


class CudaBackend(Backend):
    gpu = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        properties = torch.cuda.get_device_properties(device)
        if properties.major < 8:
            raise ToolchainError(
                f"{properties.name} has compute capability {properties.major}.{properties.minor}; "
                "Mixwell needs 8.0 or later. Use a newer card, or the CPU"
            )
        nvrtc.version()
        self.device, self.name = device, properties.name
        self.architecture = f"sm_{properties.major}{properties.minor}"
        self.processors = properties.multi_processor_count
        _checked(driver.cuInit(0))
        handle = _checked(driver.cuDeviceGet(device.index))
        shared = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        self.shared_limit = _checked(driver.cuDeviceGetAttribute(shared, handle))
        self.context = _Context(_checked(driver.cuDevicePrimaryCtxRetain(handle)))

    def _load(self, program: Program, name: str) -> Kernel:
        return CudaKernel(self, program, name)

    def graph(self, launches: Sequence[Launch]) -> CudaGraph:
        return CudaGraph(self, launches)

    def copy_to_host(self, buffers: Sequence[HostBuffer], sources: Sequence[torch.Tensor]) -> None:
        stream = torch._C._cuda_getCurrentRawStream(self.device.index)
        with self.context:
            for buffer, source in zip(buffers, sources, strict=True):
                _checked(driver.cuMemcpyDtoHAsync(buffer.address, source.data_ptr(), buffer.nbytes, stream))

    def synchronize(self) -> None:
        with self.context:
            _checked(driver.cuStreamSynchronize(torch._C._cuda_getCurrentRawStream(self.device.index)))

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info(self.device)
        reusable = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return Memory(free + reusable, total)
