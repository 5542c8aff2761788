"""Which class runs a sampler."""

from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.samplers.smc import Smc
from mixwell_kernels.mcmc.smc.particles import Particles


def chains_class(sampler: Sampler) -> type[Chains]:
    return Particles if isinstance(sampler, Smc) else Chains
