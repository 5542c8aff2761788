"""SciPy's BLAS and LAPACK, for CPU kernels that include blas.cuh."""

import ctypes
import functools

from threadpoolctl import threadpool_limits

SYMBOL = "mw_blas"
# In the order of blas.cuh. Each comes in single and in double precision.
_ROUTINES = ("gemm", "gemv", "trmm", "potrf", "trtri", "lauum", "getrf", "getri")


@functools.cache
def addresses() -> bytes:
    from scipy.linalg import cython_blas, cython_lapack

    # Chains have the cores already, and a threaded routine's sums would depend on how many there are.
    threadpool_limits(1, "blas")
    capsules = vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_type = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = pointer_type(("PyCapsule_GetPointer", ctypes.pythonapi))
    chosen = [capsules[precision + routine] for routine in _ROUTINES for precision in "sd"]
    return bytes((ctypes.c_void_p * len(chosen))(*(pointer_of(x, name_of(x)) for x in chosen)))
