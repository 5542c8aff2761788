"""Float32 matrix products on CUDA, with the precision chosen for each call.

torch chooses between float32 and TF32 by a process-wide flag, which a server's threads cannot
share. So this calls the cuBLASLt that torch has loaded, on torch's memory and stream.
nvmath-python gives the same bits, but on an H100 it adds over 30 µs to a planned product that takes 35.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any, cast

import torch

from mixwell_kernels.errors import DeviceError, ToolchainError
from mixwell_kernels.runtime import backend_for

if TYPE_CHECKING:
    from mixwell_kernels.runtime.cuda import CudaBackend

# From cublasLt.h, cublas_api.h and library_types.h.
_FLOAT32 = 0
_COMPUTE_FLOAT32, _COMPUTE_TF32 = 68, 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
_RELU_BIAS = 6
_MAX_WORKSPACE, _MIN_ALIGNMENTS = 1, (5, 6, 7, 8)

_WORKSPACE_BYTES = 32 << 20
_ONE, _ZERO = byref(c_float(1)), byref(c_float(0))


class _Heuristic(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("state", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    name = f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}"
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise ToolchainError(f"{name} did not load ({error}); install torch's own CUDA build") from error
    library.cublasLtMatmul.argtypes = [*[c_void_p] * 14, c_size_t, c_void_p]
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise DeviceError(f"cublasLt{name} failed with status {status}")


@functools.cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    _call("Create", byref(handle))
    return handle


class _Plan:
    """The descriptors and the algorithm for one shape. Never changed, so threads share it.

    cuBLAS is column-major: it sees the product as weight^T (outputs, inputs) times x (inputs, rows).
    `by_rows` says, for x and for the weight, whether it is contiguous, or the transpose of a matrix that is.
    """

    def __init__(
        self, device: int, shape: tuple[int, int, int], by_rows: tuple[bool, bool], bias: int, tf32: bool
    ) -> None:
        rows, inputs, outputs = shape
        self.handle = _handle(device)
        self.operation = self._create("MatmulDesc", _COMPUTE_TF32 if tf32 else _COMPUTE_FLOAT32, _FLOAT32)
        self._set("MatmulDesc", self.operation, _TRANSPOSE_A, c_int(by_rows[1]))
        self._set("MatmulDesc", self.operation, _TRANSPOSE_B, c_int(not by_rows[0]))
        if bias:
            self._set("MatmulDesc", self.operation, _EPILOGUE, c_uint32(_RELU_BIAS))
            self._set("MatmulDesc", self.operation, _BIAS_POINTER, c_void_p(bias))
        self.weight, self.x, self.out = (
            self._create("MatrixLayout", _FLOAT32, c_uint64(height), c_uint64(width), c_int64(height))
            for height, width in (
                (inputs, outputs) if by_rows[1] else (outputs, inputs),
                (inputs, rows) if by_rows[0] else (rows, inputs),
                (outputs, rows),
            )
        )
        preference = self._create("MatmulPreference")
        self._set("MatmulPreference", preference, _MAX_WORKSPACE, c_uint64(_WORKSPACE_BYTES))
        for attribute in _MIN_ALIGNMENTS:
            self._set("MatmulPreference", preference, attribute, c_uint32(16))
        self.choice, found = _Heuristic(), c_int()
        _call(
            "MatmulAlgoGetHeuristic", self.handle, self.operation, self.weight, self.x, self.out, self.out,
            preference, 1, byref(self.choice), byref(found),
        )  # fmt: skip
        if not found.value:
            raise DeviceError(f"cuBLASLt has no kernel for a product of {rows} x {inputs} x {outputs}")

    def _create(self, kind: str, *arguments: Any) -> c_void_p:
        created = c_void_p()
        _call(f"{kind}Create", byref(created), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", created).atexit = False
        return created

    @staticmethod
    def _set(kind: str, descriptor: c_void_p, attribute: int, value: Any) -> None:
        _call(f"{kind}SetAttribute", descriptor, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


_plan = functools.lru_cache(512)(_Plan)


def product(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    tf32: bool,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ weight.T, or with a bias, relu(x @ weight.T + bias).

    All are 16-byte aligned and contiguous, though `x` and `weight` may be transposes of such.
    """
    (rows, inputs), outputs, device = x.shape, weight.shape[0], x.get_device()
    out = x.new_empty((rows, outputs)) if out is None else out
    by_rows = x.is_contiguous(), weight.is_contiguous()
    with cast("CudaBackend", backend_for(x.device)).context:
        plan = _plan(device, (rows, inputs, outputs), by_rows, 0 if bias is None else bias.data_ptr(), tf32)
        size = plan.choice.workspace
        workspace = x.new_empty(size, dtype=torch.uint8) if size else None
        _call(
            "Matmul", plan.handle, plan.operation, _ONE, weight.data_ptr(), plan.weight, x.data_ptr(), plan.x,
            _ZERO, out.data_ptr(), plan.out, out.data_ptr(), plan.out, byref(plan.choice),
            None if workspace is None else workspace.data_ptr(), size,
            torch._C._cuda_getCurrentRawStream(device),
        )  # fmt: skip
    return out
