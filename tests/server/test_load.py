"""Many clients at once, some of them badly behaved, and memory afterwards."""

import contextlib
import functools
import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

import mixwell as mx
from mixwell.v1 import chains_pb2, data_pb2, tensor_pb2
from tests.server import workloads
from tests.server.restarts import restartable
from tests.server.workloads import GAUSSIAN, WIDE, Client, positions, table
from tests.serving import eventually

MIB = 1 << 20


def cancelling(mw, choices, expire):
    """Yields where its chains were found after each stopped call, which a twin must reach too."""
    chains = mw.create_chains(GAUSSIAN, 16, seed=1)
    request = chains_pb2.StepChainsRequest(id=chains.id, iterations=10**8)
    while True:
        request.request_id, patience = "", choices.uniform(0.001, 0.1)
        call = mw._transport._method(request).future(request, timeout=patience if expire else None)
        time.sleep(patience)
        assert call.exception().code().name == "DEADLINE_EXCEEDED" if expire else call.cancel()
        yield positions(mw, chains.id)


def expiring(mw, choices):
    return cancelling(mw, choices, expire=True)


def reading_slowly(mw, choices):
    chains = mw.create_chains(WIDE, 256, mx.HMC(), seed=2)
    while True:
        first, blocks = chains.iteration, chains.stream(10**6, block=4)
        for number, block in enumerate(itertools.islice(blocks, choices.randint(1, 4)), 1):
            yield first + 4 * number, block["x"][:, -1]
            time.sleep(choices.uniform(0, 0.5))
        blocks.close()
        chains.delete()
        chains = mw.create_chains(WIDE, 256, mx.HMC(), seed=2)


def uploading_half(mw, choices):
    header = data_pb2.UploadDataRequest(header={"dtype": tensor_pb2.D_TYPE_UINT8, "shape": [32 * MIB]})
    while True:
        given_up, cancel = threading.Event(), choices.random() < 0.5

        def messages(given_up=given_up):
            yield header.SerializeToString()
            yield data_pb2.UploadDataRequest(chunk=bytes(MIB)).SerializeToString()
            given_up.wait()

        upload = mw._transport._upload.future(messages())
        time.sleep(choices.uniform(0, 0.2))
        assert not cancel or upload.cancel()
        given_up.set()
        assert cancel or upload.exception().code().name == "INVALID_ARGUMENT"
        yield


def asking_badly(mw, choices):
    junk = mw._transport._channel.unary_unary("/mixwell.v1.GmmService/FitGmm")
    slips = (
        lambda: mw.chains("chains-0"),
        lambda: mw.fit_gmm([[np.nan, 1.0]] * 9, 2),
        lambda: mw.create_chains(mx.Gaussian(np.zeros(16_000)), 1 << 24),
        lambda: mw.create_chains(GAUSSIAN, 4, init=np.ones(7)),
    )
    while True:
        with pytest.raises((mx.NotFoundError, mx.InvalidArgumentError, mx.LimitError)):
            choices.choice(slips)()
        assert junk.future(choices.randbytes(40)).exception().code().name == "INVALID_ARGUMENT"
        time.sleep(0.05)
        yield


def probing(mw, choices):
    stub = health_pb2_grpc.HealthStub(mw._transport._channel)
    while True:
        began = time.perf_counter()
        assert stub.Check(health_pb2.HealthCheckRequest(), timeout=30).status == 1
        yield time.perf_counter() - began
        time.sleep(0.05)


def cancelling_early(mw, choices):
    return cancelling(mw, choices, expire=False)


ORDERLY = [script for script in workloads.SCRIPTS for _ in range(2)]
UNRULY = [probing, *[cancelling_early, expiring, reading_slowly, uploading_half, asking_badly] * 5]


# A cycle makes eleven commits, and on a disk 1,000 of them spend minutes waiting for fsync.
QUICK_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"


@pytest.fixture(scope="module")
def own_servers():
    with contextlib.ExitStack() as stack:

        @functools.cache
        def on(device, durable, place="/tmp"):
            server = restartable("--listen", "127.0.0.1:0", device=device, durable=durable, place=place)
            return stack.enter_context(server).start()

        yield on


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def test_a_reader_that_leaves_during_a_write_is_no_fault(own_servers):
    server = own_servers(torch.device("cpu"), False)
    with mx.connect(server.address) as mw:
        data = mw.upload(np.zeros(32 * MIB, np.uint8))
        download = mw._transport._channel.unary_stream("/mixwell.v1.DataService/DownloadData")

        def leave(pause):
            chunks = download(data_pb2.DownloadDataRequest(id=data.id).SerializeToString())
            next(chunks)
            time.sleep(pause)
            chunks.cancel()

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(leave, np.linspace(0, 0.005, 400)))
        data.delete()
    eventually(lambda: not server.metric("mixwell_open_calls"))
    assert server.metric("mixwell_rpc_errors_total", method="DownloadData", code="CANCELLED")
    assert not server.metric("mixwell_rpc_errors_total", code="INTERNAL"), server.log()


