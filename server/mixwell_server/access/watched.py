"""Credential files that are read again when they change."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from mixwell.errors import InvalidArgumentError

T = TypeVar("T")
_log = logging.getLogger("mixwell_server.access.watched")


class Watched(Generic[T]):
    """`value` is `parse` of the files' bytes. A change that does not parse leaves the last value in use."""

    def __init__(self, paths: dict[str, str], parse: Callable[..., T]) -> None:
        """`paths` are keyed by their flags."""
        self._paths, self._parse = paths, parse
        contents = self._read()
        self.value = parse(*contents)
        self.stale = False
        self._seen: list[bytes] | str = contents  # the bytes, or why there were none
        self._handled: list[bytes] | str = contents

    def poll(self) -> None:
        """A change counts once two polls agree, so that files caught half-written lock nobody out."""
        previous = self._seen
        try:
            self._seen = self._read()
        except InvalidArgumentError as error:
            self._seen = str(error)
        if self._seen != previous or self._seen == self._handled:
            return
        self._handled = self._seen
        try:
            if isinstance(self._seen, str):
                raise InvalidArgumentError(self._seen)
            self.value, self.stale = self._parse(*self._seen), False
            _log.info("credentials reloaded", extra={"flags": list(self._paths)})
        except InvalidArgumentError as error:
            self.stale = True
            _log.error("credentials not reloaded; the previous ones stay in use", extra={"error": str(error)})

    def _read(self) -> list[bytes]:
        contents = []
        for flag, path in self._paths.items():
            try:
                contents.append(Path(path).read_bytes())
            except OSError as error:
                # The path is left out: it may be the secret itself, given where its file belongs.
                raise InvalidArgumentError(
                    f"{flag} cannot be read ({error.strerror}); give the path of a readable file"
                ) from None
        return contents
