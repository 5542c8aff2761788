"""The live resources."""

import secrets
import threading
import time
from typing import TypeVar

from mixwell.errors import LimitError, NotFoundError
from mixwell_server import metrics
from mixwell_server.limits import MAX_RESOURCES
from mixwell_server.resources.resource import Resource

TEMPORARY_SECONDS = 3600.0

R = TypeVar("R", bound=Resource)


class Registry:
    def __init__(self) -> None:
        self._resources: dict[str, Resource] = {}
        self._lock = threading.RLock()
        self._last_create_time = 0.0

    def add(self, resource: R, owner: str) -> R:
        with self._lock:
            if len(self._resources) >= MAX_RESOURCES:
                raise LimitError(f"the server holds its limit of {MAX_RESOURCES:,} resources; delete some")
            resource.id, resource.owner = f"{resource.kind}-{secrets.token_hex(8)}", owner
            # Strictly increasing, so that a time marks a place in a listing.
            resource.create_time = self._last_create_time = max(time.time(), self._last_create_time + 1e-6)
            resource.last_use = time.monotonic()
            self._resources[resource.id] = resource
        metrics.RESOURCES.labels(resource.kind).inc()
        return resource

    def get(self, kind: type[R], resource_id: str, owner: str) -> R:
        resource = self._resources.get(resource_id)
        if not isinstance(resource, kind) or resource.owner != owner:
            raise NotFoundError(
                f"no {getattr(kind, 'kind', 'resource')} has the id {resource_id[:80]!r}; it was deleted, "
                "or made on another server. List your resources to see what exists"
            )
        resource.last_use = time.monotonic()
        return resource

    def owned_by(self, owner: str) -> list[Resource]:
        """Oldest first, without the temporary ones."""
        with self._lock:
            return [r for r in self._resources.values() if r.owner == owner and not r.temporary]

    def delete(self, resource_id: str, owner: str) -> None:
        with self._lock:
            resource = self.get(Resource, resource_id, owner)  # type: ignore[type-abstract]
            del self._resources[resource_id]
        resource.deleted = True
        metrics.RESOURCES.labels(resource.kind).dec()

    def drop_abandoned(self) -> None:
        """Free the temporary resources of clients that went away."""
        cutoff = time.monotonic() - TEMPORARY_SECONDS
        with self._lock:
            for resource in [r for r in self._resources.values() if r.temporary and r.last_use < cutoff]:
                self.delete(resource.id, resource.owner)
