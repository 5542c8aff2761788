"""Runs a compiler in a process of its own, so that it can be stopped at a limit of time or of memory."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Sequence

import psutil

from mixwell_kernels.errors import CompileError, LimitError
from mixwell_kernels.runtime import host_memory
from mixwell_kernels.runtime.compile_slots import USUAL_BYTES, CompileSlots

COMPILE_SECONDS = 120.0
_LEAST_FREE_BYTES = 48 << 20  # more than a compiler takes between two polls
_PLENTY_BYTES = 4 << 30
_POLL_SECONDS = 0.02
_POLL_SECONDS_WITH_PLENTY = 0.25
_SMALLER = (
    "make the model smaller, for example by replacing Python loops with tensor operations, or with "
    "mixwell.scan"
)

_slots = CompileSlots()


def run_compiler(command: Sequence[str], source: str, stdin: bytes = b"") -> bytes:
    """Return what the command writes to standard output. One that runs out of memory is tried again alone."""
    for alone in False, True:
        with _slots.slot(compiler := _Compiler(), alone):
            if alone:
                host_memory.reclaim()
            if (output := compiler.run(command, source, stdin)) is not None:
                return output
    raise LimitError(
        f"compiling was stopped at {compiler.peak_bytes / 2**30:,.2f} GiB of host memory, all that was free; "
        f"delete resources that you no longer need, or {_SMALLER}"
    )


class _Compiler:
    def __init__(self) -> None:
        self.peak_bytes = 0  # measured only while memory is short
        self._out_of_memory = False
        self._ended = threading.Event()

    def run(self, command: Sequence[str], source: str, stdin: bytes) -> bytes | None:
        """None if memory ran out."""
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as child:
            watcher = threading.Thread(
                target=self._watch, args=(child,), name="mixwell-compiler", daemon=True
            )
            try:
                watcher.start()
                output, errors = child.communicate(stdin, timeout=COMPILE_SECONDS)
            except subprocess.TimeoutExpired:
                raise LimitError(
                    f"compiling took longer than the limit of {COMPILE_SECONDS:g} s; {_SMALLER}"
                ) from None
            finally:
                self._ended.set()
                if child.poll() is None:
                    _stop(child)
                if watcher.is_alive():
                    watcher.join()
        if not child.returncode:
            return output
        if self._out_of_memory:
            return None
        raise CompileError(f"{source} did not compile:\n{(output + errors).decode(errors='replace')[:6000]}")

    def _watch(self, child: subprocess.Popen[bytes]) -> None:
        """Keeps its reservation to what it has yet to take, and stops it before the kernel would kill."""
        pause = _POLL_SECONDS
        while not self._ended.wait(pause):
            free = host_memory.shared_space().free
            if free > _PLENTY_BYTES:
                pause = _POLL_SECONDS_WITH_PLENTY
                continue
            pause, processes = _POLL_SECONDS, _process_tree(child.pid)
            self.peak_bytes = max(self.peak_bytes, taken := _private_bytes(processes))
            host_memory.reserve(self, USUAL_BYTES - taken)
            if free < _LEAST_FREE_BYTES:
                self._out_of_memory = True
                for process in reversed(processes):
                    with contextlib.suppress(psutil.Error):
                        process.kill()


def _process_tree(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def _private_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)
    return total


def _stop(child: subprocess.Popen[bytes]) -> None:
    # SIGTERM first: ninja then stops its jobs, which it keeps in process groups of their own.
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
