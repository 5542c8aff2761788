"""The gRPC server: its ports for calls, plaintext health and metrics, and an orderly end."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import REGISTRY, start_http_server

from mixwell.errors import InvalidArgumentError, PreconditionError
from mixwell.version import __version__
from mixwell_kernels.runtime import backend_for, select_device
from mixwell_kernels.vi.evaluator import keep_numpy_to_one_thread
from mixwell_server.access.policy import Access
from mixwell_server.base.faults import EXIT_STATUS
from mixwell_server.base.limits import MAX_MESSAGE_BYTES
from mixwell_server.base.metrics import RuntimeCollector
from mixwell_server.base.preload import start_preloading
from mixwell_server.base.quotas import Quotas
from mixwell_server.base.settings import Settings, split_address
from mixwell_server.calls.core import Core
from mixwell_server.calls.quota_report import QuotaCollector
from mixwell_server.calls.upkeep import Upkeep
from mixwell_server.cluster.joining import join
from mixwell_server.resources.retention import Retention, parse_duration
from mixwell_server.rpc.dispatch import SERVICES, service_handler

_LAST_ANSWER_SECONDS = 0.5
_NO_SHARED_PORT = ("grpc.so_reuseport", 0)  # else two servers silently share a port
_OPTIONS = (
    _NO_SHARED_PORT,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings find peers that vanished without closing their connection, and so stop their work.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
_log = logging.getLogger("mixwell_server.server")


async def serve(settings: Settings) -> int:
    """Serve until a signal comes, or the device fails. Returns the exit status."""
    keep_numpy_to_one_thread()
    backend = backend_for(select_device(settings.device))
    access = Access(settings)
    cluster = join(settings)
    REGISTRY.register(RuntimeCollector(backend.device))
    if backend.device.type == "cuda":
        start_preloading(backend.device)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stop.set)
    if settings.private:
        loop.add_reader(sys.stdin, stop.set)  # the client never writes: readable means that it has ended
    retention = Retention(
        ttl=None if settings.ttl == "off" else parse_duration("--ttl", settings.ttl),
        idle=None if settings.idle == "off" else parse_duration("--idle", settings.idle),
        lease=parse_duration("--lease", settings.lease),
    )
    grace = 0 if settings.private else parse_duration("--grace", settings.grace, least=0)
    if settings.state_dir == "":  # an unset shell variable must not turn saving off
        raise InvalidArgumentError("--state-dir is empty; give a folder, or leave it out to save nothing")
    folder = Path(settings.state_dir) if settings.state_dir else None
    core = Core(backend, retention, folder, cluster, Quotas.of(settings, access.count_named_owners))
    REGISTRY.register(QuotaCollector(core))
    upkeep, checker = Upkeep(core), health.aio.HealthServicer()
    async with _listening(core, checker, settings, access):
        await upkeep.run(stop)
        await checker.enter_graceful_shutdown()
        _log.info("draining")
        await upkeep.drain(grace)
    return EXIT_STATUS if core.faults.fatal else 0


@contextlib.asynccontextmanager
async def _listening(
    core: Core, checker: health.aio.HealthServicer, settings: Settings, access: Access
) -> AsyncIterator[None]:
    """Opens every port, and says so."""
    methods = [method.name for service, _ in SERVICES for method in service.methods]
    server = grpc.aio.server(interceptors=access.interceptors(methods), options=_OPTIONS)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    for service, handlers in SERVICES:
        server.add_generic_rpc_handlers([service_handler(core, access.caller_of, service, handlers)])
        await checker.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
    names = [health.SERVICE_NAME, reflection.SERVICE_NAME, *(service.full_name for service, _ in SERVICES)]
    reflection.enable_server_reflection(names, server)
    address = _bind(server, "--listen", settings.listen, access.credentials())
    others, probes = {}, None
    if settings.health_listen != "off":
        # For probes that have no certificate. It shares the event loop, so it is silent if calls would be.
        probes = grpc.aio.server(options=[_NO_SHARED_PORT, ("grpc.max_receive_message_length", 1024)])
        health_pb2_grpc.add_HealthServicer_to_server(checker, probes)
        others["health"] = _bind(probes, "--health-listen", settings.health_listen, None)
    if settings.metrics_listen != "off":
        others["metrics"] = _start_metrics(settings.metrics_listen)
    await server.start()
    if probes:
        await probes.start()
    device = core.hardware.device_name
    places = "".join(f", {name} at {place}" for name, place in others.items())
    print(f"serving {address} on {device}{places}", flush=True)
    _log.info("serving", extra={"address": address, "device": device, "version": __version__, **others})
    loop = asyncio.get_running_loop()
    access.start_watching(lambda: loop.call_soon_threadsafe(core.admission.abort_revoked))
    yield
    await server.stop(_LAST_ANSWER_SECONDS)  # with none, gRPC prints an error in each client
    if probes:
        await probes.stop(0)


def _bind(server: grpc.aio.Server, flag: str, address: str, tls: grpc.ServerCredentials | None) -> str:
    """Returns the address, with the port that was taken."""
    port = 0
    with contextlib.suppress(RuntimeError):
        if not _is_live_socket(address):
            port = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    if not port:
        raise PreconditionError(
            f"cannot listen on {address}: it is in use, or not on this machine; choose another {flag}"
        )
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def _start_metrics(address: str) -> str:
    """Returns the page's URL."""
    host, port = split_address("--metrics-listen", address)
    try:
        http, _ = start_http_server(port, host)
    except OSError as error:
        raise PreconditionError(
            f"cannot serve metrics on {address} ({error.strerror}); choose another --metrics-listen, or 'off'"
        ) from None
    return f"http://{address.rpartition(':')[0]}:{http.server_port}/metrics"


def _is_live_socket(address: str) -> bool:
    """gRPC would silently replace another server's Unix socket."""
    if not address.startswith("unix:"):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(address.removeprefix("unix:").removeprefix("//")) == 0
