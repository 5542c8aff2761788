"""Warm-up leaves float32 before it learns a metric from chains that rounding has trapped."""

import pytest
import torch

from mixwell_kernels.density import precision
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.adaptive_nuts import AdaptiveNuts
from mixwell_kernels.runtime import backend_for
from tests.densities import density_of
from tests.geometries import latent_process_counts


@pytest.mark.long
def test_a_factorisation_that_fails_in_float32_does_not_spoil_the_metric(real_device, monkeypatch):
    """It works where chains start, and fails at lengths above 6, which are inside the posterior."""
    monkeypatch.setattr(precision, "likely_dtype", lambda *_: torch.float32)  # as on a GPU
    target = density_of(latent_process_counts())
    for seed in range(9):
        chains = Chains.create(target, backend_for(real_device), 4, AdaptiveNuts(), seed)
        list(chains.warm_up(1000))
        steps = sum(trace.steps for trace in chains.advance(50)) / (4 * 50)
        assert chains.dtype == torch.float64 and steps < 40, seed  # a spoilt metric needs hundreds
