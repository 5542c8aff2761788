"""`python -m mixwell_server.rebuild FOLDER`: a new index for a state folder, from its files' headers."""

import contextlib
import os
import sqlite3
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from mixwell.errors import MixwellError, PreconditionError
from mixwell_server.resources.retention import Lifetime
from mixwell_server.store.folder import lock_folder
from mixwell_server.store.index import Index, PartFile, Parts, ResourceRow, files_of
from mixwell_server.store.snapshot import CHANGING, FORMAT_VERSION, read_label, sync


def rebuild(folder: Path) -> list[str]:
    """Returns a report. Deletes nothing: the old index, and files that are left out, move to a subfolder."""
    files = folder / "resources"
    if not files.is_dir():
        raise PreconditionError(f"{folder} has no folder 'resources'; give the server's --state-dir")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock_folder(folder))
        _require_damage(folder / "index.sqlite", set(os.listdir(files)))
        groups: defaultdict[str, list[Path]] = defaultdict(list)
        for path in sorted(files.iterdir(), key=_order_written):
            groups[path.name.partition(".")[0]].append(path)
        aside = Path(tempfile.mkdtemp(prefix="set-aside-", dir=folder))
        report, named, count = [], set[str](), 0
        (new := aside / "new.sqlite").touch(0o600)
        with contextlib.closing(Index(new)) as index:
            index.create()
            with index.transaction():
                for resource_id, paths in groups.items():
                    row, parts, doubt = _gather(paths)
                    if row:
                        index.put_resource(row, parts)
                        named |= files_of(parts)
                        count += 1
                    if doubt:
                        report.append(f"{resource_id}: {doubt}")
        unnamed = [path for path in files.iterdir() if path.name not in named]
        for path in *unnamed, *folder.glob("index.sqlite*"):
            path.rename(aside / path.name)
        sync(files)
        new.rename(folder / "index.sqlite")
        sync(folder)
    return [*report, f"resources in the new index: {count:,}; the old one, and other files, are in {aside}"]


def _require_damage(path: Path, present: set[str]) -> None:
    """A sound index knows more than the files do."""
    try:
        with contextlib.closing(Index(path)) as index:
            if index.version() <= FORMAT_VERSION:
                index.check()
                index.requests()
                if files_of(*(parts for _, parts in index.resources())) - present:
                    return
    except (sqlite3.DatabaseError, ValueError, TypeError):
        return
    raise PreconditionError(f"{path} is not damaged; start the server on it")


def _order_written(path: Path) -> tuple[int, bool]:
    """A change writes the resource's state before the parts that it adds."""
    return path.stat().st_mtime_ns, f".{CHANGING}." not in path.name


def _gather(paths: list[Path]) -> tuple[ResourceRow | None, Parts, str]:
    """One resource, and any doubt about it, from its files, oldest first."""
    row, parts, doubt = None, Parts(), ""
    for path in paths:
        part = path.name.partition(".")[2].partition(".")[0]
        if (label := read_label(path)) is None:
            doubt = f"{path.name} has no readable header"
            parts.setdefault(part, PartFile(path.name, 0))  # so it reads as damaged, not as short of a part
        elif part == CHANGING and part in parts and row:
            doubt = "it was being changed, and has its state from before; that may lack the last change"
            break
        else:
            saved_row, checksum = label
            parts[part] = PartFile(path.name, checksum)
            row = ResourceRow(*saved_row) if part == CHANGING else row
    if row is None:
        return None, {}, "left out, because no file of it says whose it is"
    # Only the index knew of later uses, and which one-shot results were kept. So none expires early.
    lifetime = Lifetime.TEMPORARY if row.lifetime == Lifetime.TEMPORARY else Lifetime.LASTING
    return row._replace(lifetime=lifetime, last_use=time.time()), parts, doubt


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit("usage: python -m mixwell_server.rebuild FOLDER")
    try:
        print(*rebuild(Path(sys.argv[1])), sep="\n")
    except (MixwellError, OSError, sqlite3.Error) as error:
        sys.exit(f"error: {error}")
