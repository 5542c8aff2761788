import json

import torch

from mixwell_kernels.mixture.engine import unwatched
from mixwell_kernels.mixture.fitting import fit_batch
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_server.jobs.job import Entry, Job, Slice, State
from mixwell_server.jobs.kinds.gmm_batch import GmmBatch
from mixwell_server.jobs.work import Refusal, Turn
from mixwell_server.resources.gmm import Gmm
from tests.mixtures import random_mixture, rows_from
from tests.server.saving import on, through_json


def take_turn(job, count, device):
    job.take_turn(count, Turn(on(device), lambda: None), lambda: None)


def assert_same_state(first, second):
    first, second = first.snapshot(), second.snapshot()
    for saved in first, second:
        del saved.fields.get("cuts", [])[1:-1]  # how results were split into turns is no part of the state
    assert json.dumps(first.fields) == json.dumps(second.fields)
    torch.testing.assert_close(first.tensors, second.tensors, rtol=0, atol=0)


def new_job(options):
    table = rows_from(random_mixture(2, 3, spread=4), 400)
    entries = [
        Entry((Slice(0, 0, 100), None)),
        Entry((None, None), refusal="text"),
        Entry((Slice(0, 100, 300), Slice(1))),
        Entry((Slice(0), None)),
    ]
    return Job(GmmBatch(options, "error"), entries, [table, torch.linspace(1, 2, 300)])


def test_a_job_restored_between_turns_ends_with_the_same_bits(real_device):
    for options in FitOptions((1, 2), seed=3), FitOptions((2,), init=random_mixture(2, 3)):
        whole, split = new_job(options), new_job(options)
        take_turn(whole, 4, real_device)
        for count in 2, 1, 1:
            take_turn(split, count, real_device)
            split = through_json(split, real_device)
        assert (split.state, split.failed, split.result(1)) == (
            State.DONE,
            1,
            Refusal("INVALID_ARGUMENT", "text"),
        )
        assert_same_state(split, whole)


def test_a_restored_mixture_takes_the_same_next_step(real_device):
    job = new_job(FitOptions((2,)))
    take_turn(job, 1, real_device)
    gmm, piece = Gmm(job.result(0)), Rows.of(rows_from(random_mixture(2, 3), 50))
    copy = through_json(gmm, real_device)
    assert copy.state.report == gmm.state.report
    for each in gmm, copy:
        each.partial_fit(piece, 0.6, real_device, unwatched)
    assert_same_state(copy, gmm)


def test_a_data_set_that_exhausts_memory_fails_alone(monkeypatch):
    def cramped(sets, *arguments):
        if any(len(rows) == 300 for rows in sets):
            raise torch.OutOfMemoryError("no room")
        return fit_batch(sets, *arguments)

    monkeypatch.setattr("mixwell_server.jobs.kinds.gmm_batch.fit_batch", cramped)
    job = new_job(FitOptions((1,)))
    take_turn(job, 4, torch.device("cpu"))
    codes = [getattr(result, "code", "fitted") for result in job.results]
    assert codes == ["fitted", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "fitted"]


def test_a_first_turn_is_large_only_if_its_fits_are_cheap():
    def first_turn(rows=2000, components=(4,), **options):
        work = GmmBatch(FitOptions(components, **options), "error")
        job = Job(work, [Entry((Slice(0, 0, rows), None))] * 1000, [torch.empty(100_000, 8)])
        return job.first_turn_entries(gpu=False)

    assert 4 < first_turn(n_init=32) < first_turn(10_000) * 2 < first_turn() == first_turn(10) < 200
    assert first_turn(100_000) == first_turn(tol=0) == first_turn(components=tuple(range(1, 20))) == 4
