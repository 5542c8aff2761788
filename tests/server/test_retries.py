"""Connections that break while the server lives on."""

import contextlib
import threading
import time

import numpy as np
import pytest

import mixwell as mx
from mixwell.v1 import chains_pb2
from mixwell.wire.retries import RESUME
from tests.server.relay import Relay
from tests.server.workloads import GAUSSIAN, WIDE
from tests.serving import eventually


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as opened:
        yield opened


@pytest.fixture
def flaky(relay):
    with mx.connect(relay.address) as connection:
        yield connection


def twins(mw, flaky, target=GAUSSIAN, count=16, sampler=None):
    return (connection.create_chains(target, count, sampler, seed=5) for connection in (mw, flaky))


def iterations_in(seconds, chains):
    """Of twin chains, which it leaves untouched."""
    n, took = 16, 0.0
    while took < 0.1:
        n, began = 2 * n, time.perf_counter()
        chains.step(n)
        took = time.perf_counter() - began
    return int(n * seconds / took)


def cut_during_work(server, relay, **how):
    before = server.metric("mixwell_draws_total")

    def cut():
        eventually(lambda: server.metric("mixwell_draws_total") > before)
        relay.cut(**how)

    (cutter := threading.Thread(target=cut)).start()
    return cutter


def test_a_lost_answer_is_given_again(mw, flaky, relay):
    steady, chains = twins(mw, flaky, WIDE, 512, mx.HMC())
    relay.cut_after(10_000)
    np.testing.assert_array_equal(chains.step(3).positions, steady.step(3).positions)
    assert relay.cuts == 1 and chains.iteration == 3


@pytest.mark.parametrize("tell_server", [True, False], ids=["reset", "half-open"])
@pytest.mark.parametrize("call", ["step", "warmup", "sample", "stream"])
def test_interrupted_work_ends_as_if_it_had_not_been(mw, flaky, server, relay, call, tell_server):
    n = iterations_in(0.6, mw.create_chains(GAUSSIAN, 16, seed=5)) // 70 * 70
    work = {
        "step": lambda chains: chains.step(n).positions,
        "warmup": lambda chains: chains.warmup(2 * n).step_size,
        "sample": lambda chains: chains.sample(10, thin=n // 10)["x"],
        "stream": lambda chains: [block["x"] for block in chains.stream(7, block=2, thin=n // 7)],
    }[call]
    for cuts in 1, 2, 3:  # on a busy machine, the cut can come too late
        steady, chains = twins(mw, flaky)
        expected = work(steady), steady.step(0).positions, steady.iteration
        cutter = cut_during_work(server, relay, tell_server=tell_server)
        found, interrupted = work(chains), relay.cuts == cuts
        cutter.join()
        np.testing.assert_equal((found, chains.step(0).positions, chains.iteration), expected)
        if interrupted:
            break
    assert interrupted


@pytest.mark.parametrize("block", [1, 8], ids=["inline", "by id"])
def test_blocks_that_were_on_their_way_arrive_once_and_in_order(mw, flaky, relay, block):
    steady, chains = twins(mw, flaky, WIDE, 1024, mx.HMC())
    blocks = []
    for number, received in enumerate(chains.stream(48, block=block)):
        blocks.append(received["x"])
        if number == 1:
            time.sleep(0.3)  # the server runs ahead
            relay.cut_after(100_000)
    np.testing.assert_array_equal(np.concatenate(blocks, 1), next(steady.stream(48, block=48))["x"])
    assert relay.cuts == 1


def test_uploads_and_downloads_go_on(flaky, relay):
    array, before = np.random.default_rng(0).random(1 << 20), len(flaky.resources("data"))
    relay.cut_after(3 << 20, "up")
    data = flaky.upload(array)
    relay.cut_after(3 << 20)
    np.testing.assert_array_equal(data.download(), array)
    assert relay.cuts == 2 and len(flaky.resources("data")) == before + 1


def test_a_step_whose_answer_was_pushed_out_is_answered_from_its_chains(mw):
    chains, other = (mw.create_chains(WIDE, 2048, mx.HMC(), precision="float64") for _ in range(2))
    request = chains_pb2.StepChainsRequest(id=chains.id, iterations=1)
    first, method = mw._transport.call(request), mw._transport._method(request)

    def push_out():
        for _ in range(34):
            other.step(0)

    push_out()
    with pytest.raises(mx.MixwellError, match="already took effect"):
        mw._transport.call(request)
    assert method(request, metadata=[(RESUME, "0")]) == first and chains.iteration == 1
    chains.step()
    push_out()
    assert method.future(request, metadata=[(RESUME, "0")]).exception().code().name == "ABORTED"


def test_a_client_gives_up_after_its_retry_seconds(server):
    relay = Relay(server.address)
    with mx.connect(relay.address, retry_seconds=0.5) as mw:
        relay.close()
        began = time.monotonic()
        with pytest.raises(mx.UnavailableError, match="no server answers"):
            mw.resources()
        assert 0.5 <= time.monotonic() - began < 10
    with pytest.raises(mx.InvalidArgumentError, match="retry_seconds is -1"):
        mx.connect(server.address, retry_seconds=-1)
