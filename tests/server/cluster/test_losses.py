"""Workers, Ray and the server die at work, and every result is what it would have been."""

import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import mixwell as mx
from mixwell.modeling.targets import encode_target
from mixwell.v1 import chains_pb2
from tests.server.cluster.cases import assert_close, assert_same_bits, assert_sampled
from tests.server.cluster.local import ADDRESS, isolated_cluster
from tests.server.workloads import GAUSSIAN, table
from tests.serving import eventually

pytestmark = pytest.mark.long
TABLES = [table(seed, 2000 + seed) for seed in range(150)]
SLOW = {"n_components": 4, "seed": 1, "tol": 0, "max_iter": 100, "n_init": 4}


@pytest.fixture(scope="module")
def cluster():
    with isolated_cluster() as cluster:
        cluster.start_node(cpus=2)
        yield cluster


def start(cluster, *flags):
    state = ["--state-dir", str(cluster.folder / "state")]
    return cluster.serve("--device", "cpu", "--ray", ADDRESS, "--ray-split-rows", "40000", *state, *flags)


@pytest.fixture(scope="module")
def heads(cluster):
    return [start(cluster)]


@pytest.fixture
def spread(heads):
    eventually(lambda: heads[-1].metric("mixwell_ray_workers") == 2)
    with heads[-1].connect(retry_seconds=120) as connection:
        yield connection


@pytest.fixture(scope="module")
def alone(servers):
    with mx.connect(servers("cpu").address) as connection:
        yield connection


@pytest.fixture(scope="module")
def exact(alone):
    return alone.submit_gmm_batch(TABLES, **SLOW).result()


def busy_worker(cluster):
    deadline = time.monotonic() + 60
    while not (workers := cluster.workers()):
        assert time.monotonic() < deadline
    return workers[0]


def under_way(job):
    status = next(status for status in job.watch() if status.done)
    assert not status.ended
    return status


def long_sample(mw):
    return mw.sample(GAUSSIAN, 4, 300, 20_000, thin=7501, seed=3)


def test_a_job_survives_a_killed_worker(cluster, heads, spread, exact):
    job = spread.submit_gmm_batch(TABLES, **SLOW)
    under_way(job)
    starts = heads[-1].metric("mixwell_ray_worker_starts_total")
    busy_worker(cluster).kill()
    assert_same_bits(job.result(120), exact)
    assert heads[-1].metric("mixwell_ray_worker_starts_total") > starts


def test_a_split_fit_survives_a_killed_worker(cluster, spread, alone):
    x, weights = table(0, 400_001).astype(float), np.arange(400_001) % 3
    x[::1000, 1] = np.nan
    options = SLOW | {"sample_weight": weights, "missing": "marginalize"}
    calm = spread.fit_gmm(x, **options)
    assert calm.path == "fused+marginalized+split+ray"
    assert_close(calm, alone.fit_gmm(x, **options))
    with ThreadPoolExecutor() as threads:
        fitting = threads.submit(spread.fit_gmm, x, **options)
        busy_worker(cluster).kill()
        assert not fitting.done()
        assert_same_bits([fitting.result()], [calm])


def test_sampling_survives_a_killed_worker_and_a_killed_server(cluster, heads, spread):
    calm = long_sample(spread)
    assert_sampled(calm)
    gradients = heads[-1].metric("mixwell_gradient_evaluations_total")
    with ThreadPoolExecutor() as threads:
        sampling = threads.submit(long_sample, spread)
        eventually(lambda: heads[-1].metric("mixwell_gradient_evaluations_total") > gradients)
        busy_worker(cluster).kill()
        eventually(lambda: heads[-1].metric("mixwell_gradient_evaluations_total") > 1.2 * gradients, 60)
        assert not sampling.done()
        cluster.kill(heads[-1].process)
        heads.append(start(cluster))
        np.testing.assert_array_equal(sampling.result()["x"], calm["x"])


