"""InfoService."""

import time

from mixwell.v1 import info_pb2 as pb
from mixwell.version import __version__
from mixwell_server.base.limits import LIMITS
from mixwell_server.base.memory import memory_of
from mixwell_server.calls.quota_report import quota_uses
from mixwell_server.rpc.call import Call

_STARTED = time.monotonic()


def get_info(call: Call, request: pb.GetInfoRequest) -> pb.GetInfoResponse:
    free, total = memory_of(call.device)
    device, cluster = call.core.hardware.device_name, call.cluster
    if cluster:
        device += f", and {'cuda' if cluster.gpu else 'cpu'} on Ray x {cluster.workers()}"
    return pb.GetInfoResponse(
        device=device,
        version=__version__,
        limits=LIMITS | {"unfinished_jobs": call.registry.usage.quotas.jobs},
        free_memory=free,
        total_memory=total,
        owner=call.owner,
        uptime_seconds=time.monotonic() - _STARTED,
        durable=call.registry.durable,
        ttl_seconds=call.registry.retention.ttl,
        quotas=[pb.Quota(**use._asdict()) for use in quota_uses(call.core, call.owner)],
    )
