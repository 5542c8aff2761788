import numpy as np
import pytest
import torch

from examples.eight_schools import model as SCHOOLS
from mixwell_kernels import InputError
from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.kinds import chains_class
from mixwell_kernels.mcmc.samplers import SAMPLERS
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.mcmc.samplers.smc import Smc
from mixwell_kernels.mcmc.smc.particles import Particles
from mixwell_kernels.runtime import backend_for
from mixwell_server.cluster.chains import GroupedChains
from mixwell_server.cluster.pool import LocalPool
from mixwell_server.resources.chains import ChainSet
from mixwell_server.resources.draws import Draws
from tests import geometries
from tests.densities import message_of, spec_of
from tests.kernels.density.models import crossed
from tests.server.saving import through_json


def registered(resource):
    resource.id = "chains-1"
    return resource


def sampled(source, count):
    draws = Draws.empty(source, [])
    draws.make_room(source, count)
    list(draws.fill(source, count, 1))
    return draws


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_saved_chains_go_on_with_the_same_bits_and_saved_draws_read_the_same(real_device, precision):
    spec = spec_of(message_of(SCHOOLS))
    chains = Chains.create(spec.build(), backend_for(real_device), 16, Nuts(), seed=1, precision=precision)
    original = registered(ChainSet(spec, chains))
    list(original.warm_up(100))
    twin = registered(through_json(original, real_device))
    draws = sampled(original, 30)
    assert torch.equal(sampled(twin, 30).read("theta"), draws.read("theta"))
    restored = through_json(draws, real_device)
    assert torch.equal(restored.read_likelihood("effect"), draws.read_likelihood("effect"))
    assert restored.summary()[1] == draws.summary()[1]


@pytest.mark.parametrize("in_groups", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("sampler", [SAMPLERS["adaptive_nuts"](), Smc(particles=40)], ids=["default", "smc"])
def test_a_saved_change_of_variables_goes_on_with_the_same_bits(real_device, sampler, in_groups):
    spec, backend = spec_of(message_of(geometries.groups())), backend_for(real_device)
    chains = chains_class(sampler).create(spec.build(), backend, 4, sampler, seed=1)
    if in_groups:
        chains = GroupedChains.split(spec, chains, LocalPool(backend), lambda: None)
    original = registered(ChainSet(spec, chains))
    list(original.warm_up(300))
    twin = registered(through_json(original, real_device))
    draws = sampled(original, 60)  # more than the particles, which then move again
    assert torch.equal(sampled(twin, 60).read("theta"), draws.read("theta"))
    record = through_json(draws, real_device).record
    assert record == draws.record and record.reparameterized == ["theta"]
    assert len(record.log_evidences) == 4 * isinstance(sampler, Smc)


def test_tempering_that_is_stopped_begins_anew_and_gives_the_same_bits(real_device):
    spec, backend = spec_of(message_of(geometries.groups())), backend_for(real_device)
    whole, stopped = (
        registered(ChainSet(spec, Particles.create(spec.build(), backend, 4, Smc(particles=40), seed=1)))
        for _ in range(2)
    )
    reports = [trace.iterations for trace in whole.warm_up(500)]
    assert sum(reports) == 500 and np.count_nonzero(reports) > 5
    traces = stopped.warm_up(500)
    next(trace for trace in traces if trace.iterations)
    traces.close()
    stopped = registered(through_json(stopped, real_device))
    list(stopped.warm_up(500, again=True))
    assert torch.equal(sampled(stopped, 40).read("tau"), sampled(whole, 40).read("tau"))


@pytest.mark.long
def test_saved_batched_chains_stay_on_their_path_with_the_same_bits(real_device):
    spec = spec_of(message_of(crossed().model))
    chains = Chains.create(spec.build(), backend_for(real_device), 3, Nuts(), seed=1, path="batched")
    original = registered(ChainSet(spec, chains))
    list(original.warm_up(30))
    twin = registered(through_json(original, real_device))
    draws = sampled(twin, 10)
    assert torch.equal(sampled(original, 10).read("q"), draws.read("q"))
    assert through_json(draws, real_device).record.path == "batched"


def test_a_probe_is_checked_against_chains_in_groups():
    backend = backend_for(torch.device("cpu"))
    spec = TargetSpec.of_mixture(Mixture.gaussian(torch.zeros(1), None))
    whole = Chains.create(spec.build(), backend, 4, SAMPLERS["nuts"](), 0)
    held = ChainSet(spec, GroupedChains.split(spec, whole, LocalPool(backend), lambda: None))
    point = torch.ones(1, 1, dtype=torch.float64)
    value = torch.distributions.Normal(0 * point, 1).log_prob(point)[0]
    held.verify(Probe(point, value, -point, 1e-8))
    with pytest.raises(InputError, match="at a test point"):
        held.verify(Probe(point, value + 1, -point, 1e-8))
