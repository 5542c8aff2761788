"""The mixture programs that CI compiles for each architecture: every branch of every source."""

import torch

from mixwell_kernels.mixture.columns import starts_program
from mixwell_kernels.mixture.engine import update_program
from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.scoring import DRAW_PROGRAM
from mixwell_kernels.mixture.sweeps import incomplete_program
from mixwell_kernels.mixture.tiling import gpu_tiling

MIXTURE_PROGRAMS = [
    gpu_tiling(Shape(16, 64, "full"), torch.float32, torch.float32, 163 << 10, 108).program,
    gpu_tiling(Shape(3, 5, "diag"), torch.float32, torch.float64, 163 << 10, 108).program,
    incomplete_program(torch.float32, False),
    update_program(torch.float32, 8, variational=True),
    starts_program(torch.float32),
    DRAW_PROGRAM,
]
