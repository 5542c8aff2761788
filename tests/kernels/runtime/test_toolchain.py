import os
import sys

import pytest
import torch

from mixwell_kernels import CompileError, InputError, LimitError, ToolchainError
from mixwell_kernels.runtime import Program, backend_for, cache, child, cxx, nvrtc, program, select_device

FILL = "struct FillArgs { real* x; double value; };\nMW_KERNEL(fill, FillArgs, 1) { a.x[0] = a.value; }"


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXWELL_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_the_cache_builds_once_and_rebuilds_a_damaged_entry(empty_cache):
    builds = iter([b"first", b"second"])
    assert [cache.fetch("key", lambda: next(builds)) for _ in range(2)] == [b"first", b"first"]
    (entry,) = empty_cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.fetch("key", lambda: next(builds)) == b"second"


def test_the_cache_evicts_what_was_used_longest_ago(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for age, key in enumerate("ab"):
        cache.fetch(key, lambda: bytes(1000))
        os.utime(empty_cache / f"{key}.kernel", (age, age))
    cache.fetch("a", pytest.fail)
    cache.fetch("c", lambda: bytes(1000))
    assert sorted(path.stem for path in empty_cache.iterdir()) == ["a", "c"]


def test_a_cache_that_cannot_be_written_only_warns(empty_cache, monkeypatch, caplog):
    (empty_cache / "file").touch()
    monkeypatch.setenv("MIXWELL_CACHE_DIR", str(empty_cache / "file" / "cache"))
    assert cache.fetch("key", lambda: b"built") == b"built" and "MIXWELL_CACHE_DIR" in caplog.text


def test_the_key_covers_constants_flags_and_nested_headers(monkeypatch):
    base = Program.of("runtime/philox.cuh", N=1)
    keys = {base.key("-O2"), base.key("-O3"), Program.of("runtime/philox.cuh", N=2).key("-O2")}
    read = program.read_source
    monkeypatch.setattr(program, "read_source", lambda path: read(path) + " " * (path == "runtime/math.cuh"))
    assert len(keys | {base.key("-O2")}) == 4


def test_arguments_are_checked_against_the_source(real_device):
    kernel = backend_for(real_device).kernel(Program.of("runtime/math.cuh", FILL, real=torch.float32), "fill")
    x = torch.zeros(4, device=real_device)
    kernel(1, x=x, value=3)
    assert x.tolist() == [3, 0, 0, 0]
    for arguments in {"x": x.double(), "value": 1}, {"x": x[::2], "value": 1}, {"x": x}:
        with pytest.raises(TypeError, match="fill"):
            kernel(1, **arguments)


@pytest.mark.parametrize(
    "build", [cxx.compile_library, lambda program: nvrtc.compile_cubin(program, "sm_90")]
)
def test_a_compile_error_carries_the_log(build):
    with pytest.raises(CompileError, match="no_such_name"):
        build(Program("runtime/math.cuh", prelude="int f() { return no_such_name; }"))


def test_compiling_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(child, "COMPILE_SECONDS", 0.2)
    with pytest.raises(LimitError, match=r"limit of 0\.2 s"):
        child.run_compiler([sys.executable, "-c", "import time; time.sleep(60)"], "slow.cu")


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ToolchainError, match=r"apt install g\+\+"):
        cxx.compiler()


@pytest.mark.parametrize(("cuda", "remedy"), [(None, "CUDA build of torch"), ("13.0", "NVIDIA driver")])
def test_a_missing_gpu_says_what_to_install(monkeypatch, cuda, remedy):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ToolchainError, match=remedy):
        select_device("cuda:0")
    with pytest.raises(InputError, match="auto, cpu"):
        select_device("gpu")


def test_a_kernel_that_does_not_load_names_the_compiler_or_the_folder(monkeypatch):
    backend = backend_for(torch.device("cpu"))
    source = 'extern "C" double absent();\n' + FILL.replace("a.value", "absent()")
    unlinked = Program.of("runtime/math.cuh", source, real=torch.float32)
    with pytest.raises(ToolchainError, match=r"absent.*another compiler in CXX"):
        backend.kernel(unlinked, "fill")

    def refuse(path):
        raise OSError(f"{path}: failed to map segment from shared object")  # on a noexec mount

    monkeypatch.setattr("ctypes.CDLL", refuse)
    with pytest.raises(ToolchainError, match="set TMPDIR"):
        backend.kernel(unlinked, "fill")
