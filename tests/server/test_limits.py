"""Each limit is documented, and a request past it is refused quickly by a server with little memory."""

import contextlib
import re
import resource
import threading
from pathlib import Path

import numpy as np
import pytest

import mixwell as mx
from mixwell.modeling.graph import Value
from mixwell.v1 import chains_pb2, data_pb2, jobs_pb2, tensor_pb2
from mixwell_kernels.compiler import limits as compiler_limits
from mixwell_kernels.runtime import backend_for
from mixwell_server.base import memory
from mixwell_server.base.limits import LIMITS
from mixwell_server.base.quotas import Quotas
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.jobs.job import Job
from mixwell_server.jobs.kinds.gmm_batch import GmmBatch
from mixwell_server.resources.resource import Data
from mixwell_server.resources.retention import Retention
from mixwell_server.rpc import dispatch
from tests.server.restarts import restartable
from tests.server.workloads import GAUSSIAN, pixels, table

HEADROOM = 768 << 20
UINT8 = tensor_pb2.D_TYPE_UINT8


def normal(dim):
    return mx.Gaussian(np.zeros(dim))


def mixture(count, dim, kind="spherical"):
    covariances = {"spherical": np.ones(count), "diag": np.ones((count, dim)), "tied": np.eye(dim)}[kind]
    return np.ones(count) / count, np.zeros((count, dim)), covariances, kind


def upload_header(mw, shape):
    header = data_pb2.UploadDataRequest(header={"dtype": UINT8, "shape": shape}).SerializeToString()
    return mw._transport._repeating(lambda first, **_: mw._transport._upload(iter([first])), header)


def model(build):
    """`build(graph, x, n)` gives a term, from a scalar parameter."""

    def case(mw, n):
        graph = mx.Graph()
        graph.term("term", build(graph, graph.parameter("x", mx.real()), n))
        mw.create_chains(graph)

    return case


def repeated(step, value, times):
    for _ in range(times):
        value = step(value)
    return value


def scanned(graph, x, carries=1, length=2, inside=lambda value: value.tanh()):
    return graph.scan(lambda state, _: ([*map(inside, state)], []), [x] * carries, length=length)[0][0]


def nested(graph, x, depth):
    return scanned(graph, x, inside=lambda value: nested(graph, value, depth - 1)) if depth else x.tanh()


def folded(graph, x, n):
    data = graph.data("row", np.arange(2.0**14))
    return x * repeated(Value.tanh, data.reshape([2**14, 1]) + data, 5).sum()


def vae(mw):
    return mw.create_vae(13, 9, 4)


