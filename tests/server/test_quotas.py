"""Each owner's quotas, and the end of calls whose token is revoked."""

import contextlib
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell.v1 import chains_pb2, draws_pb2
from mixwell_kernels.runtime import backend_for
from mixwell_server.base.memory import HOST, memory_of
from mixwell_server.base.quotas import Quotas, SizeQuota
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.resources.footprint import Footprint
from mixwell_server.resources.resource import Data
from mixwell_server.resources.retention import Retention
from tests.server.restarts import restartable
from tests.server.workloads import GAUSSIAN, WIDE, pixels, table
from tests.serving import eventually

MIB = 1 << 20
TOKENS = {owner: secrets.token_hex(16) for owner in ("ada", "bo", "cy")}
FLAGS = "--quota-device", "8MiB", "--quota-memory", "16MiB", "--quota-jobs", "2"


def write_tokens(path, *owners):
    path.write_text("".join(f"{owner}:{TOKENS[owner]}\n" for owner in owners))


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    write_tokens(path := tmp_path_factory.mktemp("quotas") / "tokens", *TOKENS)
    return path


@pytest.fixture(scope="module")
def team(tokens):
    with restartable("--token-file", str(tokens), *FLAGS) as server:
        yield server.start()


@contextlib.contextmanager
def connected(team, owner):
    """Deleting everything must give every quota back."""
    with mx.connect(team.address, token=TOKENS[owner]) as mw:
        yield mw
        for resource in mw.resources():
            with contextlib.suppress(mx.NotFoundError):  # its handle has just freed it
                mw.delete(resource.id)
        eventually(lambda: not any(used(mw).values()))


@pytest.fixture
def ada(team):
    with connected(team, "ada") as mw:
        yield mw


def used(mw):
    return {quota.name: quota.used for quota in mw.info().quotas}


def zeros(mebibytes):
    return np.zeros(int(mebibytes * MIB), np.uint8)


@pytest.mark.parametrize(
    ("text", "alone", "shared"),
    [
        ("auto", None, 500),
        ("off", None, None),
        ("25%", 250, 250),
        ("1.5KiB", 1536, 1536),
        ("2 kB", 2000, 2000),
    ],
)
def test_a_quota_is_a_size_or_a_share(text, alone, shared):
    quota = SizeQuota.parse("--quota-disk", text)
    assert (quota.limit(1000, shared=False), quota.limit(1000, shared=True)) == (alone, shared)


@pytest.mark.parametrize("text", ["", "0", "-1GiB", "101%", "3 parsecs"])
def test_a_wrong_quota_is_refused(text):
    with pytest.raises(mx.InvalidArgumentError, match=r"--quota-disk is .*such as 512MiB"):
        SizeQuota.parse("--quota-disk", text)


