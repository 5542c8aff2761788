"""The three ports: calls, plaintext health and metrics."""

import contextlib
import socket

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from prometheus_client import start_http_server

from mixwell.errors import PreconditionError
from mixwell_server.base.settings import split_address

NO_SHARED_PORT = ("grpc.so_reuseport", 0)  # else two servers silently share a port


def bind(
    server: grpc.aio.Server, flag: str, address: str, credentials: grpc.ServerCredentials | None = None
) -> str:
    """Returns the address, with the port that was taken."""
    port = 0
    with contextlib.suppress(RuntimeError):
        if not _is_live_socket(address):
            port = (
                server.add_secure_port(address, credentials)
                if credentials
                else server.add_insecure_port(address)
            )
    if not port:
        raise PreconditionError(
            f"cannot listen on {address}: it is in use, or not on this machine; choose another {flag}"
        )
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


def health_server(checker: health.aio.HealthServicer) -> grpc.aio.Server:
    """For probes that have no certificate. It shares the event loop, so it is silent if calls would be."""
    server = grpc.aio.server(options=[NO_SHARED_PORT, ("grpc.max_receive_message_length", 1024)])
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    return server


def start_metrics(address: str) -> str:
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
