"""Runs handlers off the event loop, with metrics, statuses, request ids and cancellation.

A handler is a plain function named after its RPC: `StepChains` is `step_chains(call, request)`.
It returns a response, or for a streaming RPC yields responses. A stream holds a thread
only while it computes, so a slow reader holds none. A handler may return serialised bytes.

One kind of call stays on the event loop: on an otherwise idle server, one that its module says will take a
millisecond or two, as `is_brief_step_chains(call, request)` does. In a virtual machine, waking a thread and
then the loop would cost as much as the call.
"""

import asyncio
import contextlib
import re
import time
import traceback
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from mixwell.errors import error_for
from mixwell_server.base import metrics
from mixwell_server.base.limits import UPLOAD_STALL_SECONDS
from mixwell_server.base.logs import CallLog
from mixwell_server.base.threads import ThreadPool
from mixwell_server.calls.core import Core
from mixwell_server.rpc import repeats
from mixwell_server.rpc.attempt import Attempt
from mixwell_server.rpc.call import Call
from mixwell_server.rpc.status import status_of

_READER_POLL_SECONDS = 0.002, 0.1
# Calls that get through to a full server, since they are how it empties.
_FREEING = {"DeleteResource", "CancelJob", "LeaseResources", "ReleaseStream", "DownloadData", "GetInfo"}

Context = grpc.aio.ServicerContext[bytes, bytes]


class Dispatcher:
    """What all methods share."""

    def __init__(self, core: Core, owner_of: Callable[[Context], str]) -> None:
        self.core, self.owner_of, self.threads = core, owner_of, ThreadPool()

    def bind(self, service: ServiceDescriptor, handlers: ModuleType) -> grpc.GenericRpcHandler:
        bound = {method.name: _Method(self, method, handlers).grpc_handler() for method in service.methods}
        return grpc.method_handlers_generic_handler(service.full_name, bound)


class _Method:
    def __init__(self, dispatcher: Dispatcher, descriptor: MethodDescriptor, handlers: ModuleType) -> None:
        self._dispatcher, self._descriptor, self._core = dispatcher, descriptor, dispatcher.core
        function = re.sub(r"(?<!^)(?=[A-Z])", "_", descriptor.name).lower()
        self._handler: Callable[..., Any] = getattr(handlers, function)
        self._is_brief: Callable[[Call, Any], bool] | None = getattr(handlers, f"is_brief_{function}", None)
        self._parse: Callable[[bytes], Any] = GetMessageClass(descriptor.input_type).FromString
        self._name, self._frees = descriptor.name, descriptor.name in _FREEING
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
        call = Call(self._core, self._dispatcher.owner_of(context))
        attempt, outcome, message = Attempt(call, self._dispatcher.threads), "OK", ""
        try:
            yield attempt
        except asyncio.CancelledError:
            outcome = "CANCELLED"
            raise
        except Exception as error:
            code, message = status_of(error, self._core.faults.fatal)
            outcome = code.name
            context.set_code(code)
            context.set_details(message)
            traceback.clear_frames(error.__traceback__)  # frames hold tensors
        finally:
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
            if call.request_id and (earlier := await repeats.claim(call, self._name, serialised, context)):
                return self._counted(earlier[0])
            if self._is_brief and self._core.has_only_one_call() and self._is_brief(call, request):
                return self._counted(attempt.answer_here(self._handler, call, request))
            return self._counted(await attempt.answer(self._handler, call, request))
        return b""

    async def _stream(self, serialised: bytes, context: Context) -> None:
        with self._serving(context) as attempt:
            call = attempt.call
            request = self._admit(call, serialised)
            call.received = repeats.received_before(context) or 0
            earlier = await repeats.claim(call, self._name, serialised, context) if call.request_id else None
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
                    if call.request_id and (earlier := await repeats.claim(call, self._name, first, context)):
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
