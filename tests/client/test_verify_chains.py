"""A probe that the client computes while the server compiles."""

import numpy as np
import pytest

import mixwell as mx
from mixwell.modeling.probe import Probe, encode_probe
from mixwell.modeling.targets import Target
from mixwell.v1 import chains_pb2
from tests.serving import eventually, running_server

pytestmark = pytest.mark.filterwarnings("ignore::mixwell.MixwellWarning")


class LateProbe(Target):
    """The density -x^2. Its probe is wrong by `error`, and calls `meanwhile` first."""

    def __init__(self, error=0.0, meanwhile=lambda: None):
        self.error, self.meanwhile, self.graph = error, meanwhile, mx.Graph()
        self.graph.term("x", -(self.graph.parameter("x", mx.real()) ** 2))

    def _target_message(self, send):
        return self.graph._target_message(send)

    def _message_without_probe(self, send):
        def compute(send):
            self.meanwhile()
            values = np.array([-1 + self.error])
            return encode_probe(Probe(np.ones((1, 1)), values, np.full((1, 1), -2.0), 1e-8), send)

        return self._target_message(send), compute


def held(server):
    return server.metric("mixwell_resources", kind="chains")


def test_the_chains_are_made_while_the_probe_is_computed(mw, server):
    listed = mw.resources("chains")
    made = server.metric("mixwell_rpc_duration_seconds_count", method="CreateChains")

    def meanwhile():
        eventually(lambda: server.metric("mixwell_rpc_duration_seconds_count", method="CreateChains") > made)
        assert set(mw.resources("chains")) <= set(listed)

    chains = mw.create_chains(LateProbe(meanwhile=meanwhile), 4)
    assert chains.id in [each.id for each in mw.resources("chains")] and chains.step().iteration == 1
    chains.delete()


@pytest.mark.parametrize("call", ["sample", "create_chains"])
def test_a_failed_or_interrupted_check_leaves_no_chains(mw, server, call):
    before, moves = held(server), server.metric("mixwell_draws_total")

    def interrupt():
        eventually(lambda: server.metric("mixwell_rpc_duration_seconds_count", method="CreateChains") > made)
        raise KeyboardInterrupt

    with pytest.raises(mx.InvalidArgumentError, match="at a test point"):
        getattr(mw, call)(LateProbe(error=1), 4)
    made = server.metric("mixwell_rpc_duration_seconds_count", method="CreateChains")
    with pytest.raises(KeyboardInterrupt):
        getattr(mw, call)(LateProbe(meanwhile=interrupt), 4)
    eventually(lambda: held(server) <= before)
    assert server.metric("mixwell_draws_total") == moves


def test_chains_do_not_move_until_they_are_verified_and_that_is_saved(tmp_path):
    flags = "--device", "cpu", "--state-dir", str(tmp_path)
    with running_server(*flags) as server, mx.connect(server.address) as mw:
        with mw._transport.sending() as send:
            request = chains_pb2.CreateChainsRequest(
                target=LateProbe()._target_message(send), probe_follows=True
            )
        unverified = mw.chains(mw._transport.call(request).chains.resource.id)
        for move in unverified.step, unverified.warmup, unverified.sample, lambda: next(unverified.stream()):
            with pytest.raises(mx.PreconditionError, match="VerifyChains"):
                move()
        verified = mw.create_chains(LateProbe(), 4)
        server.process.kill()
    with running_server(*flags) as server, mx.connect(server.address) as mw:
        assert [each.id for each in mw.resources()] == [verified.id]
        mw._transport.call(chains_pb2.VerifyChainsRequest(id=unverified.id))
        assert mw.chains(unverified.id).step().iteration == 1
