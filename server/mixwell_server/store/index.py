"""The tables that say which files make up each resource, and which requests have taken effect."""

import contextlib
import json
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mixwell_server.resources.resource import FORMAT_VERSION

Key = tuple[str, str]  # an owner and a request's id
Parts = dict[str, tuple[str, int]]  # each part's file and checksum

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


class ResourceRow(NamedTuple):
    id: str
    kind: str
    owner: str
    create_time: float
    last_use: float
    life: str
    busy: bool


@dataclass(frozen=True)
class RequestRow:
    key: Key
    fingerprint: int
    progress: Any
    blocks: int
    finished: bool
    message: tuple[int, bytes] | None = None  # the one that this commit acknowledges, with its number


class Index:
    """For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        # Not WAL: SQLite drops the end of a damaged log without a word, and acknowledged commits with it.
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
        return [(ResourceRow(*row[:-1]), json.loads(row[-1])) for row in rows]

    def parts(self, resource_id: str) -> Parts | None:
        row = self._db.execute("SELECT parts FROM resources WHERE id = ?", (resource_id,)).fetchone()
        return json.loads(row[0]) if row else None

    def put_resource(self, row: ResourceRow, parts: Parts) -> None:
        self._db.execute(
            "INSERT INTO resources VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET last_use = excluded.last_use, busy = excluded.busy, parts = excluded.parts",
            (*row, json.dumps(parts)),
        )

    def set_lives(self, rows: Iterable[ResourceRow]) -> None:
        self._db.executemany(
            "UPDATE resources SET last_use = ?, life = ? WHERE id = ?",
            ((row.last_use, row.life, row.id) for row in rows),
        )

    def drop_resource(self, resource_id: str) -> None:
        self._db.execute("DELETE FROM resources WHERE id = ?", (resource_id,))

    def requests(self) -> list[RequestRow]:
        """Oldest first, without their messages."""
        rows = self._db.execute("SELECT * FROM requests ORDER BY rowid")
        return [
            RequestRow((owner, name), fingerprint, json.loads(progress), blocks, bool(finished))
            for owner, name, fingerprint, progress, blocks, finished in rows
        ]

    def messages(self) -> list[tuple[Key, int, bytes]]:
        """Oldest first, without any that are damaged."""
        rows = self._db.execute("SELECT * FROM messages ORDER BY rowid")
        return [
            ((owner, name), number, content)
            for owner, name, number, checksum, content in rows
            if zlib.crc32(content) == checksum
        ]

    def put_request(self, row: RequestRow) -> None:
        self._db.execute(
            "REPLACE INTO requests VALUES (?, ?, ?, ?, ?, ?)",
            (*row.key, row.fingerprint, json.dumps(row.progress), row.blocks, row.finished),
        )
        if row.message:
            number, content = row.message
            self._db.execute(
                "REPLACE INTO messages VALUES (?, ?, ?, ?, ?)",
                (*row.key, number, zlib.crc32(content), content),
            )

    def forget(self, key: Key, number: int | None) -> None:
        """One of a request's messages, or with None the request and all of them."""
        if number is None:
            for table in "requests", "messages":
                self._db.execute(f"DELETE FROM {table} WHERE owner = ? AND id = ?", key)
        else:
            self._db.execute("DELETE FROM messages WHERE owner = ? AND id = ? AND number = ?", (*key, number))
