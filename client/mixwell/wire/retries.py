"""Repeats a call whose server went away. Its request id keeps it from taking effect twice.

The call itself may be what kills the server, and no client can see why a server died. So a call that was open
at two deaths is held back, to see how the server does without it. If the server lives, the call fails. If it
dies again, something else is killing it, and the call is repeated.
"""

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
_MOST_REPEATS = 100  # in a row that bring no message
_PAUSE_SECONDS = 0.1
_STEADY_SECONDS = 10.0  # a server that lives this long is not being killed by something else
_WATCH_PAUSE_SECONDS = 0.25
# An attempt that reported progress for this long clears the call's earlier losses, this many times at most.
_LONG_ATTEMPT_SECONDS = 60.0
_MOST_CLEARINGS = 8
_TRANSIENT = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED")
# In the status of a call that reached no server, or that a server sent back as it stopped in good order.
_NOT_A_DEATH = ("failed to connect", "the server is stopping", "cancelling all calls")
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
class Restarts:
    """What the calls of one connection have seen of its server."""

    latest: float = -math.inf  # when one last found that it had restarted


@dataclass
class Retries:
    """The retry state of one call. Its times are those of `time.monotonic`."""

    address: str
    uptime: Callable[[float], float]  # asks the server, with this timeout
    metadata: Metadata = field(repr=False)  # has the token
    retry_seconds: float
    deadline: float | None
    restarts: Restarts
    sent: float  # when the latest attempt began
    blameless: bool = False  # whether the call does no work that could kill a server
    _repeats: int = 0
    _received: int = 0
    _losses: int = 0  # deaths of the server while the call was open
    _losses_before_watching: int = 2
    _clearings: int = 0
    _steady_before: bool = False  # whether the server was steady without the call, before it lost it

    def wait(self, error: grpc.RpcError, received: int) -> Metadata:
        """Returns the repeat's metadata once the server answers, or raises the error as a MixwellError."""
        code, message = error.code().name, error.details() or ""
        ran_long = received > self._received and time.monotonic() - self.sent >= _LONG_ATTEMPT_SECONDS
        if ran_long and self._losses and self._clearings < _MOST_CLEARINGS:
            self._losses, self._clearings = 0, self._clearings + 1
        self._repeats = 1 if received > self._received else self._repeats + 1
        self._received = received
        # Our own cancels never come here, so CANCELLED is from a server or a proxy that is closing.
        if code in ("UNAVAILABLE", "CANCELLED") and self._repeats <= _MOST_REPEATS and self._ready(message):
            self.sent = time.monotonic()
            return (*(self.metadata or ()), (RESUME, str(received)))
        if code == "UNAVAILABLE":
            message = f"no server answers at {self.address}; check the address and that it runs ({message})"
        raise error_for(code, message) from None

    def _ready(self, message: str) -> bool:
        """Waits until the call may be repeated. False if the server stays away."""
        steady = time.monotonic() - self.restarts.latest >= _STEADY_SECONDS
        if (started := self._await_server()) is None:
            return False
        if started <= self.sent:  # only the connection broke
            return True
        self.restarts.latest = time.monotonic()
        if self.blameless or any(words in message.lower() for words in _NOT_A_DEATH):
            return True
        self._losses += 1
        if self._losses == 1:
            self._steady_before = steady
            self._losses_before_watching = 2 if steady else 3  # else it was dying before this call came
        return self._losses < self._losses_before_watching or self._watch_without_the_call()

    def _watch_without_the_call(self) -> bool:
        """Raises if the call is to blame. False if the server stays away."""
        # Doubling keeps several fatal calls from excusing each other for ever.
        deaths, enough = 0, 2 ** (self._losses - self._losses_before_watching)
        alive_since = time.monotonic()
        while deaths < enough and time.monotonic() - alive_since < _STEADY_SECONDS:
            time.sleep(_WATCH_PAUSE_SECONDS)
            if (started := self._await_server()) is None:
                return False
            if started > alive_since:
                deaths += 1
                alive_since = self.restarts.latest = time.monotonic()
        if self._steady_before and not deaths:
            raise error_for(
                "ABORTED",
                f"the server at {self.address} died {self._losses} times while it ran this call, and has "
                "stayed up without it, so the call is not sent again. It, or a call that ran beside it, "
                "probably took all the server's memory or crashed it. Look at the server's log, and try "
                "a smaller size",
            ) from None
        self._steady_before = deaths < enough
        return True

    def _await_server(self) -> float | None:
        """Returns when the server that answers started, erring early, or None if none answers."""
        end = min(time.monotonic() + self.retry_seconds, self.deadline or math.inf)
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _jitter.uniform(0, 2 * _PAUSE_SECONDS)))
            asked = time.monotonic()
            try:
                return asked - self.uptime(min(left, _DEFAULT_SECONDS))
            except grpc.RpcError as error:
                if error.code().name not in _TRANSIENT:
                    return -math.inf  # the repeat will meet the same refusal, and report it
        return None
