"""Frees resources on the server in the background, and renews the leases of those still in use."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Literal

import grpc

from mixwell.v1 import resources_pb2 as pb

RELEASER_REQUESTS = pb.DeleteResourceRequest, pb.LeaseResourcesRequest, pb.ReleaseStreamRequest
_CALL_SECONDS = 10.0
_RETRY_SECONDS = 1.0
_RENEWALS = 4  # in the length of a lease
_TRANSIENT = ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")


class Releaser:
    """Its methods only queue work, so they are safe inside a finalizer."""

    def __init__(self, methods: Mapping[type, Callable[..., Any]], metadata: Any) -> None:
        self.leasing = False
        self._methods, self._metadata = methods, metadata
        self._orders: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._leased: set[str] = set()
        self._unsent: deque[Any] = deque()
        self._renewal = 0.0
        self._thread = threading.Thread(target=self._work, name="mixwell-releaser", daemon=True)
        self._thread.start()

    def lease(self, resource_id: str) -> None:
        if self.leasing:
            self.order("lease", resource_id)

    def order(self, action: Literal["lease", "forget", "delete", "stream"], name: str) -> None:
        """`name` is a resource's id, or that of a stream's request. To forget is to stop renewing."""
        self._orders.put((action, name))

    def finish(self) -> bool:
        """Send what is queued. Returns whether the releaser's thread has ended."""
        self._orders.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(_CALL_SECONDS)
        return not self._thread.is_alive()

    def delete_leased_and_finish(self) -> None:
        self._orders.put(("delete leased", ""))
        self.finish()

    def _work(self) -> None:
        pause = None
        with contextlib.suppress(ValueError):  # the channel has closed
            while self._take_orders(pause):
                try:
                    self._send()
                except grpc.RpcError:
                    pause = _RETRY_SECONDS
                else:
                    pause = max(0, self._renewal - time.monotonic()) if self._leased else None
            with contextlib.suppress(grpc.RpcError):
                self._send()

    def _take_orders(self, pause: float | None) -> bool:
        """False once the connection is closing."""
        with contextlib.suppress(queue.Empty):
            order = self._orders.get(timeout=pause)
            while order:
                self._note(*order)
                order = self._orders.get_nowait()
            return False
        return True

    def _note(self, action: str, name: str) -> None:
        self._leased.discard(name)
        if action == "lease":
            self._leased.add(name)
            self._unsent.append(pb.LeaseResourcesRequest(ids=[name]))
        elif action == "delete":
            self._unsent.append(pb.DeleteResourceRequest(id=name))
        elif action == "delete leased":
            while self._leased:
                self._unsent.append(pb.DeleteResourceRequest(id=self._leased.pop()))
        elif action == "stream":
            self._unsent.append(pb.ReleaseStreamRequest(stream_request_id=name))

    def _send(self) -> None:
        while self._unsent:
            self._call(self._unsent[0])
            self._unsent.popleft()
        if self._leased and time.monotonic() >= self._renewal:
            reply = self._call(pb.LeaseResourcesRequest(ids=self._leased))
            self._renewal = time.monotonic() + (reply.seconds / _RENEWALS if reply else _CALL_SECONDS)

    def _call(self, request: Any) -> Any:
        """Raises only transient errors."""
        try:
            return self._methods[type(request)](request, timeout=_CALL_SECONDS, metadata=self._metadata)
        except grpc.RpcError as error:
            if error.code().name in _TRANSIENT:
                raise
            return None
