"""Host memory is counted: cgroups, reservations, folded data and compilers. Preparing has a deadline."""

import contextlib
import functools
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import psutil
import pytest
import torch

import mixwell as mx
from mixwell_kernels import LimitError
from mixwell_kernels.compiler.codegen import schedule
from mixwell_kernels.compiler.graph import deadline
from mixwell_kernels.runtime import Backend, backend_for, cache, child, compile_slots, host_memory
from mixwell_kernels.runtime.requester import current_requester, working_for
from mixwell_server.base import memory
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.jobs.job import Job, State
from mixwell_server.resources.resource import Data
from mixwell_server.resources.retention import Retention
from tests.densities import density_of
from tests.server.cgroups import private_bytes, write_cgroup
from tests.server.random_requests import pairwise_model
from tests.serving import eventually

MIB, GIB = 1 << 20, 1 << 30
V2 = {
    "memory.max": 4 * GIB,
    "memory.current": 3 * GIB,
    "memory.stat": f"anon 1\ninactive_file {GIB // 4}\nactive_file {GIB // 2}\nfile_mapped {GIB // 4}",
}
V1 = {
    "memory.limit_in_bytes": 4 * GIB,
    "memory.usage_in_bytes": 3 * GIB,
    "memory.stat": f"total_inactive_file {GIB // 2}",
}


