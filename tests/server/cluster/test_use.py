"""Owners, models of one's own, interruptions and mistakes, on a cluster."""

import json
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
import torch
from torch.distributions import Normal

import mixwell as mx
from tests.server.cluster.cases import assert_close
from tests.server.cluster.local import ADDRESS, isolated_cluster
from tests.server.workloads import GAUSSIAN, table
from tests.serving import SERVE, eventually

pytestmark = pytest.mark.long
ADA, BOB = "a" * 32, "b" * 32


@pytest.fixture(scope="module")
def cluster():
    """Its GPU exists only in Ray's books."""
    with isolated_cluster() as cluster:
        cluster.start_node(cpus=2, gpus=1)
        yield cluster


@pytest.fixture(scope="module")
def head(cluster):
    (tokens := cluster.folder / "tokens").write_text(f"ada:{ADA}\nbob:{BOB}\n")
    flags = "--ray", "auto", "--ray-device", "cpu", "--ray-split-rows", "1000", "--token-file", tokens
    return cluster.serve("--device", "cpu", *flags)


@pytest.fixture
def spread(head):
    with head.connect(token=ADA) as connection:
        yield connection


def log_prob(mean, y):
    return Normal(0.0, 10.0).log_prob(mean).sum() + Normal(mean, 2.0).log_prob(y).sum()


def test_a_traced_model_is_sampled_for_its_owner_alone(head, spread):
    y = np.random.default_rng(0).normal(7, 2, 50)
    post = spread.sample(mx.Model(log_prob, {"mean": mx.real()}, {"y": y}), 5, seed=0, until_ess=3000)
    variance = 1 / (1 / 100 + len(y) / 4)
    assert post["mean"].mean() == pytest.approx(variance * y.sum() / 4, abs=4 * np.sqrt(variance / 3000))
    assert post["mean"].var() == pytest.approx(variance, rel=4 * np.sqrt(2 / 3000))
    assert post.device.endswith("on Ray x 2") and not post.warnings
    job = spread.submit_gmm_batch([table(0)], 2)
    with head.connect(token=BOB) as other:
        for find in lambda: other.draws(post.id), lambda: other.job(job.id):
            with pytest.raises(mx.NotFoundError):
                find()


def test_a_split_fit_chooses_the_same_model(spread, servers):
    x, choices = table(0, 50_000), {"n_components": [1, 2], "covariance_type": ["full", "diag"], "seed": 0}
    with mx.connect(servers("cpu").address) as alone:
        found, exact = spread.fit_gmm(spread.upload(x), **choices), alone.fit_gmm(x, **choices)
    assert_close(found, exact)
    np.testing.assert_allclose(found.selection["bic"], exact.selection["bic"], rtol=1e-6)
    assert found.path == "fused+split+ray"
    with pytest.raises(mx.InvalidArgumentError, match="not positive definite"):
        spread.fit_gmm(np.ones((5000, 2)), init=mx.Mixture([1.0], [[0.0, 0.0]], [np.eye(2)]), reg_covar=0)


def test_ctrl_c_in_a_warm_up_frees_the_workers(cluster, head, spread, interruptible):
    def interrupt():
        eventually(lambda: head.metric("mixwell_draws_total") == draws and warming_up(), 120)
        os.kill(os.getpid(), signal.SIGINT)

    def warming_up():
        return head.metric("mixwell_rpc_calls_total", method="WarmUpChains") > calls and cluster.workers()

    draws, calls = (
        head.metric("mixwell_draws_total"),
        head.metric("mixwell_rpc_calls_total", method="WarmUpChains"),
    )
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        spread.sample(GAUSSIAN, warmup=1_000_000_000, seed=0)
    eventually(lambda: not cluster.workers() and not spread.resources("chains"), 20)
    assert spread.sample(GAUSSIAN, draws=10, warmup=0, seed=0).num_draws == 10


def test_waiting_behind_slow_units_does_not_shorten_rounds_or_turns(head, spread):
    """Otherwise each draw, and each entry of a job, would queue on its own."""

    def rounds():
        return head.metric("mixwell_ray_units_total", kind="advance_chains") / 2

    post, tables = spread.sample(GAUSSIAN, draws=8, seed=0), [table(seed) for seed in range(100)]
    spread.submit_gmm_batch(tables[:2], 2, n_init=1).result(60)
    slow = {"tol": 0, "n_init": 1, "max_iter": 3000}
    rivals = [spread.submit_gmm_batch([table(0, 2000)] * 100, 2, **slow) for _ in range(2)]
    job, before = spread.submit_gmm_batch(tables, 2, n_init=1), rounds()
    post.extend(1000)
    assert rounds() - before <= 3
    assert len({status.done for status in job.watch()} - {0}) <= 4 and job.status().done == len(tables)
    assert [rival.cancel().state for rival in rivals] == ["cancelled"] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU is real")
def test_a_worker_without_its_gpu_says_so_and_does_not_fall_back(cluster):
    with cluster.serve("--device", "cpu", "--ray", ADDRESS, name="gpu").connect() as mw:
        assert mw.info().device.endswith("cuda on Ray x 1")
        with pytest.raises(mx.PreconditionError, match=r"Ray worker.*(without CUDA|no usable GPU)"):
            mw.sample(GAUSSIAN)


def test_log_lines_have_only_the_servers_own_fields(cluster):
    flags = "--device", "cpu", "--ray", ADDRESS, "--ray-device", "cpu", "--metrics-listen", "off"
    server = cluster.start(*SERVE, *flags, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    with server.stderr:
        line = json.loads(next(line for line in server.stderr if "joined Ray" in line))
    cluster.kill(server)
    assert line.keys() == {"time", "level", "logger", "event", "workers", "gpu"}


def test_a_server_with_no_cluster_exits_with_the_remedy():
    with isolated_cluster() as empty:
        server = empty.start(*SERVE, "--device", "cpu", "--ray", ADDRESS, stderr=subprocess.PIPE, text=True)
        assert "Run `ray start`" in server.communicate(timeout=100)[1] and server.returncode == 1
