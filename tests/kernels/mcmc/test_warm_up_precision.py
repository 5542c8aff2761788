"""Warm-up leaves float32 before it learns a metric from chains that rounding has trapped."""

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels.density import precision
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.adaptive_nuts import AdaptiveNuts
from mixwell_kernels.runtime import backend_for
from tests.densities import density_of

# In float32 this factorisation works where chains start, and fails at lengths above 6, inside the posterior.
PROGRAM = """
data { array[10] real x; array[10] int counts; }
parameters { real<lower=0> length, scale; vector[10] z; }
model {
  length ~ gamma(20, 4);
  scale ~ normal(0, 2);
  z ~ std_normal();
  counts ~ poisson_log(cholesky_decompose(add_diag(gp_exp_quad_cov(x, scale, length), 1e-9)) * z);
}
"""
DATA = {"x": np.arange(10) * 2, "counts": [55, 41, 20, 9, 7, 15, 38, 70, 64, 33]}


@pytest.mark.long
def test_a_factorisation_that_fails_in_float32_does_not_spoil_the_metric(real_device, monkeypatch):
    monkeypatch.setattr(precision, "likely_dtype", lambda *_: torch.float32)  # as on a GPU
    target = density_of(mx.from_stan(PROGRAM, DATA))
    for seed in range(9):
        chains = Chains.create(target, backend_for(real_device), 4, AdaptiveNuts(), seed)
        list(chains.warm_up(1000))
        steps = sum(trace.steps for trace in chains.advance(50)) / (4 * 50)
        assert chains.dtype == torch.float64 and steps < 40, seed  # a spoilt metric needs hundreds
