"""Who may call, and as which owner."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from mixwell.errors import InvalidArgumentError
from mixwell_server.access import tls
from mixwell_server.access.tokens import TokenCheck, admitted, parse_tokens
from mixwell_server.access.watched import Watched
from mixwell_server.base import metrics
from mixwell_server.base.caller import Caller
from mixwell_server.base.logs import Context
from mixwell_server.base.settings import Settings, is_local

ANONYMOUS = "anonymous"
_POLL_SECONDS = 0.5
_log = logging.getLogger("mixwell_server.access")


class Access:
    """Reads the credentials that `settings` name, and refuses settings that leave the server open."""

    def __init__(self, settings: Settings) -> None:
        cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
        self._exposed, self._mutual = not is_local(settings.listen), bool(client_ca)
        if "" in (cert, key, client_ca, settings.token_file):  # an unset shell variable must open nothing
            raise InvalidArgumentError("--token-file or a TLS flag is empty; give a path, or leave it out")
        if (cert or key or client_ca) and not (cert and key):
            raise InvalidArgumentError(
                f"{'--tls-key' if cert else '--tls-cert'} is missing; TLS needs both --tls-cert and --tls-key"
            )
        if self._exposed and not (settings.token_file or client_ca or settings.allow_unauthenticated):
            raise InvalidArgumentError(
                f"--listen {settings.listen} is open to other machines, and the server has no "
                "authentication; add --token-file or --tls-client-ca, listen on 127.0.0.1, or add "
                "--allow-unauthenticated"
            )
        self._certificates = tls.watch_certificates(cert, key, client_ca) if cert and key else None
        self._tokens = None
        if settings.token_file:
            self._tokens = Watched({"--token-file": settings.token_file}, parse_tokens)
            if not self._tokens.value:
                raise InvalidArgumentError("--token-file has no tokens; add a line of OWNER:TOKEN")

    def credentials(self) -> grpc.ServerCredentials | None:
        return tls.server_credentials(self._certificates, self._mutual) if self._certificates else None

    def interceptors(self, methods: Iterable[str]) -> list[grpc.aio.ServerInterceptor]:
        return [TokenCheck(self._tokens, methods)] if self._tokens else []

    def caller_of(self, context: Context) -> Caller:
        """For a call that got past the handshake and the interceptors."""
        if self._tokens:
            return admitted.get()
        return Caller(tls.certificate_owner(context) if self._mutual else ANONYMOUS)

    def count_named_owners(self) -> int:
        return len(set(self._tokens.value.values())) if self._tokens else 0

    def start_watching(self, after_poll: Callable[[], object]) -> None:
        if self._exposed and not (self._tokens or self._mutual):
            _log.warning("anybody who reaches the port can use this server")
        elif self._exposed and not self._certificates:
            _log.warning("tokens cross the network in plain text; add --tls-cert, unless a proxy encrypts")
        if files := [watched for watched in (self._certificates, self._tokens) if watched]:
            arguments = files, after_poll
            threading.Thread(target=_watch, args=arguments, name="mixwell-credentials", daemon=True).start()


def _watch(files: list[Watched[Any]], after_poll: Callable[[], object]) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        for watched in files:
            watched.poll()
        metrics.CREDENTIALS_STALE.set(any(watched.stale for watched in files))
        try:
            after_poll()
        except RuntimeError:  # the event loop has closed
            return
