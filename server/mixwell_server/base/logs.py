"""Structured logs on standard error. A record's `extra` entries become fields of its line.

A logger's name is a field too, and operators filter by it. So every name is a literal, and stays as it was
released wherever its module moves.
"""

import contextlib
import json
import logging
import os
import queue
import secrets
import threading
import time
from datetime import UTC, datetime

import grpc

from mixwell.errors import InvalidArgumentError

_LEVELS = ("debug", "info", "warning", "error")
_WAITING_LINES = 10_000
_FLUSH_SECONDS = 1.0
# For each method. A loop of steps makes thousands of calls a second, and a line costs more than a step.
_OK_LINES_PER_SECOND = 10
_FAILED_LINES_PER_SECOND = 100
# Other refusals are between the server and its caller.
_CODE_LEVELS = {"UNAUTHENTICATED": logging.WARNING, "INTERNAL": logging.ERROR, "DATA_LOSS": logging.ERROR}
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_STANDARD.add("_ray_timestamp_ns")  # importing Ray adds it to every record
_calls = logging.getLogger("mixwell_server.calls")

Context = grpc.aio.ServicerContext[bytes, bytes]


def start_logging(style: str, level: str) -> None:
    for flag, value, choices in ("--log-format", style, ("json", "text")), ("--log-level", level, _LEVELS):
        if value.lower() not in choices:
            raise InvalidArgumentError(f"{flag} is {value!r}; use one of {', '.join(choices)}")
    logging.basicConfig(handlers=[_Writer(style.lower() == "json")], force=True)
    logging.captureWarnings(True)
    # Only our own loggers: at debug level a library may log what it sends and receives.
    for package in "mixwell_server", "mixwell_kernels":
        logging.getLogger(package).setLevel(level.upper())


class _Writer(logging.Handler):
    """Writes from a thread of its own, so that a pipe which nobody reads costs lines and never calls."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._lines: queue.Queue[bytes] = queue.Queue(_WAITING_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, name="mixwell-logs", daemon=True).start()

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, event = record.levelname.lower(), record.getMessage()
        fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
        if self._dropped:
            fields["dropped_lines"] = self._dropped
        trace = logging.Formatter().formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            line = {"time": when, "level": level, "logger": record.name, "event": event, **fields}
            return json.dumps(line | ({"traceback": trace} if trace else {}), default=str)
        pairs = (f"{name}={json.dumps(value, default=str)}" for name, value in fields.items())
        return f"{' '.join([when, level, event, *pairs])}\n{trace}".rstrip()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._lines.put_nowait(f"{self.format(record)}\n".encode(errors="backslashreplace"))
            self._dropped = 0
        except queue.Full:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _FLUSH_SECONDS)

    def _write(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError):
                while line:
                    line = line[os.write(2, line) :]
            self._lines.task_done()


class _RateLimit:
    """Lines left in this second, and calls that went without one."""

    def __init__(self, lines: int) -> None:
        self._lines, self._left, self._renewal = lines, 0, 0.0
        self.skipped = 0

    def take(self) -> bool:
        if (now := time.monotonic()) >= self._renewal:
            self._left, self._renewal = self._lines, now + 1
        self._left -= 1
        return self._left >= 0


class CallLog:
    """One method's lines. Lives on the event loop. Of a call's metadata it reads x-request-id alone."""

    def __init__(self, method: str) -> None:
        self._method, self._every_call = method, _calls.isEnabledFor(logging.DEBUG)
        self._ok, self._failed = _RateLimit(_OK_LINES_PER_SECOND), _RateLimit(_FAILED_LINES_PER_SECOND)

    def ended(
        self, context: Context, owner: str, request_id: str, seconds: float, code: str = "OK", error: str = ""
    ) -> None:
        limit = self._ok if code == "OK" else self._failed
        if not (self._every_call or limit.take()):
            limit.skipped += 1
            return
        level = _CODE_LEVELS.get(code, logging.INFO)
        if not _calls.isEnabledFor(level):
            return
        given = request_id or dict(context.invocation_metadata() or ()).get("x-request-id")
        fields = {
            "request_id": (given or secrets.token_hex(16))[:128],
            "method": self._method,
            "owner": owner,
            "peer": context.peer(),
            "code": code,
            "seconds": round(seconds, 6),
            **({"error": error} if error else {}),
            **({"skipped": limit.skipped} if limit.skipped else {}),
        }
        limit.skipped = 0
        _calls.log(level, "call", extra=fields)
