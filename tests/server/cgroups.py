"""A memory limit that is simulated with files, in a cgroup below the root."""

import contextlib
import os
import threading
import time
from pathlib import Path

import psutil

from mixwell_kernels.runtime import host_memory

_POLL_SECONDS = 0.004


def write_cgroup(folder, limit, use=0):
    """Returns the values for `host_memory`'s two paths."""
    (own := folder / "job").mkdir(exist_ok=True)
    files = {folder / "own": "0::/job", own / "memory.max": limit, own / "memory.stat": "inactive_file 0"}
    for path, content in (files | {own / "memory.current": use}).items():
        path.write_text(f"{content}\n")
    return {"CGROUP_ROOT": folder, "OWN_CGROUPS": folder / "own"}


def use_cgroup(paths):
    vars(host_memory).update(paths)


def private_bytes(process):
    """Not the mapped files, which the kernel would drop."""
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return memory.rss - memory.shared


class Meter:
    """Does the kernel's part: it keeps memory.current up to date with a process and its children."""

    def __init__(self, folder, process):
        self._file, self._process = Path(folder, "job", "memory.current"), process
        self.peak = self.most_compilers = 0
        self._ended = threading.Event()

    def _run(self):
        children, listed = [], 0.0
        while not self._ended.wait(_POLL_SECONDS):
            if time.monotonic() - listed > 0.05:
                children, listed = self._process.children(recursive=True), time.monotonic()
                self.most_compilers = max(
                    self.most_compilers, len(self._process.children()) if children else 0
                )
            # Between fork and exec, a child shows its parent's memory.
            own = private_bytes(self._process)
            use = own + sum(private_bytes(child) for child in children if not self._is_fork(child))
            self.peak = max(self.peak, use)
            (new := self._file.with_suffix(".new")).write_text(f"{use}\n")
            os.replace(new, self._file)

    def _is_fork(self, child):
        with contextlib.suppress(psutil.Error):
            return child.cmdline() == self._process.cmdline()
        return True

    def __enter__(self):
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()
