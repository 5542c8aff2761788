import json

import pytest
import torch

from examples.eight_schools import model as SCHOOLS
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import backend_for
from mixwell_server.resources import registry
from mixwell_server.resources.chains import ChainSet
from mixwell_server.resources.draws import Draws
from mixwell_server.resources.resource import Snapshot
from tests.densities import message_of, recipe_of
from tests.kernels.density.models import crossed


def through_json(resource, device):
    saved = resource.snapshot()
    assert saved.format_version == 1 and not any(tensor.is_cuda for tensor in saved.tensors.values())
    return type(resource).restore(Snapshot(json.loads(json.dumps(saved.fields)), saved.tensors), device)


def sampled(source, count):
    draws = Draws.empty(source, [])
    draws.make_room(source, count)
    list(draws.fill(source, count, 1))
    return draws


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_saved_chains_go_on_with_the_same_bits_and_saved_draws_read_the_same(real_device, precision):
    recipe, resources = recipe_of(message_of(SCHOOLS)), registry.Registry()
    chains = Chains.create(recipe.build(), backend_for(real_device), 16, Nuts(), seed=1, precision=precision)
    original = resources.add(ChainSet(recipe, chains), "owner").resource
    list(original.warm_up(100))
    twin = resources.add(through_json(original, real_device), "owner").resource
    draws = sampled(original, 30)
    assert torch.equal(sampled(twin, 30).read("theta"), draws.read("theta"))
    restored = through_json(draws, real_device)
    assert torch.equal(restored.read_likelihood("effect"), draws.read_likelihood("effect"))
    assert restored.summary()[1] == draws.summary()[1]


@pytest.mark.long
def test_saved_batched_chains_stay_on_their_path_with_the_same_bits(real_device):
    recipe, resources = recipe_of(message_of(crossed().model)), registry.Registry()
    chains = Chains.create(recipe.build(), backend_for(real_device), 3, Nuts(), seed=1, path="batched")
    original = resources.add(ChainSet(recipe, chains), "owner").resource
    list(original.warm_up(30))
    twin = resources.add(through_json(original, real_device), "owner").resource
    draws = sampled(twin, 10)
    assert torch.equal(sampled(original, 10).read("q"), draws.read("q"))
    assert through_json(draws, real_device).record.path == "batched"
