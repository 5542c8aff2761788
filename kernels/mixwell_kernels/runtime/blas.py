"""SciPy's BLAS and LAPACK, for CPU kernels that include blas.cuh."""

import ctypes
import functools
import threading
from collections.abc import Callable

SYMBOL = "mw_blas"
# In the order of blas.cuh. Each comes in single and in double precision.
_ROUTINES = ("gemm", "gemv", "trmm", "potrf", "trtri", "lauum", "getrf", "getri", "syevd")


# Of the functions that get and set the number of threads: in SciPy's wheels, in OpenBLAS and in MKL.
_THREAD_CONTROLS = (
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)


class OneThread:
    """Keeps the library to one thread while any launch is inside, and then gives the process its own back.

    Chains have the cores already, and a threaded routine's sums would depend on how many there are.
    threadpoolctl walks the loader's list under its lock, and can deadlock with a thread that loads a kernel.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._launches = 0
        self._threads = 1  # before the first of them

    @functools.cached_property
    def _controls(self) -> tuple[Callable[[], int], Callable[[int], object]]:
        from scipy.linalg import cython_blas

        library = ctypes.CDLL(cython_blas.__file__)
        found = (
            (library[getter], library[setter])
            for getter, setter in _THREAD_CONTROLS
            if hasattr(library, getter)
        )
        return next(found, (lambda: 1, lambda _: None))

    def __enter__(self) -> None:
        get_threads, set_threads = self._controls
        with self._lock:
            if not self._launches:
                self._threads = get_threads()
                set_threads(1)
            self._launches += 1

    def __exit__(self, *_: object) -> None:
        set_threads = self._controls[1]
        with self._lock:
            self._launches -= 1
            if not self._launches:
                set_threads(self._threads)


ONE_THREAD = OneThread()


@functools.cache
def addresses() -> bytes:
    from scipy.linalg import cython_blas, cython_lapack

    capsules = vars(cython_blas)["__pyx_capi__"] | vars(cython_lapack)["__pyx_capi__"]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_type = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = pointer_type(("PyCapsule_GetPointer", ctypes.pythonapi))
    chosen = [capsules[precision + routine] for routine in _ROUTINES for precision in "sd"]
    return bytes((ctypes.c_void_p * len(chosen))(*(pointer_of(x, name_of(x)) for x in chosen)))
