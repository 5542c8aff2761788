"""The resources that exist, whether they are on the device, in host memory or only on the disk."""

import contextlib
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from mixwell.errors import LimitError, NotFoundError, PreconditionError
from mixwell_server.base import metrics
from mixwell_server.base.limits import MAX_RESOURCES
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.resources.resource import Resource, Snapshot
from mixwell_server.resources.retention import Life, Retention
from mixwell_server.store import Change, DiskError, RequestRow, ResourceRow, Store

R = TypeVar("R", bound=Resource)


@dataclass(eq=False, slots=True)
class Slot:
    """What stays of a resource while its state is elsewhere."""

    id: str
    kind: str
    owner: str
    create_time: float
    last_use: float
    life: Life
    resource: Resource | None = None
    offloaded: Snapshot | None = None  # the state, if it is in neither `resource` nor the store
    lock: threading.Lock = field(default_factory=threading.Lock)  # held to change the resource
    moving: threading.Lock = field(default_factory=threading.Lock)  # held to load or unload it
    committed: bool = False  # until then, only the call that made it knows of it
    stored: bool = False
    stored_use: float = 0.0
    deleted: bool = False

    @property
    def busy(self) -> bool:
        resource = self.resource
        return resource is not None and resource.busy

    def row(self) -> ResourceRow:
        return ResourceRow(
            self.id, self.kind, self.owner, self.create_time, self.last_use, self.life, self.busy
        )


