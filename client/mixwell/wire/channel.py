"""Opens a channel, with the credentials that the caller or the environment gives."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import grpc

from mixwell.errors import InvalidArgumentError, emit
from mixwell.wire.certificates import check_authorities, check_key_pair

_OPTIONS: tuple[tuple[str, Any], ...] = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),  # the transport has its own, and gRPC's cost every call some time
    # Find a restarted server within a second, and a vanished one within a minute or so.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_LOCAL = ("unix:", "localhost", "127.", "[::1]")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

File = str | os.PathLike[str]


@dataclass(frozen=True)
class Tls:
    """PEM files for a TLS connection.

    `ca` holds the authorities that vouch for the server; by default they are the public ones. `cert` and
    `key` are yours, for mutual TLS. `server_name` is the name in the server's certificate, where the
    address has another, as it does through a tunnel.
    """

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    server_name: str | None = None

    def if_wanted(self, wanted: bool | None) -> "Tls | bool | None":
        """A `tls` argument. Where nobody has said yes or no, any file or name means yes."""
        if wanted is None:
            return self if self != Tls() else None
        return wanted and self

    def credentials(self) -> grpc.ChannelCredentials:
        for field in fields(self):
            if not isinstance(value := getattr(self, field.name), str | os.PathLike | None):
                raise InvalidArgumentError(f"tls.{field.name} is a {type(value).__name__}; pass a string")
        if bool(self.cert) != bool(self.key):
            raise InvalidArgumentError("tls has only one of cert and key; mutual TLS needs both")
        if self.ca:
            check_authorities("tls's CA file", os.fspath(self.ca))
        if self.cert and self.key:
            check_key_pair("tls.cert", os.fspath(self.cert), "tls.key", os.fspath(self.key))
        files = self.ca, self.key, self.cert
        return grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))


TlsChoice = bool | File | Tls | grpc.ChannelCredentials | None


def tls_from_environment() -> Tls | bool | None:
    """None when no variable says anything."""
    switch = os.environ.get("MIXWELL_TLS", "").lower()
    if switch and switch not in _SWITCH:
        raise InvalidArgumentError("MIXWELL_TLS is neither 1 nor 0; a CA file belongs in MIXWELL_TLS_CA")
    names = "MIXWELL_TLS_CA", "MIXWELL_CLIENT_CERT", "MIXWELL_CLIENT_KEY", "MIXWELL_TLS_SERVER_NAME"
    return Tls(*(os.environ.get(name) or None for name in names)).if_wanted(_SWITCH.get(switch))


def checked_token(token: object) -> str | None:
    """Errors never show the token."""
    if token is None:
        return None
    if not isinstance(token, str):
        raise InvalidArgumentError(f"token is a {type(token).__name__}; it must be a string")
    token = token.strip()  # one read from a file ends with a newline
    if not (token.isascii() and token.isprintable()):
        raise InvalidArgumentError("token must be printable ASCII on one line; check where it was read from")
    return token


def warn_of_plain_token(address: str, token: str | None, tls: TlsChoice) -> None:
    if token and tls is None and not address.startswith(_LOCAL):
        emit([f"token goes to {address} in plain text; pass tls=, or tls=False if something else encrypts"])


def open_channel(address: str, tls: TlsChoice) -> grpc.Channel:
    options = list(_OPTIONS)
    if address.startswith(_LOCAL):
        options.append(("grpc.enable_http_proxy", 0))
    if tls is None or tls is False:
        return grpc.insecure_channel(address, options)
    if tls == "":
        raise InvalidArgumentError("tls is empty; pass a CA file's path, True or False")
    if tls is True:
        tls = Tls()
    elif isinstance(tls, str | os.PathLike):
        tls = Tls(ca=tls)
    if isinstance(tls, Tls):
        if tls.server_name:
            options.append(("grpc.ssl_target_name_override", tls.server_name))
        tls = tls.credentials()
    if not isinstance(tls, grpc.ChannelCredentials):
        raise InvalidArgumentError(
            f"tls is a {type(tls).__name__}; pass True, a CA file's path, mixwell.Tls or gRPC credentials"
        )
    return grpc.secure_channel(address, tls, options)


def tls_advice(failure: str, tls: TlsChoice) -> str:
    """What to add to gRPC's account of a first call that got no answer."""
    failure = failure.lower()
    if "hostname verification" in failure or "peer name" in failure:
        return "The server's certificate has another name: use that one, or give it as Tls(server_name=)"
    if "certificate_verify_failed" in failure:
        return "The server's certificate has expired or is not trusted: pass its authority's file as tls="
    if "wrong_version_number" in failure:
        return "The server does not use TLS: leave out tls"
    if any(words in failure for words in ("refused", "no such file", "resol", "timed out", "unreachable")):
        return ""
    if tls:
        return "If the server uses mutual TLS, pass Tls(ca, cert, key) with a certificate that it trusts"
    return "If the server uses TLS, pass tls= or --tls-ca"