def test_groups_give_the_same_draws_in_any_pieces_and_start_from_a_fit(spread):
    fit = spread.fit_vi(GAUSSIAN, "fullrank", seed=0)
    whole, pieces = (spread.sample(GAUSSIAN, 19, n, 100, init=fit, thin=3, seed=2) for n in (200, 1))
    np.testing.assert_array_equal(pieces.extend(199)["x"], whole["x"])
    assert_sampled(whole)
    assert whole.device.endswith("on Ray x 2") and whole.stats["n_steps"].mean() < 8
    steps = whole.stats["step_size"][:, 0]
    assert np.median(steps[:10]) != np.median(steps[10:])


def test_cancelling_frees_the_workers_and_keeps_what_was_done(cluster, heads, spread, exact):
    job = spread.submit_gmm_batch(TABLES, **SLOW)
    under_way(job)
    done = job.cancel().done
    results = job.result()
    assert_same_bits(results[:done], exact[:done])
    assert done < len(TABLES) and all(isinstance(each, mx.CancelledError) for each in results[done:])

    job = spread.submit_gmm_batch(TABLES[:2] * 2, **SLOW | {"max_iter": 1_000_000, "n_components": 30})
    eventually(lambda: len(cluster.workers()) == 2 and not time.sleep(1) and len(cluster.workers()) == 2)
    assert job.cancel().done == 0
    eventually(lambda: not cluster.workers() and not heads[-1].metric("mixwell_ray_open_units"), 10)
    assert_same_bits(spread.submit_gmm_batch(TABLES[:4], **SLOW).result(60), exact[:4])


def test_a_unit_that_is_always_lost_fails_its_job_alone(cluster, spread, exact):
    job, deadline = (
        spread.submit_gmm_batch(TABLES[:1], **SLOW | {"max_iter": 1_000_000}),
        time.monotonic() + 90,
    )
    while not (status := job.status()).ended:
        assert time.monotonic() < deadline
        for worker in cluster.workers():
            with contextlib.suppress(psutil.Error):
                worker.kill()
        time.sleep(0.2)
    assert status.state == "failed" and "lost the same unit of work 4 times" in status.error
    assert_same_bits(spread.submit_gmm_batch(TABLES[:2], **SLOW).result(60), exact[:2])


def test_a_job_survives_the_whole_cluster_and_waits_for_workers(cluster, heads, spread, exact):
    job = spread.submit_gmm_batch(TABLES, **SLOW)
    done = under_way(job).done
    cluster.kill(cluster.node)
    assert heads[-1].process.wait(150) != 0
    cluster.start_node(cpus=2)
    heads.append(start(cluster, "--ray-device", "cuda"))
    status = job.status()
    assert done <= status.done < len(TABLES) and "has no workers" in status.error
    heads[-1].process.send_signal(signal.SIGTERM)
    assert heads[-1].process.wait(30) == 0
    heads.append(start(cluster))
    assert_same_bits(job.result(120), exact)


def test_what_was_saved_with_a_cluster_goes_on_without_one(cluster, heads, spread):
    def warmed_up():
        with spread._transport.sending() as send:
            target = encode_target("target", GAUSSIAN, send)
        request = chains_pb2.CreateChainsRequest(count=4, seed=5, target=target, plan={"draws": 1})
        request.sampler.hmc_num_steps = 3
        return spread.chains(spread._transport.call(request).chains.resource.id).warmup(100)

    first, second = warmed_up(), warmed_up()
    job = spread.submit_gmm_batch(TABLES[:1], **SLOW)
    there, (fit,) = first.step(30), job.result()
    cluster.kill(heads[-1].process)
    heads.append(cluster.serve("--device", "cpu", "--state-dir", str(cluster.folder / "state")))
    here = second.step(30)
    np.testing.assert_array_equal(here.positions, there.positions)
    assert (there.path, here.path) == ("fused+ray", "fused") and "Ray" not in here.device
    assert job.result()[0].device == fit.device
