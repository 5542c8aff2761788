"""What a worker process keeps between units, and what it gives back."""

import weakref
from concurrent.futures import ProcessPoolExecutor

import torch

from mixwell.version import __version__
from mixwell_kernels.runtime import backend_for
from mixwell_server.base import memory
from mixwell_server.cluster import worker
from mixwell_server.cluster.context import Payload
from mixwell_server.cluster.pool import LocalPool, Unit
from tests.server.restarts import forks


def keep_input(context):
    with context.cached(lambda rows: rows.to(context.backend.device)) as rows:
        return len(rows)


def test_a_dropped_input_goes_back_to_the_device(real_device):
    """Ray may lend the card to another process, which cannot use what torch has cached in this one.

    It runs in a new process, as a worker does. Torch returns only whole segments to the driver, and would put
    the input into the free part of one that an earlier test's tensor, or a cuBLAS workspace, still holds.
    """
    with ProcessPoolExecutor(1, forks) as process:
        process.submit(drop_an_input, real_device).result()


def drop_an_input(real_device):
    given_back, release = [], memory.release_cached
    memory.release_cached = lambda device: (given_back.append(device), release(device))
    worker._start_upkeep = lambda: None
    rows = torch.zeros(1 << 23)
    outcome = worker.perform(
        __version__, "", str(real_device), Payload.of((keep_input, ())), "", Payload.of(rows)
    )
    assert outcome.value.open() == len(rows)
    worker.release_idle(idle_seconds=60)
    given_back.clear()
    reserved = torch.cuda.memory_reserved() if real_device.type == "cuda" else None
    worker.release_idle(idle_seconds=0)
    assert real_device in given_back
    assert reserved is None or torch.cuda.memory_reserved() <= reserved - rows.nbytes


def test_without_a_cluster_kept_inputs_end_with_their_chains():
    """The server has no upkeep that would drop them."""
    kept = []

    def note_input(context):
        with context.cached(lambda rows: rows) as rows:
            kept.append(weakref.ref(rows))

    local = LocalPool(backend_for(torch.device("cpu")))
    local.wait(lambda: None, Unit("note_input", note_input), [()] * 2, [local.share(torch.zeros(3))] * 2)
    assert kept[0]() is kept[1]() is not None
    del local
    assert kept[0]() is None
