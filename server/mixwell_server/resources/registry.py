"""The resources that exist, whether they are on the device, in host memory or only on the disk."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from mixwell.errors import LimitError, NotFoundError, PreconditionError
from mixwell_server.base import metrics
from mixwell_server.base.limits import MAX_RESOURCES
from mixwell_server.base.memory import HOST, require_headroom, require_memory
from mixwell_server.base.quotas import Quotas
from mixwell_server.cluster.pool import Hardware
from mixwell_server.resources.resource import Data, Resource
from mixwell_server.resources.retention import Lifetime, Retention
from mixwell_server.resources.usage import Usage
from mixwell_server.store.folder import Change, DiskError, Store
from mixwell_server.store.index import RequestRow, ResourceRow
from mixwell_server.store.snapshot import Snapshot

R = TypeVar("R", bound=Resource)

_CHECK_BYTES = 4 << 20
_HANDLE_BYTES = 64 << 10  # a generous guess at the Python objects of a resource


@dataclass(eq=False, slots=True)
class Handle:
    """What the registry knows of a resource, wherever its state is."""

    id: str
    kind: str
    owner: str
    create_time: float
    last_use: float
    lifetime: Lifetime
    resource: Resource | None = None
    offloaded: Snapshot | None = None  # the state, if it is in neither `resource` nor the store
    lock: threading.Lock = field(default_factory=threading.Lock)  # held to change the resource
    moving: threading.Lock = field(default_factory=threading.Lock)  # held to load or unload it
    committed: bool = False  # until then, only the call that made it knows of it
    stored: bool = False
    stored_use: float = 0.0  # the `last_use` that the store has
    deleted: bool = False

    @property
    def busy(self) -> bool:
        resource = self.resource
        return resource is not None and resource.busy

    def row(self) -> ResourceRow:
        return ResourceRow(*(getattr(self, name) for name in ResourceRow._fields))


Handles = Sequence[Handle]


class Registry:
    def __init__(self, hardware: Hardware, store: Store | None, retention: Retention, quotas: Quotas) -> None:
        self.hardware, self.retention, self.durable = hardware, retention, store is not None
        self._device, self._store = hardware.backend.device, store
        self.usage = Usage(quotas, self._device, store.space().total if store else None)
        self._handles: dict[str, Handle] = {}
        self._lock, self._changing_lifetimes = threading.Lock(), threading.Lock()
        self._last_create_time = 0.0
        self._unchecked_bytes = 0  # added since the host was last seen to have room

    def recall(self, rows: Iterable[ResourceRow]) -> None:
        """Take in stored resources, oldest first. Each is read at its first use."""
        kinds = {kind.kind: kind for kind in Resource.__subclasses__()}
        for row in rows:
            lifetime = Lifetime(row.lifetime)
            # Nobody could renew a lease, or look at a job, while the server was down.
            use = time.time() if row.busy or lifetime.needs_renewal else row.last_use
            handle = Handle(row.id, row.kind, row.owner, row.create_time, use, lifetime, stored_use=use)
            handle.committed = handle.stored = True
            self._handles[row.id] = handle
            self._last_create_time = row.create_time
            footprint = kinds.get(row.kind, Resource).stored_footprint(self._stored_bytes(row.id))
            self.usage.add(row.owner, row.id, footprint)
            metrics.RESOURCES.labels(row.kind).inc()

    def add(self, resource: Resource, owner: str, is_download: bool = False) -> Handle:
        """Gives the resource its id. It is listed, and durable, after a `commit`.

        No quota refuses a download, so that an owner who has reached one can still read.
        """
        footprint = resource.footprint()
        self._unchecked_bytes += footprint.device + footprint.memory + _HANDLE_BYTES
        if self._unchecked_bytes > _CHECK_BYTES and not is_download:
            require_headroom(f"the new {resource.kind}")
            self._unchecked_bytes = 0
        lifetime = Lifetime.TEMPORARY if resource.temporary else Lifetime.LASTING
        with self._lock:
            if len(self._handles) >= MAX_RESOURCES:
                raise LimitError(f"the server holds its limit of {MAX_RESOURCES:,} resources; delete some")
            # Strictly increasing, so that a time marks a place in a listing.
            now = self._last_create_time = max(time.time(), self._last_create_time + 1e-6)
            resource_id = f"{resource.kind}-{secrets.token_hex(8)}"
            self.usage.add(owner, resource_id, footprint, None if is_download else f"the new {resource.kind}")
            handle = Handle(resource_id, resource.kind, owner, now, now, lifetime)
            _attach(resource, handle)
            self._handles[handle.id] = handle
        metrics.RESOURCES.labels(resource.kind).inc()
        return handle

    def require_download_room(self, owner: str) -> None:
        """Downloads pass the quotas, so those that nobody deletes must have a bound of their own."""
        limit = self.usage.limits()["memory"]
        if limit is None or self.usage.used(owner).memory <= limit:
            return
        waiting = [h for h in self.handles() if h.owner == owner and h.lifetime == Lifetime.TEMPORARY]
        if (size := self.usage.sum_of(owner, (h.id for h in waiting)).memory) > limit:
            raise LimitError(
                f"{size / 2**20:,.1f} MiB of your results wait to be downloaded, which is past your quota of "
                f"host memory; download and delete them first, starting with {waiting[0].id}"
            )

    def measure(self, resource: Resource) -> None:
        """Bring its owner's usage up to date."""
        footprint = resource.footprint()
        if (stored := self._stored_bytes(resource.id)) > footprint.disk:
            footprint = footprint._replace(disk=stored)
        self.usage.update(resource.owner, resource.id, footprint)

    def _stored_bytes(self, resource_id: str) -> int:
        return self._store.sizes.get(resource_id, 0) if self._store else 0

    def find(self, kind: type[Resource] | None, resource_id: str, owner: str) -> Handle:
        handle = self._handles.get(resource_id)
        if handle is None or handle.owner != owner or (kind and kind.kind != handle.kind):
            raise NotFoundError(
                f"no {getattr(kind, 'kind', 'resource')} has the id {resource_id[:80]!r}; it was deleted, "
                "expired, or made on another server. List your resources to see what exists"
            )
        handle.last_use = time.time()
        return handle

    def load(self, kind: type[R], handle: Handle) -> R:
        """The handle's resource, brought back to the device if it had left."""
        resource = handle.resource
        if resource is None:
            with handle.moving:
                resource = self._restore(kind, handle) if handle.resource is None else handle.resource
        assert isinstance(resource, kind)
        return resource

    def _restore(self, kind: type[Resource], handle: Handle) -> Resource:
        store = self._store if handle.stored else None
        snapshot = handle.offloaded or (store.load(handle.id) if store else None)
        if snapshot is None or handle.deleted:
            raise NotFoundError(f"{handle.id} was deleted while this call ran")
        require_memory(self._device, kind.restored_bytes(snapshot), f"bringing {handle.id} back", "try later")
        resource = kind.restore(snapshot, self.hardware)
        _attach(resource, handle)
        handle.offloaded = None
        self.measure(resource)
        return resource

    def handles(self) -> list[Handle]:
        """Oldest first."""
        with self._lock:
            return [handle for handle in self._handles.values() if handle.committed]

    def owned_by(self, owner: str) -> list[Handle]:
        """Oldest first, without the temporary ones."""
        return [h for h in self.handles() if h.owner == owner and h.lifetime != Lifetime.TEMPORARY]

    def commit(self, changed: Handles = (), deleted: Handles = (), request: RequestRow | None = None) -> None:
        """Make new and changed resources durable, and delete others, together with the request's record.

        The caller keeps others from changing them meanwhile. After an error it calls `revert`.
        """
        if self._store:
            self._write(self._store, changed, deleted, request)
        for handle in changed:
            handle.committed = True
            if (resource := handle.resource) is not None:
                self.measure(resource)
        for handle in deleted:
            self._remove(handle)

    def _write(self, store: Store, changed: Handles, deleted: Handles, request: RequestRow | None) -> None:
        changes = [
            Change(handle.row(), resource.parts(), new=not handle.stored)
            for handle in changed
            if (resource := handle.resource) is not None and not handle.deleted
        ]
        gone = [handle.id for handle in deleted if handle.stored]
        if not (changes or gone):
            return
        try:
            store.commit(changes, gone, request)
        except DiskError:
            # Tensors in transit can do without the disk, so that a full one does not stop reading.
            if gone or any(handle.lifetime != Lifetime.TEMPORARY for handle in changed):
                raise
            return
        for handle in changed:
            handle.stored, handle.stored_use = True, handle.last_use

    def revert(self, handle: Handle) -> None:
        """Go back to the last commit, as far as a store allows: the object is dropped, and its next use
        reads it again. The caller holds the handle's lock."""
        if not handle.committed:
            self._remove(handle)
        elif handle.stored:
            with handle.moving:
                handle.resource = None

    def _remove(self, handle: Handle) -> None:
        with self._lock:
            if self._handles.pop(handle.id, None) is None:
                return
        with handle.moving:
            if handle.resource is not None:
                handle.resource.deleted = True
            resource, handle.deleted, handle.resource, handle.offloaded = handle.resource, True, None, None
        if resource is not None:
            resource.interrupt()
        self.usage.remove(handle.owner, handle.id)
        metrics.RESOURCES.labels(handle.kind).dec()

    def lease(self, handles: Iterable[Handle]) -> None:
        with self._changing_lifetimes, contextlib.suppress(DiskError):  # the next renewal tries again
            self._set_lifetimes([h for h in handles if h.lifetime == Lifetime.LASTING], Lifetime.LEASED)

    def keep(self, handle: Handle) -> None:
        if handle.lifetime == Lifetime.TEMPORARY:
            raise PreconditionError(f"{handle.id} is temporary; upload it again without that flag to keep it")
        with self._changing_lifetimes:
            self._set_lifetimes([handle], Lifetime.KEPT)

    def make_lasting(self, handle: Handle) -> None:
        """Of a temporary resource, whose lock the caller holds."""
        with self._changing_lifetimes:
            self._set_lifetimes([handle], Lifetime.LASTING)
        if not handle.stored:  # a full disk lets a temporary one go unsaved
            self.commit([handle])

    def _set_lifetimes(self, handles: list[Handle], lifetime: Lifetime) -> None:
        if self._store and handles:
            self._store.set_lifetimes([handle.row()._replace(lifetime=lifetime) for handle in handles])
        for handle in handles:
            handle.lifetime = lifetime

    def store_uses(self, slack: float) -> None:
        """Record last uses that the store has wrong by over `slack` seconds, so a restart keeps the ttl."""
        if self._store is None:
            return
        with self._changing_lifetimes, contextlib.suppress(DiskError):
            stale = [h for h in self.handles() if h.stored and h.last_use - h.stored_use > slack]
            if rows := [handle.row() for handle in stale]:
                self._store.set_lifetimes(rows)
            for handle, row in zip(stale, rows, strict=True):
                handle.stored_use = row.last_use

    def expire(self) -> None:
        now, expired = time.time(), []
        for handle in self.handles():
            if handle.busy or handle.lock.locked():
                handle.last_use = now
            elif now - handle.last_use > self.retention.span(handle.lifetime):
                expired.append(handle)
        with contextlib.suppress(DiskError):
            self.commit(deleted=expired)
            metrics.EXPIRED.inc(len(expired))

    def offload(self, idle: float) -> int:
        """Move resources that were not used for `idle` seconds off the device, and if they are stored, out
        of memory. Returns how many moved."""
        cutoff, moved = time.time() - idle, 0
        for handle in self.handles():
            if handle.resource is None or handle.last_use > cutoff or not handle.lock.acquire(blocking=False):
                continue
            try:
                with contextlib.suppress(LimitError):  # the host has no room for it
                    moved += self._offload(handle)
            finally:
                handle.lock.release()
        metrics.OFFLOADS.inc(moved)
        return moved

    def _offload(self, handle: Handle) -> bool:
        resource = handle.resource
        on_device = resource is not None and resource.uses_device and self._device != HOST
        if resource is None or resource.busy or not (handle.stored or on_device):
            return False
        snapshot = None if handle.stored else resource.snapshot()
        if isinstance(resource, Data):  # its device copy does not come back with it
            resource.resident = None
            self.measure(resource)
        with handle.moving:
            handle.offloaded, handle.resource = snapshot, None
        return True


def _attach(resource: Resource, handle: Handle) -> None:
    resource.id, resource.owner, resource.create_time = handle.id, handle.owner, handle.create_time
    handle.resource = resource
