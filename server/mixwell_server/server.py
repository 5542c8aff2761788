"""The gRPC server: services, health, reflection, and an orderly end."""

import asyncio
import logging
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mixwell.errors import InvalidArgumentError
from mixwell.version import __version__
from mixwell_kernels.runtime import Backend
from mixwell_server import listeners
from mixwell_server.access.policy import Access
from mixwell_server.base.faults import EXIT_STATUS
from mixwell_server.base.limits import MAX_MESSAGE_BYTES
from mixwell_server.base.settings import Settings
from mixwell_server.calls.core import Core
from mixwell_server.calls.upkeep import Upkeep
from mixwell_server.cluster.pool import Pool
from mixwell_server.resources.retention import Retention, parse_duration, parse_duration_or_off
from mixwell_server.rpc.dispatch import Dispatcher
from mixwell_server.rpc.services import SERVICES

_LAST_ANSWER_SECONDS = 0.5
_OPTIONS = (
    listeners.NO_SHARED_PORT,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings find peers that vanished without closing their connection, and so stop their work.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
_log = logging.getLogger("mixwell_server.server")


async def serve(
    backend: Backend, cluster: Pool | None, settings: Settings, access: Access, stop: asyncio.Event
) -> int:
    """Serve until `stop` is set, or the device fails. Returns the exit status."""
    retention = Retention(
        ttl=parse_duration_or_off("--ttl", settings.ttl),
        idle=parse_duration_or_off("--idle", settings.idle),
        lease=parse_duration("--lease", settings.lease),
    )
    grace = 0 if settings.private else parse_duration("--grace", settings.grace, least=0)
    if settings.state_dir == "":  # an unset shell variable must not turn saving off
        raise InvalidArgumentError("--state-dir is empty; give a folder, or leave it out to save nothing")
    core = Core(backend, retention, Path(settings.state_dir) if settings.state_dir else None, cluster)
    upkeep = Upkeep(core)
    checker = health.aio.HealthServicer()
    server = await _call_server(Dispatcher(core, access.owner_of), access, checker)
    probes = await _start(server, checker, backend, settings, access)
    await upkeep.run(stop)
    await checker.enter_graceful_shutdown()
    _log.info("draining")
    await upkeep.drain(grace)
    await server.stop(0 if settings.private else _LAST_ANSWER_SECONDS)
    if probes:
        await probes.stop(0)
    return EXIT_STATUS if core.faults.fatal else 0


async def _call_server(
    dispatcher: Dispatcher, access: Access, checker: health.aio.HealthServicer
) -> grpc.aio.Server:
    methods = [method.name for service, _ in SERVICES for method in service.methods]
    server = grpc.aio.server(interceptors=access.interceptors(methods), options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    for service, handlers in SERVICES:
        server.add_generic_rpc_handlers([dispatcher.bind(service, handlers)])
        await checker.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
    names = [health.SERVICE_NAME, reflection.SERVICE_NAME, *(service.full_name for service, _ in SERVICES)]
    reflection.enable_server_reflection(names, server)
    return server


async def _start(
    server: grpc.aio.Server,
    checker: health.aio.HealthServicer,
    backend: Backend,
    settings: Settings,
    access: Access,
) -> grpc.aio.Server | None:
    """Opens every port and says so. Returns the health-only server, if there is one."""
    address = listeners.bind(server, "--listen", settings.listen, access.credentials())
    others, probes = {}, None
    if settings.health_listen != "off":
        probes = listeners.health_server(checker)
        others["health"] = listeners.bind(probes, "--health-listen", settings.health_listen)
    if settings.metrics_listen != "off":
        others["metrics"] = listeners.start_metrics(settings.metrics_listen)
    await server.start()
    if probes:
        await probes.start()
    device = f"{backend.device} ({backend.name})"
    places = "".join(f", {name} at {place}" for name, place in others.items())
    print(f"serving {address} on {device}{places}", flush=True)
    _log.info("serving", extra={"address": address, "device": device, "version": __version__, **others})
    access.start_watching()
    return probes
