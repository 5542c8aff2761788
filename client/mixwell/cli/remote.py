"""The flags that say which server a command uses, and how to reach it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from inspect import Parameter, Signature, signature
from typing import Any

from typer import Option

from mixwell.connection import Connection, connect
from mixwell.wire.channel import Tls, tls_from_environment


def _flag(meaning: str, metavar: str | None = None, secret: bool = False) -> Any:
    option = {"help": meaning, "metavar": metavar, "rich_help_panel": "Server"}
    return field(default=None, repr=not secret, metadata=option)


@dataclass(frozen=True)
class Remote:
    address: str | None = _flag("By default a private server; for status and jobs, 127.0.0.1:50051.")
    token: str | None = _flag("Prefer the variable: other users can see a command's flags.", secret=True)
    tls: bool | None = _flag("Use TLS. Each of the next four implies it.")
    tls_ca: str | None = _flag("The server's certificate authority.", "FILE")
    client_cert: str | None = _flag("Your certificate, for mutual TLS.", "FILE")
    client_key: str | None = _flag("The key of --client-cert.", "FILE")
    tls_server_name: str | None = _flag("The name in the server's certificate.")

    def connect(self, default_address: str | None = None) -> Connection:
        tls = Tls(self.tls_ca, self.client_cert, self.client_key, self.tls_server_name).if_wanted(self.tls)
        # A private server refuses TLS that a flag asks for, and ignores the variables.
        asked = None if tls == tls_from_environment() else tls
        return connect(self.address or default_address, token=self.token, tls=asked)


def with_remote(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of `Remote`, each with its variable, in place of the `remote` parameter."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        remote = Remote(**{flag.name: flags.pop(flag.name) for flag in fields(Remote)})
        command(**flags, remote=remote)

    parameters = [own for own in signature(command).parameters.values() if own.name != "remote"]
    for flag in fields(Remote):
        option = Option(None, envvar=f"MIXWELL_{flag.name.upper()}", **flag.metadata)
        parameters.append(Parameter(flag.name, Parameter.KEYWORD_ONLY, default=option, annotation=flag.type))
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
