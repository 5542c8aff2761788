"""The bounded disk cache of compiled programs.

Entries are written by rename and carry a checksum, so processes share the folder without locks.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

MAX_BYTES = 1 << 30
_DIGEST_BYTES = 32
_log = logging.getLogger(__name__)
_counting = threading.Lock()
# Threads that want one program wait for one compile, and for no other program's.
_building: weakref.WeakValueDictionary[str, threading.Lock] = weakref.WeakValueDictionary()
_finding_lock = threading.Lock()


@dataclass
class Statistics:
    """Totals for this process."""

    hits: int = 0
    compiles: int = 0
    compile_seconds: float = 0.0


statistics = Statistics()


def directory() -> Path:
    if chosen := os.environ.get("MIXWELL_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mixwell"


def fetch(key: str, build: Callable[[], bytes]) -> bytes:
    """Return the binary stored under `key`, building it if it is absent or damaged."""
    path = directory() / f"{key}.kernel"
    with _finding_lock:
        lock = _building.setdefault(key, threading.Lock())
    with lock:
        if (binary := _read(path)) is not None:
            with _counting:
                statistics.hits += 1
            return binary
        start = time.perf_counter()
        binary = build()
        with _counting:
            statistics.compiles += 1
            statistics.compile_seconds += time.perf_counter() - start
        try:
            _write(path, binary)
            _evict(path.parent)
        except OSError as error:
            _log.warning("cannot cache kernels in %s (%s); set MIXWELL_CACHE_DIR", path.parent, error)
        return binary


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, binary = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if hashlib.sha256(binary).digest() != digest:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # eviction goes by last use
    return binary


def _write(path: Path, binary: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # The suffix lets eviction collect what a killed process leaves behind.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".kernel", delete=False) as file:
        file.write(hashlib.sha256(binary).digest() + binary)
    os.replace(file.name, path)


def _evict(folder: Path) -> None:
    entries = []
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
