import json

import torch

from mixwell_kernels.mixture.engine import unwatched
from mixwell_kernels.mixture.fitting import fit_batch
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_server.resources.gmm import Gmm
from mixwell_server.resources.job import Entry, Job, Refusal, State
from mixwell_server.resources.resource import Snapshot
from tests.mixtures import random_mixture, rows_from


def revived(resource, device):
    saved = resource.snapshot()
    tensors = {name: tensor.clone() for name, tensor in saved.tensors.items()}
    return type(resource).restore(Snapshot(json.loads(json.dumps(saved.fields)), tensors), device)


def assert_same_state(first, second):
    first, second = first.snapshot(), second.snapshot()
    assert json.dumps(first.fields) == json.dumps(second.fields)
    torch.testing.assert_close(first.tensors, second.tensors, rtol=0, atol=0)


def new_job(options):
    table = rows_from(random_mixture(2, 3, spread=4), 400)
    entries = [
        Entry((0, 0, 100)),
        Entry(None, refusal="text"),
        Entry((0, 100, 300), (1, 0, None)),
        Entry((0, 0, None)),
    ]
    return Job([table, torch.linspace(1, 2, 300)], entries, options, "error")


def test_a_job_restored_between_turns_ends_with_the_same_bits(real_device):
    for options in FitOptions((1, 2), seed=3), FitOptions((2,), init=random_mixture(2, 3)):
        whole, split = new_job(options), new_job(options)
        whole.take_turn(4, real_device, unwatched)
        for count in 2, 1, 1:
            split.take_turn(count, real_device, unwatched)
            split = revived(split, real_device)
        assert (split.state, split.failed, split.result(1)) == (
            State.DONE,
            1,
            Refusal("INVALID_ARGUMENT", "text"),
        )
        assert_same_state(split, whole)


def test_a_restored_mixture_takes_the_same_next_step(real_device):
    job = new_job(FitOptions((2,)))
    job.take_turn(1, real_device, unwatched)
    gmm, piece = Gmm(job.result(0)), Rows.of(rows_from(random_mixture(2, 3), 50))
    copy = revived(gmm, real_device)
    assert copy.state.report == gmm.state.report
    for each in gmm, copy:
        each.partial_fit(piece, 0.6, real_device, unwatched)
    assert_same_state(copy, gmm)


def test_a_data_set_that_exhausts_memory_fails_alone(monkeypatch):
    def cramped(sets, *arguments):
        if any(len(rows) == 300 for rows in sets):
            raise torch.OutOfMemoryError("no room")
        return fit_batch(sets, *arguments)

    monkeypatch.setattr("mixwell_server.resources.job.fit_batch", cramped)
    job = new_job(FitOptions((1,)))
    job.take_turn(4, torch.device("cpu"), unwatched)
    codes = [getattr(result, "code", "fitted") for result in job.results]
    assert codes == ["fitted", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "fitted"]
