"""Fatal faults of the device, which a mock provokes."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import mixwell as mx
from mixwell_kernels.errors import DeviceError
from mixwell_kernels.mixture import fitting
from mixwell_kernels.runtime.cpu import CpuBackend, CpuKernel
from mixwell_server.resources import job
from tests.server.restarts import restartable
from tests.server.workloads import job_results, table

HEALTH = health_pb2.HealthCheckResponse
POISON, HARMLESS = 77, 78


def mock_the_device():
    """A table of POISON rows poisons it, as a CUDA fault does. One of HARMLESS rows only raises the error."""

    def fail(*_):
        raise DeviceError("the CUDA driver failed with CUDA_ERROR_ILLEGAL_ADDRESS")

    def fit_batch(sets, *arguments, sound=fitting.fit_batch):
        lengths = {len(rows) for rows in sets}
        if POISON in lengths:
            CpuBackend.synchronize = CpuKernel._launch = fail
        return fail() if lengths & {POISON, HARMLESS} else sound(sets, *arguments)

    fitting.fit_batch = job.fit_batch = fit_batch


def test_a_fault_ends_the_server_and_a_job_that_keeps_causing_it_fails(servers):
    sets = [table(seed) for seed in range(60)]
    with restartable(prepare=mock_the_device) as server, server.start().connect() as mw:
        with pytest.raises(mx.MixwellError, match="a fault in the server"):
            mw.fit_gmm(table(0, HARMLESS), 2)
        kept = mw.fit_gmm(table(0), 2)
        innocent = mw.submit_gmm_batch(sets, 2, seed=0)
        with grpc.insecure_channel(server.address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            assert next(health).status == HEALTH.SERVING
            guilty = mw.submit_gmm_batch([*sets[:4], table(0, POISON)], 2)
            assert next(health).status == HEALTH.NOT_SERVING
        for _ in range(3):
            assert server.wait() == 70
            server.start()
        status = guilty.status()
        assert (status.state, status.done) == ("failed", 4) and "ILLEGAL_ADDRESS" in status.error
        with mx.connect(servers("cpu").address) as steady:
            expected = job_results(steady, steady.submit_gmm_batch(sets, 2, seed=0).id)
        np.testing.assert_equal(job_results(mw, innocent.id), expected)
        np.testing.assert_array_equal(mw.gmm(kept.id).means, kept.means)

        with pytest.raises(mx.MixwellError, match="device failed during this call") as refusal:
            mw.fit_gmm(table(0, POISON), 2)
        assert refusal.value.code == "INTERNAL" and server.wait() == 70
        assert "the device has failed" in server.log()