# Each makes a request that goes as far as `n`, which is one past the limit.
CASES = {
    "message_bytes": lambda mw, n: mw._transport.call(data_pb2.GetDataRequest(id="x" * n)),
    "tensor_bytes": lambda mw, n: upload_header(mw, [n]),
    "tensor_axes": lambda mw, n: upload_header(mw, [1] * n),
    "job_entries": lambda mw, n: mw._transport.call(jobs_pb2.SubmitGmmBatchRequest(entries=[{}] * n)),
    "chains": lambda mw, n: mw.create_chains(GAUSSIAN, n),
    "chain_iterations": lambda mw, n: mw.sample(GAUSSIAN, draws=n),
    "hmc_num_steps": lambda mw, n: mw.create_chains(GAUSSIAN, sampler=mx.HMC(num_steps=n)),
    "nuts_max_depth": lambda mw, n: mw.create_chains(GAUSSIAN, sampler=mx.NUTS(max_depth=n)),
    "model_dim": lambda mw, n: mw.create_chains(normal(n)),
    "graph_nodes": lambda mw, n: mw._transport.call(
        chains_pb2.CreateChainsRequest(target={"graph": {"nodes": [{}] * n}})
    ),
    "graph_node_axes": model(lambda graph, x, n: x.reshape([1] * n)),
    "graph_node_elements": model(lambda graph, x, n: x.broadcast([n])),
    "graph_work_elements": model(lambda graph, x, n: repeated(Value.tanh, x.broadcast([1 << 28]), 17)),
    "graph_folded_elements": model(folded),
    "scan_carries": model(lambda graph, x, n: scanned(graph, x, carries=n)),
    "scan_nesting": model(nested),
    "scan_serial_operations": model(lambda graph, x, n: scanned(graph, x, length=n)),
    "gmm_components": lambda mw, n: mw.fit_gmm(table(0, 2 * n), n),
    "gmm_columns_full": lambda mw, n: mw.fit_gmm(np.ones((9, n)), 2),
    "gmm_columns_diagonal": lambda mw, n: mw.fit_gmm(np.ones((9, n)), 2, "diag"),
    "gmm_columns_plus_components": lambda mw, n: mw.create_gmm(*mixture(n - 1000, 1000, "diag")),
    "gmm_covariance_entries": lambda mw, n: mw.fit_gmm(np.ones((99, 256)), n // 256**2 + 1),
    "gmm_missing_cells_per_row": lambda mw, n: mw.fit_gmm(
        np.array([[np.nan] * n + [1.0], *np.eye(n + 1)]), 2, missing="marginalize"
    ),
    "gmm_starts": lambda mw, n: mw.fit_gmm(table(0), 2, n_init=n),
    "gmm_iterations": lambda mw, n: mw.fit_gmm(table(0), 2, max_iter=n),
    "gmm_candidates": lambda mw, n: mw.fit_gmm(table(0), range(1, n + 1)),
    "gmm_draws": lambda mw, n: mw.create_gmm(*mixture(2, 3)).sample(n),
    "importance_samples": lambda mw, n: mw.importance(GAUSSIAN, GAUSSIAN, n=n),
    "importance_dim": lambda mw, n: mw.importance(normal(n), normal(n), n=99),
    "importance_components": lambda mw, n: mw.importance(mx.Mixture(*mixture(n, 3)), GAUSSIAN, n=99),
    "importance_matrix_entries": lambda mw, n: mw.importance(
        mx.Mixture(*mixture(n // 256**2 + 1, 256, "tied")), normal(256), n=99
    ),
    "importance_resample": lambda mw, n: mw.importance(GAUSSIAN, GAUSSIAN, n=99, resample=n),
    "vi_components": lambda mw, n: mw.fit_vi(GAUSSIAN, "mixture", n),
    "vi_full_covariance_dim": lambda mw, n: mw.fit_vi(normal(n), "fullrank"),
    "vi_steps": lambda mw, n: mw.fit_vi(GAUSSIAN, max_steps=n),
    "reparameterize_rows": lambda mw, n: vae(mw).sample(n),
    "reparameterize_components": lambda mw, n: mw.reparameterize(
        *[np.zeros((1, n, 1))] * 2, np.zeros((1, n))
    ),
    "reparameterize_dim": lambda mw, n: mw.reparameterize(*[np.zeros((1, n), "f4")] * 2),
    "vae_width": lambda mw, n: mw.create_vae(n, 1, 1),
    "vae_parameters": lambda mw, n: mw.create_vae(1 << 15, n >> 15, 1),
    "vae_batch_size": lambda mw, n: vae(mw).fit(pixels(0), batch_size=n),
    "vae_epochs": lambda mw, n: vae(mw).fit(pixels(0), n),
    "vae_likelihood_draws": lambda mw, n: vae(mw).log_likelihood(pixels(0), n),
}

# Within every limit, and far too large for the memory.
TOO_LARGE = {
    "upload": lambda mw: upload_header(mw, [1 << 30]),
    "chains": lambda mw: mw.create_chains(GAUSSIAN, 1 << 24),
    "draws": lambda mw: mw.sample(GAUSSIAN, draws=10**7),
    "block": lambda mw: next(mw.create_chains(GAUSSIAN).stream(10**7, block=10**7)),
    "warm-up": lambda mw: mw.create_chains(GAUSSIAN, 1 << 18).warmup(),
    "mixture draws": lambda mw: mw.create_gmm(*mixture(2, 3)).sample(10**8),
    "resampled draws": lambda mw: mw.importance(GAUSSIAN, GAUSSIAN, n=10**8, resample=10**8),
    "vae": lambda mw: mw.create_vae(1 << 14, 1 << 14, 1),
    "vae draws": lambda mw: vae(mw).sample(10**8),
    "vi draws": lambda mw: mw.fit_vi(GAUSSIAN, max_steps=0).sample(10**8),
}


@pytest.fixture(scope="module")
def capped():
    with restartable(durable=False) as server:
        process = server.start().process
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + HEADROOM,) * 2)
        with mx.connect(server.address) as mw:
            yield mw, process


@contextlib.contextmanager
def quickly(process):
    """By the server's own processor time, which a busy machine does not stretch."""
    before = sum(process.cpu_times()[:2])
    yield
    assert sum(process.cpu_times()[:2]) - before < 3


def test_every_limit_is_documented_with_its_value():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d,^ -]+) \|", page, re.MULTILINE)
    documented = {name: eval(value.replace(",", "").replace("^", "**")) for name, value in rows}
    assert documented == LIMITS


