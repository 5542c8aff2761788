"""Runs handlers off the event loop, with metrics, statuses, request ids and cancellation.

NAME.proto is served by rpc/NAME.py. A handler is a plain function named after its RPC: `StepChains` is
`step_chains(call, request)`. It returns a response or its serialised bytes, or for a streaming RPC yields
responses. A stream holds a thread only while it computes, so a slow reader holds none. One that changes
nothing may yield an iterator of serialised messages, which the event loop runs through as it sends them.

One kind of call stays on the event loop: on an otherwise idle server, one that its module says will take a
millisecond or two, as `is_brief_step_chains(call, request)` does. In a virtual machine, waking a thread and
then the loop would cost as much as the call.
"""

import asyncio
import contextlib
import logging
import re
import time
import traceback
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from mixwell import v1
from mixwell.errors import MixwellError, error_for
from mixwell_kernels import InputError, LimitError, ToolchainError
from mixwell_server.base import metrics
from mixwell_server.base.caller import Caller
from mixwell_server.base.limits import UPLOAD_STALL_SECONDS
from mixwell_server.base.logs import CallLog, Context
from mixwell_server.base.memory import is_out_of_memory
from mixwell_server.calls.core import Core
from mixwell_server.rpc.attempt import Attempt, received_before
from mixwell_server.rpc.call import Call

_READER_POLL_SECONDS = 0.002, 0.1
# Calls that get through to a full server, since they are how it empties.
_FREEING = {"DeleteResource", "CancelJob", "LeaseResources", "ReleaseStream", "DownloadData", "GetInfo"}
# Clients refuse trailers past 8 KiB, and escaping can treble a message's bytes.
_MAX_STATUS_BYTES = 2000
_REVOKED = "token was revoked while this call ran; ask the operator for a new one"
_log = logging.getLogger("mixwell_server.rpc.status")

SERVICES = [
    (service, import_module(f"mixwell_server.rpc.{stubs.name.removesuffix('_pb2')}"))
    for stubs in iter_modules(v1.__path__)
    for service in import_module(f"mixwell.v1.{stubs.name}").DESCRIPTOR.services_by_name.values()
]
CallerOf = Callable[[Context], Caller]


def service_handler(core: Core, caller_of: CallerOf, service: ServiceDescriptor, handlers: ModuleType) -> Any:
    bound = {each.name: _Method(core, caller_of, each, handlers).grpc_handler() for each in service.methods}
    return grpc.method_handlers_generic_handler(service.full_name, bound)


