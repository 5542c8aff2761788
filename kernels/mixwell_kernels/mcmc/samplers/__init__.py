"""Every sampler, by its kind."""

from collections.abc import Mapping
from typing import Any

from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.samplers import adaptive_nuts, hmc, nuts, smc

SAMPLERS: dict[str, type[Sampler]] = {
    sampler.kind: sampler for sampler in (hmc.Hmc, nuts.Nuts, adaptive_nuts.AdaptiveNuts, smc.Smc)
}


def restore_sampler(saved: Mapping[str, Any]) -> Sampler:
    """The inverse of `Sampler.saved`."""
    sampler = SAMPLERS[saved["kind"]]
    names = {key: name for name, key in sampler.saved_names.items()}
    return sampler(**{names.get(key, key): value for key, value in saved.items() if key != "kind"})
