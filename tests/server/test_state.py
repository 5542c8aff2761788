"""The state folder, through a real server: full disks, damage, orderly stops and expiry."""

import re
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import mixwell as mx
from mixwell.cli import app
from mixwell.v1 import chains_pb2
from mixwell_server.rebuild import rebuild
from tests.server.restarts import restartable
from tests.server.workloads import GAUSSIAN, SCRIPTS, WIDE, Client, job_results, table
from tests.serving import eventually

UNLIMITED = resource.RLIM_INFINITY


@pytest.fixture(scope="module")
def durable():
    with restartable("--grace", "0", "--idle", "0.2s", "--lease", "2s") as server:
        yield server.start()


@pytest.fixture
def client(durable):
    with durable.connect() as connection:
        yield connection


@pytest.fixture
def steady(servers):
    with mx.connect(servers("cpu").address) as connection:
        yield connection


def test_a_second_server_is_refused(durable):
    with restartable("--state-dir", str(durable.state)) as second:
        assert not second.launch() and second.wait() == 1 and "in use by another server" in second.log()


def test_an_empty_state_dir_is_refused():
    with restartable("--state-dir", "") as server:
        assert not server.launch() and server.wait() == 1 and "--state-dir is empty" in server.log()


def test_a_disk_that_takes_no_more_refuses_changes_and_harms_nothing(durable, client, steady):
    chains, twin = (mw.create_chains(WIDE, 4200, mx.HMC(), seed=1) for mw in (client, steady))
    first, listed = chains.step(), client.resources()
    durable.process.rlimit(resource.RLIMIT_FSIZE, (100_000, UNLIMITED))
    try:
        for change in chains.step, lambda: chains.sample(2), lambda: client.upload(np.ones(20_000)):
            with pytest.raises(mx.LimitError, match=r"could not write to its state folder.*MiB free"):
                change()
        assert chains.iteration == 1 and client.resources() == listed
        np.testing.assert_array_equal(chains.step(0).positions, first.positions)
    finally:
        durable.process.rlimit(resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))
    np.testing.assert_array_equal(chains.step().positions, twin.step(2).positions)
    assert durable.metric("mixwell_state_errors_total", cause="write") >= 3
    assert len(durable.files(chains.id)) == 2
    chains.delete()
    assert not durable.files(chains.id)


def test_a_job_waits_for_the_disk(durable, client, steady):
    sets = [table(seed) for seed in range(150)]
    client.fit_gmm(sets[0], 2)  # loading a kernel writes a file too
    job = client.submit_gmm_batch(sets, 2, seed=0)
    durable.process.rlimit(resource.RLIMIT_FSIZE, (100, UNLIMITED))
    try:
        held_up = eventually(lambda: (status := job.status()).error and status)
        assert held_up.state == "running" and "could not write" in held_up.error
        with pytest.raises(mx.LimitError):
            job.cancel()
    finally:
        durable.process.rlimit(resource.RLIMIT_FSIZE, (UNLIMITED, UNLIMITED))
    expected = job_results(steady, steady.submit_gmm_batch(sets, 2, seed=0).id)
    np.testing.assert_equal(job_results(client, job.id), expected)
    assert job.status().error == ""


def test_a_damaged_file_loses_only_its_own_resource(durable, client):
    arrays = [np.arange(1000.0) + number for number in range(4)]
    before = durable.metric("mixwell_offloads_total")
    flipped, cut, removed, whole = (client.upload(array) for array in arrays)
    eventually(lambda: durable.metric("mixwell_offloads_total") >= before + 4)
    time.sleep(0.4)
    content = bytearray(durable.files(flipped.id)[0].read_bytes())
    content[4000] ^= 1
    durable.files(flipped.id)[0].write_bytes(content)
    durable.files(cut.id)[0].write_bytes(content[:4000])
    durable.files(removed.id)[0].unlink()
    for data in flipped, cut, removed:
        with pytest.raises(mx.DataLossError, match=f"{data.id} is damaged.*delete the resource"):
            data.download()
        data.delete()
    np.testing.assert_array_equal(whole.download(), arrays[3])


def test_a_damaged_job_spoils_no_listing_and_goes_on_once_its_file_is_back(durable, client):
    sound = client.submit_gmm_batch([table(0)], 2)
    sound.result()
    job = client.submit_gmm_batch([table(seed) for seed in range(60)], 2)
    durable.stop()
    (file,) = durable.files(f"{job.id}.tables")
    content = file.read_bytes()
    file.write_bytes(content[:100])
    durable.start()
    with pytest.warns(mx.MixwellWarning, match=f"{job.id} is damaged"):
        assert client.jobs()[-1].id == sound.id
    listing = CliRunner().invoke(app, ["jobs", "--address", durable.address]).output
    assert re.search(f"{sound.id} +done.*\n{job.id} +damaged", listing)
    file.write_bytes(content)
    assert len(job.result(timeout=60)) == 60


