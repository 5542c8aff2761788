"""Seeded random tensors, graphs and requests get a result or a clear status, and never a fault."""

import contextlib
import math

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import mixwell as mx
from mixwell.v1 import graph_pb2, target_pb2
from mixwell.wire import codec
from mixwell_kernels.compiler import OPERATIONS
from mixwell_server.rpc.dispatch import SERVICES, status_of
from tests.densities import density_of, message_of, spec_of
from tests.server.restarts import restartable
from tests.server.workloads import GAUSSIAN, pixels, table
from tests.serving import eventually

CLEAR = {"OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"}
SIZES = [1, pytest.param(10, marks=pytest.mark.long)]
INTEGERS = 0, 1, 2, 3, 7, -1, -5, 1 << 20, 2**31 - 1, 2**31, 2**32 - 1, 2**53, 2**63 - 1, 2**64 - 1, -(2**63)
REALS = 0.0, 0.5, 1.0, -1.0, 1e-320, 1e-30, 1e30, 1e308, -1e308, math.inf, -math.inf, math.nan
WORDS = "", "x", "float32", "diag", "tied", "marginalize", "poisson", "mixture", "\0", "é" * 3000, "../x"


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture(scope="module")
def lone():
    with restartable(durable=False) as server:
        yield server.start()


@pytest.fixture(scope="module")
def client(lone):
    with mx.connect(lone.address, retry_seconds=0) as mw:
        yield mw


@pytest.fixture(scope="module")
def requests(client):
    """A valid request for each method, as the client makes it."""
    mw, seen, method = client, {}, client._transport._method

    def recording(request, **options):
        seen[request.DESCRIPTOR.name] = type(request).FromString(request.SerializeToString())
        return method(request, **options)

    mw._transport._method = recording
    rows, vae = mw.upload(table(0, 40)), mw.create_vae(13, 9, 4)
    mw.create_vae(13, 9, 4, vae.state_dict())
    chains, fit = mw.create_chains(GAUSSIAN, 4, init=np.zeros(3)), mw.fit_vi(GAUSSIAN, max_steps=2)
    gmm = mw.fit_gmm(table(1, 40), 2, n_init=1, sample_weight=np.ones(40))
    job = mw.submit_gmm_batch([table(2, 40), rows], 2, n_init=1)
    for handle in fit.sample(30), chains.warmup(5).sample(5):
        handle.keep()
    x = pixels(0, 5)
    _ = (
        (chains.step(), chains.iteration, list(chains.stream(4)), mw.log_density(GAUSSIAN, np.zeros((2, 3)))),
        (gmm.step(table(3, 9)), gmm.partial_fit(table(3, 9)), gmm.predict(table(3, 9)), gmm.sample(3)),
        (
            gmm.refresh(),
            job.result()[0].id,
            job.cancel(),
            mw.vi_fit(fit.id),
            mw.data(rows.id),
            mw.resources(),
        ),
        (mw.importance(GAUSSIAN, GAUSSIAN, n=99), mw.reparameterize(*[np.zeros((2, 2, 3))] * 2, np.eye(2))),
        (
            vae.fit(x, 1, validation=x),
            vae.elbo(x),
            vae.log_likelihood(x, 3),
            vae.encode(x),
            vae.reconstruct(x),
        ),
        (mw.vae(vae.id), vae.history, mw.info(), mw.upload([1]).delete()),
    )
    mw._transport._method = method
    for service, _ in SERVICES:
        for request in (m.input_type for m in service.methods if not m.client_streaming):
            seen.setdefault(request.name, GetMessageClass(request)())
    return [seen[name] for name in sorted(seen)]


def tensors(shapes=None):
    shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4) if shapes is None else shapes
    return arrays.arrays(st.sampled_from(list(codec.WIRE_TYPES)), shapes)


def value_for(field, random, words):
    if field.cpp_type == Field.CPPTYPE_STRING:
        return random.randbytes(8) if field.type == Field.TYPE_BYTES else random.choice(words)
    if field.cpp_type in (Field.CPPTYPE_DOUBLE, Field.CPPTYPE_FLOAT):
        return random.choice(REALS)
    return random.random() < 0.5 if field.cpp_type == Field.CPPTYPE_BOOL else random.choice(INTEGERS)