class Registry:
    def __init__(
        self, device: torch.device = HOST, store: Store | None = None, retention: Retention | None = None
    ) -> None:
        self.retention, self.durable = retention or Retention(), store is not None
        self._device, self._store = device, store
        self._slots: dict[str, Slot] = {}
        self._lock, self._changing_lives = threading.Lock(), threading.Lock()
        self._last_create_time = 0.0

    def recall(self, rows: Iterable[ResourceRow]) -> None:
        """Take in stored resources, oldest first. Each is read at its first use."""
        for row in rows:
            life = Life(row.life)
            # Nobody could renew a lease, or look at a job, while the server was down.
            use = time.time() if row.busy or life in (Life.TEMPORARY, Life.LEASED) else row.last_use
            self._slots[row.id] = Slot(*row[:4], use, life, committed=True, stored=True, stored_use=use)
            self._last_create_time = row.create_time
            metrics.RESOURCES.labels(row.kind).inc()

    def add(self, resource: Resource, owner: str) -> Slot:
        """Gives the resource its id. It is listed, and durable, after a `commit`."""
        life = Life.TEMPORARY if resource.temporary else Life.LASTING
        with self._lock:
            if len(self._slots) >= MAX_RESOURCES:
                raise LimitError(f"the server holds its limit of {MAX_RESOURCES:,} resources; delete some")
            # Strictly increasing, so that a time marks a place in a listing.
            now = self._last_create_time = max(time.time(), self._last_create_time + 1e-6)
            slot = Slot(f"{resource.kind}-{secrets.token_hex(8)}", resource.kind, owner, now, now, life)
            _place(resource, slot)
            self._slots[slot.id] = slot
        metrics.RESOURCES.labels(resource.kind).inc()
        return slot

    def find(self, kind: type[Resource] | None, resource_id: str, owner: str) -> Slot:
        slot = self._slots.get(resource_id)
        if slot is None or slot.owner != owner or (kind and kind.kind != slot.kind):
            raise NotFoundError(
                f"no {getattr(kind, 'kind', 'resource')} has the id {resource_id[:80]!r}; it was deleted, "
                "expired, or made on another server. List your resources to see what exists"
            )
        slot.last_use = time.time()
        return slot

    def load(self, kind: type[R], slot: Slot) -> R:
        """The slot's resource, brought back to the device if it had left."""
        resource = slot.resource
        if resource is None:
            with slot.moving:
                resource = self._restore(kind, slot) if slot.resource is None else slot.resource
        assert isinstance(resource, kind)
        return resource

    def _restore(self, kind: type[Resource], slot: Slot) -> Resource:
        snapshot = slot.offloaded or (self._store.load(slot.id) if self._store and slot.stored else None)
        if snapshot is None or slot.deleted:
            raise NotFoundError(f"{slot.id} was deleted while this call ran")
        require_memory(self._device, kind.restored_bytes(snapshot), f"bringing {slot.id} back", "try later")
        resource = kind.restore(snapshot, self._device)
        _place(resource, slot)
        slot.offloaded = None
        return resource

    def slots(self) -> list[Slot]:
        """Oldest first."""
        with self._lock:
            return [slot for slot in self._slots.values() if slot.committed]

    def owned_by(self, owner: str) -> list[Slot]:
        """Oldest first, without the temporary ones."""
        return [slot for slot in self.slots() if slot.owner == owner and slot.life != Life.TEMPORARY]

    def commit(
        self, changed: Sequence[Slot] = (), deleted: Sequence[Slot] = (), request: RequestRow | None = None
    ) -> None:
        """Make new and changed resources durable, and delete others, together with the request's record.

        The caller keeps others from changing them meanwhile. After an error it calls `revert`.
        """
        if self._store:
            self._write(self._store, changed, deleted, request)
        for slot in changed:
            slot.committed = True
        for slot in deleted:
            self._remove(slot)

    def _write(
        self, store: Store, changed: Sequence[Slot], deleted: Sequence[Slot], request: RequestRow | None
    ) -> None:
        changes = [
            Change(slot.row(), resource.parts(), new=not slot.stored)
            for slot in changed
            if (resource := slot.resource) is not None and not slot.deleted
        ]
        gone = [slot.id for slot in deleted if slot.stored]
        if not (changes or gone):
            return
        try:
            store.commit(changes, gone, request)
        except DiskError:
            # Tensors in transit can do without the disk, so that a full one does not stop reading.
            if gone or any(slot.life != Life.TEMPORARY for slot in changed):
                raise
            return
        for slot in changed:
            slot.stored, slot.stored_use = True, slot.last_use

    def revert(self, slot: Slot) -> None:
        """Go back to the last commit, as far as a store allows. The caller holds the slot's lock."""
        if not slot.committed:
            self._remove(slot)
        elif slot.stored:
            with slot.moving:
                slot.resource = None

    def _remove(self, slot: Slot) -> None:
        with self._lock:
            if self._slots.pop(slot.id, None) is None:
                return
        with slot.moving:
            if slot.resource is not None:
                slot.resource.deleted = True
            resource, slot.deleted, slot.resource, slot.offloaded = slot.resource, True, None, None
        if resource is not None:
            resource.interrupt()
        metrics.RESOURCES.labels(slot.kind).dec()

    def lease(self, slots: Iterable[Slot]) -> None:
        with self._changing_lives, contextlib.suppress(DiskError):  # the next renewal tries again
            self._set_lives([slot for slot in slots if slot.life == Life.LASTING], Life.LEASED)

    def keep(self, slot: Slot) -> None:
        if slot.life == Life.TEMPORARY:
            raise PreconditionError(f"{slot.id} is temporary; upload it again without that flag to keep it")
        with self._changing_lives:
            self._set_lives([slot], Life.KEPT)

    def _set_lives(self, slots: list[Slot], life: Life) -> None:
        if self._store and slots:
            self._store.set_lives([slot.row()._replace(life=life) for slot in slots])
        for slot in slots:
            slot.life = life

    def store_uses(self, slack: float) -> None:
        """Record last uses that the store has wrong by over `slack` seconds, so a restart keeps the ttl."""
        if self._store is None:
            return
        with self._changing_lives, contextlib.suppress(DiskError):
            stale = [slot for slot in self.slots() if slot.stored and slot.last_use - slot.stored_use > slack]
            if rows := [slot.row() for slot in stale]:
                self._store.set_lives(rows)
            for slot, row in zip(stale, rows, strict=True):
                slot.stored_use = row.last_use

    def expire(self) -> None:
        now, expired = time.time(), []
        for slot in self.slots():
            if slot.busy or slot.lock.locked():
                slot.last_use = now
            elif now - slot.last_use > self.retention.span(slot.life):
                expired.append(slot)
        with contextlib.suppress(DiskError):
            self.commit(deleted=expired)
            metrics.EXPIRED.inc(len(expired))

    def offload(self, idle: float) -> int:
        """Move resources that were not used for `idle` seconds off the device, and if they are stored, out
        of memory. Returns how many moved."""
        cutoff, moved = time.time() - idle, 0
        for slot in self.slots():
            if slot.resource is None or slot.last_use > cutoff or not slot.lock.acquire(blocking=False):
                continue
            try:
                with contextlib.suppress(LimitError):  # the host has no room for it
                    moved += self._offload(slot)
            finally:
                slot.lock.release()
        metrics.OFFLOADS.inc(moved)
        return moved

    def _offload(self, slot: Slot) -> bool:
        resource = slot.resource
        on_device = resource is not None and resource.uses_device and self._device != HOST
        if resource is None or resource.busy or not (slot.stored or on_device):
            return False
        snapshot = None if slot.stored else resource.snapshot()
        with slot.moving:
            slot.offloaded, slot.resource = snapshot, None
        return True


def _place(resource: Resource, slot: Slot) -> None:
    resource.id, resource.owner, resource.create_time = slot.id, slot.owner, slot.create_time
    slot.resource = resource
