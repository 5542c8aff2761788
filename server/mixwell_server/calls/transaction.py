"""A call's hold on resources, and the commits that make its changes durable.

A changed resource stays locked until its commit. Otherwise a later call could save this one's effect
without this one's record, and after a crash a retry would take effect twice.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from mixwell.errors import CancelledError, MixwellError, NotFoundError
from mixwell_server.base.time_slices import SHORT_SECONDS
from mixwell_server.calls.core import Core
from mixwell_server.calls.ledger import ANSWER, RequestRecord
from mixwell_server.resources.footprint import Footprint
from mixwell_server.resources.registry import Handle, R
from mixwell_server.resources.resource import Resource
from mixwell_server.resources.retention import Lifetime
from mixwell_server.store.index import Message, RequestRow

_LOCK_POLL_SECONDS = 0.05
_SAVE_SECONDS = 5.0
_SAVE_SHARE = 0.1  # of a long call's time, at most


class Transaction:
    """Used by one thread at a time, except for `stop`."""

    # A handler sets this once it has changed a resource that it holds. Only then is that resource saved.
    changed_state = False
    # JSON values from which the handler could go on, set whenever they match the state. A repeat after a
    # lost connection or a restart finds the last that were committed in `resumed`.
    progress: Any = None
    resumed: Any = None
    # Whether the handler can give its answer again from its last `progress`, when the ledger has lost it.
    answers_from_progress = False
    is_revoked: Callable[[], bool] | None = None  # whether its token has been withdrawn since it began
    abort: Callable[[], object] | None = None  # on the event loop: ends it for its caller at once
    record: RequestRecord | None = None  # in the ledger, if the request has an id
    _is_long = False  # it has waited for a time slice
    _stopped: tuple[type[MixwellError], str] | None = None

    def __init__(self, core: Core, owner: str) -> None:
        self.core, self.registry, self.owner = core, core.registry, owner
        self._added: list[Handle] = []
        self._deleted: list[Handle] = []
        self._held: list[Handle] = []
        self._changed: list[Handle] = []  # left `hold` since the last commit, and still locked
        self.after_commit: list[Callable[[], None]] = []
        now = time.monotonic()
        self._slice_ends, self._save_due = now + SHORT_SECONDS, now + _SAVE_SECONDS

    def add(self, resource: R, is_download: bool = False) -> R:
        self.raise_if_stopped()  # a caller that has gone would never learn the id
        self._added.append(self.registry.add(resource, self.owner, is_download))
        return resource

    def require_quota(self, footprint: Footprint, what: str) -> None:
        """Refuse before the work what `add` would refuse after it."""
        self.registry.usage.require(self.owner, footprint, what)

    @contextlib.contextmanager
    def growing(self, resource: Resource, more: Footprint, what: str) -> Iterator[None]:
        """Around the code that enlarges a held resource, if the quotas allow."""
        self.registry.usage.grow(self.owner, resource.id, more, what)
        try:
            yield
        finally:
            self.registry.measure(resource)

    def find(self, kind: type[Resource] | None, resource_id: str) -> Handle:
        """Of any kind, with None. Does not bring the resource back to the device."""
        return self.registry.find(kind, resource_id, self.owner)

    def get(self, kind: type[R], resource_id: str) -> R:
        """A resource to read."""
        return self.registry.load(kind, self.find(kind, resource_id))

    def delete(self, resource_id: str) -> None:
        self._deleted.append(self.find(None, resource_id))

    @contextlib.contextmanager
    def hold(self, kind: type[R], resource_id: str) -> Iterator[R]:
        """A resource for this call alone. Waits while another call holds it."""
        handle = self.find(kind, resource_id)
        if handle in self._changed:
            self._changed.remove(handle)
        elif not handle.lock.acquire(blocking=False):
            self._wait_for(handle)
        self._held.append(handle)
        if not self._is_long:
            self.core.time_slices.note_short_call(self, self._slice_ends)
        try:
            self.raise_if_stopped()
            yield self.registry.load(kind, handle)
        finally:
            self._held.remove(handle)
            handle.last_use = time.time()
            if self.changed_state:
                self._changed.append(handle)
            else:
                handle.lock.release()

    def _wait_for(self, handle: Handle) -> None:
        began = time.monotonic()
        with self.core.admission.waiting_place(self.owner, handle.id):
            while not handle.lock.acquire(timeout=_LOCK_POLL_SECONDS):
                self.raise_if_stopped()
        self._slice_ends += time.monotonic() - began

    def check_cancelled(self) -> None:
        """Call between launches. Raises once the caller has gone, or a held resource is deleted. A call
        that has run for a while also waits here for a time slice."""
        self.raise_if_stopped()
        if time.monotonic() > self._slice_ends:
            self._is_long = True
            self._slice_ends = self.core.time_slices.acquire(self, self.owner, self.raise_if_stopped)
        if self._is_long:
            self.core.time_slices.pause_for_short_calls()

    def give_up_slice(self) -> None:
        """Before waiting for the caller."""
        self.core.time_slices.release(self)
        if self._is_long:
            self._slice_ends = 0.0

    def take_back_slice(self) -> None:
        if not self._slice_ends:
            self.check_cancelled()

    def raise_if_stopped(self) -> None:
        if self._stopped:
            kind, reason = self._stopped
            raise kind(reason)
        for handle in self._held:
            if handle.deleted:
                raise NotFoundError(f"{handle.id} was deleted while this call ran")

    def stop(self, kind: type[MixwellError] = CancelledError, reason: str = "the call was cancelled") -> None:
        """Make the next `check_cancelled` raise."""
        self._stopped = self._stopped or (kind, reason)
        for handle in self._held.copy():
            if (resource := handle.resource) is not None:
                resource.interrupt()

    @property
    def holding(self) -> bool:
        return bool(self._held)

    @property
    def unsaved(self) -> bool:
        return bool(self._added or self._deleted or self._changed or (self._held and self.changed_state))

    def advanced(self, *progress: Any) -> None:
        """A long call has changed what it holds, and could go on from `progress`."""
        self.changed_state, self.progress = True, progress

    def save(self) -> None:
        """Commit the state so far, with `progress`."""
        began = time.monotonic()
        self._commit(None, finished=False)
        now = time.monotonic()
        self._save_due = now + max(_SAVE_SECONDS, (now - began) / _SAVE_SHARE)

    def save_if_due(self) -> None:
        if self.registry.durable and time.monotonic() > self._save_due:
            self.save()

    def send_block(self, message: bytes) -> None:
        """Commit, with a message of a stream that carries results of its own."""
        self._commit(Message(self.record.blocks, message) if self.record else None, finished=False)

    def finish(self, answer: bytes | None) -> None:
        """The last commit. A repeat of the request gets `answer`."""
        if not (self.record or self.changed_state or self._deleted):
            self.raise_if_stopped()  # nobody could ask again for the ids of what it made
        if not self.answers_from_progress:
            self.progress = None
        self._commit(None if answer is None else Message(ANSWER, answer), finished=True)

    def fail(self, error: BaseException) -> None:
        """Keep the part of the work that was done, or undo it."""
        fatal = self.core.faults.is_fatal(error)
        for handle in [handle for handle in self._added if handle.lifetime == Lifetime.TEMPORARY]:
            self._added.remove(handle)
            self.registry.revert(handle)
        # Work that cannot be resumed is better done again from its start by the next server.
        restart = self.core.admission.stopping and not self.progress
        if fatal or restart or not (self.changed_state and self.unsaved):
            self._undo()
        else:
            with contextlib.suppress(MixwellError):
                self.save()

    def end(self) -> None:
        self.core.time_slices.release(self)
        self.core.admission.dismiss(self, self.owner)
        if self.record:
            self.core.ledger.close(self.record)

    def _touched(self) -> list[Handle]:
        held = self._held if self.changed_state else []
        return list(dict.fromkeys((*self._added, *self._changed, *held)))

    def _commit(self, message: Message | None, finished: bool) -> None:
        record, row = self.record, None
        if record:
            blocks = record.blocks + (message is not None and message.number != ANSWER)
            row = RequestRow(record.key, record.fingerprint, self.progress, blocks, finished, message)
        try:
            self.registry.commit(self._touched(), self._deleted, row)
        except BaseException:
            self._undo()
            raise
        if record and row:
            self.core.ledger.note_commit(record, row)
        actions = self.after_commit
        self._forget_changes()
        for action in actions:
            action()

    def _undo(self) -> None:
        for handle in self._touched():
            self.registry.revert(handle)
        self.changed_state = False
        self._forget_changes()

    def _forget_changes(self) -> None:
        for handle in self._changed:
            handle.lock.release()
        self._added, self._deleted, self._changed, self.after_commit = [], [], [], []
