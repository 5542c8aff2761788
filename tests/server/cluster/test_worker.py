"""What a worker process keeps between units, and what it gives back."""

import weakref

import torch

from mixwell.version import __version__
from mixwell_kernels.runtime import backend_for
from mixwell_server.base import memory
from mixwell_server.cluster import worker
from mixwell_server.cluster.parcel import Parcel
from mixwell_server.cluster.pool import LocalPool


def keep_input(site):
    with site.kept(lambda rows: rows.to(site.backend.device)) as rows:
        return len(rows)


def test_a_dropped_input_goes_back_to_the_device(real_device, monkeypatch):
    """Ray may lend the card to another process, which cannot use what torch has cached in this one."""
    given_back, give_back = [], memory.give_back
    monkeypatch.setattr(memory, "give_back", lambda device: (given_back.append(device), give_back(device)))
    monkeypatch.setattr(worker, "_start_upkeep", lambda: None)
    rows = torch.zeros(1 << 23)
    outcome = worker.perform(
        __version__, "", str(real_device), Parcel.of((keep_input, ())), "", Parcel.of(rows)
    )
    assert outcome.value.open() == len(rows)
    worker.tidy(idle_seconds=60)
    given_back.clear()
    reserved = torch.cuda.memory_reserved() if real_device.type == "cuda" else None
    worker.tidy(idle_seconds=0)
    assert real_device in given_back
    assert reserved is None or torch.cuda.memory_reserved() <= reserved - rows.nbytes


def test_without_a_cluster_kept_inputs_end_with_their_chains():
    """The server has no upkeep that would drop them."""
    kept = []

    def note_input(site):
        with site.kept(lambda rows: rows) as rows:
            kept.append(weakref.ref(rows))

    local = LocalPool(backend_for(torch.device("cpu")))
    local.wait(lambda: None, note_input, [()] * 2, [local.share(torch.zeros(3))] * 2)
    assert kept[0]() is kept[1]() is not None
    del local
    assert kept[0]() is None
