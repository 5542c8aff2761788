"""Runs handlers off the event loop, with metrics, statuses, request ids and cancellation.

A handler is a plain function named after its RPC: `StepChains` is `step_chains(call, request)`.
It returns a response, or for a streaming RPC yields responses. A stream holds a worker thread
only while it computes, so a slow reader holds none. A handler may return serialised bytes.
"""

import asyncio
import contextlib
import re
import time
import traceback
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from mixwell_kernels.runtime import Backend
from mixwell_server import metrics
from mixwell_server.limits import MAX_WAITING_CALLS
from mixwell_server.logs import CallLog
from mixwell_server.resources.registry import Registry
from mixwell_server.rpc.call import Call
from mixwell_server.rpc.ledger import Entry, Ledger
from mixwell_server.rpc.status import status_of

_WORKERS = MAX_WAITING_CALLS + 64
_READER_POLL_SECONDS = 0.002

Context = grpc.aio.ServicerContext[bytes, bytes]


class Dispatcher:
    """What all methods share."""

    def __init__(self, backend: Backend, registry: Registry, owner_of: Callable[[Context], str]) -> None:
        self.backend, self.registry, self.owner_of = backend, registry, owner_of
        self.ledger = Ledger()
        self.workers = ThreadPoolExecutor(_WORKERS, "mixwell-call")

    def bind(self, service: ServiceDescriptor, handlers: ModuleType) -> grpc.GenericRpcHandler:
        bound = {}
        for descriptor in service.methods:
            handler = getattr(handlers, re.sub(r"(?<!^)(?=[A-Z])", "_", descriptor.name).lower())
            bound[descriptor.name] = _Method(self, descriptor, handler).grpc_handler()
        return grpc.method_handlers_generic_handler(service.full_name, bound)


def _serialised(response: Any) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


class _Method:
    def __init__(
        self, dispatcher: Dispatcher, descriptor: MethodDescriptor, handler: Callable[..., Any]
    ) -> None:
        self._dispatcher, self._descriptor, self._handler = dispatcher, descriptor, handler
        self._ledger = dispatcher.ledger
        self._parse: Callable[[bytes], Any] = GetMessageClass(descriptor.input_type).FromString
        self._name = descriptor.name
        self._log = CallLog(self._name)
        self._calls, self._seconds = (
            metrics.RPC_CALLS.labels(self._name),
            metrics.RPC_SECONDS.labels(self._name),
        )
        self._received, self._sent = (
            metrics.RPC_RECEIVED.labels(self._name),
            metrics.RPC_SENT.labels(self._name),
        )

    def grpc_handler(self) -> Any:
        if self._descriptor.client_streaming:
            return grpc.stream_unary_rpc_method_handler(self._upload)
        if self._descriptor.server_streaming:
            return grpc.unary_stream_rpc_method_handler(self._stream)
        return grpc.unary_unary_rpc_method_handler(self._unary)

    @contextlib.contextmanager
    def _serving(self, context: Context) -> Iterator[Call]:
        start = time.perf_counter()
        self._calls.inc()
        call = Call(self._dispatcher.backend, self._dispatcher.registry, self._dispatcher.owner_of(context))
        outcome, message = "OK", ""
        try:
            yield call
        except asyncio.CancelledError:
            outcome = "CANCELLED"
            raise
        except Exception as error:
            code, message = status_of(error)
            outcome = code.name
            context.set_code(code)
            context.set_details(message)
            traceback.clear_frames(error.__traceback__)  # frames hold tensors
        finally:
            call.cancelled = True
            seconds = time.perf_counter() - start
            self._seconds.observe(seconds)
            if outcome != "OK":
                metrics.RPC_ERRORS.labels(self._name, outcome).inc()
            self._log.ended(context, call.owner, call.request_id, seconds, outcome, message)

    async def _entry(self, call: Call, request_id: str, serialised: bytes) -> Entry | None:
        call.request_id = request_id
        if not request_id:
            return None
        return await self._ledger.open(call.owner, request_id, hash((self._name, serialised)))

    def _work(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._dispatcher.workers, function)

    def _counted(self, answer: bytes) -> bytes:
        self._sent.inc(len(answer))
        return answer

    async def _unary(self, serialised: bytes, context: Context) -> bytes:
        with self._serving(context) as call:
            self._received.inc(len(serialised))
            request = self._parse(serialised)
            entry = await self._entry(call, getattr(request, "request_id", ""), serialised)
            if entry and entry.answer is not None:
                return self._counted(entry.answer)
            loop = asyncio.get_running_loop()
            answered: asyncio.Future[bytes] = loop.create_future()

            # The work may outlive a cancelled call, and a retry must find what it did.
            def settle(answer: bytes | None, error: Exception | None) -> None:
                self._close(entry, call, answer)
                if error or (answered.cancelled() and not entry):
                    call.drop_parked()
                if error and not answered.cancelled():
                    answered.set_exception(error)
                elif not answered.cancelled():
                    answered.set_result(answer or b"")

            def work() -> None:
                try:
                    loop.call_soon_threadsafe(settle, _serialised(self._handler(call, request)), None)
                except Exception as error:
                    loop.call_soon_threadsafe(settle, None, error)

            self._dispatcher.workers.submit(work)
            return self._counted(await answered)
        return b""

    def _close(self, entry: Entry | None, call: Call, answer: bytes | None) -> None:
        if entry and (answer is not None or call.changed_state):
            self._ledger.end(entry, answer)
        elif entry:
            self._ledger.forget(entry)

    async def _stream(self, serialised: bytes, context: Context) -> None:
        with self._serving(context) as call:
            self._received.inc(len(serialised))
            request = self._parse(serialised)
            entry = await self._entry(call, getattr(request, "request_id", ""), serialised)
            if entry and entry.answer is not None:
                await context.write(self._counted(entry.answer))
                return
            responses: Generator[Any, None, None] = self._handler(call, request)

            def advance() -> bytes | None:
                call.start_message()
                return next(map(_serialised, responses), None)

            def abandon(work: asyncio.Future[Any]) -> None:
                if not work.cancelled():
                    work.exception()  # marks it as seen
                responses.close()
                call.drop_parked()
                self._close(entry, call, None)

            work, last = self._work(advance), None
            try:
                while (answer := await asyncio.shield(work)) is not None:
                    await context.write(self._counted(answer))
                    # Flow control cannot see tensors that travel by id, so wait for the reader here.
                    while not call.last_message_suffices and any(not data.deleted for data in call.parked):
                        await asyncio.sleep(_READER_POLL_SECONDS)
                    call.parked.clear()
                    work, last = self._work(advance), answer
            except BaseException:
                work.add_done_callback(abandon)
                raise
            # A repeat gets the last message, unless the earlier ones carried results too.
            self._close(entry, call, last if call.last_message_suffices else None)

    async def _upload(self, messages: AsyncIterator[bytes], context: Context) -> bytes:
        """The handler takes the header and returns a receiver, with `receive(bytes)` and `finish()`."""
        with self._serving(context) as call:
            first = await anext(messages, b"")
            self._received.inc(len(first))
            request = self._parse(first)
            entry = await self._entry(call, request.header.request_id, first)
            if entry and entry.answer is not None:
                return self._counted(entry.answer)
            answer = None
            try:
                receiver = self._handler(call, request)
                async for serialised in messages:
                    self._received.inc(len(serialised))
                    receiver.receive(serialised)
                answer = _serialised(receiver.finish())
            finally:
                self._close(entry, call, answer)
            return self._counted(answer)
        return b""
