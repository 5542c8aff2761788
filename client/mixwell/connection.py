"""Connecting to a server."""

import os
from dataclasses import dataclass
from typing import Self

from mixwell.calls.chains import ChainCalls
from mixwell.calls.gmm import GmmCalls
from mixwell.calls.importance import ImportanceCalls
from mixwell.calls.jobs import JobCalls
from mixwell.calls.latent_draws import LatentCalls
from mixwell.calls.sample_batch import SampleBatchCalls
from mixwell.calls.simulation import SimulationCalls
from mixwell.calls.vae import VaeCalls
from mixwell.calls.vi import ViCalls
from mixwell.errors import InvalidArgumentError, UnavailableError
from mixwell.v1 import info_pb2, resources_pb2
from mixwell.wire import channel
from mixwell.wire.arguments import as_text
from mixwell.wire.channel import TlsChoice, checked_token
from mixwell.wire.data import DataCalls
from mixwell.wire.private_server import PrivateServer
from mixwell.wire.retries import checked_retry_seconds
from mixwell.wire.transport import Transport

_CONNECT_SECONDS = 20.0


@dataclass(frozen=True)
class Quota:
    name: str  # "device", "memory" or "disk", in bytes; or "jobs"
    used: int
    limit: int | None


@dataclass(frozen=True)
class Info:
    device: str
    version: str
    limits: dict[str, int]
    free_memory: int
    total_memory: int
    owner: str
    uptime_seconds: float
    durable: bool
    ttl_seconds: float | None
    quotas: tuple[Quota, ...] = ()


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
    SimulationCalls,
    SampleBatchCalls,
    ImportanceCalls,
    LatentCalls,
    VaeCalls,
    ViCalls,
):
    """An open connection. Make one with `connect`. Threads may share it."""

    def __init__(self, transport: Transport, server: PrivateServer | None = None) -> None:
        self._transport, self._server = transport, server
        # Handles hold the transport, so a private server lives for as long as any of them does.
        if server:
            self._stop_server = transport.close_before(server.stop)

    @property
    def address(self) -> str:
        return self._transport.address

    def info(self) -> Info:
        """The server's device, version and limits, whom it takes you for, and your quotas."""
        reply = self._transport.call(info_pb2.GetInfoRequest(), _CONNECT_SECONDS)
        return Info(
            reply.device, reply.version, dict(sorted(reply.limits.items())), reply.free_memory,
            reply.total_memory, reply.owner, reply.uptime_seconds, reply.durable, reply.ttl_seconds or None,
            tuple(Quota(x.name, x.used, x.limit if x.HasField("limit") else None) for x in reply.quotas),
        )  # fmt: skip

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
                result._before_close(server_ends=self._server is not None and self._server.is_our_child)
        finally:
            self._transport.close()
            if self._server:
                self._stop_server()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: TlsChoice = None,
    device: str | None = None,
    retry_seconds: float | None = None,
) -> Connection:
    """Connect to `address`, else to MIXWELL_ADDRESS, else to a private server that ends with us.

    `token` is a bearer token, by default MIXWELL_TOKEN. `tls` is True for the public certificate
    authorities, the path of a CA file, a `Tls`, or gRPC channel credentials; by default it comes from
    the environment too. `device` ("auto", "cpu" or "cuda:N") starts a private server on that device.
    A call whose server goes away waits `retry_seconds` (MIXWELL_RETRY_SECONDS, or 30) for it to return.
    """
    if address is not None and device is not None:
        raise InvalidArgumentError("device applies to a private server; leave out device or address")
    token, retry_seconds = checked_token(token), checked_retry_seconds(retry_seconds)
    if address is None and device is None:
        address = os.environ.get("MIXWELL_ADDRESS") or None
    server = None
    if address is None:
        if tls:
            raise InvalidArgumentError("tls needs the address of a server; a private server does not use it")
        server = PrivateServer(None if device is None else as_text("device", device))
        address = server.address
    else:
        token = checked_token(os.environ.get("MIXWELL_TOKEN")) if token is None else token
        tls = channel.tls_from_environment() if tls is None else tls
        channel.warn_of_plain_token(as_text("address", address), token, tls)
    connection = Connection(Transport(lambda: channel.open_channel(address, tls), address, token), server)
    try:
        connection.info()
    except BaseException as error:
        connection.close()
        advice = channel.tls_advice(str(error), tls)
        if isinstance(error, UnavailableError) and not server and advice:
            raise UnavailableError(f"{error}. {advice}") from None
        raise
    if not server:
        connection._transport.enable_retries_and_leases(retry_seconds)
    return connection
