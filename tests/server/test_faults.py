"""Fatal faults of the device, which a mock provokes."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import mixwell as mx
from tests.server.faulty_server import HARMLESS, POISON
from tests.server.restarts import restartable
from tests.server.workloads import job_results, table

HEALTH = health_pb2.HealthCheckResponse


def test_a_fault_ends_the_server_and_a_job_that_keeps_causing_it_fails(servers):
    sets = [table(seed) for seed in range(60)]
    with restartable(module="tests.server.faulty_server") as server, server.start().connect() as mw:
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
