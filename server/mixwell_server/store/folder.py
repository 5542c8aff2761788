"""Commits to the state folder.

A file is written once, under a new name, and counts only when a commit of the index names it. So a
crash leaves either the old state or the new, and files that the next start removes.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import sqlite3
import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from mixwell.errors import DataLossError, LimitError, NotFoundError, PreconditionError
from mixwell_server.base import metrics
from mixwell_server.base.memory import HOST, Space, require_memory
from mixwell_server.store import index as tables
from mixwell_server.store import snapshot
from mixwell_server.store.index import Index, Message, Parts, RequestKey, RequestRow, ResourceRow, files_of
from mixwell_server.store.snapshot import CHANGING, FORMAT_VERSION, LazyParts, Snapshot, sync

_RESERVE_BYTES = 1 << 20  # given up on a full disk, where a delete would find no room for its own record
_LOCK_SECONDS = 1.0  # a killed server may take a moment to let go
_log = logging.getLogger("mixwell_server.store.folder")


class DiskError(LimitError):
    """A commit failed, and changed nothing."""


class Contents(NamedTuple):
    resources: list[ResourceRow]
    requests: list[RequestRow]
    messages: list[tuple[RequestKey, Message]]


class Change(NamedTuple):
    row: ResourceRow
    parts: LazyParts
    new: bool  # otherwise the change is dropped if the resource was deleted meanwhile


Staged = list[tuple[Change, Parts]]  # with their files, which are written and not yet named by the index
Forgotten = tuple[RequestKey, int | None]  # a message of a request, or with None all of the request


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self._files = folder, folder / "resources"
        # Requests and messages that the ledger has let go. They leave the index with the next commit.
        self.forgotten: deque[Forgotten] = deque()
        self.sizes = Counter[str]()  # the bytes of each resource's files, by its id
        self._file_sizes: dict[str, int] = {}
        self._lock, self._counting = threading.Lock(), threading.Lock()
        path = folder / "index.sqlite"
        try:
            self._files.mkdir(0o700, parents=True, exist_ok=True)
            with contextlib.ExitStack() as opened:
                opened.callback(os.close, lock_folder(folder))
                path.touch(0o600)
                self._index = opened.enter_context(contextlib.closing(Index(path)))
                self._open()
                self._opened = opened.pop_all()
        except (OSError, sqlite3.OperationalError) as error:
            raise PreconditionError(
                f"--state-dir {folder} cannot be used ({error}); give a folder with free space that this "
                "user can write to"
            ) from None
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            raise DataLossError(
                f"{path} is damaged ({error}). Nothing was changed: restore the folder from a backup, or "
                f"run `python -m mixwell_server.rebuild {folder}`"
            ) from None
        self._reserved = self._reserve()

    def _open(self) -> None:
        present, version = set(os.listdir(self._files)), self._index.version()
        if version > FORMAT_VERSION:
            raise PreconditionError(
                f"--state-dir {self.folder} has format {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade Mixwell, or give another folder"
            )
        if not version and present:
            raise ValueError(f"it is empty, but {self._files} has {len(present):,} files")
        if not version:
            self._index.create()
            for place in self.folder, self.folder.resolve().parent:
                with contextlib.suppress(PermissionError):
                    sync(place)
        self._index.check()
        found = self._index.resources()
        self._contents = Contents([row for row, _ in found], self._index.requests(), self._index.messages())
        named = files_of(*(parts for _, parts in found))
        for file in named & present:
            self._count(file)
        # An index that names a missing file may be the one at fault, so then nothing is removed.
        if named <= present:
            self._remove(present - named)

    def take_contents(self) -> Contents:
        """What the folder held when it was opened. Only once."""
        contents, self._contents = self._contents, Contents([], [], [])
        return contents

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def load(self, resource_id: str) -> Snapshot:
        paths = [(self._files / file, checksum) for file, checksum in self._parts(resource_id).values()]
        path, snapshots = self._files, []
        try:
            for path, checksum in paths:
                require_memory(HOST, path.stat().st_size, f"the saved state of {resource_id}", "try later")
                snapshots.append(snapshot.read_snapshot(path, checksum))
        except (OSError, SafetensorError, ValueError, TypeError) as error:
            self._parts(resource_id)  # it may have been deleted meanwhile
            metrics.STATE_ERRORS.labels("damaged").inc()
            _log.error("a state file is damaged", extra={"file": str(path), "cause": str(error)})
            raise DataLossError(
                f"{resource_id} is damaged on the server's disk: {path.name} cannot be read ({error}). "
                "Restore that file from a backup, or delete the resource; no other is affected"
            ) from None
        return snapshot.joined(snapshots)

    def _parts(self, resource_id: str) -> Parts:
        with self._lock:
            parts = self._index.parts(resource_id)
        if parts is None:
            raise NotFoundError(f"{resource_id} was deleted while this call ran")
        return parts

    def commit(
        self, changes: Sequence[Change] = (), deleted: Sequence[str] = (), request: RequestRow | None = None
    ) -> None:
        """All of it reaches the disk, or none. Nobody else may be changing these resources."""
        start = time.perf_counter()
        written: list[str] = []
        try:
            staged = [(change, self._write(change, written)) for change in changes]
            if written:
                sync(self._files)
        except BaseException as error:
            self._remove(written)
            if isinstance(error, OSError | SafetensorError | sqlite3.Error):
                raise self._refusal(error) from None
            raise
        with self._lock:
            try:
                obsolete = self._record_or_make_room(staged, deleted, request)
            except sqlite3.Error as error:
                # The commit may have happened nonetheless. If the index cannot say, the next start decides.
                with contextlib.suppress(sqlite3.Error):
                    named = (files_of(self._index.parts(change.row.id)) for change in changes)
                    self._remove(set(written).difference(*named))
                raise self._refusal(error) from None
        self._remove(obsolete)
        self._reserved = self._reserved or self._reserve()
        metrics.STATE_COMMIT_SECONDS.observe(time.perf_counter() - start)

    def set_lifetimes(self, rows: Sequence[ResourceRow]) -> None:
        """Record only how long these resources live, and when they were last used."""
        try:
            with self._lock, self._index.transaction():
                self._index.set_lifetimes(rows)
        except sqlite3.Error as error:
            raise self._refusal(error) from None

    def _write(self, change: Change, written: list[str]) -> Parts:
        with self._lock:
            earlier = self._index.parts(change.row.id) or {}
        parts = {}
        for name, build in change.parts.items():
            if name in earlier and name != CHANGING:
                parts[name] = earlier[name]
                continue
            file = f"{change.row.id}.{name}.{secrets.token_hex(4)}.safetensors"
            written.append(file)
            checksum = snapshot.write_snapshot(self._files / file, build(), change.row)
            self._count(file)
            parts[name] = tables.PartFile(file, checksum)
        return parts

    def _record_or_make_room(
        self, staged: Staged, deleted: Sequence[str], request: RequestRow | None
    ) -> set[str]:
        forgotten = [self.forgotten.popleft() for _ in range(len(self.forgotten))]
        try:
            return self._record(staged, deleted, request, forgotten)
        except sqlite3.Error:
            self.forgotten.extend(forgotten)
            if staged:
                raise
        with contextlib.suppress(OSError):
            (self.folder / "reserve").unlink()
        self._reserved = False
        return self._record(staged, deleted, request, [])

    def _record(
        self, staged: Staged, deleted: Sequence[str], request: RequestRow | None, forgotten: list[Forgotten]
    ) -> set[str]:
        """Returns the files that no longer count."""
        index, obsolete = self._index, set[str]()
        with index.transaction():
            for key, number in forgotten:
                index.forget(key, number)
            for change, parts in staged:
                earlier, files = index.parts(change.row.id), files_of(parts)
                if earlier is None and not change.new:
                    obsolete |= files
                else:
                    index.put_resource(change.row, parts)
                    obsolete |= files_of(earlier) - files
            for resource_id in deleted:
                obsolete |= files_of(index.parts(resource_id))
                index.drop_resource(resource_id)
            if request:
                index.put_request(request)
        return obsolete

    def _count(self, file: str) -> None:
        size = (self._files / file).stat().st_size
        with self._counting:
            self._file_sizes[file] = size
            self.sizes[file.partition(".")[0]] += size

    def _remove(self, files: Iterable[str]) -> None:
        for file in files:
            resource_id = file.partition(".")[0]
            with self._counting:
                self.sizes[resource_id] -= self._file_sizes.pop(file, 0)
                if not self.sizes[resource_id]:
                    del self.sizes[resource_id]
            with contextlib.suppress(OSError):
                (self._files / file).unlink()

    def _reserve(self) -> bool:
        try:
            with open(self.folder / "reserve", "ab") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
        except OSError:
            return False
        return True

    def space(self) -> Space:
        """Of the folder's disk."""
        try:
            total, _, free = shutil.disk_usage(self.folder)
        except OSError:
            return Space(0, 0)
        return Space(free, total)

    def _refusal(self, error: Exception) -> DiskError:
        metrics.STATE_ERRORS.labels("write").inc()
        return DiskError(
            f"the server could not write to its state folder ({error}), whose disk has "
            f"{self.space().free / 2**20:,.1f} MiB free. What was saved before is unchanged: delete "
            "resources that you no longer need, or have the disk enlarged, and try again"
        )


def lock_folder(folder: Path) -> int:
    """The kernel releases the lock when the process ends, however it ends."""
    descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.05)
    os.close(descriptor)
    raise PreconditionError(
        f"--state-dir {folder} is in use by another server; stop that one, or give another folder"
    )