def test_by_default_a_lone_owner_has_no_limit_and_several_have_half_each():
    core, everything = Core(backend_for(HOST), Retention()), Footprint.on_host(memory_of(HOST).total)
    ada = Transaction(core, "ada")
    ada.add(Data(torch.zeros(1)))
    ada.require_quota(everything, "this")
    Transaction(core, "bo").add(Data(torch.zeros(1)))
    ada.require_quota(Footprint.on_host(everything.memory // 2 - 4), "this")
    with pytest.raises(mx.LimitError, match="--quota-memory"):
        ada.require_quota(Footprint.on_host(everything.memory // 2), "this")


def test_the_disk_quota_counts_files_and_survives_a_restart(tmp_path):
    for restarted in False, True:
        core = Core(backend_for(HOST), Retention(), tmp_path, quotas=Quotas(disk=SizeQuota(size=MIB)))
        call = Transaction(core, "ada")
        if not restarted:
            call.add(Data(torch.from_numpy(zeros(0.75))))
            call.finish(None)
        assert core.registry.usage.used("ada").disk == sum(x.stat().st_size for x in tmp_path.glob("res*/*"))
        with pytest.raises(mx.LimitError, match=r"512\.00 KiB of the state folder's disk.*--quota-disk"):
            call.add(Data(torch.from_numpy(zeros(0.5))))
        core.store.close()


def test_an_owner_at_the_quota_is_told_what_to_delete_before_and_after_a_restart(team, ada):
    large, small = ada.upload(zeros(10)), ada.upload(zeros(5))
    words = (
        r"2\.00 MiB of host memory, and you hold 15\.00 MiB of your quota of 16\.00 MiB; "
        rf"delete 1\.00 MiB or more: your largest are {large.id} \(10\.00 MiB\), {small.id}"
    )
    for restarted in False, True:
        with pytest.raises(mx.LimitError, match=words):
            ada.upload(zeros(2))
        assert team.metric("mixwell_quota_refusals_total", quota="memory") >= 1
        assert team.metric("mixwell_quota_used", owner="ada", quota="memory") == pytest.approx(15 * MIB, 1e-3)
        assert team.metric("mixwell_quota_limit", quota="memory") == 16 * MIB
        with connected(team, "bo") as bo:
            bo.upload(zeros(15))
        if not restarted:
            team.restart()
    assert len(large.download()) == 10 * MIB
    small.delete()
    ada.upload(zeros(2))


def test_status_shows_use(team, ada):
    ada.upload(zeros(3))
    command = [sys.executable, "-m", "mixwell", "status", "--address", team.address, "--token", TOKENS["ada"]]
    lines = [" ".join(line.split()) for line in subprocess.check_output(command, text=True).splitlines()]
    assert {"memory quota 3.0 MiB used, of 16.0 MiB", "jobs quota 0 unfinished, of 2"} <= set(lines)


def test_draws_are_refused_before_they_are_made_and_can_be_read_at_the_quota(team, ada):
    drawn = team.metric("mixwell_draws_total")
    with pytest.raises(mx.LimitError, match=r"4 chains of 100,000 draws .* device memory.*smaller size"):
        ada.sample(GAUSSIAN, chains=4, draws=100_000)
    assert team.metric("mixwell_draws_total") == drawn and not ada.resources()
    chains = ada.create_chains(WIDE, 64, mx.HMC(), seed=0, precision="float64")
    post = chains.sample(200)
    assert used(ada)["device"] > 64 * 200 * 64 * 8
    with pytest.raises(mx.LimitError, match=rf"100 draws of each chain .* your largest are {post.id}"):
        post.extend(100)
    ada.upload(zeros((16 * MIB - used(ada)["memory"] - 1000) / MIB))
    request = draws_pb2.ReadDrawsRequest(id=post.id, variables=["x"])
    downloads = [ada._transport.call(request).variables[0].tensor.data_id for _ in range(3)]
    with pytest.raises(mx.LimitError, match=f"wait to be downloaded.*{downloads[0]}"):
        ada._transport.call(request)
    for download in downloads:
        ada.delete(download)
    assert ada._transport.call(draws_pb2.GetDrawsRequest(id=post.id)).draws == 200
    assert chains.step().iteration == 201


def test_every_kind_of_resource_counts(ada):
    makers = (
        lambda: ada.fit_gmm(table(0), 2, n_init=1),
        lambda: ada.create_vae(13, 9, 4).fit(pixels(0), 1),
        lambda: ada.fit_vi(GAUSSIAN, max_steps=0),
        lambda: ada.create_chains(GAUSSIAN),
    )
    made = []
    for make in makers:
        before = used(ada)
        made.append(make())
        assert used(ada)["memory"] > before["memory"] and used(ada)["disk"] > before["disk"]


def test_smc_s_particles_count_before_they_are_made(ada):
    with pytest.raises(mx.LimitError, match=r"the new chains .* device memory"):
        ada.create_chains(GAUSSIAN, 4, mx.SMC(particles=1 << 16))
    chains = ada.create_chains(GAUSSIAN, 4, mx.SMC(particles=500, target_ess=0.5), seed=0)
    before = used(ada)["device"]
    chains.warmup(1)
    assert used(ada)["device"] == pytest.approx(before, rel=0.05)


def test_training_cannot_take_a_vae_past_the_quota(ada):
    vae = ada.create_vae(13, 25_000, 4)
    assert 8 * MIB / 3 < used(ada)["device"] < 8 * MIB
    with pytest.raises(mx.LimitError, match=rf"the optimiser's state .* your largest are {vae.id}"):
        vae.fit(pixels(0), 1)


def test_a_change_that_is_undone_gives_its_quota_back(tmp_path):
    core = Core(backend_for(HOST), Retention(), tmp_path)
    call, usage = Transaction(core, "ada"), core.registry.usage
    data = call.add(Data(torch.zeros(1)))
    call.finish(None)
    usage.grow("ada", data.id, Footprint.on_host(MIB), "this")
    core.registry.revert(call.find(Data, data.id))
    core.store.close()
    assert max(usage.used("ada")) < 1000


def test_a_job_s_results_count_from_its_submission(team, ada):
    slow = ada.submit_sample_batch([WIDE] * 5, 4, 1000, 5000, mx.HMC(num_steps=1 << 15), precision="float64")
    team.restart()
    eventually(lambda: used(ada)["memory"] > 5 * 4 * 1000 * 64 * 8)
    with pytest.raises(mx.LimitError, match=f"the new job .* host memory.* your largest are {slow.id}"):
        ada.submit_sample_batch([WIDE] * 5, chains=4, draws=1000, precision="float64")
    slow.cancel()
    assert used(ada)["memory"] < MIB
    done = ada.submit_sample_batch([WIDE], chains=4, draws=500, warmup=20, precision="float64")
    done.result()
    assert used(ada)["memory"] > 4 * 500 * 64 * 8


def test_unfinished_jobs_have_a_quota(team, ada):
    def submit(mw):
        return mw.submit_gmm_batch([table(0, 5000)] * 9, 2, n_init=1, tol=0, max_iter=1_000_000)

    first, _ = submit(ada), submit(ada)
    with pytest.raises(mx.LimitError, match=r"2 unfinished jobs, and your quota is 2.*--quota-jobs"):
        submit(ada)
    with connected(team, "bo") as bo:
        submit(bo)
    first.cancel()
    submit(ada)
    assert used(ada)["jobs"] == ada.info().limits["unfinished_jobs"] == 2


def test_revoking_a_token_ends_its_open_calls_and_no_others(team, tokens, ada):
    def endless_step(mw):
        request = chains_pb2.StepChainsRequest(id=mw.create_chains(GAUSSIAN).id, iterations=10**9)
        return pool.submit(mw._transport.call, request)

    with mx.connect(team.address, token=TOKENS["cy"]) as cy, ThreadPoolExecutor() as pool:
        stalled = cy.create_chains(WIDE, 64, mx.HMC()).stream(10**8, block=16)
        next(stalled)
        kept, calls = (
            endless_step(ada),
            [endless_step(cy), pool.submit(cy.create_chains(GAUSSIAN).warmup, 10**8)],
        )
        try:
            eventually(lambda: team.metric("mixwell_open_calls") == 4)
            write_tokens(tokens, "ada", "bo")
            eventually(lambda: team.metric("mixwell_open_calls") == 1)
            for call in *calls, pool.submit(list, stalled):
                with pytest.raises(mx.UnauthenticatedError, match="token was revoked"):
                    call.result(30)
            assert not kept.done()
        finally:
            ada.delete(ada.resources()[0].id)
            cy.close()


def test_what_steps_keep_beside_an_upload_is_counted_and_changes_no_bits(ada):
    X = np.random.default_rng(0).normal(size=(5000, 2))
    data = ada.upload(X)
    kept, sent, other = (ada.create_gmm([0.5, 0.5], X[at : at + 2], [np.eye(2)] * 2) for at in (0, 0, 2))
    assert used(ada)["device"] == 0
    for _ in range(3):
        assert kept.step(data) == sent.step(X)
        other.step(data)
    np.testing.assert_array_equal(kept.covariances, sent.covariances)
    assert 0 < used(ada)["device"] <= 2 * X.nbytes
    data.delete()
    assert used(ada)["device"] == 0