@pytest.mark.parametrize(("seconds", "durable"), [(3, False), long(20, True)])
def test_32_clients_get_only_right_answers(own_servers, real_device, seconds, durable):
    server, scripts, stop = own_servers(real_device, durable), (ORDERLY + UNRULY)[:32], threading.Event()
    answers = [[] for _ in scripts]

    def run(number, script):
        with mx.connect(server.address) as mw:
            calls = script(Client(mw)) if script in ORDERLY else script(mw, random.Random(number))
            with contextlib.closing(calls):
                while not (stop.is_set() and answers[number]):
                    answers[number].append(next(calls))

    with ThreadPoolExecutor(len(scripts)) as threads:
        runs = [threads.submit(run, *pair) for pair in enumerate(scripts)]
        time.sleep(seconds)
        stop.set()
    for finished in runs:
        finished.result()
    eventually(lambda: not server.metric("mixwell_open_calls"))
    assert not server.metric("mixwell_rpc_errors_total", code="INTERNAL"), server.log()

    def of(*kinds):
        return [found for script, found in zip(scripts, answers, strict=True) if script in kinds]

    with mx.connect(server.address) as mw:
        for script in workloads.SCRIPTS:
            alone = list(itertools.islice(script(Client(mw)), max(map(len, of(script)))))
            for found in of(script):
                np.testing.assert_equal(found, alone[: len(found)], err_msg=script.__name__)
        for twin, seen in (
            (mw.create_chains(GAUSSIAN, 16, seed=1), of(cancelling_early, expiring)),
            (mw.create_chains(WIDE, 256, mx.HMC(), seed=2), of(reading_slowly)),
        ):
            for iteration, found, *_ in sorted(itertools.chain(*seen), key=lambda answer: answer[0]):
                np.testing.assert_array_equal(found, twin.step(iteration - twin.iteration).positions)
        for resource in mw.resources():
            assert resource.kind != "data" or mw.data(resource.id).nbytes < 32 * MIB
            mw.delete(resource.id)
    print(f"{sum(map(len, answers))} rounds; the slowest health check took {max(*of(probing)):.3f} s")


@pytest.mark.parametrize(("cycles", "durable"), [(60, False), long(1000, False), long(1000, True)])
def test_memory_returns_to_its_baseline(own_servers, real_device, cycles, durable):
    server = own_servers(real_device, True, QUICK_FOLDER) if durable else own_servers(real_device, False)
    process, rows = server.process, table(0, 100_000)

    def cycle(mw, number):
        """Each kind of resource in it holds about 1 MiB or more."""
        chains, data = mw.create_chains(WIDE, 2048, mx.HMC(), np.zeros(64), seed=0), mw.upload(rows)
        gmm = mw.create_gmm([0.5, 0.5], rows[:2], [np.eye(3)] * 2)
        gmm.step(data)
        made = [chains, data, gmm, mw.create_vae(784, 256, 8)]
        if number % (4 if cycles < 100 else 10) == 0:
            job = mw.submit_gmm_batch([data], init=gmm, max_iter=1)
            job.result()
            made += [job, chains.sample(2)]
        for handle in made:
            handle.delete()

    def used():
        return process.memory_info().rss, server.metric("mixwell_device_memory_bytes", state="allocated")

    with mx.connect(server.address) as mw:
        for number in range(12):
            cycle(mw, number)
        time.sleep(7 if cycles > 100 else 0)  # the server tidies up when it is quiet
        (host, device), count = used(), len(mw.resources())
        for number in range(cycles):
            cycle(mw, number)
        try:
            # The ledger, which has a bound, remembers each of a cycle's ten requests in under 1 KiB.
            eventually(lambda: (now := used())[0] < host + 16 * MIB + cycles * 10_240 and now[1] <= device)
        finally:
            print(f"host {(used()[0] - host) / MIB:+.1f} MiB, device {(used()[1] - device) / MIB:+.1f} MiB")
        assert len(mw.resources()) == count and not server.files()
