"""Mixwell's kernels: tensors in, tensors out, on CUDA or the CPU."""

from mixwell_kernels.errors import CompileError, InputError, KernelError, LimitError, ToolchainError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.importance.estimate import ImportanceEstimate, importance
from mixwell_kernels.importance.smoothed import psis
from mixwell_kernels.importance.tally import SmoothedEstimate
from mixwell_kernels.mcmc.hmc_step import HmcStep, hmc_step
from mixwell_kernels.mixture.step import EmStep, em_step
from mixwell_kernels.vae.bound import Elbo, elbo
from mixwell_kernels.vae.draws import LatentDraws, reparameterize
from mixwell_kernels.vae.weights import VaeWeights

__all__ = [
    "CompileError",
    "Elbo",
    "EmStep",
    "HmcStep",
    "ImportanceEstimate",
    "InputError",
    "KernelError",
    "LatentDraws",
    "LimitError",
    "Mixture",
    "SmoothedEstimate",
    "ToolchainError",
    "VaeWeights",
    "elbo",
    "em_step",
    "hmc_step",
    "importance",
    "psis",
    "reparameterize",
]