@pytest.fixture(autouse=True)
def no_reservations(monkeypatch):
    monkeypatch.setattr(host_memory, "_reserved", {})
    monkeypatch.setattr(host_memory, "_claims", {})


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Sets how much is free."""

    def set_free(size):
        for name, path in write_cgroup(tmp_path, GIB + size, GIB).items():
            monkeypatch.setattr(host_memory, name, path)

    return set_free


@pytest.mark.parametrize(
    ("own", "folder", "files"),
    [
        ("0::/", "", V2),
        ("0::/system.slice/mixwell.service", "system.slice/mixwell.service", V2),
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7", V2),
        ("4:memory:/docker/unseen\n0::/", "memory", V1),
        ("5:cpu:/other\n4:blkio,memory:/slurm/job_7/step_0", "memory/slurm/job_7", V1),
    ],
    ids=["container", "systemd", "slurm", "container-v1", "slurm-v1"],
)
def test_a_cgroup_s_limit_and_reservations_count(tmp_path, monkeypatch, own, folder, files):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (tmp_path / folder / name).write_text(f"{content}\n")
    (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(host_memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_memory, "OWN_CGROUPS", tmp_path / "own")
    memory.require_memory(memory.HOST, GIB, "this")
    host_memory.reserve(tmp_path, GIB)
    with pytest.raises(mx.LimitError, match=r"1\.00 GiB of cpu memory, and 0\.50 GiB is free"):
        memory.require_memory(memory.HOST, GIB, "this")


def test_folding_is_refused_before_it_takes_the_memory(limit):
    limit(GIB)
    density_of(pairwise_model(1000)).code(1, False).pack()
    with pytest.raises(LimitError, match=r"shape \(10000, 10000\).* 1\.49 GiB .* 1\.00 GiB is free"):
        density_of(pairwise_model(10_000)).code(1, False).pack()


def test_small_resources_cannot_fill_the_host_and_downloads_go_on(limit):
    call, megabyte = Transaction(Core(backend_for(memory.HOST), Retention()), "ada"), torch.empty(MIB // 4)
    limit(50 * MIB)
    with pytest.raises(mx.LimitError, match=r"the new data would leave only 0\.05 GiB"):
        for _ in range(5):
            call.add(Data(megabyte))
    call.add(Data(megabyte), is_download=True)


@dataclass(eq=False)
class Requester:
    owner: str = "ada"
    waits: int = 0

    def raise_if_stopped(self):
        self.waits += 1


def require_for(requester, size):
    with working_for(requester):
        memory.require_memory(memory.HOST, size, "this")


def test_work_waits_for_memory_that_another_call_has_claimed(limit):
    limit(GIB)
    first, second = Transaction(Core(backend_for(memory.HOST), Retention()), "ada"), Requester()
    for _ in range(2):  # its own claim does not count against it
        require_for(first, 600 * MIB)
    require_for(second, 100 * MIB)
    with pytest.raises(mx.LimitError):
        require_for(second, 2 * GIB)
    assert not second.waits
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(require_for, second, 600 * MIB)
        eventually(lambda: second.waits, 5)
        first.end()
        waiting.result(5)


def test_a_claim_lapses_and_a_wait_has_an_end(limit, monkeypatch):
    limit(GIB)
    monkeypatch.setattr(host_memory, "_LONGEST_WAIT_SECONDS", -1)
    require_for(Requester(), 768 * MIB)
    with pytest.raises(mx.LimitError, match=r"0\.50 GiB of cpu memory, and 0\.25 GiB is free"):
        require_for(Requester(), 512 * MIB)
    monkeypatch.setattr(host_memory, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 10))
    require_for(Requester(), 512 * MIB)


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_a_job_reserves_its_results_until_it_ends(limit, how):
    limit(GIB)
    core, job = Core(backend_for(memory.HOST), Retention()), Job(SimpleNamespace(), [], [])
    core.runner.stop()
    job.work.first_turn_entries, job.expected_bytes, call = bool, 600 * MIB, Transaction(core, "ada")
    core.runner.submit(job, handle := call.find(Job, call.add(job).id))
    assert host_memory.space().free == 424 * MIB
    job.end(State.CANCELLED, lambda: None) if how == "cancel" else core.registry.commit(deleted=[handle])
    assert host_memory.space().free == GIB


@pytest.mark.parametrize(("free", "expected"), [(4 * GIB, 6), (700 * MIB, 2), (100 * MIB, 1)])
def test_compilers_run_side_by_side_only_as_memory_allows(limit, monkeypatch, free, expected):
    monkeypatch.setattr(compile_slots, "MAX_COMPILERS", 6)
    limit(free)
    slots, ended = compile_slots.CompileSlots(), threading.Event()

    def compile_one(_):
        with slots.slot(object()):
            ended.wait()

    with ThreadPoolExecutor(12) as threads:
        results = threads.map(compile_one, range(12))
        try:
            eventually(lambda: (len(slots.running), slots.waiting) == (expected, 12 - expected), 10)
            assert host_memory.reserved() == expected * compile_slots.USUAL_BYTES
        finally:
            ended.set()
    assert len(list(results)) == 12 and not host_memory.reserved()


@pytest.mark.parametrize(("free", "ahead"), [(4 * GIB, 2), (100 * MIB, 1)])
def test_an_owner_s_compile_does_not_wait_for_another_s_queue(limit, monkeypatch, free, ahead):
    monkeypatch.setattr(compile_slots, "MAX_COMPILERS", 2)
    limit(free)
    slots, ends, started = compile_slots.CompileSlots(), threading.Semaphore(0), []

    def compile_one(owner):
        with working_for(Requester(owner)), slots.slot(object()):
            started.append(owner)
            ends.acquire()

    with ThreadPoolExecutor(9) as threads:
        try:
            threads.map(compile_one, ["ada"] * 8)
            eventually(lambda: slots.waiting == 8 - ahead and len(started) == ahead, 5)
            threads.submit(compile_one, "bo")
            eventually(lambda: slots.waiting + len(started) == 9, 5)
            if ahead == 1:  # there is memory for one, so the owners take turns
                ends.release(2)
            eventually(lambda: "bo" in started, 5)
        finally:
            ends.release(9)
    assert started.index("bo") == 2


def test_a_compile_in_the_background_is_its_requester_s():
    backend = SimpleNamespace(kernel=lambda *_: current_requester.get().owner)
    with working_for(Requester("bo")):
        assert Backend.kernel_in_background(backend, None, "entry").result() == "bo"


def test_a_program_does_not_wait_for_the_compiles_of_others(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_evict", lambda folder: None)
    building, ended = threading.Barrier(65), threading.Event()

    def build():
        building.wait(10)
        return bytes(ended.wait(10))

    with ThreadPoolExecutor(64) as threads, contextlib.ExitStack() as stack:
        stack.callback(ended.set)
        threads.map(cache.fetch, map(str, range(64)), [build] * 64)
        building.wait(10)


def test_a_compiler_that_takes_all_the_memory_is_stopped(monkeypatch):
    earlier = set(psutil.Process().children(recursive=True))

    def compilers():
        return set(psutil.Process().children(recursive=True)) - earlier

    def space():
        return host_memory.Space(100 * MIB - sum(map(private_bytes, compilers())), GIB)

    monkeypatch.setattr(host_memory, "shared_space", space)
    assert child.run_compiler([sys.executable, "-c", "print(1)"], "small.cu") == b"1\n"
    greedy = "import time; taken = b'x' * (80 << 20); time.sleep(60)"
    with pytest.raises(LimitError, match=r"compiling was stopped at 0\.\d\d GiB"):
        child.run_compiler([sys.executable, "-c", greedy], "large.cu")
    assert not compilers() and not host_memory.reserved()


def chain_of_sums(length):
    """Its statements grow as the square of its loops."""
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(100))
    graph.term("term", functools.reduce(lambda v, _: (v - v.sum()).tanh() * x, range(length), x).sum())
    return graph


def test_preparing_a_graph_has_a_deadline(monkeypatch):
    monkeypatch.setattr(deadline, "time", SimpleNamespace(thread_time=itertools.count().__next__))
    with pytest.raises(LimitError, match="preparing the graph took longer than the limit of 60 s"):
        density_of(chain_of_sums(40)).code(1, False)
    assert density_of(chain_of_sums(5)).code(1, False).text


def test_a_graph_with_too_many_statements_is_refused_before_all_its_loops_are_ordered(monkeypatch):
    monkeypatch.setattr("mixwell_kernels.compiler.limits.MAX_STATEMENTS", 500)
    loops = itertools.count()
    monkeypatch.setattr(schedule, "check_deadline", loops.__next__)
    with pytest.raises(LimitError, match="past the limit of 500 statements"):
        density_of(chain_of_sums(100)).instructions(1)
    assert next(loops) < 30


def test_preparing_a_graph_stops_when_memory_runs_out(limit, monkeypatch):
    monkeypatch.setattr(deadline, "_MEMORY_PERIOD_SECONDS", -1)
    limit(50 * MIB)
    with pytest.raises(LimitError, match=r"preparing the graph has left only 0\.05 GiB"):
        density_of(chain_of_sums(5)).code(1, False)
