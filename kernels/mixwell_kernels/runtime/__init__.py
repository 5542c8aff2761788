"""Compile, cache, load and launch: NVRTC for CUDA, ninja and C++ for the CPU.

One source builds both ways. It is written against a team (team.cuh): a thread, part of a warp, a warp or
a block on the GPU, and one thread with vectorised loops on the CPU. Tiled kernels have a separate CPU path.
Results repeat bit for bit because random numbers are addressed (philox.cuh), reductions have a fixed order,
and no kernel uses float atomics.
"""

from mixwell_kernels.runtime.backend import Backend, Kernel, Launch
from mixwell_kernels.runtime.cache import statistics
from mixwell_kernels.runtime.devices import backend_for, select_device
from mixwell_kernels.runtime.mirror import Mirror, mailbox_for
from mixwell_kernels.runtime.program import Program, precision_name
from mixwell_kernels.runtime.sizes import aligned, ceil_div, next_power_of_two, round_up
