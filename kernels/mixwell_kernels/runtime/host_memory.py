"""The host memory that this process can still take: within the machine's, its cgroups' and its own limits."""

import contextlib
import resource
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from mixwell_kernels.errors import LimitError

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
ALWAYS_FITS = 16 << 20  # asking costs more than a small allocation does
HEADROOM = 96 << 20  # left for all that is too small to be checked
_NO_LIMIT = 1 << 62  # cgroup v1 writes a larger number for none

# Each frees what it can, when work does not fit.
reclaimers: list[Callable[[], None]] = []
_reclaiming = threading.Lock()
_reserved: dict[object, int] = {}


class Space(NamedTuple):
    free: int  # bytes
    total: int


class _CgroupFiles(NamedTuple):
    mount: str
    limit: str
    use: str
    # Keys of memory.stat, for the cache of files
    inactive: str
    active: str
    mapped: str


_V2 = _CgroupFiles("", "memory.max", "memory.current", "inactive_file", "active_file", "file_mapped")
_V1 = _CgroupFiles(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
    "total_active_file",
    "total_mapped_file",
)


def shared_space() -> Space:
    """What this process and its children have together. Nothing is taken off for reservations."""
    machine = psutil.virtual_memory()
    return _least([Space(machine.available, machine.total), *_cgroup_bounds()])


def reserved() -> int:
    return sum(_reserved.copy().values())


def space() -> Space:
    """What new work in this process can take."""
    free, total = shared_space()
    return _least([Space(free - reserved(), total), *_process_bounds()])


def reserve(holder: object, size: int) -> None:
    """Count memory that `holder` has yet to fill, and that the system still shows as free."""
    if size > 0:
        _reserved[holder] = size
    else:
        _reserved.pop(holder, None)


def reclaim() -> None:
    if _reclaiming.acquire(blocking=False):
        try:
            for free_some in reclaimers:
                free_some()
        finally:
            _reclaiming.release()


def usable(free: int) -> float:
    """The most that one piece of work may take."""
    return min(0.9 * free, free - HEADROOM)


def require(size: int, what: str, remedy: str) -> None:
    if size > ALWAYS_FITS and (free := free_if_short(size)) is not None:
        raise LimitError(
            f"{what} would take {size / 2**30:,.2f} GiB of host memory, and {free / 2**30:,.2f} GiB is free; "
            f"{remedy}"
        )


def free_if_short(size: int) -> int | None:
    """None if `size` fits, perhaps after reclaiming. Otherwise the free bytes."""
    free, total = space()
    if usable(free) < size <= usable(total):
        reclaim()
        free = space().free
    return free if size > usable(free) else None


def _least(bounds: list[Space]) -> Space:
    return Space(max(0, min(bound.free for bound in bounds)), min(bound.total for bound in bounds))


def _cgroup_bounds() -> Iterator[Space]:
    """Slurm and systemd put limits on the process's own group or on one above it, and not on the root."""
    own: dict[str, str] = {}  # paths by controller, which in v2 is empty
    with contextlib.suppress(OSError, ValueError):
        for _, controllers, path in (line.split(":", 2) for line in OWN_CGROUPS.read_text().splitlines()):
            own |= dict.fromkeys(controllers.split(","), path.lstrip("/"))
    for files in _V2, _V1:
        group = PurePosixPath(own.get(files.mount, ""))
        # A container may see only its own group, as the root. The folders below that are then missing.
        for folder in group, *group.parents:
            with contextlib.suppress(OSError, ValueError):  # in v2, no limit reads "max"
                yield from _cgroup_bound(CGROUP_ROOT / files.mount / folder, files)


def _cgroup_bound(folder: Path, files: _CgroupFiles) -> Iterator[Space]:
    if (limit := int((folder / files.limit).read_text())) < _NO_LIMIT:
        use = int((folder / files.use).read_text())
        stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        inactive, active, mapped = (int(stat.get(x, 0)) for x in (files.inactive, files.active, files.mapped))
        # The kernel drops cached files before it kills. But mapped ones are the code that is running.
        yield Space(limit - use + inactive + max(0, active - mapped), limit)


def _process_bounds() -> Iterator[Space]:
    for kind, use in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Space(limit - getattr(psutil.Process().memory_info(), use, 0), limit)
