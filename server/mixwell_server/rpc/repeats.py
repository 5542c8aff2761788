"""Decides what a request that has an id gets: a first attempt, a resumed one, or the earlier answer."""

import asyncio
import zlib
from typing import Any

import grpc

from mixwell.errors import InvalidArgumentError, MixwellError, error_for
from mixwell.wire.retries import RESUME
from mixwell_server.calls.ledger import ANSWER
from mixwell_server.rpc.call import Call

_POLL_SECONDS = 0.01


async def claim(
    call: Call, method: str, serialised: bytes, context: grpc.aio.ServicerContext[Any, Any]
) -> list[bytes] | None:
    """Returns earlier messages to send again. If there is still work to do, sets `call.record`."""
    ledger, fingerprint = call.core.ledger, zlib.crc32(serialised, zlib.crc32(method.encode()))
    record, new = ledger.open(call.owner, call.request_id, fingerprint)
    received = None if new else received_before(context)
    while not new and (record.running or not record.took_effect):
        # The caller has given the earlier attempt up, although its connection may still look alive here.
        if received is not None and record.interrupt:
            record.interrupt()
        await asyncio.sleep(_POLL_SECONDS)
        record, new = ledger.open(call.owner, call.request_id, fingerprint)
    if new:
        call.record = record
        return None
    if (answer := ledger.message(record, ANSWER)) is not None:
        return [answer]
    if received is None:
        raise already_applied(call)
    missed = [ledger.message(record, number) for number in range(received, record.blocks)]
    if None in missed or (record.progress is None and not (record.finished and record.blocks)):
        raise already_applied(call)
    if record.progress is not None:
        record.running, call.record = True, record
        call.resumed = call.progress = record.progress
    return [message for message in missed if message is not None]


def received_before(context: grpc.aio.ServicerContext[Any, Any]) -> int | None:
    """The messages that a reconnecting caller already has; None unless it asks to resume."""
    for name, value in context.invocation_metadata() or ():
        if name == RESUME and isinstance(value, str):
            if not (value.isdecimal() and len(value) < 19):
                raise InvalidArgumentError(f"{RESUME} is {value[:40]!r}; give the count of messages received")
            return int(value)
    return None


def already_applied(call: Call) -> MixwellError:
    return error_for(
        "ABORTED",
        f"request {call.request_id!r} already took effect, wholly or in part, and its answer is not "
        "held; get the resource to see its state",
    )
