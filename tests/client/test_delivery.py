"""Draws that travel while later ones are made."""

import contextlib
import signal
import sys
import threading

import numpy as np
import pytest

import mixwell as mx
from examples.eight_schools import model as SCHOOLS
from mixwell.v1 import chains_pb2, draws_pb2
from mixwell.wire import delivery, free_memory
from tests import serving
from tests.conftest import CUDA
from tests.server.relay import Relay
from tests.serving import eventually

pytestmark = pytest.mark.filterwarnings("ignore::mixwell.MixwellWarning")
SMALL_BLOCKS = (
    "from mixwell_server.resources import draws; draws._BLOCK_VALUES = 5000; "
    "import runpy; runpy.run_module('mixwell_server', run_name='__main__')"
)


@pytest.fixture(scope="module", params=["cpu", CUDA])
def server(request):
    """Its blocks have 11 draws of 17 chains of eight schools, so that a small result has many."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(serving, "SERVE", [sys.executable, "-c", SMALL_BLOCKS])
            started = stack.enter_context(serving.running_server("--device", request.param))
        yield started


def new_chains(mw):
    return mw.create_chains(SCHOOLS, 17, seed=1).warmup(50)


def read_whole(post):
    """As the client of an earlier release reads them."""
    transport = post._transport
    reply = transport.call(draws_pb2.ReadDrawsRequest(id=post.id, variables=list(post), statistics=True))
    return transport.arrays(reply.variables), transport.arrays(reply.statistics)


def assert_delivered(post):
    for found, expected in zip((post._values, post._stats), read_whole(post), strict=True):
        assert list(found) == list(expected)
        for name, array in expected.items():
            assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape)
            assert found[name].tobytes() == array.tobytes() and found[name].flags.writeable


def follows(server):
    return server.metric("mixwell_rpc_calls_total", method="FollowDraws")


@pytest.mark.parametrize(
    "options",
    [{}, {"thin": 3}, {"variables": ["theta", "tau"]}, {"until_ess": 3000}, {"precision": "float32"}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_delivered_draws_have_the_bits_of_a_later_read(mw, options):
    post = mw.sample(SCHOOLS, 17, 100, 50, seed=1, **options)
    assert post._layout.block_draws < 20
    assert_delivered(post)
    assert_delivered(post.extend(7))
    assert_delivered(mw.draws(post.id))


def test_draws_are_sent_once(mw, server):
    before = follows(server)
    mw.sample(SCHOOLS, 17, 100, 50).load()
    assert follows(server) == before + delivery.STREAMS


def test_blocks_arrive_while_sampling_goes_on_and_end_when_it_stops(mw):
    chains, transport = new_chains(mw), mw._transport
    replies = transport.stream(chains_pb2.SampleChainsRequest(id=chains.id, draws=100_000, thin=100))
    first = next(replies)
    arriving = delivery.Delivery(transport, first.draws_id, first.layout, ["mu"], statistics=False)
    arriving.start()
    eventually(lambda: arriving.received)
    assert not arriving.wait(0)
    replies.close()
    with pytest.raises(mx.PreconditionError, match="no call is making more"):
        eventually(lambda: arriving.wait(1))
    mw.delete(first.draws_id)


def test_the_sampler_does_not_wait_for_a_reader(mw):
    chains = mw.create_chains(mx.Gaussian(np.zeros(500)), 64, mx.HMC(num_steps=1), np.zeros(500))
    replies = mw._transport.stream(chains_pb2.SampleChainsRequest(id=chains.id, draws=400))
    draws_id = next(replies).draws_id
    stalled = mw._transport.chunks(draws_pb2.FollowDrawsRequest(id=draws_id, draws=400, variables=["x"]))
    next(stalled)
    assert list(replies)[-1].done == 400
    stalled.close()
    mw.delete(draws_id)


@pytest.mark.parametrize("cut_at", [2_000, 100_000, 300_000])
def test_a_broken_connection_changes_nothing(mw, server, cut_at):
    expected = new_chains(mw).sample(300)
    with contextlib.closing(Relay(server.address)) as relay, mx.connect(relay.address) as flaky:
        chains = new_chains(flaky)
        relay.cut_after(cut_at)
        post = chains.sample(300)
        assert relay.cuts == 1
        assert_delivered(post)
        np.testing.assert_equal((dict(post), post.stats), (dict(expected), expected.stats))


def test_ctrl_c_while_fetching_leaves_the_draws_on_the_server(mw, monkeypatch):
    def interrupt(self, seconds):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(delivery.Delivery, "wait", interrupt)
        post = new_chains(mw).sample(100)
    assert "Fetching was interrupted" in post.warnings[0] and not post._values
    assert_delivered(post.load())


def test_ctrl_c_while_sampling_delivers_the_draws_so_far(mw, server, interruptible):
    chains, sent = new_chains(mw), server.metric("mixwell_rpc_sent_bytes_total", method="FollowDraws")

    def interrupt():
        eventually(lambda: server.metric("mixwell_rpc_sent_bytes_total", method="FollowDraws") > sent)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    post = chains.sample(10_000, thin=500)
    assert 0 < post.num_draws < 10_000
    assert_delivered(post)
    eventually(lambda: not server.metric("mixwell_open_calls"))


def test_draws_stay_on_the_server_if_the_client_has_little_memory(mw, monkeypatch):
    monkeypatch.setattr(delivery, "_SMALL_BYTES", 0)
    monkeypatch.setattr(delivery, "free_bytes", lambda: 100_000)
    post = new_chains(mw).sample(100)
    assert not post._values and post["tau"].shape == (17, 100) and list(post._values) == ["tau"]


def test_free_memory_is_within_the_containers_limit(tmp_path, monkeypatch):
    files = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 5\ninactive_file 100"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(free_memory, "_CGROUP", tmp_path)
    assert free_memory.free_bytes() == 400


def test_a_stream_goes_on_from_any_byte_and_refuses_what_is_not_there(mw):
    post = new_chains(mw).sample(40)

    def content(**fields):
        request = draws_pb2.FollowDrawsRequest(**{"id": post.id, "draws": 40, "variables": ["mu"]} | fields)
        return b"".join(chunk.tobytes() for chunk in mw._transport.chunks(request))

    whole = content(statistics=True, block_stride=2)
    for offset in 1, len(whole) // 2, len(whole) - 1, len(whole), 2**63:
        assert content(statistics=True, block_stride=2, offset=offset) == whole[offset:]
    with pytest.raises(mx.NotFoundError, match="choose from"):
        content(variables=["nu"])
    with pytest.raises(mx.PreconditionError, match="has 40 draws"):
        content(draws=2**64 - 1)


def test_chunks_are_copied_into_rows_from_any_byte():
    for start in range(12):
        for end in range(start + 1, 13):
            found, expected = np.zeros((2, 3, 6), np.uint8)
            chunk = np.arange(1, end - start + 1, dtype=np.uint8)
            delivery.copy_into_rows(found[:, 1:5], start, chunk)
            expected[:, 1:5].flat[start:end] = chunk
            np.testing.assert_array_equal(found, expected)