@pytest.mark.parametrize("name", CASES)
def test_a_request_past_a_limit_is_refused_with_the_figure(capped, name):
    mw, process = capped
    limit = mw.info().limits[name]
    with quickly(process), pytest.raises((mx.LimitError, mx.InvalidArgumentError)) as refusal:
        CASES[name](mw, limit + 1)
    assert re.search(rf"\b{limit}\b", re.sub(r"(?<=\d),(?=\d{3})", "", str(refusal.value)))


@pytest.mark.parametrize("name", TOO_LARGE)
def test_work_that_cannot_fit_is_refused_with_the_numbers(capped, name):
    mw, process = capped
    with (
        quickly(process),
        pytest.raises(mx.LimitError, match=r"would take [\d,.]+ GiB.* 0\.\d\d GiB is free"),
    ):
        TOO_LARGE[name](mw)


def lower_two_limits():
    """The real ones take a minute of silence, and a model of many seconds."""
    dispatch.UPLOAD_STALL_SECONDS, compiler_limits.MAX_EXPRESSIONS = 0.3, 500


def test_a_silent_upload_and_a_model_that_unrolls_too_far_are_refused():
    given_up = threading.Event()

    def messages():
        yield data_pb2.UploadDataRequest(header={"dtype": UINT8, "shape": [8]}).SerializeToString()
        given_up.wait()

    with restartable(durable=False, prepare=lower_two_limits) as server, server.start().connect() as mw:
        refusal = mw._transport._upload.future(messages(), timeout=30).exception()
        given_up.set()
        assert refusal.code().name == "DEADLINE_EXCEEDED" and "nothing for 0.3 s" in refusal.details()
        with pytest.raises(mx.LimitError, match="limit of 500 scalar operations"):
            model(lambda graph, x, n: repeated(Value.tanh, x, n))(mw, 501)
        assert not mw.resources() and not server.metric("mixwell_open_calls")


def test_counts_of_resources_jobs_and_calls_are_bounded(monkeypatch):
    monkeypatch.setattr("mixwell_server.resources.registry.MAX_RESOURCES", 3)
    monkeypatch.setattr("mixwell_server.calls.core.MAX_OPEN_CALLS", 2)
    core = Core(backend_for(memory.HOST), Retention(), quotas=Quotas(jobs=2))
    core.runner.stop()  # jobs then stay queued
    calls = [Transaction(core, owner) for owner in ("ada", "bo", "cy")]
    for call in calls[:2]:
        core.admission.admit(call, call.owner)
        core.runner.require_room("ada")
        job = calls[0].add(Job(GmmBatch(None, "error"), [], []))
        core.runner.submit(job, calls[0].find(Job, job.id))
    core.runner.require_room("bo")
    calls[1].add(Data(None))
    for refused, words in (
        (lambda: core.admission.admit(calls[2], "cy"), "the server has 2"),
        (lambda: core.runner.require_room("ada"), "2 unfinished jobs"),
        (lambda: calls[2].add(Data(None)), "limit of 3 resources"),
    ):
        with pytest.raises(mx.LimitError, match=words):
            refused()
