"""`--ray local`, which starts a cluster of its own."""

import ipaddress
from pathlib import Path

import numpy as np
import psutil
import pytest

import mixwell as mx
from tests.server.cluster.local import isolated_cluster
from tests.server.workloads import regressions, sample_results, table
from tests.serving import eventually

pytestmark = pytest.mark.long
LOCAL = "--device", "cpu", "--ray", "local", "--ray-device", "cpu"


def listening(process):
    """The addresses of every TCP listener in the process's network namespace."""
    for name in "tcp", "tcp6":
        for line in Path(f"/proc/{process.pid}/net/{name}").read_text().splitlines()[1:]:
            _, place, _, state, *_ = line.split()
            if state == "0A":
                words = np.frombuffer(bytes.fromhex(place.partition(":")[0]), ">u4")
                address = ipaddress.ip_address(words.astype("=u4").tobytes())
                yield getattr(address, "ipv4_mapped", None) or address


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_sampling_job_has_the_bits_of_one_server_and_ray_ends_with_the_server(servers):
    targets = regressions(0, 45)
    targets[7] = targets[7].with_data(y=np.full(5, np.nan), x=np.zeros(5))
    with isolated_cluster() as cluster:
        # The server must make these choices itself.
        del cluster.env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], cluster.env["RAY_AUTH_MODE"]
        head = cluster.serve(*LOCAL)
        with head.connect() as spread, mx.connect(servers("cpu").address) as alone:
            found, exact = (mw.submit_sample_batch(targets, draws=100, seed=1) for mw in (spread, alone))
            np.testing.assert_equal(sample_results(spread, found.id), sample_results(alone, exact.id))
            results = found.result()
            assert results[0].path.endswith("+ray") and isinstance(results[7], mx.MixwellError)
        assert head.metric("mixwell_ray_units_total", kind="sample_batch") >= 2

        family = psutil.Process(head.process.pid).children(recursive=True)
        settings = next(process for process in family if process.name() == "gcs_server").environ()
        assert settings["RAY_AUTH_MODE"] == "token" and settings["HOME"] != cluster.env["HOME"]
        assert Path(settings["HOME"], "ray_bootstrap_config.yaml").exists()
        assert {address.is_loopback for address in listening(head.process)} == {True}
        head.process.kill()
        eventually(lambda: all(map(has_ended, family)), 120)


def test_a_unit_that_ray_keeps_killing_for_memory_fails():
    """Left to itself, Ray would repeat it for ever."""
    with isolated_cluster() as cluster:
        # Ray then takes the machine to be full at all times.
        cluster.env |= {"RAY_memory_usage_threshold": "0.001", "RAY_task_oom_retry_delay_base_ms": "10"}
        with cluster.serve(*LOCAL).connect() as mw:
            (result,) = mw.submit_gmm_batch([table(0)], 2).result(300)
        assert isinstance(result, mx.LimitError) and "on the Ray cluster" in str(result)
