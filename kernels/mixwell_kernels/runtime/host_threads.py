"""Limits the cores that torch uses for one thread's operations on the host."""

import ctypes

import torch

# OpenMP's and MKL's, which both hold for the calling thread alone. Not every build of torch has both.
_SETTERS = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")


def limit_own_cores(count: int) -> None:
    """For the rest of this thread's life. `torch.set_num_threads` would also limit every later thread."""
    torch.get_num_threads()  # at a thread's first call, torch applies its own limit
    library = ctypes.CDLL(torch._C.__file__)
    for name in _SETTERS:
        if hasattr(library, name):
            library[name](count)
