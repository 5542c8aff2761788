"""Every CUDA source compiles for each supported architecture. No GPU is needed."""

import pytest
import torch

from mixwell_kernels.compiler.ops import ode
from mixwell_kernels.density.modes import climb
from mixwell_kernels.importance import moments
from mixwell_kernels.importance.layout import choose_layout as choose_importance_layout
from mixwell_kernels.importance.proposal import NOISE_PROGRAM
from mixwell_kernels.runtime import nvrtc
from mixwell_kernels.runtime.program import SOURCE_ROOT
from mixwell_kernels.vae import draws as latent_draws
from mixwell_kernels.vae import fused as fused_elbo
from mixwell_kernels.vae import step as vae_step
from mixwell_kernels.vae.rows import RowLayout
from mixwell_kernels.vi import approach
from tests.densities import density_of
from tests.equations import EQUATIONS
from tests.kernels.density.programs import BATCHED_PROGRAMS, CLUSTER_PROGRAM
from tests.kernels.mcmc.programs import MCMC_PROGRAMS
from tests.kernels.mixture.programs import MIXTURE_PROGRAMS

PROGRAMS = [
    *MIXTURE_PROGRAMS,
    *MCMC_PROGRAMS,
    *BATCHED_PROGRAMS,
    choose_importance_layout(True, 16, False, False, torch.float32, torch.float32).program,
    choose_importance_layout(True, 37, True, True, torch.float64, None).program,
    moments.program(torch.float32),
    NOISE_PROGRAM,
    ode.program(density_of(EQUATIONS["sir"].model()).systems[0], True, True),
    approach.program(True),
    climb.program(True),
    latent_draws.design("forward", True, torch.float32, 4, 64)[1],
    latent_draws.design("backward", True, torch.float64, 19, 13)[1],
    RowLayout.choose(True, 784).program("vae/elbo_batched.cu", torch.float32),
    fused_elbo.program(torch.float32, (784, 256, 32)),
    vae_step.program(True, torch.float32, fused=True),
    vae_step.program(True, torch.float64, fused=False),
    RowLayout.choose(True, 784).program("vae/likelihood.cu", torch.float32),
]


@pytest.mark.parametrize("architecture", ["sm_80", pytest.param("sm_90", marks=pytest.mark.long)])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.source)
def test_program_compiles(program, architecture):
    assert nvrtc.compile_cubin(program, architecture).startswith(b"\x7fELF")


def test_clusters_compile_where_they_exist():
    assert nvrtc.compile_cubin(CLUSTER_PROGRAM, "sm_90").startswith(b"\x7fELF")


def test_every_cuda_source_is_listed():
    sources = {str(path.relative_to(SOURCE_ROOT)) for path in SOURCE_ROOT.rglob("*.cu")}
    assert sources == {program.source for program in PROGRAMS}