def spoil(message, data, random, words):
    """Change one field, at any depth."""
    if message.DESCRIPTOR.name == "Tensor" and random.random() < 0.7:
        same_shape = (
            random.random() < 0.6 and 0 < math.prod(message.shape) < 999 and min([1, *message.shape]) > 0
        )
        return message.CopyFrom(
            codec.encode(data.draw(tensors(tuple(message.shape) if same_shape else None)))
        )
    if not message.DESCRIPTOR.fields:
        return None
    present = [field for field, _ in message.ListFields()]
    field = random.choice(present if present and random.random() < 0.6 else message.DESCRIPTOR.fields)
    held = getattr(message, field.name)
    repeated = hasattr(held, "extend")
    if random.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        key, value = (value_for(part, random, words) for part in field.message_type.fields)
        with contextlib.suppress(ValueError):  # out of the field's range
            held[random.choice([key, *held])] = value
    elif field.message_type and repeated:
        spoil(random.choice(held) if held and random.random() < 0.9 else held.add(), data, random, words)
    elif field.message_type:
        spoil(held, data, random, words)
    else:
        value = value_for(field, random, words)
        with contextlib.suppress(ValueError):  # out of the field's range
            if repeated:
                at = random.randint(0, len(held))
                held[at : at + 1] = [value]
            else:
                setattr(message, field.name, value)
    return None


def spoilt(message, data, words):
    random, changed = data.draw(st.randoms(use_true_random=True)), type(message)()
    changed.CopyFrom(message)
    for _ in range(random.randint(1, 3)):
        spoil(changed, data, random, words)
    return changed


@pytest.mark.parametrize("size", SIZES)
def test_requests(lone, client, requests, size):
    words, outcomes = (*WORDS, *(resource.id for resource in client.resources())), set()

    @seeded(12 * size)
    @given(st.data())
    def check(valid, data):
        request = spoilt(valid, data, words)
        if request.DESCRIPTOR.name == "DeleteResourceRequest":
            request.id += "?"  # the other requests need their resources
        method, code = client._transport._method(request), "OK"
        try:
            reply = method(request, timeout=0.5)
            if isinstance(reply, grpc.Call):
                list(reply)
        except grpc.RpcError as error:
            code = error.code().name
            assert code in {*CLEAR, "DEADLINE_EXCEEDED"} and len(error.details()) > 15, (error, request)
        outcomes.add(code)
        if code == "DEADLINE_EXCEEDED":  # valid, but long: its work must stop
            eventually(lambda: not lone.metric("mixwell_open_calls"), 130)

    for valid in requests:
        check(valid)
    assert outcomes >= CLEAR - {"FAILED_PRECONDITION"}
    assert not lone.metric("mixwell_rpc_errors_total", code="INTERNAL")


@pytest.mark.parametrize("size", SIZES)
def test_tensors(client, size):
    @seeded(60 * size)
    @given(tensors())
    def check(array):
        data = client.upload(array)
        assert data.download().tobytes() == array.tobytes() and data.shape == array.shape
        try:
            values, _ = client.log_density(mx.Gaussian(np.zeros(3)), data)
        except mx.InvalidArgumentError:
            assert array.ndim not in (1, 2) or array.shape[-1] != 3 or not np.isfinite(array).all()
        else:
            with np.errstate(over="ignore"):
                exact = -0.5 * (array.astype("f8") ** 2).sum(-1) - 1.5 * math.log(2 * math.pi)
            np.testing.assert_allclose(values[np.isfinite(exact)], exact[np.isfinite(exact)], rtol=1e-12)
        data.delete()

    check()


def varied_graph():
    graph = mx.Graph()
    x, scale = graph.parameter("x", mx.real(3, 3)), graph.parameter("scale", mx.positive(3))
    factor = (x @ x.transposed() + np.eye(3)).cholesky()
    rows = factor.triangular_solve(scale).take(graph.data("index", [2, 0, 1, 1])).cumsum()
    (last,), (steps,) = graph.scan(lambda c, e: ([(c[0] * e[0]).tanh()], [c[0]]), [scale.sum()], [rows])
    pieces = graph.concat([steps.group_sums([0, 1, 1, 0], 2), (scale > 1).where(scale, last).narrow(0, 1, 2)])
    graph.term("y", -pieces.reduce("logsumexp"), likelihood=True)
    return graph


@pytest.mark.parametrize("size", SIZES)
def test_graphs(size):
    """In this process, and as far as generated source: compiling each would take seconds."""
    valid, accepted = message_of(varied_graph()).graph, []
    words = (*OPERATIONS, "parameter", "data", "constant", "scan", "step", "carry", "index", "x", "")
    assert density_of(varied_graph()).dim == 12 and isinstance(valid, graph_pb2.Graph)

    @seeded(400 * size)
    @given(st.data())
    def check(data):
        graph = spoilt(valid, data, words)
        try:
            spec_of(target_pb2.Target(graph=graph)).build().code(1, gpu=False)
        except Exception as error:
            assert status_of(error)[0].name in CLEAR, graph
        else:
            accepted.append(graph)

    check()
    assert 0 < len(accepted) < 400 * size
