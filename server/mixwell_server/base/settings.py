"""The flags of `mixwell serve`."""

import contextlib
import functools
import ipaddress
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from mixwell.errors import InvalidArgumentError

MAX_UNFINISHED_JOBS = 1024  # for each owner, by default
_LISTEN = "127.0.0.1:50051"
_OPEN = "Listen beyond loopback, although anybody who reaches the port can use the server."
_QUOTA = "Each owner's {}, such as 20GiB or 25%; 'off'; or 'auto': half, if there are several owners."
_file, _folder = (functools.partial(Option, metavar=kind) for kind in ("FILE", "FOLDER"))


@dataclass(frozen=True)
class Settings:
    """Each field is a flag and a variable: `tls_cert` is --tls-cert and MIXWELL_TLS_CERT.

    No name may end in `port`, `host`, `addr` or `proto`: Kubernetes sets such variables for each
    Service, and ours are likely to be called mixwell and mixwell-something.
    """

    listen: Annotated[str, Option(help="HOST:PORT or unix:PATH. Port 0 takes a free one.")] = _LISTEN
    metrics_listen: Annotated[str, Option(help="HOST:PORT for Prometheus, or 'off'.")] = "127.0.0.1:9464"
    health_listen: Annotated[str, Option(help="HOST:PORT for plaintext gRPC health alone, or 'off'.")] = "off"
    device: Annotated[str, Option(envvar="MIXWELL_DEVICE", help="auto, cuda:N or cpu.")] = "auto"
    state_dir: Annotated[str | None, _folder(help="Keep resources and jobs here, across restarts.")] = None
    ttl: Annotated[str, Option(help="Delete resources unused for this long, such as 30d, or 'off'.")] = "off"
    idle: Annotated[str, Option(help="Move resources unused for this long off the GPU, or 'off'.")] = "5m"
    lease: Annotated[str, Option(help="How long one-shot results outlive a client that vanished.")] = "1h"
    grace: Annotated[str, Option(help="How long running calls may go on after SIGTERM.")] = "5s"
    quota_device: Annotated[str, Option(help=_QUOTA.format("device memory"))] = "auto"
    quota_memory: Annotated[str, Option(help=_QUOTA.format("host memory"))] = "auto"
    quota_disk: Annotated[str, Option(help=_QUOTA.format("part of the state folder's disk"))] = "auto"
    quota_jobs: Annotated[int, Option(help="Each owner's queued and running jobs.")] = MAX_UNFINISHED_JOBS
    tls_cert: Annotated[str | None, _file(help="The server's certificate chain.")] = None
    tls_key: Annotated[str | None, _file(help="The key of --tls-cert.")] = None
    tls_client_ca: Annotated[
        str | None, _file(help="Require client certificates from these authorities.")
    ] = None
    token_file: Annotated[
        str | None, _file(help="Require a bearer token from these lines of OWNER:TOKEN.")
    ] = None
    allow_unauthenticated: Annotated[bool, Option("--allow-unauthenticated", help=_OPEN)] = False
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Spread large work over a Ray cluster: HOST:PORT, auto or local."),
    ] = None
    ray_device: Annotated[str, Option(help="What Ray's workers compute on: auto, cuda or cpu.")] = "auto"
    ray_split_rows: Annotated[
        int, Option(help="With --ray, split the rows of a mixture fit that has at least this many.")
    ] = 10_000_000
    log_format: Annotated[str, Option(help="json or text.")] = "json"
    log_level: Annotated[str, Option(help="debug, info, warning or error.")] = "info"
    private: Annotated[bool, Option("--private", hidden=True, allow_from_autoenv=False)] = False


def is_local(listen: str) -> bool:
    if listen.startswith("unix:"):
        return True
    host, _ = split_address("--listen", listen)
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def split_address(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or "/" in host:
        raise InvalidArgumentError(f"{flag} is {address!r}; write it as HOST:PORT")
    return host.strip("[]"), int(port)
