"""Handlers stop between the parts of long work, which is where they take time slices and are cancelled."""

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell.v1 import chains_pb2, draws_pb2, target_pb2
from mixwell.wire import codec
from mixwell_kernels.density import base
from mixwell_kernels.mcmc import diagnostics
from mixwell_kernels.runtime import backend_for
from mixwell_server.base.memory import HOST
from mixwell_server.calls.core import Core
from mixwell_server.resources.chains import ChainSet
from mixwell_server.resources.retention import Retention
from mixwell_server.rpc import chains, draws
from mixwell_server.rpc.call import Call

MEAN = np.array([1.0, -20.0, 3.0])
TARGET = target_pb2.Target(gaussian={"mean": codec.encode(MEAN)})


class CountingCall(Call):
    checks = 0

    def check_cancelled(self):
        self.checks += 1


@pytest.fixture
def call():
    return CountingCall(Core(backend_for(HOST), Retention()), "ada")


def test_a_density_at_many_points_is_evaluated_in_parts(call, monkeypatch):
    monkeypatch.setitem(base._INSTRUCTIONS_BETWEEN_CHECKS, False, 1)
    points = np.random.default_rng(0).normal(size=(301, 3))
    request = chains_pb2.EvaluateDensityRequest(target=TARGET, positions=codec.encode(points))
    reply = chains.evaluate_density(call, request)
    assert call.checks == 10
    expected = torch.distributions.Normal(torch.from_numpy(MEAN), 1).log_prob(torch.from_numpy(points))
    np.testing.assert_allclose(codec.decode("values", reply.values), expected.sum(1))
    np.testing.assert_allclose(codec.decode("gradients", reply.gradients), MEAN - points)


def test_draws_are_summarised_in_parts(call, monkeypatch):
    monkeypatch.setitem(diagnostics._PASS_ELEMENTS, "cpu", 1)
    positions = np.random.default_rng(0).normal(size=(2, 20, 3))
    request = draws_pb2.CreateDrawsRequest(target=TARGET, positions=codec.encode(positions))
    made = draws.create_draws(call, request).resource
    table = codec.decode("summary", draws.get_draws(call, draws_pb2.GetDrawsRequest(id=made.id)).summary)
    assert call.checks == 2
    np.testing.assert_allclose(table[:, 0], positions.mean((0, 1)))


def test_smc_with_no_warm_up_still_checks_the_memory_for_tempering(call, monkeypatch):
    request = chains_pb2.CreateChainsRequest(target=TARGET, count=4, sampler={"smc": {"particles": 32}})
    made = chains.create_chains(call, request).chains.resource
    monkeypatch.setattr(call.get(ChainSet, made.id).chains, "warm_up_bytes", lambda iterations: 1 << 50)
    with pytest.raises(mx.LimitError, match="use fewer particles"):
        chains.step_chains(call, chains_pb2.StepChainsRequest(id=made.id, iterations=1))


def test_a_missing_target_is_named(call):
    with pytest.raises(mx.InvalidArgumentError, match="target is missing; set one of its graph, regression"):
        draws.create_draws(call, draws_pb2.CreateDrawsRequest())
