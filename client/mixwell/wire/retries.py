"""Repeats a call whose server went away. Its request id keeps it from taking effect twice."""

import math
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from mixwell.errors import InvalidArgumentError, error_for
from mixwell.wire.arguments import as_number

RESUME = "mixwell-resume"  # metadata of a repeat: how many of the call's messages have arrived
_DEFAULT_SECONDS = 30.0
_MOST_REPEATS = 100  # that bring no message; the call itself may be what brings the server down
_PAUSE_SECONDS = 0.1
_jitter = random.Random()  # not the user's generator

Metadata = tuple[tuple[str, str], ...] | None


def checked_retry_seconds(given: Any) -> float:
    name = "retry_seconds"
    if given is None and (text := os.environ.get("MIXWELL_RETRY_SECONDS")):
        name = "MIXWELL_RETRY_SECONDS"
        try:
            given = float(text)
        except ValueError:
            given = text
    seconds = _DEFAULT_SECONDS if given is None else as_number(name, given)
    if not seconds >= 0:
        raise InvalidArgumentError(f"{name} is {given}; give a number of seconds, or 0 for no retries")
    return seconds


@dataclass
class Retries:
    """The retry state of one call."""

    address: str
    probe: Callable[[float], None]  # makes a trivial call, with this timeout
    metadata: Metadata = field(repr=False)  # has the token
    retry_seconds: float
    deadline: float | None
    _repeats: int = 0
    _received: int = 0

    def wait(self, error: grpc.RpcError, received: int) -> Metadata:
        """Returns the repeat's metadata once the server answers, or raises the error as a MixwellError."""
        code, message = error.code().name, error.details() or ""
        self._repeats = 1 if received > self._received else self._repeats + 1
        self._received = received
        # Our own cancels never come here, so CANCELLED is from a server or a proxy that is closing.
        if code in ("UNAVAILABLE", "CANCELLED") and self._repeats <= _MOST_REPEATS and self._comes_back():
            return (*(self.metadata or ()), (RESUME, str(received)))
        if code == "UNAVAILABLE":
            message = f"no server answers at {self.address}; check the address and that it runs ({message})"
        raise error_for(code, message) from None

    def _comes_back(self) -> bool:
        end = min(time.monotonic() + self.retry_seconds, self.deadline or math.inf)
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _jitter.uniform(0, 2 * _PAUSE_SECONDS)))
            try:
                self.probe(min(left, _DEFAULT_SECONDS))
            except grpc.RpcError as error:
                if error.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED"):
                    continue
            return True
        return False
