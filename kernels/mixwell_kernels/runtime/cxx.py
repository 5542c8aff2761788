"""C++ source to a shared library, with ninja and the system's compiler."""

import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mixwell_kernels.errors import ToolchainError
from mixwell_kernels.runtime import cache
from mixwell_kernels.runtime.child import run_compiler
from mixwell_kernels.runtime.program import SOURCE_ROOT, Program

# No -ffast-math: the samplers rely on NaN and infinity. Reductions vectorise where a pragma allows.
FLAGS = (
    "-std=c++17", "-O3", "-march=native", "-fPIC", "-shared", "-fvisibility=hidden", "-fopenmp-simd",
    "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing", "-fno-exceptions", "-fno-plt",
)  # fmt: skip


def _ninja() -> str:
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = None
    found = shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja")
    if not found:
        raise ToolchainError("ninja, which builds the CPU kernels, was not found; run `pip install ninja`")
    return found


@functools.cache
def _identity(compiler: str) -> str:
    """The compiler's predefined macros: its version, and what -march=native means on this host."""
    command = [*shlex.split(compiler), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    try:
        macros = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolchainError(
            f"the CPU back end needs a C++17 compiler, and `{compiler}` did not run. Install one "
            "(`apt install g++`, `dnf install gcc-c++`), or name yours in CXX"
        ) from error
    return "\n".join([*sorted(macros.splitlines()), *platform.libc_ver()])


def compiler() -> str:
    """The compiler's command, once it has been seen to run."""
    command = os.environ.get("CXX") or "c++"
    _identity(command)
    return command


def compile_library(program: Program, flags: Sequence[str] = FLAGS) -> bytes:
    """The bytes of a shared library, through the cache."""
    command = compiler()

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="mixwell-build-") as name:
            folder = Path(name)
            line = f"{command} {shlex.join([*flags, f'-I{SOURCE_ROOT}'])}".replace("$", "$$")
            (folder / "program.cpp").write_text(program.text())
            (folder / "build.ninja").write_text(
                f"rule cxx\n  command = {line} $in -o $out -lm\nbuild program.so: cxx program.cpp\n"
            )
            run_compiler([_ninja(), "-C", name], program.source)
            return (folder / "program.so").read_bytes()

    return cache.fetch(program.key(_identity(command), *flags), build)