class _Method:
    def __init__(
        self, core: Core, caller_of: CallerOf, method: MethodDescriptor, handlers: ModuleType
    ) -> None:
        self._core, self._caller_of, self._descriptor = core, caller_of, method
        function = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower()
        self._handler: Callable[..., Any] = getattr(handlers, function)
        self._is_brief: Callable[[Call, Any], bool] | None = getattr(handlers, f"is_brief_{function}", None)
        self._parse: Callable[[bytes], Any] = GetMessageClass(method.input_type).FromString
        self._name, self._frees = method.name, method.name in _FREEING
        self._log = CallLog(self._name)
        self._calls = metrics.RPC_CALLS.labels(self._name)
        self._seconds = metrics.RPC_SECONDS.labels(self._name)
        self._received = metrics.RPC_RECEIVED.labels(self._name)
        self._sent = metrics.RPC_SENT.labels(self._name)

    def grpc_handler(self) -> Any:
        if self._descriptor.client_streaming:
            return grpc.stream_unary_rpc_method_handler(self._upload)
        if self._descriptor.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._stream)
        return grpc.unary_unary_rpc_method_handler(self._unary)

    @contextlib.contextmanager
    def _serving(self, context: Context) -> Iterator[Attempt]:
        start = time.perf_counter()
        self._calls.inc()
        caller = self._caller_of(context)
        call = Call(self._core, caller.owner)
        if caller.is_revoked and (task := asyncio.current_task()):
            call.is_revoked, call.abort = caller.is_revoked, task.cancel
        attempt, outcome, message = Attempt(call), "OK", ""
        try:
            yield attempt
        except asyncio.CancelledError:
            if not (caller.is_revoked and caller.is_revoked()):
                outcome = "CANCELLED"
                raise
            outcome, message = "UNAUTHENTICATED", _REVOKED
            context.set_code(StatusCode.UNAUTHENTICATED)
            context.set_details(message)
        except Exception as error:
            code, message = status_of(error, self._core.faults.fatal)
            outcome = code.name
            context.set_code(code)
            context.set_details(message)
            traceback.clear_frames(error.__traceback__)  # frames hold tensors
        finally:
            call.abort = None
            attempt.detach()
            seconds = time.perf_counter() - start
            self._seconds.observe(seconds)
            if outcome != "OK":
                metrics.RPC_ERRORS.labels(self._name, outcome).inc()
            self._log.ended(context, call.owner, call.request_id, seconds, outcome, message)

    def _admit(self, call: Call, serialised: bytes) -> Any:
        self._received.inc(len(serialised))
        self._core.admission.admit(call, call.owner, self._frees)
        request = self._parse(serialised)
        header = request.header if self._descriptor.client_streaming else request
        call.request_id = getattr(header, "request_id", "")
        return request

    def _counted(self, answer: bytes) -> bytes:
        self._sent.inc(len(answer))
        return answer

    async def _send(self, context: Context, message: bytes) -> None:
        try:
            await context.write(self._counted(message))
        except grpc.aio.InternalError:  # a write can fail before gRPC cancels the task of a caller that left
            raise error_for("CANCELLED", "the caller left during the stream") from None

    async def _unary(self, serialised: bytes, context: Context) -> bytes:
        with self._serving(context) as attempt:
            call = attempt.call
            request = self._admit(call, serialised)
            if earlier := await attempt.claim(self._name, serialised, context):
                return self._counted(earlier[0])
            if self._is_brief and self._core.has_only_one_call() and self._is_brief(call, request):
                return self._counted(attempt.answer_here(self._handler, call, request))
            return self._counted(await attempt.answer(self._handler, call, request))
        return b""

    async def _stream(self, serialised: bytes, context: Context) -> None:
        with self._serving(context) as attempt:
            call = attempt.call
            request = self._admit(call, serialised)
            call.received = received_before(context) or 0
            earlier = await attempt.claim(self._name, serialised, context)
            attempt.allow_interruption()
            for message in earlier or ():
                await self._send(context, message)
            if earlier is not None and not call.record:
                return
            responses: Generator[Any, None, None] = self._handler(call, request)
            attempt.close = responses.close
            while not attempt.ended:
                for message in await attempt.advance(responses):
                    await self._send(context, message)
                # Flow control cannot see tensors that travel by id, so wait for the reader here.
                pause, longest = _READER_POLL_SECONDS
                while not call.last_message_suffices and any(not handle.deleted for handle in call.downloads):
                    await asyncio.sleep(pause := min(1.1 * pause, longest))

    async def _upload(self, messages: AsyncIterator[bytes], context: Context) -> bytes:
        """The handler takes the header and returns a receiver, with `receive`, `finish` and `close`."""
        with self._serving(context) as attempt:
            call = attempt.call
            try:
                async with asyncio.timeout(UPLOAD_STALL_SECONDS) as stall_timeout:
                    first = await anext(messages, b"")
                    request = self._admit(call, first)
                    if earlier := await attempt.claim(self._name, first, context):
                        return self._counted(earlier[0])
                    attempt.allow_interruption()
                    receiver = self._handler(call, request)
                    attempt.close, loop = receiver.close, asyncio.get_running_loop()
                    async for serialised in messages:
                        self._received.inc(len(serialised))
                        receiver.receive(serialised)
                        stall_timeout.reschedule(loop.time() + UPLOAD_STALL_SECONDS)
            except TimeoutError:
                message = f"the upload sent nothing for {UPLOAD_STALL_SECONDS} s, the limit; send it again"
                raise error_for("DEADLINE_EXCEEDED", message) from None
            return self._counted(await attempt.answer(receiver.finish))
        return b""


def status_of(error: BaseException, fatal: str = "") -> tuple[StatusCode, str]:
    """`fatal` is what the device said, if it has failed."""
    message = str(error)
    match error:
        case MixwellError():
            code = StatusCode[error.code]
        case LimitError():
            code = StatusCode.RESOURCE_EXHAUSTED
        case InputError():
            code = StatusCode.INVALID_ARGUMENT
        case ToolchainError():
            code = StatusCode.FAILED_PRECONDITION
        case DecodeError():
            code, message = StatusCode.INVALID_ARGUMENT, f"the request is not a valid message: {error}"
        case _ if fatal:
            # Not UNAVAILABLE: clients would repeat the call, and it may be the cause.
            code = StatusCode.INTERNAL
            message = f"the server's device failed during this call ({fatal}); the server must restart"
        case _ if is_out_of_memory(error):
            code = StatusCode.RESOURCE_EXHAUSTED
            message = f"the server ran out of memory; use a smaller size, or delete resources ({error})"
        case _:
            _log.error("a call failed unexpectedly", exc_info=error)
            code, message = StatusCode.INTERNAL, f"a fault in the server: {type(error).__name__}: {error}"
    return code, message.encode(errors="replace")[:_MAX_STATUS_BYTES].decode(errors="ignore")
