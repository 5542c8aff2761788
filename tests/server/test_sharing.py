"""Long work beside short, work whose caller has gone, full queues, and idle resources."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import mixwell as mx
from mixwell.v1 import chains_pb2, data_pb2, tensor_pb2
from mixwell_server.base.time_slices import TimeSlices
from tests.server.workloads import GAUSSIAN, WIDE, pixels, table
from tests.serving import eventually, running_server


def test_long_work_gets_time_slices_in_order_and_a_stalled_holder_loses_its_slot():
    slices, order, inside, most = TimeSlices(2), [], set(), []

    def work(name):
        for _ in range(10):
            slices.acquire(name, "ada", lambda: None)
            inside.add(name)
            order.append(name)
            time.sleep(0.005)
            most.append(len(inside))
            inside.remove(name)
        slices.release(name)

    for stalled in "ab":
        slices.acquire(stalled, "ada", lambda: None)
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(6)))
    assert max(most) == 2 and set(order[:12]) == set(range(6))


def test_short_calls_and_health_are_answered_beside_many_long_calls(mw, server):
    short, *long = (mw.create_chains(GAUSSIAN, 16, seed=seed) for seed in range(25))
    requests = [chains_pb2.StepChainsRequest(id=chains.id, iterations=10**9) for chains in long]
    running = [mw._transport._method(request).future(request) for request in requests]
    try:
        assert [short.step().iteration for _ in range(20)] == list(range(1, 21))
        with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=10)
        assert health.status == health.SERVING and not any(call.done() for call in running)
    finally:
        for call in running:
            call.cancel()
    eventually(lambda: not server.metric("mixwell_open_calls"))
    drawn = server.metric("mixwell_draws_total")
    assert all(chains.iteration for chains in long) and server.metric("mixwell_draws_total") == drawn


@pytest.mark.parametrize("how", ["deadline", "delete"])
def test_a_call_stops_inside_a_transition_that_would_take_minutes(mw, server, how):
    random = np.random.default_rng(0)
    target = mx.Regression(random.normal(size=(200_000, 3)), random.random(200_000) < 0.5)
    count = 2048 if mw.info().device.startswith("cuda") else 64
    chains = mw.create_chains(target, count, mx.HMC(1e-6, 1 << 15), np.zeros(3), precision="float64")
    request = chains_pb2.StepChainsRequest(id=chains.id, iterations=1)
    call = mw._transport._method(request).future(request, timeout=0.5 if how == "deadline" else None)
    time.sleep(0.5)
    if how == "delete":
        chains.delete()
    eventually(lambda: not server.metric("mixwell_open_calls"), 10)
    assert call.exception().code().name == {"deadline": "DEADLINE_EXCEEDED", "delete": "NOT_FOUND"}[how]
    assert how == "delete" or (chains.iteration == 0 and not chains.step(0).positions.any())


def test_a_job_of_huge_fits_does_not_hold_up_a_small_one(mw):
    huge = mw.submit_gmm_batch([table(0, 20_000)], 2, n_init=1, tol=0, max_iter=1_000_000)
    try:
        assert mw.submit_gmm_batch([table(1)], 2).result(timeout=60)[0].converged
        assert huge.status().state == "running"
    finally:
        huge.delete()


def test_open_calls_are_bounded_and_a_full_server_still_deletes(mw, server):
    limit, data, ended = mw.info().limits["owner_open_calls"], mw.upload([1.0]), threading.Event()

    def half_sent():
        header = {"dtype": tensor_pb2.D_TYPE_UINT8, "shape": [2]}
        yield data_pb2.UploadDataRequest(header=header).SerializeToString()
        ended.wait()

    with contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        for _ in range(limit):
            stack.callback(mw._transport._upload.future(half_sent()).cancel)
        eventually(lambda: server.metric("mixwell_open_calls") == limit)
        with pytest.raises(mx.LimitError, match=f"you have {limit} calls open"):
            mw.resources()
        data.delete()
    eventually(lambda: not server.metric("mixwell_open_calls"))


@pytest.mark.gpu
def test_idle_resources_leave_the_gpu_and_come_back_the_same(servers):
    def made(mw):
        chains = mw.create_chains(WIDE, 1 << 15, mx.HMC(), seed=0).warmup(30)
        data, vae = mw.upload(table(0, 1 << 20)), mw.create_vae(13, 9, 4, seed=0)
        post, gmm = chains.sample(16), mw.fit_gmm(data, 2, n_init=1, seed=0)
        vae.fit(pixels(0), 2, seed=0)
        return lambda: (
            chains.step().positions,
            post.extend(1)["x"][:99],
            gmm.predict(data),
            vae.fit(pixels(0), 2, seed=0) and vae.state_dict(),
        )

    with running_server("--device", "cuda", "--idle", "2s") as server, mx.connect(server.address) as mw:
        use = made(mw)
        use()
        busy = server.metric("mixwell_device_memory_bytes", state="allocated")
        held = (1 << 15) * 17 * 64 * 4
        eventually(lambda: server.metric("mixwell_device_memory_bytes", state="allocated") < busy - held)
        with mx.connect(servers("cuda").address) as steady:
            expected = made(steady)
            expected()
            np.testing.assert_equal(use(), expected())


def test_a_long_step_after_brief_ones_leaves_the_server_answering(mw):
    brief, whole = (mw.create_chains(GAUSSIAN, 2, mx.HMC(), seed=1) for _ in range(2))
    steps = [brief.step() for _ in range(100)]
    np.testing.assert_array_equal(steps[-1].positions, whole.step(100).positions)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(brief.step, 2_000_000_000)
        time.sleep(0.5)
        assert whole.step().iteration == 101 and not running.done()
        brief.delete()
        assert isinstance(running.exception(30), mx.NotFoundError)
