"""Runs a compiler in a process of its own, so that it can be stopped at a time limit."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence

from mixwell_kernels.errors import CompileError, LimitError

COMPILE_SECONDS = 120.0


def run_compiler(command: Sequence[str], source: str, stdin: bytes = b"") -> bytes:
    """Return what the command writes to standard output."""
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True) as child:
        try:
            output, errors = child.communicate(stdin, timeout=COMPILE_SECONDS)
        except subprocess.TimeoutExpired:
            raise LimitError(
                f"compiling took longer than the limit of {COMPILE_SECONDS:g} s; make the model smaller, "
                "for example by replacing Python loops with tensor operations, or with mixwell.scan"
            ) from None
        finally:
            if child.poll() is None:
                _stop(child)
    if child.returncode:
        raise CompileError(f"{source} did not compile:\n{(output + errors).decode(errors='replace')[:6000]}")
    return output


def _stop(child: subprocess.Popen[bytes]) -> None:
    # SIGTERM first: ninja then stops its jobs, which it keeps in process groups of their own.
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
