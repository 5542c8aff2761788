"""A small step call's latency beside long work, and an owner's share beside one who floods the server."""

import contextlib
import secrets
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

import mixwell as mx
from benchmarks.timing import run_rows
from mixwell.v1 import chains_pb2
from tests.serving import eventually, running_server

BAR_SECONDS, SECONDS = 0.05, 5.0
JOB_BAR_SECONDS, SHARE_BAR = 5.0, 0.4
SETTLE_SECONDS = 1.0  # new calls take no time slices in their first moments

Load = Callable[[mx.Connection, contextlib.ExitStack], None]


def blobs(rows: int, dim: int, components: int) -> np.ndarray:
    random = np.random.default_rng(0)
    centres = 2 * random.standard_normal((components, dim), np.float32)
    return centres[random.integers(components, size=rows)] + random.standard_normal((rows, dim), np.float32)


def batch_job(rows: int, dim: int, components: int, entries: int) -> Load:
    def start(mw: mx.Connection, stack: contextlib.ExitStack) -> None:
        data = mw.upload(blobs(rows, dim, components))
        mw.fit_gmm(data, components, n_init=1, max_iter=1)  # compiles
        job = mw.submit_gmm_batch([data] * entries, components, tol=0, seed=0)
        stack.callback(job.delete)
        stack.callback(lambda: _require(not job.status().ended))

    return start


def long_chains(calls: int, count: int) -> Load:
    def start(mw: mx.Connection, stack: contextlib.ExitStack) -> None:
        for seed in range(calls):
            chains = mw.create_chains(mx.Gaussian(np.zeros(64)), count, mx.HMC(), np.zeros(64), seed=seed)
            request = chains_pb2.StepChainsRequest(id=chains.id, iterations=10**9)
            call = mw._transport._method(request).future(request, metadata=mw._transport._metadata)
            stack.callback(chains.delete)
            stack.callback(lambda call=call: _require(call.cancel()))

    return start


def training(rows: int) -> Load:
    def start(mw: mx.Connection, stack: contextlib.ExitStack) -> None:
        vae, data = mw.create_vae(784, 256, 32), mw.upload(np.random.default_rng(0).random((rows, 784), "f4"))
        vae.fit(data, 1)  # compiles
        fitting = stack.enter_context(ThreadPoolExecutor(1)).submit(vae.fit, data, 10**6, progress=False)
        stack.callback(vae.delete)
        stack.callback(lambda: _require(not fitting.done()))

    return start


def _require(still_running: bool) -> None:
    if not still_running:
        raise RuntimeError("the long work ended before the measurement did")


def latencies(chains: mx.Chains) -> np.ndarray:
    times, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        chains.step()
        times.append(time.perf_counter() - start)
    return np.array(times)


def verdict(bar: str, met: bool) -> str:
    return f"  bar {bar}: {'met' if met else 'MISSED'}"


def seconds_of(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def share_rows(device: torch.device) -> Iterator[str]:
    """A share is a long call's time alone, over its time beside the flood. On the CPU that is the server's
    processor time, which other programs on the machine do not stretch."""
    scale = 64 if device.type == "cuda" else 1
    jobs, calls = [batch_job(500_000, 16, 16, 1000)] * 3, [long_chains(20, 2048 * scale)]
    floods = {"3 large jobs": jobs, "20 long calls": calls, "jobs and calls": jobs + calls}
    tokens, small = {owner: secrets.token_hex(16) for owner in ("ada", "bo")}, blobs(200, 3, 2)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tokens")).write_text("".join(f"{x}:{token}\n" for x, token in tokens.items()))
        with (
            running_server("--device", str(device), "--log-level", "error", "--token-file", path) as server,
            mx.connect(server.address, token=tokens["ada"]) as mw,
            mx.connect(server.address, token=tokens["bo"]) as other,
        ):
            chains = mw.create_chains(mx.Gaussian(np.zeros(64)), 2048 * scale, mx.HMC(), np.zeros(64))

            def clock() -> float:
                on_cpu = device.type == "cpu"
                return (
                    sum(psutil.Process(server.process.pid).cpu_times()[:2]) if on_cpu else time.perf_counter()
                )

            def small_job() -> None:
                mw.submit_gmm_batch([small], 2, seed=0).result()

            def long_call() -> None:
                """Its positions are not downloaded."""
                mw._transport.call(chains_pb2.StepChainsRequest(id=chains.id, iterations=iterations))

            small_job()  # compiles
            iterations = 8
            while (alone := seconds_of(long_call, clock)) < SECONDS / 2:
                iterations *= 2
            for name, loads in floods.items():
                with contextlib.ExitStack() as stack:
                    for load in loads:
                        load(other, stack)
                    time.sleep(SETTLE_SECONDS)
                    job_seconds, beside = seconds_of(small_job), seconds_of(long_call, clock)
                eventually(lambda: not server.metric("mixwell_open_calls"))
                label = f"another owner's {name}"
                yield (
                    f"{'a small job beside ' + label:50s} {job_seconds:6.2f} s"
                    + verdict(f"{JOB_BAR_SECONDS:g} s", job_seconds < JOB_BAR_SECONDS)
                )
                yield (
                    f"{'a long call beside ' + label:50s} {beside:6.2f} s | alone {alone:.2f} s | "
                    f"share {alone / beside:.0%}" + verdict(f"{SHARE_BAR:.0%}", alone / beside >= SHARE_BAR)
                )


def rows(device: torch.device) -> Iterator[str]:
    yield from latency_rows(device)
    yield from share_rows(device)


def latency_rows(device: torch.device) -> Iterator[str]:
    scale = 64 if device.type == "cuda" else 1
    loads: dict[str, Load] = {
        "alone": lambda mw, stack: None,
        "beside a job of many small fits": batch_job(2048, 8, 5, 20_000),
        "beside a job of large fits": batch_job(16_384 * scale, 16, 32, 1000),
        "beside a long step call": long_chains(1, 2048 * scale),
        "beside 16 long step calls": long_chains(16, 2048 * scale),
        "beside a VAE's training": training(4096),
    }
    with tempfile.TemporaryDirectory() as folder:
        for label, flags, names in ("", [], loads), (", --state-dir", ["--state-dir", folder], [*loads][:2]):
            with (
                running_server("--device", str(device), "--log-level", "error", *flags) as server,
                mx.connect(server.address) as mw,
                mx.connect(server.address) as other,
            ):
                chains = mw.create_chains(mx.Gaussian(np.zeros(64)), 64, mx.HMC(), np.zeros(64))
                chains.step()
                for name in names:
                    with contextlib.ExitStack() as stack:
                        loads[name](other, stack)
                        time.sleep(SETTLE_SECONDS)
                        times = latencies(chains)
                    eventually(lambda: not server.metric("mixwell_open_calls"))
                    median, p99, worst = np.quantile(times, [0.5, 0.99, 1]) * 1e3
                    bar = verdict(f"{BAR_SECONDS * 1e3:g} ms", p99 < BAR_SECONDS * 1e3)
                    yield (
                        f"{name + label:46s} {len(times):6,} calls | median {median:6.2f} ms | "
                        f"p99 {p99:6.2f} ms | worst {worst:6.1f} ms"
                    ) + bar * (device.type == "cuda")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_rows(__doc__, rows)
