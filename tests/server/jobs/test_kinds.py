"""A kind of job that the server has never heard of needs only its own class."""

import threading
from dataclasses import dataclass

import pytest
import torch

import mixwell as mx
from mixwell_kernels import InputError
from mixwell_server.base.memory import HOST
from mixwell_server.calls.transaction import Transaction
from mixwell_server.cluster.pool import LocalPool
from mixwell_server.jobs import job as job_module
from mixwell_server.jobs.job import Entry, Job, Slice, State
from mixwell_server.jobs.work import KINDS, Refusal, Turn, Work
from mixwell_server.store.forms import HOST_TENSOR, JSON, Attributes
from tests.server.saving import on, through_json
from tests.server.test_store import opened
from tests.serving import eventually

computed = []  # the first value of each input
gate = threading.Event()  # until it is set, an input that begins with 8 or more waits


@dataclass(frozen=True)
class PowerSums(Work, kind="power-sums"):
    power: int
    seed: int = 0

    form = Attributes({"power": JSON}, lambda power: PowerSums(power))
    result_form = HOST_TENSOR
    unit_label = "power_sums"

    def prepare(self, tensors):
        if not len(tensors[0]):
            raise InputError("no rows")
        return tensors[0]

    def nbytes(self, prepared):
        return prepared.nbytes

    def compute(self, inputs, backend, check_cancelled):
        for values in inputs:
            while values[0] >= 8 and not gate.wait(0.01):
                check_cancelled()
            computed.append(int(values[0]))
        return [(values**self.power).sum() for values in inputs]


EXPECTED = [1, 13, Refusal("INVALID_ARGUMENT", "no rows"), 85, 145, 365]


class ThreeWorkers(LocalPool):
    def workers(self):
        return 3


@pytest.fixture
def job():
    computed.clear()
    gate.clear()
    spans = (0, 2), (2, 2), (4, 0), (6, 2), (8, 2), (10, 3)
    return Job(PowerSums(2), [Entry((Slice(0, *span),)) for span in spans], [torch.arange(13)])


def submitted(core, job):
    call = Transaction(core, "ada")
    handle = call.find(Job, call.add(job).id)
    call.finish(None)
    core.runner.submit(job, handle)
    eventually(lambda: len(job.results) == 4)
    return handle


def test_it_runs_is_saved_and_resumes_after_its_saved_results(job, tmp_path):
    with opened(tmp_path) as core:
        submitted(core, job)
        core.runner.stop()
        eventually(lambda: not core.runner._running)
    first_results = set(tmp_path.glob("resources/*.results-0-4.*"))
    gate.set()
    with opened(tmp_path) as core:
        core.runner.resume_interrupted()
        resumed = Transaction(core, "ada").get(Job, job.id)
        eventually(lambda: not resumed.busy)
    with opened(tmp_path) as core:
        saved = Transaction(core, "ada").get(Job, job.id)
        assert not core.runner.interrupted
    assert (saved.work, saved.state, saved.failed, saved.results) == (PowerSums(2), State.DONE, 1, EXPECTED)
    assert computed == [0, 2, 6, 8, 10]
    assert first_results and first_results < set(tmp_path.glob("resources/*.results-*"))
    assert not list(tmp_path.glob("resources/*.tables.*"))


def test_cancelling_stops_its_turn_and_keeps_its_results(job, tmp_path):
    with opened(tmp_path) as core:
        core.runner.cancel(job, submitted(core, job))
        eventually(lambda: not core.runner._running)
    with opened(tmp_path) as core:
        saved = Transaction(core, "ada").get(Job, job.id)
    assert saved.results == EXPECTED[:4] and saved.result(4).code == "CANCELLED"


def test_a_cluster_gives_its_results_in_order(job):
    gate.set()
    job.take_turn(2, Turn(on(HOST, ThreeWorkers(on(HOST).backend)), lambda: None), lambda: None)
    assert job.results == EXPECTED and computed == [0, 8, 2, 10, 6]


def test_a_saved_job_of_an_unknown_kind_is_refused(job, monkeypatch):
    saved = through_json(job, HOST).snapshot()
    monkeypatch.delitem(KINDS, "power-sums")
    job_module._form.cache_clear()
    with pytest.raises(mx.PreconditionError, match="'power-sums', which this release lacks"):
        Job.restore(saved, on(HOST))
