"""Connecting to a server."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc

from mixwell.arguments import as_text
from mixwell.chains import ChainCalls
from mixwell.data import DataCalls
from mixwell.errors import InvalidArgumentError
from mixwell.gmm import GmmCalls
from mixwell.importance import ImportanceCalls
from mixwell.jobs import JobCalls
from mixwell.private_server import PrivateServer
from mixwell.transport import Transport
from mixwell.v1 import info_pb2, resources_pb2
from mixwell.vae import VaeCalls
from mixwell.variational import VariationalCalls

_CONNECT_SECONDS = 20.0
_LOCAL = ("unix:", "localhost", "127.", "[::1]")

Tls = bool | str | os.PathLike[str] | grpc.ChannelCredentials | None


@dataclass(frozen=True)
class Info:
    device: str
    version: str
    limits: dict[str, int]
    free_memory: int
    total_memory: int


@dataclass(frozen=True)
class ResourceInfo:
    id: str
    kind: str
    owner: str
    create_time: float


class Connection(
    ChainCalls,
    DataCalls,
    GmmCalls,
    JobCalls,
    ImportanceCalls,
    VaeCalls,
    VariationalCalls,
):
    """An open connection. Make one with `connect`. Threads may share it."""

    def __init__(self, transport: Transport, server: PrivateServer | None = None) -> None:
        self._transport, self._server = transport, server
        # Handles hold the transport, so a private server lives for as long as any of them does.
        if server:
            self._stop_server = weakref.finalize(transport, _stop_own, server, os.getpid())

    @property
    def address(self) -> str:
        return self._transport.address

    def info(self) -> Info:
        """The server's device, version and limits."""
        reply = self._transport.call(info_pb2.GetInfoRequest(), _CONNECT_SECONDS)
        limits = dict(sorted(reply.limits.items()))
        return Info(reply.device, reply.version, limits, reply.free_memory, reply.total_memory)

    def resources(self, kind: str = "") -> list[ResourceInfo]:
        """Your resources on the server, oldest first: all, or those of a kind such as "chains"."""
        request = resources_pb2.ListResourcesRequest(kind=as_text("kind", kind))
        found: list[ResourceInfo] = []
        while True:
            page = self._transport.call(request)
            found += [ResourceInfo(r.id, r.kind, r.owner, r.create_time) for r in page.resources]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def delete(self, id: str) -> None:
        """Delete a resource of any kind."""
        self._transport.call(resources_pb2.DeleteResourceRequest(id=as_text("id", id)))

    def close(self) -> None:
        """Close the connection. A private server ends, once live results have loaded their draws."""
        if self._transport.closed:
            return
        try:
            for result in list(self._transport.dependents.values()):
                result._before_close(server_ends=self._server is not None)
        finally:
            self._transport.close()
            if self._server:
                self._stop_server()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stop_own(server: PrivateServer, parent: int) -> None:
    if os.getpid() == parent:  # not in a forked copy of the client
        server.stop()


def connect(
    address: str | None = None, *, token: str | None = None, tls: Tls = None, device: str | None = None
) -> Connection:
    """Connect to `address`, else to MIXWELL_ADDRESS, else to a private server that ends with us.

    `tls` is True for the system's certificate authorities, the path of a CA file, or gRPC channel
    credentials. `device` ("auto", "cpu" or "cuda:N") starts a private server on that device.
    """
    if address is not None and device is not None:
        raise InvalidArgumentError("device applies to a private server; leave out device or address")
    if token is not None:
        token = as_text("token", token).strip()  # one read from a file ends with a newline
        if not (token.isascii() and token.isprintable()):
            raise InvalidArgumentError(
                "token must be printable ASCII on one line; check where it was read from"
            )
    if address is None and device is None:
        address = os.environ.get("MIXWELL_ADDRESS") or None
    server = None
    if address is None:
        if tls:
            raise InvalidArgumentError("tls needs the address of a server; a private server does not use it")
        server = PrivateServer(None if device is None else as_text("device", device))
        address = server.address
    connection = Connection(Transport(_channel(as_text("address", address), tls), address, token), server)
    try:
        connection.info()
    except BaseException:
        connection.close()
        raise
    return connection


def _channel(address: str, tls: Tls) -> grpc.Channel:
    options: list[tuple[str, Any]] = [("grpc.max_receive_message_length", -1)]
    if address.startswith(_LOCAL):
        options.append(("grpc.enable_http_proxy", 0))
    if not tls:
        return grpc.insecure_channel(address, options)
    if not isinstance(tls, grpc.ChannelCredentials):
        try:
            tls = grpc.ssl_channel_credentials(None if tls is True else Path(tls).read_bytes())
        except (OSError, TypeError) as error:
            raise InvalidArgumentError(
                f"tls must be True, credentials or a readable CA file: {error}"
            ) from None
    return grpc.secure_channel(address, tls, options)
