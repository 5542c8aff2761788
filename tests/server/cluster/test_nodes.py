"""Two nodes of one worker each, as in the manifest. On CUDA they share the one card."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixwell as mx
from tests.server.cluster.cases import assert_close, assert_same_bits, assert_sampled
from tests.server.cluster.local import ADDRESS, isolated_cluster
from tests.server.workloads import GAUSSIAN, table
from tests.serving import eventually

DEVICES = pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module", params=DEVICES)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(kind):
    with isolated_cluster() as cluster:
        cluster.start_nodes(2, gpus=int(kind == "cuda"))
        yield cluster


@pytest.fixture(scope="module")
def head(cluster, kind):
    return cluster.serve("--device", kind, "--ray", ADDRESS, "--ray-split-rows", "40000")


@pytest.fixture
def spread(head):
    with head.connect() as connection:
        yield connection


@pytest.fixture
def alone(servers, kind):
    with mx.connect(servers(kind).address) as connection:
        yield connection


def units_by_node(head, unit):
    samples = [s for s in head.samples() if s.name == "mixwell_ray_units_total"]
    return [s.value for s in samples if s.labels["kind"] == unit]


def busy_workers(cluster):
    return eventually(lambda: len(found := cluster.workers()) == 2 and found, 60)


def test_each_part_of_a_split_fit_stays_on_its_node(head, spread, alone, kind):
    x = table(0, 100_001)
    options = {"seed": 1, "tol": 0, "max_iter": 20, "sample_weight": np.arange(len(x)) % 3}
    found = spread.fit_gmm(x, 2, **options)
    assert_close(found, alone.fit_gmm(x, 2, **options))
    assert found.path == "fused+split+ray" and found.precision == "float32"
    assert found.device.startswith(kind) and found.device.endswith("on Ray x 2")
    assert units_by_node(head, "sweep_rows") == [21, 21]


def test_two_groups_sample_the_target_in_any_pieces(spread, kind):
    whole, pieces = (spread.sample(GAUSSIAN, 32, n, seed=2) for n in (300, 7))
    np.testing.assert_array_equal(pieces.extend(293)["x"], whole["x"])
    assert_sampled(whole)
    assert whole.device.startswith(kind) and whole.device.endswith("on Ray x 2")


def test_a_job_survives_a_killed_worker(cluster, head, spread, alone):
    tables = [table(seed, 2000 + seed) for seed in range(4)]
    options = {"seed": 1, "tol": 0, "n_init": 1, "max_iter": 30_000}
    starts = head.metric("mixwell_ray_worker_starts_total")
    job = spread.submit_gmm_batch(tables, 2, **options)
    busy_workers(cluster)[0].kill()
    assert not job.status().ended
    exact = alone.submit_gmm_batch(tables, 2, **options).result(120)
    assert_same_bits(job.result(120), exact)

    def has_a_new_worker():
        """The survivor can end the first job alone, and a new worker counts only once it has answered."""
        spread.submit_gmm_batch(tables, 2, **options).result(120)
        return head.metric("mixwell_ray_worker_starts_total") > starts

    eventually(has_a_new_worker, 60)


@pytest.mark.long
def test_a_split_fit_survives_a_lost_node(cluster, head, spread):
    x, options = table(0, 100_001), {"seed": 1, "tol": 0, "max_iter": 500}
    calm = spread.fit_gmm(x, 2, **options)
    before = head.metric("mixwell_ray_units_total")
    with ThreadPoolExecutor() as threads:
        fitting = threads.submit(spread.fit_gmm, x, 2, **options)
        eventually(lambda: head.metric("mixwell_ray_units_total") > before + 4)
        cluster.kill_node()
        assert not fitting.done()
        assert_same_bits([fitting.result(120)], [calm])
    eventually(lambda: head.metric("mixwell_ray_workers") == 1)
