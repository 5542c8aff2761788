"""A sampler that the source knows nothing of needs only its two files and its registration."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import mixwell as mx
from mixwell_kernels.density.base import LEAPFROG_COST
from mixwell_kernels.mcmc.adaptation.windowed import WINDOWED
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.samplers import SAMPLERS
from mixwell_kernels.runtime import backend_for
from mixwell_server.resources.chains import ChainSet
from tests.densities import message_of, spec_of
from tests.moments import assert_moments
from tests.server.resources.test_chains import registered, sampled
from tests.server.saving import through_json

MEAN, COV = torch.tensor([3.0, -1.0]).double(), torch.tensor([[2.0, 0.6], [0.6, 0.5]]).double()


@dataclass(frozen=True)
class Langevin(Sampler):
    kind = "langevin"
    header = str(Path(__file__).with_name("langevin.cuh"))
    adaptation = WINDOWED
    step_cost = LEAPFROG_COST
    vectors = 2
    extra_statistics = ("energy_error",)

    stretch: float = 1.0

    def device_settings(self):
        return {"stretch": self.stretch}


@pytest.mark.parametrize("path", ["fused", "batched"])
def test_it_warms_up_samples_reports_and_is_saved(real_device, path, monkeypatch):
    monkeypatch.setitem(SAMPLERS, Langevin.kind, Langevin)
    spec = spec_of(message_of(mx.Gaussian(MEAN, COV)))
    chains = Chains.create(spec.build(), backend_for(real_device), 16, Langevin(0.9), seed=1, path=path)
    original = registered(ChainSet(spec, chains))
    list(original.warm_up(300))
    twin = registered(through_json(original, real_device))
    draws = sampled(original, 1000)
    assert twin.chains.state.sampler == Langevin(0.9)
    assert torch.equal(sampled(twin, 1000).read("x"), draws.read("x"))
    assert_moments(draws.read("x"), MEAN, COV.diagonal().sqrt())
    statistics = through_json(draws, real_device).statistics()
    accepted = (-statistics["energy_error"]).exp().clamp(max=1).float()
    torch.testing.assert_close(statistics["acceptance_rate"], accepted, rtol=1e-4, atol=1e-5)
