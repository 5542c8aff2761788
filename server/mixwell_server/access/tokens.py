"""Bearer tokens: the file that maps them to owners, and the check before each call."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar
from typing import Any

import grpc
from grpc_health.v1 import health

from mixwell.errors import InvalidArgumentError
from mixwell_server.access.watched import Watched
from mixwell_server.base import metrics
from mixwell_server.base.caller import Caller
from mixwell_server.base.logs import CallLog, Context

MIN_TOKEN_LENGTH = 16
_LINE = re.compile(r"(\w[\w.@+-]{0,127})\s*[:=,\s]\s*([!#-&(-~]+)")  # no quotes
_HEALTH = f"/{health.SERVICE_NAME}/"
_OTHER = "other"  # a caller must not be able to invent label values

# gRPC runs a handler in its interceptors' context. There is no default: a call that went round fails.
admitted: ContextVar[Caller] = ContextVar("admitted")


def _digest(token: str) -> bytes:
    """Tokens are looked up by digest, so the time of a look-up says nothing about them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def parse_tokens(content: bytes) -> dict[bytes, str]:
    """Owners by their tokens' digests. Errors give a line's number and never its text."""
    lines = content.decode(json.detect_encoding(content), errors="replace").splitlines()
    owners: dict[bytes, str] = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line or line.startswith("#"):
            continue
        place = f"line {number} of --token-file"
        if not (entry := _LINE.fullmatch(line)):
            raise InvalidArgumentError(
                f"{place} is not OWNER:TOKEN; write the owner with letters, digits and _.@+-, and the token "
                "in ASCII with no spaces or quotes"
            )
        owner, token = entry.groups()
        if len(token) < MIN_TOKEN_LENGTH:
            raise InvalidArgumentError(
                f"the token on {place} is short enough to guess; use at least {MIN_TOKEN_LENGTH} characters, "
                "as from `openssl rand -hex 32`"
            )
        if owners.setdefault(_digest(token), owner) != owner:
            raise InvalidArgumentError(f"the token on {place} has another owner too; give each their own")
    return owners


class TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses a call before any of its messages is read. Only health needs no token."""

    def __init__(self, owners: Watched[dict[bytes, str]], methods: Iterable[str]) -> None:
        self._owners = owners
        self._logs = {method: CallLog(method) for method in (*methods, _OTHER)}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        path, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        scheme, _, token = dict(metadata or ()).get("authorization", "").partition(" ")
        digest = _digest(token.strip())
        if scheme.lower() == "bearer" and (owner := self._owners.value.get(digest)):
            admitted.set(Caller(owner, lambda: self._owners.value.get(digest) != owner))
        elif not path.startswith(_HEALTH):
            return self._refusal(path.rpartition("/")[2], bool(scheme))
        return await continuation(handler_call_details)

    def _refusal(self, method: str, had_token: bool) -> Any:
        method = method if method in self._logs else _OTHER
        message = (
            "token is not one that this server accepts; it may have been replaced, so ask the operator"
            if had_token
            else "token is missing, and this server needs one; pass token= or --token, or set MIXWELL_TOKEN"
        )

        async def refuse(_: object, context: Context) -> None:
            code = grpc.StatusCode.UNAUTHENTICATED
            metrics.RPC_CALLS.labels(method).inc()
            metrics.RPC_ERRORS.labels(method, code.name).inc()
            self._logs[method].ended(context, "", "", 0.0, code.name, message)
            context.set_code(code)
            context.set_details(message)

        return grpc.stream_stream_rpc_method_handler(refuse)
