"""The flags that say which server a command uses, and how to reach it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from mixwell.connection import Connection, connect
from mixwell.wire.channel import Tls, tls_from_environment


def _flag(variable: str, meaning: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, envvar=variable, help=meaning, metavar=metavar, rich_help_panel="Server")


@dataclass(frozen=True)
class Remote:
    address: Annotated[
        str | None,
        _flag("MIXWELL_ADDRESS", "By default a private server; for status and jobs, 127.0.0.1:50051."),
    ] = None
    token: Annotated[
        str | None, _flag("MIXWELL_TOKEN", "Prefer the variable: other users can see a command's flags.")
    ] = dataclasses.field(default=None, repr=False)
    tls: Annotated[
        bool | None, _flag("MIXWELL_TLS", "Use TLS. Each of the next four implies it.", "--tls/--no-tls")
    ] = None
    tls_ca: Annotated[
        str | None, _flag("MIXWELL_TLS_CA", "The server's certificate authority.", metavar="FILE")
    ] = None
    client_cert: Annotated[
        str | None, _flag("MIXWELL_CLIENT_CERT", "Your certificate, for mutual TLS.", metavar="FILE")
    ] = None
    client_key: Annotated[
        str | None, _flag("MIXWELL_CLIENT_KEY", "The key of --client-cert.", metavar="FILE")
    ] = None
    tls_server_name: Annotated[
        str | None, _flag("MIXWELL_TLS_SERVER_NAME", "The name in the server's certificate.")
    ] = None

    def connect(self, default_address: str | None = None) -> Connection:
        tls = Tls(self.tls_ca, self.client_cert, self.client_key, self.tls_server_name).if_wanted(self.tls)
        # A private server refuses TLS that a flag asks for, and ignores the variables.
        asked = None if tls == tls_from_environment() else tls
        return connect(self.address or default_address, token=self.token, tls=asked)


def with_remote(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Remote` in place of the command's `remote` parameter."""
    own, added = inspect.signature(command).parameters, inspect.signature(Remote).parameters

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        remote = Remote(**{name: flags.pop(name) for name in added})
        command(**flags, remote=remote)

    parameters = [parameter for name, parameter in {**own, **added}.items() if name != "remote"]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
