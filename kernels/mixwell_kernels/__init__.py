"""Mixwell's kernels: tensors in, tensors out, on CUDA or the CPU."""

import sys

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

# A pickle names the module of each class in it. These are the names in release 0.1.0.
_MOVED = {
    "mcmc.hmc": HmcStep.__module__,
    "mixture.parameters": Mixture.__module__,
    "variational": __name__,
    "variational.bound": Elbo.__module__,
    "variational.draws": LatentDraws.__module__,
    "variational.weights": VaeWeights.__module__,
}
sys.modules.update({f"{__name__}.{old}": sys.modules[new] for old, new in _MOVED.items()})
