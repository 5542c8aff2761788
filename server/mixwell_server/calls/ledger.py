"""Remembers requests by id, so that a repeat takes no further effect."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mixwell.errors import InvalidArgumentError
from mixwell_server.store import RequestRow, Store

MAX_REQUESTS = 100_000
ANSWER = -1  # the number of a request's answer; a stream's blocks count from 0
_MAX_ID_LENGTH = 128
# Each class of message has room of its own, so that a few large ones do not push out many small ones.
_SMALL_BYTES = 16 << 10
_SMALL_ROOM, _LARGE_ROOM, _BLOCK_ROOM = 16 << 20, 32 << 20, 128 << 20
_STREAM_ROOM = 32 << 20  # more than gRPC lets a stream run ahead of its reader
_DISK_SHARE = 0.25  # the most that messages may take of a small disk
_OVERHEAD_BYTES = 200


@dataclass(eq=False, slots=True)
class Entry:
    key: tuple[str, str]
    fingerprint: int
    running: bool = True
    took_effect: bool = False
    finished: bool = False
    progress: Any = None  # the handler's own note of how far it came; None if it cannot go on
    blocks: int = 0  # messages that carried results of their own
    first_block: int = 0  # earlier ones are no longer held
    block_bytes: int = 0
    interrupt: Callable[[], object] | None = None  # stops the running attempt
    release: Callable[[], None] | None = None  # frees what the last block named by id
    released: bool = False  # the caller wants no more of its blocks


class _Pool:
    def __init__(self, room: int) -> None:
        self.room = room
        self.messages: OrderedDict[tuple[Entry, int], bytes] = OrderedDict()


class Ledger:
    """Ids are kept for longer than their messages, which can be large."""

    def __init__(self, store: Store | None = None) -> None:
        self._entries: OrderedDict[tuple[str, str], Entry] = OrderedDict()
        rooms = _SMALL_ROOM, _LARGE_ROOM, _BLOCK_ROOM
        disk = store.space()[1] if store else 0
        scale = min(1, _DISK_SHARE * disk / sum(rooms)) if disk else 1
        self._small, self._large, self._blocks = (_Pool(int(scale * room)) for room in rooms)
        self._forgotten = store.forgotten if store else None
        self._lock = threading.Lock()

    def recall(self, rows: Iterable[RequestRow], messages: Iterable[tuple[Any, int, bytes]]) -> None:
        for row in rows:
            entry = Entry(row.key, row.fingerprint, False, True, row.finished, row.progress, row.blocks)
            entry.first_block = row.blocks
            self._enter(entry)
        for key, number, content in messages:
            if known := self._entries.get(key):
                known.first_block = known.first_block if number == ANSWER else min(known.first_block, number)
                self._hold(known, number, content)

    def open(self, owner: str, request_id: str, fingerprint: int) -> tuple[Entry, bool]:
        """The request's entry, and whether it is new. The caller must `close` a new one."""
        if len(request_id) > _MAX_ID_LENGTH:
            raise InvalidArgumentError(f"request_id is too long; use at most {_MAX_ID_LENGTH} characters")
        key = owner, request_id
        with self._lock:
            if (earlier := self._entries.get(key)) is None:
                return self._enter(Entry(key, fingerprint)), True
        if earlier.fingerprint != fingerprint:
            raise InvalidArgumentError(
                f"request_id {request_id!r} was used for another request; use a new one"
            )
        return earlier, False

    def _enter(self, entry: Entry) -> Entry:
        self._entries[entry.key] = entry
        if len(self._entries) > MAX_REQUESTS:
            key, oldest = self._entries.popitem(last=False)
            # A long request is young until it ends.
            if oldest.running:
                self._entries[key] = oldest
                key, oldest = self._entries.popitem(last=False)
            self._drop_blocks(oldest)
            self._drop(self._small, oldest, ANSWER)
            if self._forgotten is not None:
                self._forgotten.append((key, None))
        return entry

    def message(self, entry: Entry, number: int) -> bytes | None:
        for pool in self._small, self._large, self._blocks:
            if (content := pool.messages.get((entry, number))) is not None:
                return content
        return None

    def record(self, entry: Entry, row: RequestRow) -> None:
        """What a commit has done."""
        entry.took_effect, entry.finished = True, row.finished
        entry.progress, entry.blocks = row.progress, row.blocks
        if row.message:
            with self._lock:
                self._hold(entry, *row.message)

    def close(self, entry: Entry) -> None:
        """An attempt has ended. If the request has changed nothing, it may be tried again."""
        with self._lock:
            if not entry.took_effect:
                self._entries.pop(entry.key, None)
            elif entry.key in self._entries:
                self._entries.move_to_end(entry.key)
            entry.running, entry.interrupt = False, None
            # The blocks of a finished stream are the least likely to be asked for again.
            for number in reversed(range(entry.first_block, entry.blocks * entry.finished)):
                if (entry, number) in self._blocks.messages:
                    self._blocks.messages.move_to_end((entry, number), last=False)
        if entry.released:
            self.release(entry.key)

    def release(self, key: tuple[str, str]) -> None:
        """Free a stream's blocks, now or when it ends."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return
            entry.released = True
            if entry.running:
                return
            self._drop_blocks(entry)
            release, entry.release = entry.release, None
        if release:
            release()

    def _hold(self, entry: Entry, number: int, content: bytes) -> None:
        pool = (
            self._blocks if number != ANSWER else self._small if len(content) <= _SMALL_BYTES else self._large
        )
        pool.messages[entry, number] = content
        pool.room -= len(content) + _OVERHEAD_BYTES
        if number != ANSWER:
            entry.block_bytes += len(content) + _OVERHEAD_BYTES
            self._drop_blocks(entry, leave=_STREAM_ROOM)
        while pool.room < 0:
            self._drop(pool, *next(iter(pool.messages)))

    def _drop_blocks(self, entry: Entry, leave: int = 0) -> None:
        while entry.block_bytes > leave:
            self._drop(self._blocks, entry, entry.first_block)
            entry.first_block += 1

    def _drop(self, pool: _Pool, entry: Entry, number: int) -> None:
        if (content := pool.messages.pop((entry, number), None)) is None:
            return
        pool.room += len(content) + _OVERHEAD_BYTES
        if number != ANSWER:
            entry.block_bytes -= len(content) + _OVERHEAD_BYTES
        if self._forgotten is not None:
            self._forgotten.append((entry.key, number))
