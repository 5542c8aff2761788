"""Calls over one channel: request ids, retries, error mapping, and tensors of any size."""

import contextlib
import itertools
import multiprocessing.util
import os
import secrets
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from numpy.typing import NDArray

from mixwell.errors import CancelledError, InvalidArgumentError, UnavailableError
from mixwell.v1 import data_pb2, info_pb2, jobs_pb2, tensor_pb2
from mixwell.wire import codec
from mixwell.wire.arguments import as_array
from mixwell.wire.releaser import RELEASER_REQUESTS, Releaser
from mixwell.wire.retries import Metadata, Restarts, Retries


class Transport:
    """Every RPC has a request type of its own, so a request alone says where it goes."""

    def __init__(
        self, open_channel: Callable[[], grpc.Channel], address: str, token: str | None = None
    ) -> None:
        self.address, self.closed = address, False
        self._open_channel = open_channel
        self._metadata: Metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._retry_seconds, self._restarts = 0.0, Restarts()
        # Once glibc has freed a block this large, it keeps smaller ones. Replies then cause no page faults.
        np.empty(4 * codec.CHUNK_BYTES, np.uint8)
        self._open()
        # Results that must fetch or free something before the connection ends.
        self.dependents: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def _open(self) -> None:
        self._channel = self._open_channel()
        self._methods: dict[tuple[type, bool], Any] = {}
        self._upload: Any = self._channel.stream_unary(
            "/mixwell.v1.DataService/UploadData", None, data_pb2.UploadDataResponse.FromString
        )
        self._process = os.getpid()
        # The releaser holds no reference to the transport, which can then be collected.
        self.releaser = Releaser({kind: self._method(kind()) for kind in RELEASER_REQUESTS}, self._metadata)
        self._finish_releasing = weakref.finalize(self, self.releaser.finish)

    def _continue_in_child(self) -> None:
        """A forked child cannot share its parent's socket, and has no copy of the releaser's thread."""
        self._parents_channel = self._channel  # held, since collecting it would close it
        self._open()
        self.releaser.leasing = True  # even a private server outlives a child that is killed
        # multiprocessing ends its children without running atexit, and so without the handles' finalizers.
        multiprocessing.util.Finalize(None, self.releaser.delete_leased_and_finish, exitpriority=0)

    def close_before(self, stop_server: Callable[[], None]) -> Callable[[], object]:
        """Call `stop_server` once: at collection, at exit, or when the returned function is called.

        The channel closes first: gRPC prints a line if its server goes away while it is open.
        """
        return weakref.finalize(
            self, _close_and_stop, self._process, self.releaser, self._channel, stop_server
        )

    def enable_retries_and_leases(self, retry_seconds: float) -> None:
        """The server is shared: wait for it when it goes away, and lease what should not outlive us."""
        self._retry_seconds, self.releaser.leasing = retry_seconds, True

    def call(self, request: Message, timeout: float | None = None) -> Any:
        """Send a unary request and return its response. `timeout` covers retries too."""
        return self._repeating(self._method(request), request, timeout)

    @contextlib.contextmanager
    def calling(self, request: Message, discard: Callable[[Any], None]) -> Iterator[Callable[[], Any]]:
        """Like `call`, but the block runs while the server works, and gets a function that waits for the
        response. If the block raises, the call is cancelled, or its response goes to `discard`."""
        method = self._method(request)
        self._require_open()
        attempts = [method.future(request, metadata=self._metadata)]
        begun = attempts.copy()

        def attempt(request: Message, **options: Any) -> Any:
            if begun:
                return begun.pop().result()
            attempts.append(method.future(request, **options))
            return attempts[-1].result()

        try:
            yield lambda: self._repeating(attempt, request)
        except BaseException:
            last = attempts[-1]
            if not last.cancel() and last.code() == grpc.StatusCode.OK:
                discard(last.result())
            raise

    def call_with(self, request: Message, **arrays: Any) -> Any:
        """Like `call`, with each array sent in the request's field of the same name."""
        with self.sending() as send:
            for name, array in arrays.items():
                getattr(request, name).CopyFrom(send(name, array))
            return self.call(request)

    def call_for_array(self, request: Message, response: Message, field: str) -> NDArray[Any]:
        """Like `call`, into `response`, with fewer copies of the one large tensor that it returns."""
        serialised = self._repeating(self._method(request, parse=False), request)
        array = codec.parse_with(response, field, serialised)
        return self.array(getattr(response, field)) if array is None else array

    def stream(self, request: Any, release: bool = False) -> Generator[Any, None, None]:
        """Yield a streaming call's responses. Closing the generator cancels the call.

        With `release`, tell the server at the end that it need not hold the latest ones any longer.
        """
        method = self._method(request)
        try:
            yield from self._resuming(lambda metadata: method(request, metadata=metadata))
        finally:
            if release:
                self.releaser.order("stream", request.request_id)

    def chunks(
        self, request: Any, watch: Callable[[Any], None] = lambda call: None
    ) -> Generator[NDArray[np.uint8], None, None]:
        """Yield the bytes of a call that sends only chunks, counting them in `request.offset` for a repeat.

        `watch` gets the gRPC call of each attempt, which any thread may cancel.
        """
        method = self._method(request, parse=False)

        def start(metadata: Any) -> Any:
            watch(call := method(request, metadata=metadata))
            return call

        with contextlib.closing(self._resuming(start)) as messages:
            for serialised in messages:
                chunk = codec.unframe_chunk(serialised)
                if chunk is None:
                    chunk = np.frombuffer(data_pb2.DownloadDataResponse.FromString(serialised).chunk, "u1")
                request.offset += len(chunk)
                yield chunk

    def _repeating(self, method: Callable[..., Any], request: Any, timeout: float | None = None) -> Any:
        deadline = None if timeout is None else time.monotonic() + timeout
        metadata, retries = self._metadata, None
        sent = time.monotonic()
        while True:
            self._require_open()
            try:
                return method(request, timeout=timeout, metadata=metadata)
            except grpc.RpcError as error:
                # GetJob only waits. If its job kills the server, the server gives the job up and says why.
                retries = retries or self._retries(
                    sent, deadline, isinstance(request, jobs_pb2.GetJobRequest)
                )
                metadata = retries.wait(error, received=0)
                timeout = None if deadline is None else max(deadline - time.monotonic(), 0.001)

    def _resuming(self, start: Callable[[Any], Any]) -> Generator[Any, None, None]:
        metadata, retries, received = self._metadata, self._retries(time.monotonic()), 0
        while True:
            self._require_open()
            responses = start(metadata)
            try:
                for response in responses:
                    received += 1
                    yield response
                return
            except grpc.RpcError as error:
                if responses.cancelled():  # by another thread of ours
                    raise CancelledError("the call was cancelled") from None
                metadata = retries.wait(error, received)
            finally:
                responses.cancel()

    def _retries(self, sent: float, deadline: float | None = None, blameless: bool = False) -> Retries:
        return Retries(
            self.address, self._uptime, self._metadata, self._retry_seconds, deadline, self._restarts, sent,
            blameless,
        )  # fmt: skip

    def _uptime(self, timeout: float) -> float:
        self._require_open()
        request = info_pb2.GetInfoRequest()
        return self._method(request)(request, timeout=timeout, metadata=self._metadata).uptime_seconds

    @contextlib.contextmanager
    def sending(self) -> Iterator["Sender"]:
        """Encodes one request's tensors. Make the call inside the block."""
        sender = Sender(self)
        try:
            yield sender
        finally:
            for data_id in sender.staged:
                self.release(data_id)

    def array(self, tensor: tensor_pb2.Tensor) -> NDArray[Any]:
        """A response's tensor. Read each once: one that did not fit inline is then freed."""
        if not tensor.data_id:
            return codec.decode("the response", tensor)
        try:
            return self.download(tensor.data_id, tensor.dtype, tuple(tensor.shape))
        finally:
            self.release(tensor.data_id)

    def arrays(self, tensors: Iterable[tensor_pb2.NamedTensor]) -> dict[str, NDArray[Any]]:
        return {entry.name: self.array(entry.tensor) for entry in tensors}

    def upload(self, array: NDArray[Any], *more_rows: NDArray[Any], temporary: bool) -> data_pb2.Data:
        """`more_rows` have the dtype and the other axes of `array`, and follow it."""
        shape = (len(array) + sum(map(len, more_rows)), *array.shape[1:]) if more_rows else array.shape
        header = data_pb2.UploadHeader(dtype=codec.WIRE_TYPES[array.dtype], shape=shape)
        header.request_id, header.temporary = secrets.token_hex(16), temporary
        first = data_pb2.UploadDataRequest(header=header).SerializeToString()

        def attempt(first: bytes, **options: Any) -> data_pb2.Data:
            messages = itertools.chain([first], codec.frame_chunks(array, *more_rows))
            upload = self._upload.future(messages, **options)
            try:
                return upload.result().data
            finally:
                upload.cancel()

        return self._repeating(attempt, first)

    def download(self, data_id: str, dtype: int, shape: tuple[int, ...]) -> NDArray[Any]:
        element, shape, size = codec.layout("the response", dtype, shape)
        array = np.empty(shape, element)
        content, filled = codec.bytes_of(array), 0

        with contextlib.closing(self.chunks(data_pb2.DownloadDataRequest(id=data_id))) as chunks:
            for chunk in chunks:
                content[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
        if filled != size:
            raise UnavailableError(f"the download of {data_id} ended after {filled:,} of {size:,} bytes")
        return array

    def release(self, resource_id: str) -> None:
        """Delete a resource soon, without waiting. Safe inside a finalizer."""
        self.releaser.order("delete", resource_id)

    def close(self) -> None:
        self._finish_releasing()
        self.closed = True
        if self._process == os.getpid():
            self._channel.close()

    def _method(self, request: Any, parse: bool = True) -> Any:
        if getattr(request, "request_id", None) == "":
            request.request_id = secrets.token_hex(16)
        kind = type(request)
        self._require_open()
        if (kind, parse) not in self._methods:
            services = request.DESCRIPTOR.file.services_by_name.values()
            method = next(m for s in services for m in s.methods if m.input_type is request.DESCRIPTOR)
            bind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
            self._methods[kind, parse] = bind(
                f"/{method.containing_service.full_name}/{method.name}",
                kind.SerializeToString,
                GetMessageClass(method.output_type).FromString if parse else None,
            )
        return self._methods[kind, parse]

    def _require_open(self) -> None:
        if self.closed:
            raise UnavailableError("the connection is closed; open a new one with mixwell.connect()")
        if self._process != os.getpid():
            self._continue_in_child()


def _close_and_stop(
    process: int, releaser: Releaser, channel: grpc.Channel, stop_server: Callable[[], None]
) -> None:
    # A collection can run this on the releaser's thread, inside a call that closing would wait for.
    if process == os.getpid() and releaser.finish():
        channel.close()
    stop_server()


class Uploaded:
    """An array that a server already holds."""

    id: str


class Sender:
    """Puts tensors inline while the message has room, and uploads the rest."""

    def __init__(self, transport: Transport) -> None:
        self.staged: list[str] = []
        self.transport, self._room = transport, codec.INLINE_BYTES

    def __call__(self, name: str, value: Any) -> tensor_pb2.Tensor:
        if isinstance(value, Uploaded):
            return tensor_pb2.Tensor(data_id=value.id)
        array = as_array(name, value)
        if (axes := array.ndim) > codec.MAX_AXES:
            raise InvalidArgumentError(f"{name} has {axes} axes; reshape it to at most {codec.MAX_AXES}")
        if codec.fits_inline(array.nbytes, self._room):
            self._room -= array.nbytes
            return codec.encode(array)
        self.staged.append(self.transport.upload(array, temporary=True).resource.id)
        return codec.encode(array, self.staged[-1])

    def concatenated(self, name: str, parts: Sequence[NDArray[Any]]) -> tensor_pb2.Tensor:
        """Arrays from `as_array`, of one dtype and width, as one. Large ones are not first copied."""
        if codec.fits_inline(sum(part.nbytes for part in parts), self._room):
            return self(name, np.concatenate(parts))
        data = self.transport.upload(*parts, temporary=True)
        self.staged.append(data.resource.id)
        return tensor_pb2.Tensor(dtype=data.dtype, shape=data.shape, data_id=data.resource.id)

    def optional(self, name: str, value: Any) -> tensor_pb2.Tensor | None:
        return None if value is None else self(name, value)