def test_a_rebuilt_index_brings_back_every_kind_of_resource(steady):
    with restartable() as server, server.start().connect() as mw:
        clients = [Client(mw) for _ in SCRIPTS]
        for script, each in zip(SCRIPTS, clients, strict=True):
            next(script(each))
        sets = [table(seed) for seed in range(60)]
        unfinished = mw.submit_gmm_batch(sets, 2, seed=0)
        server.stop()
        (server.state / "index.sqlite").write_bytes(b"?" * 5000)
        assert not server.launch() and server.wait() == 1 and "mixwell_server.rebuild" in server.log()
        rebuild(server.state)
        server.start()
        for id, (read, acknowledged) in (item for each in clients for item in each.kept.items()):
            np.testing.assert_equal(read(mw, id), acknowledged, err_msg=id)
        expected = job_results(steady, steady.submit_gmm_batch(sets, 2, seed=0).id)
        np.testing.assert_equal(job_results(mw, unfinished.id), expected)


def test_sigterm_saves_a_long_call_which_then_goes_on(durable, client, steady):
    chains, twin = (mw.create_chains(GAUSSIAN, 16, seed=2) for mw in (client, steady))
    answered = chains_pb2.StepChainsRequest(id=chains.id, iterations=2)
    first = client._transport.call(answered)
    twin.step(2)
    began = time.perf_counter()
    twin.step(2000)
    chains.step(2000)
    thin = round(2000 / (time.perf_counter() - began) / 2)  # about two seconds in all
    before = durable.metric("mixwell_draws_total")
    with ThreadPoolExecutor() as threads:
        sampling = threads.submit(chains.sample, 10, thin=thin)
        eventually(lambda: durable.metric("mixwell_draws_total") > before + 16 * thin)
        assert durable.stop(signal.SIGTERM) == 0
        durable.start()
        np.testing.assert_array_equal(sampling.result()["x"], twin.sample(10, thin=thin)["x"])
    assert 0 < durable.metric("mixwell_draws_total") < 16 * 9 * thin
    assert client._transport.call(answered) == first and chains.iteration == twin.iteration


def test_a_killed_client_loses_its_one_shot_results_and_a_live_one_does_not(durable, client):
    code = (
        "import os, sys, time, mixwell as mx; from tests.server.workloads import GAUSSIAN\n"
        "mw = mx.connect(sys.argv[1])\n"
        "lost, kept = (mw.sample(GAUSSIAN, 16, 20, 20) for _ in range(2))\n"
        "kept.keep(); print(kept.id, flush=True); time.sleep(0.5); os._exit(0)"
    )
    live = client.sample(GAUSSIAN, 16, 20, 20)
    before = {held.id for held in client.resources()}
    kept = subprocess.check_output([sys.executable, "-Wignore", "-c", code, durable.address], text=True)
    eventually(lambda: {held.id for held in client.resources()} == before | {kept.strip()})
    assert live.extend(5).num_draws == 25


def test_a_fit_from_a_batch_keeps_its_report_under_its_id(steady):
    (fit,) = steady.submit_gmm_batch([table(0)], [1, 2], max_iter=1, seed=7).result()
    reopened = steady.gmm(fit.id)
    for name in "log_likelihood", "bic", "converged", "iterations", "seed", "warnings", "precision", "path":
        assert getattr(reopened, name) == getattr(fit, name) is not None
    assert reopened.selection.equals(fit.selection)


@pytest.mark.long
def test_models_of_every_kind_go_on_after_a_kill():
    import pymc as pm

    with pm.Model() as classes:
        share = pm.Beta("share", 1, 1)
        pm.Deterministic("odds", share / (1 - share))
        pm.Normal("y", 3 * pm.Bernoulli("label", share, shape=4), 1, observed=[0.2, 2.5, 3.1, 1.4])
    program = """
    functions { vector flow(real t, vector y, real rate) { return -rate * y; } }
    parameters { real<lower=0> rate; }
    model { rate ~ exponential(1); 0.4 ~ normal(ode_rk45(flow, [1]', 0, {1.0}, rate)[1, 1], 0.1); }
    """
    targets = [mx.from_pymc(classes), mx.from_stan(program)]

    def submit(mw):
        return [
            mw.submit_sample_batch(targets, draws=50, warmup=100, seed=1).id,
            mw.submit_gmm_batch([table(0)], 4, prior=mx.MixturePrior(concentration=0.1), seed=1).id,
            *(mw.create_chains(target, 2, seed=1).warmup(100).id for target in targets),
        ]

    def results(mw, batch, mixtures, *chains):
        posts = [*mw.job(batch).result(), *(mw.chains(each).sample(20) for each in chains)]
        (gmm,) = mw.job(mixtures).result()
        return [dict(post) for post in posts], gmm.counts, gmm.lower_bound

    with restartable() as server:
        with server.start().connect() as mw:
            ids = submit(mw)
        server.stop()
        with server.start().connect() as mw:
            resumed = results(mw, *ids)
            assert "label" in resumed[0][0] and "rate" in resumed[0][1]
            np.testing.assert_equal(resumed, results(mw, *submit(mw)))
