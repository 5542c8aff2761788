"""Every release opens the state folders of earlier ones.

Never edit a folder. For a new format, add one: `python -m tests.server.test_format tests/server/format_2`.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell.v1 import chains_pb2
from mixwell_server.base.memory import HOST
from mixwell_server.jobs.kinds.gmm_batch import GmmBatch
from mixwell_server.resources.resource import Resource
from mixwell_server.rpc import dispatch  # noqa: F401 (defines every kind of resource)
from mixwell_server.store.index import Index
from mixwell_server.store.snapshot import FORMAT_VERSION, joined, read_snapshot
from tests.server.folders import copy_in_mid_job, reopened
from tests.server.restarts import restartable
from tests.server.saving import on
from tests.server.workloads import GAUSSIAN, job_results, pixels, positions, table

# What each resource of a folder gives, by a name whose first word is its kind.
READERS = {
    "data": lambda mw, id: mw.data(id).download(),
    "chains": lambda mw, id: positions(mw, id)[1],
    "chains on a graph": lambda mw, id: positions(mw, id)[1],
    "draws": lambda mw, id: mw.draws(id)["x"],
    "draws of a fit": lambda mw, id: mw.draws(id)["x"],
    "gmm": lambda mw, id: mw.gmm(id).covariances,
    "job": lambda mw, id: [fit.means for fit in mw.job(id).result()[:2]],
    "vae": lambda mw, id: mw.vae(id).state_dict()["fc_mu.weight"],
    "vi": lambda mw, id: mw.vi_fit(id).elbo_trace,
}
# Format 1 gained these, with defaults, after its folder was made.
LATER_KEYS = {"path", "device", "lower_bound", "counts", "prior"}
UNFINISHED = [table(seed, 30) for seed in range(6)]


def step_request(chains_id):
    return chains_pb2.StepChainsRequest(request_id="answered", id=chains_id, iterations=3)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_saved_folder_opens_and_its_work_goes_on(version):
    folder = Path(__file__).with_name(f"format_{version}")
    with reopened(folder, READERS, rtol=1e-12) as (mw, ids, expected):
        chains, vae, fit = mw.chains(ids["chains"]), mw.vae(ids["vae"]), mw.vi_fit(ids["vi"])
        assert mw._transport.call(step_request(chains.id)).iteration == chains.iteration == 39
        assert chains.step().iteration == 40 and vae.fit(pixels(0), 1) and vae.epochs == 3
        assert fit.resume().converged and mw.gmm(ids["gmm"]).partial_fit(table(1)).n_components == 2
        assert isinstance(mw.job(ids["job"]).result()[2], mx.InvalidArgumentError)
        resumed, fresh = ids["job, unfinished"], mw.submit_gmm_batch(UNFINISHED, 3, "diag", seed=0).id
        for (found, _), (exact, _) in zip(job_results(mw, resumed), job_results(mw, fresh), strict=True):
            assert found == pytest.approx(exact, rel=0.05)
    if version == FORMAT_VERSION:
        assert {name.split()[0] for name in expected} == {kind.kind for kind in Resource.__subclasses__()}


def test_each_resource_of_the_latest_folder_is_written_back_as_it_was(tmp_path):
    """So a renamed attribute cannot change a saved key, a part, a tensor's name or its dtype."""
    folder = shutil.copytree(Path(__file__).with_name(f"format_{FORMAT_VERSION}"), tmp_path / "state")
    kinds = {kind.kind: kind for kind in Resource.__subclasses__()}
    with contextlib.closing(Index(folder / "index.sqlite")) as index:
        resources = index.resources()
    for row, files in resources:
        saved = {part: read_snapshot(folder / "resources" / f.name, f.checksum) for part, f in files.items()}
        written = kinds[row.kind].restore(joined(saved.values()), on(HOST)).parts()
        assert set(written) == set(saved)
        for part, expected in saved.items():
            found = written[part]()
            fields = json.loads(json.dumps(found.fields))
            assert without_later_keys(fields) == without_later_keys(expected.fields), (row.id, part)
            if row.kind == "vi" and part == "state":
                del expected.tensors["weights"]  # a cached value, which no release reads
                assert (
                    not expected.tensors.pop("history").numel() and not found.tensors.pop("history").numel()
                )
            torch.testing.assert_close(found.tensors, expected.tensors, rtol=0, atol=0, equal_nan=True)


def without_later_keys(value):
    if not isinstance(value, dict):
        return value
    return {key: without_later_keys(item) for key, item in value.items() if key not in LATER_KEYS}


def keep_first_turns_small():
    GmmBatch.first_turn_bytes = lambda *_: 0


def make(folder):
    graph = mx.Graph()
    scale = graph.parameter("scale", mx.positive(2))
    graph.term("y", -scale.take(graph.data("group", [0, 1, 1])) * graph.data("y", [0.5, 1.0, 2.0]))
    with restartable(prepare=keep_first_turns_small) as server, server.start().connect() as mw:
        chains, vae = mw.create_chains(GAUSSIAN, 4, seed=0).warmup(30), mw.create_vae(13, 9, 4, seed=0)
        fit = mw.fit_vi(GAUSSIAN, "fullrank", max_steps=3, seed=0)
        made = {
            "data": mw.upload(np.arange(6, dtype=np.int32).reshape(2, 3)),
            "chains": chains,
            "chains on a graph": mw.create_chains(graph, 2, mx.HMC(), seed=0),
            "draws": chains.sample(4).extend(2),
            "draws of a fit": fit.sample(5, seed=0),
            "gmm": mw.fit_gmm(table(0, 40), 2, seed=0),
            "job": mw.submit_gmm_batch([table(1, 30), table(2, 30), [[np.nan]]], 2, seed=0),
            "vae": vae,
            "vi": fit,
        }
        for name in "draws", "draws of a fit":
            made[name].keep()
        vae.fit(pixels(0), 2, seed=0)
        mw._transport.call(step_request(chains.id))
        ids = {name: handle.id for name, handle in made.items()}
        expected = {name: np.asarray(READERS[name](mw, id)).tolist() for name, id in ids.items()}
        job = mw.submit_gmm_batch(UNFINISHED, 3, "diag", seed=0)
        copy_in_mid_job(server, job, folder, ids | {"job, unfinished": job.id}, expected)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
