"""Running tools, and planting faults for them to find."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from mixwell_server.base.settings import Settings

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/mixwell"
_VARIABLES = {f"MIXWELL_{field.name.upper()}" for field in fields(Settings)} | {"MIXWELL_CACHE_DIR"}


class Failure(Exception):
    pass


class Fault(NamedTuple):
    """In `file`, `right` becomes `wrong`. The failure must contain `symptom`."""

    name: str
    file: str
    right: str
    wrong: str
    symptom: str


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failure(otherwise)


def require_known_variables(names: Iterable[str]) -> None:
    unknown = {name for name in names if name.startswith("MIXWELL_")} - _VARIABLES
    require(not unknown, f"the server reads no variable called {', '.join(sorted(unknown))}")


def passed(what: str) -> None:
    print(f"  ok: {what}", flush=True)


def run(*command: object, stdin: str = "", env: Mapping[str, str] = {}) -> str:
    """Returns the standard output."""
    words = list(map(str, command))
    done = subprocess.run(words, input=stdin, env={**os.environ, **env}, capture_output=True, text=True)
    require(done.returncode == 0, f"`{' '.join(words)}` failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def refused(symptom: str, attempt: Callable[[], object]) -> None:
    try:
        attempt()
    except Failure as failure:
        require(symptom in str(failure), f"expected a failure with {symptom!r}, but got: {failure}")
    else:
        raise Failure(f"expected a failure with {symptom!r}, and there was none")


def plant(faults: Iterable[Fault], folder: Path, work: Path, check: Callable[[Path], object]) -> None:
    for fault in faults:
        copy = Path(tempfile.mkdtemp(dir=work)) / folder.name
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("secrets"))
        text = (copy / fault.file).read_text()
        require(fault.right in text, f"cannot plant {fault.name}: {fault.file} has no {fault.right!r}")
        (copy / fault.file).write_text(text.replace(fault.right, fault.wrong, 1))
        refused(fault.symptom, lambda copy=copy: check(copy))
        passed(f"caught {fault.name}")


@contextlib.contextmanager
def background(log: Path, *command: object, env: Mapping[str, str] = {}) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()


def succeeds(attempt: Callable[[], object]) -> bool:
    with contextlib.suppress(Failure, AssertionError, OSError):
        attempt()
        return True
    return False


def free_address() -> str:
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"
