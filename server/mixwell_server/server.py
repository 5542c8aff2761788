"""The gRPC server: services, health, reflection, and an orderly end."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from mixwell.errors import PreconditionError
from mixwell_kernels.runtime import Backend
from mixwell_server.limits import MAX_MESSAGE_BYTES
from mixwell_server.resources.registry import Registry
from mixwell_server.rpc.dispatch import Dispatcher
from mixwell_server.rpc.services import SERVICES

_SWEEP_SECONDS = 60.0
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # else two servers share a port without a word
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)


async def serve(
    backend: Backend, listen: str, stop: asyncio.Event, grace: float, announce: Callable[[str], None]
) -> None:
    """Serve until `stop` is set; calls then have `grace` seconds. `announce` gets the bound address."""
    registry = Registry()
    dispatcher = Dispatcher(backend, registry)
    server = grpc.aio.server(options=_OPTIONS)
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    names = [health.SERVICE_NAME, reflection.SERVICE_NAME]
    for stubs, handlers in SERVICES:
        for service in stubs.DESCRIPTOR.services_by_name.values():
            server.add_generic_rpc_handlers([dispatcher.bind(service, handlers)])
            await checker.set(service.full_name, health_pb2.HealthCheckResponse.SERVING)
            names.append(service.full_name)
    reflection.enable_server_reflection(names, server)
    port = 0
    with contextlib.suppress(RuntimeError):
        port = 0 if _is_live_socket(listen) else server.add_insecure_port(listen)
    if not port:
        raise PreconditionError(
            f"cannot listen on {listen}: it is in use, or not on this machine; choose another --listen"
        )
    await server.start()
    announce(listen if listen.startswith("unix:") else f"{listen.rpartition(':')[0]}:{port}")
    while not stop.is_set():
        registry.drop_abandoned()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _SWEEP_SECONDS)
    await checker.enter_graceful_shutdown()
    await server.stop(grace)


def _is_live_socket(listen: str) -> bool:
    """gRPC would replace another server's Unix socket without a word."""
    if not listen.startswith("unix:"):
        return False
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(listen.removeprefix("unix:").removeprefix("//")) == 0
