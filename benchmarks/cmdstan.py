"""Stan programs that CmdStan compiles on one machine, and that then run on another which has no CmdStan."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

QUICKEST = ("STANCFLAGS=--O1", "STAN_NO_RANGE_CHECKS=true", "PRECOMPILED_HEADERS=false")


def build(cmdstan: Path, source: Path, folder: Path, flags: Sequence[str] = ()) -> float:
    """Leaves the program and its libraries in `folder`. Returns the seconds that compiling took."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        program, began = Path(shutil.copy(source, work)).with_suffix(""), time.perf_counter()
        subprocess.run(["make", "-s", "-C", cmdstan, *flags, program], check=True)
        seconds = time.perf_counter() - began
        subprocess.run(["strip", "-o", folder / program.name, program], check=True)
        libraries = subprocess.run(["ldd", program], check=True, capture_output=True, text=True).stdout
    for line in libraries.splitlines():
        library, _, place = line.strip().partition(" => ")
        if library.startswith(("libtbb", "libstdc++", "libgcc_s")):
            subprocess.run(["strip", "-o", folder / library, place.partition(" (")[0]], check=True)
    return seconds


def run(program: Path, arguments: str, work: Path, timeout: float | None = None) -> None:
    """In the folder `work`. Raises `TimeoutExpired` once it has ended a program that ran for that long."""
    program.chmod(0o700)  # it may have travelled without its permissions
    env = os.environ | {"LD_LIBRARY_PATH": str(program.parent.resolve())}
    command = [program.resolve(), *arguments.split()]
    ended = subprocess.run(command, cwd=work, env=env, timeout=timeout, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(f"CmdStan failed: {ended.stderr or ended.stdout}")
