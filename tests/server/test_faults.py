"""Fatal faults of the device and of the process, which mocks provoke."""

import os
import signal
import time

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import mixwell as mx
from mixwell_kernels.errors import DeviceError
from mixwell_kernels.mixture import fitting
from mixwell_kernels.runtime.cpu import CpuBackend, CpuKernel
from mixwell_server.jobs import runner as jobs
from mixwell_server.jobs.kinds import gmm_batch
from tests.server.restarts import restartable
from tests.server.workloads import job_results, table
from tests.serving import eventually

HEALTH = health_pb2.HealthCheckResponse
POISON, HARMLESS = 77, 78


def mock_the_device():
    """A table of POISON rows poisons it, as a CUDA fault does. One of HARMLESS rows only raises the error."""

    def fail(*_):
        raise DeviceError("the CUDA driver failed with CUDA_ERROR_ILLEGAL_ADDRESS")

    def meet(sets):
        lengths = {len(rows) for rows in sets}
        if POISON in lengths:
            CpuBackend.synchronize = CpuKernel._launch = fail
        return lengths & {POISON, HARMLESS} and fail()

    fit, fit_batch = fitting.fit, gmm_batch.fit_batch
    fitting.fit = lambda rows, *arguments: meet([rows]) or fit(rows, *arguments)
    gmm_batch.fit_batch = lambda sets, *arguments: meet(sets) or fit_batch(sets, *arguments)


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
            guilty = mw.submit_gmm_batch([*sets[:4], table(0, POISON)], 2, tol=1e-8)  # a first turn of four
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


def mock_a_shortage():
    """A table of POISON rows gets the process killed, as one that takes all its memory does."""

    def fit_batch(sets, *arguments, sound=fitting.fit_batch):
        if any(len(rows) == POISON for rows in sets):
            time.sleep(0.3)  # so that the server has said where it listens
            os.kill(os.getpid(), signal.SIGKILL)
        return sound(sets, *arguments)

    gmm_batch.fit_batch, jobs._WAITS_AFTER_CRASHES = fit_batch, (0, 0, 1.5)


def test_a_job_that_keeps_killing_the_server_fails_and_other_deaths_do_not_count():
    with restartable(prepare=mock_a_shortage) as server, server.start().connect() as mw:
        guilty = mw.submit_gmm_batch([table(0, POISON)], 2)
        for _ in range(3):
            assert server.wait() == -signal.SIGKILL
            server.start()
        for _ in range(2):
            with server.connect() as prompt:
                delay = eventually(lambda: prompt.job(guilty.id).status().error)
            assert "waits 1.5 s, because the server died in 2 turns" in delay
            server.restart()
        assert server.wait() == -signal.SIGKILL
        server.start()
        assert "died in 3 turns" in str(guilty.result()[0]) and guilty.status().state == "failed"
        assert mw.submit_gmm_batch([table(0)], 2).result()[0].converged
