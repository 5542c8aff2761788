"""How much memory this process could still take."""

import contextlib
import math
import os
from pathlib import Path

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
# The limit, the use, and the name in memory.stat of the use that can be reclaimed: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes() -> float:
    """Within the container's limit. Where the system does not say what is free, half of all memory."""
    free = math.inf
    try:
        free = 1024 * int(_MEMINFO.read_text().partition("MemAvailable:")[2].split()[0])
    except (OSError, IndexError):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    for limit_file, use_file, reclaimable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no limit reads "max"
            limit, use = (int((_CGROUP / name).read_text()) for name in (limit_file, use_file))
            lines = (_CGROUP / limit_file).with_name("memory.stat").read_text().splitlines()
            free = min(free, limit - use + int(dict(map(str.split, lines))[reclaimable]))
    return free
