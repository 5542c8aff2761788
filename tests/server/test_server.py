"""The wire contract, as a client in another language would meet it."""

import itertools
import re
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import mixwell as mx
from mixwell.v1 import chains_pb2, data_pb2, resources_pb2, tensor_pb2
from mixwell_server.base.settings import is_local
from mixwell_server.rpc.dispatch import SERVICES

ROOT = Path(__file__).parents[2]
FLOAT32 = tensor_pb2.D_TYPE_FLOAT32


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


def upload(channel, messages):
    method = "/mixwell.v1.DataService/UploadData"
    return channel.stream_unary(method, data_pb2.UploadDataRequest.SerializeToString).future(messages)


def header(*shape, **fields):
    return data_pb2.UploadDataRequest(header={"dtype": FLOAT32, "shape": shape, **fields})


def chunk(size):
    return data_pb2.UploadDataRequest(chunk=bytes(size))


def test_health_and_reflection_cover_every_service(channel):
    names = {service.full_name for service, _ in SERVICES}
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert names < set(reflected.get_services())
    assert reflected.FindFileContainingSymbol("mixwell.v1.ChainService").name == "mixwell/v1/chains.proto"
    for name in "", *names:
        status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name)).status
        assert status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("path", sorted(ROOT.glob("proto/mixwell/v1/*.proto")), ids=lambda path: path.name)
def test_every_field_and_call_has_a_comment_and_a_stub(path):
    lines = [line.strip() for line in path.read_text().splitlines()]
    stub = (ROOT / "client/mixwell/v1" / f"{path.stem}_pb2.pyi").read_text()
    for before, line in itertools.pairwise(lines):
        declared = re.fullmatch(r"(?:[\w.<>, ]+ )?(\w+) = \d+;|rpc .*", line)
        if declared:
            assert before.startswith("//"), line
            assert (declared[1] or "") in stub, "run make stubs"


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (
            {"dtype": FLOAT32, "shape": [3], "content": bytes(11)},
            mx.InvalidArgumentError,
            "11 bytes.*takes 12",
        ),
        ({"shape": [3], "content": bytes(12)}, mx.InvalidArgumentError, "no known dtype"),
        ({"dtype": FLOAT32, "shape": [-3, -1], "content": bytes(12)}, mx.InvalidArgumentError, "negative"),
        ({"dtype": FLOAT32, "shape": [0, 2**62]}, mx.InvalidArgumentError, "can exist"),
        ({}, mx.InvalidArgumentError, "mean is missing"),
        ({"data_id": "data-0"}, mx.NotFoundError, "no data has the id 'data-0'"),
    ],
)
def test_a_malformed_tensor_gets_its_status(mw, server, tensor, error, message):
    labels = {"method": "CreateChains", "code": error.code}
    before = server.metric("mixwell_rpc_errors_total", **labels)
    with pytest.raises(error, match=message):
        mw._transport.call(chains_pb2.CreateChainsRequest(target={"gaussian": {"mean": tensor}}))
    assert server.metric("mixwell_rpc_errors_total", **labels) == before + 1


def test_bytes_that_are_no_message_are_refused(channel):
    with pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/mixwell.v1.ChainService/StepChains")(b"\xff\xff\xff")
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("messages", "code", "words"),
    [
        ([], "INVALID_ARGUMENT", "no header"),
        ([header(4), chunk(8)], "INVALID_ARGUMENT", "sent 8 bytes"),
        ([header(4), chunk(20)], "INVALID_ARGUMENT", "sent 20 bytes"),
        ([header(4), header(4)], "INVALID_ARGUMENT", "second header"),
        ([header(2**40)], "RESOURCE_EXHAUSTED", "past the limit"),
    ],
)
def test_a_bad_upload_keeps_nothing(mw, channel, messages, code, words):
    before = mw.resources("data")
    refusal = upload(channel, iter(messages)).exception()
    assert refusal.code().name == code and words in refusal.details() and mw.resources("data") == before


def test_a_cancelled_upload_keeps_nothing_and_can_be_sent_again(mw, channel):
    before, half_sent, ended = mw.resources("data"), threading.Event(), threading.Event()

    def half():
        yield from (header(4, request_id="again"), chunk(8))
        half_sent.set()
        ended.wait()

    attempt = upload(channel, half())
    half_sent.wait()
    attempt.cancel()
    ended.set()
    answers = {upload(channel, iter([header(4, request_id="again"), chunk(16)])).result() for _ in range(2)}
    assert len(answers) == 1 and len(mw.resources("data")) == len(before) + 1


def test_a_repeated_request_takes_effect_once(mw):
    chains, call = mw.create_chains(mx.Gaussian(np.zeros(64)), 2048, mx.HMC()), mw._transport.call
    request = chains_pb2.StepChainsRequest(request_id=f"step {chains.id}", id=chains.id, iterations=3)
    assert call(request) == call(request) and chains.iteration == 3
    request.iterations = 4
    with pytest.raises(mx.InvalidArgumentError, match="another request"):
        call(request)
    warm_up = chains_pb2.WarmUpChainsRequest(request_id=f"warm {chains.id}", id=chains.id, iterations=5)
    assert [*mw._transport.stream(warm_up)][-1:] == [*mw._transport.stream(warm_up)] and chains.iteration == 8


def test_a_request_that_stopped_part_way_is_not_run_again(mw):
    chains = mw.create_chains(mx.Gaussian(np.zeros(64)), 2048, mx.HMC())
    request = chains_pb2.StepChainsRequest(request_id=f"long {chains.id}", id=chains.id, iterations=10**9)
    with pytest.raises(mx.MixwellError) as expired:
        mw._transport.call(request, timeout=1)
    stopped = chains.iteration
    with pytest.raises(mx.MixwellError, match="already took effect"):
        mw._transport.call(request)
    assert expired.value.code == "DEADLINE_EXCEEDED" and 0 < stopped == chains.iteration


def test_a_listing_comes_in_pages(mw):
    made = [mw.upload([number]).id for number in range(5)]
    request, listed = resources_pb2.ListResourcesRequest(kind="data", page_size=2), []
    while True:
        page = mw._transport.call(request)
        listed += [resource.id for resource in page.resources]
        assert len(page.resources) <= 2
        if not page.next_page_token:
            break
        request.page_token = page.next_page_token
    assert listed[-5:] == made and len(set(listed)) == len(listed)


def test_calls_are_counted_and_every_documented_metric_exists(mw, server):
    def figures():
        names = "calls_total", "duration_seconds_count", "received_bytes_total", "sent_bytes_total"
        return np.array([server.metric(f"mixwell_rpc_{name}", method="UploadData") for name in names])

    before = figures()
    mw.upload(np.zeros(1000))
    calls, timed, received, sent = figures() - before
    assert calls == timed == 1 and 8000 < received < 8200 and 0 < sent < 200
    with pytest.raises(mx.NotFoundError):
        mw.chains("none")
    exposed = set(re.findall(r"^# TYPE (mixwell_\w+)", server.metrics_page(), re.MULTILINE))
    documented = set(re.findall(r"`(mixwell_[a-z_]+)`", (ROOT / "docs/server.md").read_text()))
    assert {name for name in exposed if not name.endswith("_created")} == documented


def test_only_loopback_counts_as_local():
    assert all(map(is_local, ["127.0.0.1:1", "[::1]:1", "localhost:1", "unix:/s"]))
    assert not any(map(is_local, ["0.0.0.0:1", "[::]:1", "gpu-7:1"]))
