"""One small case of each thing that a cluster does, and the server without one."""

import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_server.base.settings import Settings
from mixwell_server.cluster.context import Payload
from mixwell_server.cluster.joining import join
from tests.server.cluster.cases import assert_close, assert_same_bits, assert_sampled
from tests.server.cluster.local import ADDRESS, isolated_cluster
from tests.server.workloads import GAUSSIAN, table


def test_workers_give_what_one_server_gives(mw):
    on_gpu = mw.info().device.startswith("cuda")
    with isolated_cluster() as cluster:
        cluster.start_node(cpus=2, gpus=int(on_gpu))
        device = "cuda" if on_gpu else "cpu"
        head = cluster.serve("--device", device, "--ray", ADDRESS, "--ray-split-rows", "40000")
        where = r"cuda \(.+\) on Ray" if on_gpu else r"cpu \(.+\) on Ray x 2"
        with head.connect() as spread:
            assert spread.info().device.endswith("cuda on Ray x 1" if on_gpu else "cpu on Ray x 2")
            tables = [table(seed, 100 + 7 * seed) for seed in range(11)]
            tables[3][5, 1] = np.nan
            found, exact = (each.submit_gmm_batch(tables, 2, seed=1).result(120) for each in (spread, mw))
            assert_same_bits(found, exact)
            assert found[0].path == "fused+ray" and found[0].device.endswith(" on Ray")
            assert spread.gmm(found[0].id).device == found[0].device
            assert head.metric("mixwell_em_rows_total") >= sum(map(len, tables))

            found, exact = (each.fit_gmm(table(0, 40_001), 2, seed=1) for each in (spread, mw))
            assert_close(found, exact)
            assert found.path == "fused+split+ray" and re.fullmatch(where, found.device)
            assert spread.fit_gmm(table(0), 2, seed=1).path == "fused"

            post = spread.sample(GAUSSIAN, draws=500, seed=1)
            assert_sampled(post)
            assert post.path == "fused+ray" and re.fullmatch(where, post.device)
            assert post.num_chains == (64 if on_gpu else 4)
            assert head.metric("mixwell_draws_total") == post.num_chains * (1000 if on_gpu else 1500)
            particles = spread.sample(GAUSSIAN, sampler=mx.SMC(250), draws=300, seed=1)
            assert abs(particles.log_evidence) < 5 * particles.log_evidence_error and not particles.warnings
            assert (
                len(set(particles.group_log_evidences)) == particles.num_chains and "+ray" in particles.path
            )
        samples = head.samples()
    exposed = {
        s.name for s in samples if s.name.startswith("mixwell_ray") and not s.name.endswith("_created")
    }
    manual = (Path(__file__).parents[3] / "docs/cluster.md").read_text()
    assert exposed == set(re.findall(r"`(mixwell_ray_\w+)`", manual))
    kinds = {s.labels["kind"] for s in samples if s.name == "mixwell_ray_units_total"}
    assert kinds == {"fit_batch", "sweep_rows", "start_chains", "warm_up_chains", "advance_chains"}
    assert [s.value for s in samples if s.name == "mixwell_ray_open_units"] == [0]


def test_views_travel_without_the_tensor_that_they_view():
    """As the draws of a sampling job's fits do, which are views of their cohort's."""
    cohort = torch.randn(100, 50, 40)
    payload = Payload.of([{"rows": cohort[at], "columns": cohort[:, at]} for at in range(2)])
    assert len(pickle.dumps(payload)) < cohort.nbytes / 10
    assert torch.equal(payload.open()[1]["columns"], cohort[:, 1])


def test_a_server_without_the_flag_does_not_load_ray(servers):
    loaded = Path(f"/proc/{servers('cpu').process.pid}/maps").read_text()
    assert "libtorch" in loaded and "_raylet" not in loaded


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ray": "head"}, "--ray is 'head'; write it as HOST:PORT"),
        ({"ray": "ray://127.0.0.1:10001"}, "write it as HOST:PORT"),
        ({"ray": "auto", "ray_device": "tpu"}, "--ray-device is 'tpu'"),
        ({"ray": "auto", "ray_split_rows": 0}, "--ray-split-rows is 0"),
        ({"ray": "auto"}, r"pip install '\.\[ray\]'"),
        ({"ray": "local"}, r"pip install '\.\[ray\]'"),
    ],
)
def test_bad_flags_and_a_missing_extra_are_refused(flags, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(mx.MixwellError, match=message):
        join(Settings(**flags))
