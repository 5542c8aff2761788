"""The tables that say which files make up each resource, and which requests have taken effect."""

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mixwell_server.store.snapshot import FORMAT_VERSION

_SCHEMA = f"""
BEGIN;
CREATE TABLE resources (
    id TEXT PRIMARY KEY, kind TEXT, owner TEXT, create_time REAL, last_use REAL, life TEXT, busy INTEGER,
    parts TEXT
);
CREATE TABLE requests (
    owner TEXT, id TEXT, fingerprint INTEGER, progress TEXT, blocks INTEGER, finished INTEGER,
    PRIMARY KEY (owner, id)
);
CREATE TABLE messages (
    owner TEXT, id TEXT, number INTEGER, checksum INTEGER, content BLOB, PRIMARY KEY (owner, id, number)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class RequestKey(NamedTuple):
    owner: str
    id: str


class PartFile(NamedTuple):
    name: str
    checksum: int


Parts = dict[str, PartFile]  # by the part's name


class Message(NamedTuple):
    number: int
    content: bytes


class ResourceRow(NamedTuple):
    id: str
    kind: str
    owner: str
    create_time: float
    last_use: float
    lifetime: str
    busy: bool


class RequestRow(NamedTuple):
    key: RequestKey
    fingerprint: int
    progress: Any
    blocks: int
    finished: bool
    message: Message | None = None  # the one that this commit acknowledges


class Index:
    """For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        # Not WAL: SQLite silently drops the end of a damaged log, and acknowledged commits with it.
        for setting in "journal_mode = PERSIST", "synchronous = FULL", "secure_delete = OFF":
            self._db.execute(f"PRAGMA {setting}")

    def version(self) -> int:
        """0 for a new index."""
        return self._db.execute("PRAGMA user_version").fetchone()[0]

    def create(self) -> None:
        self._db.executescript(_SCHEMA)

    def check(self) -> None:
        if (finding := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(finding)

    def close(self) -> None:
        self._db.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def resources(self) -> list[tuple[ResourceRow, Parts]]:
        rows = self._db.execute("SELECT * FROM resources ORDER BY create_time")
        return [(ResourceRow(*row[:-1]), _parts(row[-1])) for row in rows]

    def parts(self, resource_id: str) -> Parts | None:
        row = self._db.execute("SELECT parts FROM resources WHERE id = ?", (resource_id,)).fetchone()
        return _parts(row[0]) if row else None

    def put_resource(self, row: ResourceRow, parts: Parts) -> None:
        self._db.execute(
            "INSERT INTO resources VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET last_use = excluded.last_use, busy = excluded.busy, parts = excluded.parts",
            (*row, json.dumps(parts)),
        )

    def set_lifetimes(self, rows: Iterable[ResourceRow]) -> None:
        values = ((row.last_use, row.lifetime, row.id) for row in rows)
        self._db.executemany("UPDATE resources SET last_use = ?, life = ? WHERE id = ?", values)

    def drop_resource(self, resource_id: str) -> None:
        self._db.execute("DELETE FROM resources WHERE id = ?", (resource_id,))

    def requests(self) -> list[RequestRow]:
        """Oldest first, without their messages."""
        rows = self._db.execute("SELECT * FROM requests ORDER BY rowid")
        return [
            RequestRow(RequestKey(owner, name), fingerprint, json.loads(progress), blocks, bool(finished))
            for owner, name, fingerprint, progress, blocks, finished in rows
        ]

    def messages(self) -> list[tuple[RequestKey, Message]]:
        """Oldest first, without any that are damaged."""
        rows = self._db.execute("SELECT * FROM messages ORDER BY rowid")
        return [
            (RequestKey(owner, name), Message(number, content))
            for owner, name, number, checksum, content in rows
            if zlib.crc32(content) == checksum
        ]

    def put_request(self, row: RequestRow) -> None:
        fields = *row.key, row.fingerprint, json.dumps(row.progress), row.blocks, row.finished
        self._db.execute("REPLACE INTO requests VALUES (?, ?, ?, ?, ?, ?)", fields)
        if row.message:
            number, content = row.message
            values = *row.key, number, zlib.crc32(content), content
            self._db.execute("REPLACE INTO messages VALUES (?, ?, ?, ?, ?)", values)

    def forget(self, key: RequestKey, number: int | None) -> None:
        """One of a request's messages, or with None the request and all of them."""
        if number is None:
            for table in "requests", "messages":
                self._db.execute(f"DELETE FROM {table} WHERE owner = ? AND id = ?", key)
        else:
            self._db.execute("DELETE FROM messages WHERE owner = ? AND id = ? AND number = ?", (*key, number))


def _parts(text: str) -> Parts:
    return {part: PartFile(*file) for part, file in json.loads(text).items()}


def files_of(*resources: Parts | None) -> set[str]:
    return {file.name for parts in resources for file in (parts or {}).values()}
