"""Bases of the client's objects."""

import weakref

from mixwell.transport import Transport
from mixwell.v1 import resources_pb2


class Calls:
    """A family of a connection's calls. `Connection` inherits from each."""

    _transport: Transport


class Handle:
    """A resource on the server. One that is `one_shot` is deleted when its handle is collected."""

    def __init__(self, transport: Transport, resource_id: str, one_shot: bool = False) -> None:
        self.id = resource_id
        self._transport = transport
        self._finalizer = weakref.finalize(self, transport.release, resource_id) if one_shot else None

    def keep(self) -> None:
        """Keep the resource on the server after this handle is gone, until it is deleted."""
        if self._finalizer:
            self._finalizer.detach()

    def delete(self) -> None:
        """Delete the resource from the server."""
        self._transport.call(resources_pb2.DeleteResourceRequest(id=self.id))
        self.keep()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"
