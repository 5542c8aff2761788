"""What the client's calls, handles and results share."""

import os
import weakref
from typing import Any, cast

from mixwell.errors import UnavailableError
from mixwell.v1 import resources_pb2, tensor_pb2
from mixwell.wire.transport import Transport


def execution_fields(message: tensor_pb2.Execution) -> dict[str, Any]:
    """What ran, under the names that every result has."""
    return {"device": message.device, "precision": message.precision, "path": message.path}


class _NoServer:
    closed = True

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnavailableError(f"a result that was pickled or saved has no server; {self._remedy}")


def no_server(remedy: str) -> Transport:
    """The transport of a result that was pickled or saved. It refuses every call."""
    return cast(Transport, _NoServer(remedy))


class Calls:
    """A family of a connection's calls. `Connection` inherits from each."""

    _transport: Transport


def _release(transport: Transport, resource_id: str, process: int) -> None:
    """A forked child has copies of its parent's handles, whose resources are still the parent's."""
    if process == os.getpid():
        transport.release(resource_id)


class Handle:
    """A resource on the server. One that is `one_shot` is deleted when its handle is collected, or
    when its lease runs out after this process has died."""

    def __init__(self, transport: Transport, resource_id: str, one_shot: bool = False) -> None:
        self.id = resource_id
        self._transport = transport
        self._finalizer = (
            weakref.finalize(self, _release, transport, resource_id, os.getpid()) if one_shot else None
        )
        if one_shot:
            transport.releaser.lease(resource_id)

    def keep(self) -> None:
        """Keep the resource on the server after this handle is gone, until it is deleted."""
        if self._finalizer and self._finalizer.alive and self._transport.releaser.leasing:
            self._transport.call(resources_pb2.KeepResourceRequest(id=self.id))
        self._disown()

    def delete(self) -> None:
        """Delete the resource from the server."""
        self._transport.call(resources_pb2.DeleteResourceRequest(id=self.id))
        self._disown()

    def _disown(self) -> None:
        if self._finalizer and self._finalizer.detach():
            self._transport.releaser.order("forget", self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"
