"""Remembers requests by id, so that a repeat takes no further effect."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from mixwell.errors import InvalidArgumentError
from mixwell_server.store.folder import Store
from mixwell_server.store.index import Message, RequestKey, RequestRow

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
class RequestRecord:
    """A block is a message of a stream that carries results of its own, and not only progress."""

    key: RequestKey
    fingerprint: int
    running: bool = True
    took_effect: bool = False
    finished: bool = False
    progress: Any = None  # the handler's own note of how far it came; None if it cannot go on
    blocks: int = 0
    first_block: int = 0  # earlier ones are no longer held
    block_bytes: int = 0
    interrupt: Callable[[], object] | None = None  # stops the running attempt
    release: Callable[[], None] | None = None  # frees what the last block named by id
    released: bool = False  # the caller wants no more of its blocks


class _MessageCache:
    def __init__(self, size: int) -> None:
        self.free_bytes = size
        self.messages: OrderedDict[tuple[RequestRecord, int], bytes] = OrderedDict()


class Ledger:
    """Ids are kept for longer than their messages, which can be large."""

    def __init__(self, store: Store | None = None) -> None:
        self._records: OrderedDict[RequestKey, RequestRecord] = OrderedDict()
        rooms = _SMALL_ROOM, _LARGE_ROOM, _BLOCK_ROOM
        disk = store.space().total if store else 0
        scale = min(1, _DISK_SHARE * disk / sum(rooms)) if disk else 1
        self._small, self._large, self._blocks = (_MessageCache(int(scale * room)) for room in rooms)
        self._forgotten = store.forgotten if store else deque(maxlen=0)  # without a store, nobody reads it
        self._lock = threading.Lock()

    def recall(self, rows: Iterable[RequestRow], messages: Iterable[tuple[RequestKey, Message]]) -> None:
        for row in rows:
            record = RequestRecord(row.key, row.fingerprint, running=False, first_block=row.blocks)
            self.note_commit(record, row)
            self._remember(record)
        for key, (number, content) in messages:
            if known := self._records.get(key):
                known.first_block = known.first_block if number == ANSWER else min(known.first_block, number)
                self._keep(known, number, content)

    def open(self, owner: str, request_id: str, fingerprint: int) -> tuple[RequestRecord, bool]:
        """The request's record, and whether it is new. The caller must `close` a new one."""
        if len(request_id) > _MAX_ID_LENGTH:
            raise InvalidArgumentError(f"request_id is too long; use at most {_MAX_ID_LENGTH} characters")
        key = RequestKey(owner, request_id)
        with self._lock:
            if (earlier := self._records.get(key)) is None:
                return self._remember(RequestRecord(key, fingerprint)), True
        if earlier.fingerprint != fingerprint:
            raise InvalidArgumentError(
                f"request_id {request_id!r} was used for another request; use a new one"
            )
        return earlier, False

    def _remember(self, record: RequestRecord) -> RequestRecord:
        self._records[record.key] = record
        if len(self._records) > MAX_REQUESTS:
            key, oldest = self._records.popitem(last=False)
            # A running request is never forgotten, however long ago it began.
            if oldest.running:
                self._records[key] = oldest
                key, oldest = self._records.popitem(last=False)
            self._drop_blocks(oldest)
            self._drop(self._small, oldest, ANSWER)
            self._forgotten.append((key, None))
        return record

    def message(self, record: RequestRecord, number: int) -> bytes | None:
        for cache in self._small, self._large, self._blocks:
            if (content := cache.messages.get((record, number))) is not None:
                return content
        return None

    def note_commit(self, record: RequestRecord, row: RequestRow) -> None:
        record.took_effect, record.finished = True, row.finished
        record.progress, record.blocks = row.progress, row.blocks
        if row.message:
            with self._lock:
                self._keep(record, *row.message)

    def close(self, record: RequestRecord) -> None:
        """An attempt has ended. If the request has changed nothing, it may be tried again."""
        with self._lock:
            if not record.took_effect:
                self._records.pop(record.key, None)
            elif record.key in self._records:
                self._records.move_to_end(record.key)
            record.running, record.interrupt = False, None
            # The blocks of a finished stream are the least likely to be asked for again.
            for number in reversed(range(record.first_block, record.blocks * record.finished)):
                if (record, number) in self._blocks.messages:
                    self._blocks.messages.move_to_end((record, number), last=False)
        if record.released:
            self.release(record.key)

    def release(self, key: RequestKey) -> None:
        """Free a stream's blocks, now or when it ends."""
        with self._lock:
            if (record := self._records.get(key)) is None:
                return
            record.released = True
            if record.running:
                return
            self._drop_blocks(record)
            release, record.release = record.release, None
        if release:
            release()

    def _keep(self, record: RequestRecord, number: int, content: bytes) -> None:
        answers = self._small if len(content) <= _SMALL_BYTES else self._large
        cache = answers if number == ANSWER else self._blocks
        cache.messages[record, number] = content
        cache.free_bytes -= len(content) + _OVERHEAD_BYTES
        if number != ANSWER:
            record.block_bytes += len(content) + _OVERHEAD_BYTES
            self._drop_blocks(record, leave=_STREAM_ROOM)
        while cache.free_bytes < 0:
            self._drop(cache, *next(iter(cache.messages)))

    def _drop_blocks(self, record: RequestRecord, leave: int = 0) -> None:
        while record.block_bytes > leave:
            self._drop(self._blocks, record, record.first_block)
            record.first_block += 1

    def _drop(self, cache: _MessageCache, record: RequestRecord, number: int) -> None:
        if (content := cache.messages.pop((record, number), None)) is None:
            return
        cache.free_bytes += len(content) + _OVERHEAD_BYTES
        if number != ANSWER:
            record.block_bytes -= len(content) + _OVERHEAD_BYTES
        self._forgotten.append((record.key, number))
