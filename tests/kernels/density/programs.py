"""Programs that cover every kernel, both precisions, and the ways in which warps share a tile."""

from types import SimpleNamespace

import torch

from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.mcmc.drivers.batched import BatchedDriver
from mixwell_kernels.mcmc.samplers.adaptive_nuts import AdaptiveNuts
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from tests.kernels.density import models

GPU = SimpleNamespace(gpu=True, shared_limit=99 * 1024, processors=100, architecture="sm_90")
GPU.memory = lambda: (80 << 30, 80 << 30)
_GROUPS = BatchedDensity(models.crossed().density, GPU, 64, torch.float32, 256)
_WIDE = BatchedDensity(models.logistic(256, 70).density, GPU, 32, torch.float64, 4)

BATCHED_PROGRAMS = [
    _GROUPS.row_programs[0],
    _GROUPS.program(BatchedDriver.kernel(AdaptiveNuts())),
    _WIDE.row_programs[0],
    _WIDE.program(BatchedDensity.evaluate_kernel),
    _WIDE.exchange_program,
]
CLUSTER_PROGRAM = BatchedDensity(models.hierarchical().density, GPU, 2048, torch.float32, 4).program(
    BatchedDriver.kernel(Nuts())
)
