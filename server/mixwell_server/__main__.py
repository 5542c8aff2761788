"""`mixwell serve`: flags, signals and start-up errors."""

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import sys
from typing import Annotated

import typer
from prometheus_client import start_http_server

from mixwell.errors import InvalidArgumentError, MixwellError, PreconditionError

_GRACE_SECONDS = 5.0

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def serve(
    listen: Annotated[
        str, typer.Option(envvar="MIXWELL_LISTEN", help="HOST:PORT or unix:PATH. Port 0 takes a free one.")
    ] = "127.0.0.1:50051",
    metrics_listen: Annotated[
        str, typer.Option(envvar="MIXWELL_METRICS_LISTEN", help="HOST:PORT for Prometheus, or 'off'.")
    ] = "127.0.0.1:9464",
    device: Annotated[str, typer.Option(envvar="MIXWELL_DEVICE", help="auto, cuda:N or cpu.")] = "auto",
    allow_unauthenticated: Annotated[
        bool,
        typer.Option(
            "--allow-unauthenticated",
            envvar="MIXWELL_ALLOW_UNAUTHENTICATED",
            help="Listen beyond loopback, although anybody who reaches the port can use the server.",
        ),
    ] = False,
    private: Annotated[bool, typer.Option("--private", hidden=True)] = False,
) -> None:
    """Run a Mixwell server."""
    from mixwell_kernels import KernelError  # loads torch, which --help does not need

    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    try:
        if not (allow_unauthenticated or is_local(listen)):
            raise InvalidArgumentError(
                f"--listen {listen} is open to other machines, and the server has no authentication; "
                "listen on 127.0.0.1, or add --allow-unauthenticated"
            )
        asyncio.run(_run(listen, "off" if private else metrics_listen, device, private))
    except (MixwellError, KernelError) as error:
        print(error if private else f"error: {error}", file=sys.stdout if private else sys.stderr)
        raise typer.Exit(1) from None
    if private:
        with contextlib.suppress(OSError):  # a killed client cannot remove the socket's folder
            os.rmdir(os.path.dirname(listen.removeprefix("unix:")))
    logging.shutdown()
    os._exit(0)  # a worker may be waiting for a compiler


def is_local(listen: str) -> bool:
    if listen.startswith("unix:"):
        return True
    host, _ = _split("--listen", listen)
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _split(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InvalidArgumentError(f"{flag} is {address!r}; write it as HOST:PORT")
    return host.strip("[]"), int(port)


def _start_metrics(address: str) -> str:
    host, port = _split("--metrics-listen", address)
    try:
        http, _ = start_http_server(port, host)
    except OSError as error:
        raise PreconditionError(
            f"cannot serve metrics on {address} ({error.strerror}); choose another --metrics-listen, or 'off'"
        ) from None
    return f"http://{address.rpartition(':')[0]}:{http.server_port}/metrics"


async def _run(listen: str, metrics_listen: str, choice: str, private: bool) -> None:
    from mixwell_kernels.runtime import backend_for, select_device
    from mixwell_server import metrics, preload, server

    backend = backend_for(select_device(choice))
    metrics.watch_runtime(backend)
    preload.start_preloading(backend.device)
    watching = "" if metrics_listen == "off" else f", metrics at {_start_metrics(metrics_listen)}"
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stop.set)
    if private:
        loop.add_reader(sys.stdin, stop.set)  # the client never writes: readable means that it has ended

    def announce(address: str) -> None:
        print(f"serving {address} on {backend.device} ({backend.name}){watching}", flush=True)

    await server.serve(backend, listen, stop, 0 if private else _GRACE_SECONDS, announce)


if __name__ == "__main__":
    app(prog_name="mixwell serve")
