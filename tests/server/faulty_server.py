"""A CPU server whose device acts like a poisoned CUDA context once it meets a table of 77 rows.

A table of 78 rows raises the same error, but leaves the device sound.
"""

from mixwell_kernels.errors import DeviceError
from mixwell_kernels.mixture import fitting
from mixwell_kernels.runtime.cpu import CpuBackend, CpuKernel
from mixwell_server.__main__ import app

POISON, HARMLESS = 77, 78


def fail(*_):
    raise DeviceError("the CUDA driver failed with CUDA_ERROR_ILLEGAL_ADDRESS")


def fit_batch(sets, *arguments, sound=fitting.fit_batch):
    lengths = {len(rows) for rows in sets}
    if POISON in lengths:
        CpuBackend.synchronize = CpuKernel._launch = fail
    return fail() if lengths & {POISON, HARMLESS} else sound(sets, *arguments)


if __name__ == "__main__":
    fitting.fit_batch = fit_batch
    app()
