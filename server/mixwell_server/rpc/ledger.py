"""Remembers requests by id, so that a repeat takes no further effect."""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from mixwell.errors import InvalidArgumentError, error_for

MAX_REQUESTS = 100_000
MAX_ANSWER_BYTES = 32 << 20
_MAX_ID_LENGTH = 128


@dataclass
class Entry:
    key: tuple[str, str]
    fingerprint: int
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    answer: bytes | None = None


class Ledger:
    """Lives on the event loop. Ids are kept for longer than their answers, which can be large."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], Entry] = OrderedDict()
        self._answered: deque[Entry] = deque()
        self._answer_bytes = 0

    async def open(self, owner: str, request_id: str, fingerprint: int) -> Entry:
        """A new entry, which the caller must end, or that of an earlier request with its `answer`."""
        if len(request_id) > _MAX_ID_LENGTH:
            raise InvalidArgumentError(f"request_id is too long; use at most {_MAX_ID_LENGTH} characters")
        key = owner, request_id
        while (earlier := self._entries.get(key)) is not None:
            if earlier.fingerprint != fingerprint:
                raise InvalidArgumentError(
                    f"request_id {request_id!r} was used for another request; use a new one"
                )
            if earlier.answer is not None:
                return earlier
            if earlier.ended.is_set():
                raise error_for(
                    "ABORTED",
                    f"request {request_id!r} already took effect, wholly or in part, and its answer is not "
                    "held; get the resource to see its state",
                )
            await earlier.ended.wait()
        entry = self._entries[key] = Entry(key, fingerprint)
        if len(self._entries) > MAX_REQUESTS:
            self._entries.popitem(last=False)
        return entry

    def end(self, entry: Entry, answer: bytes | None) -> None:
        """With no answer, the request stopped part of the way."""
        entry.answer = answer
        entry.ended.set()
        if answer is not None:
            self._answered.append(entry)
            self._answer_bytes += len(answer)
        while self._answer_bytes > MAX_ANSWER_BYTES or len(self._answered) > MAX_REQUESTS:
            oldest = self._answered.popleft()
            self._answer_bytes -= len(oldest.answer or b"")
            oldest.answer = None

    def forget(self, entry: Entry) -> None:
        """The request was refused and changed nothing, so it may be tried again."""
        self._entries.pop(entry.key, None)
        entry.ended.set()
