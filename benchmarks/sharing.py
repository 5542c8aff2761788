"""The latency of a small step call, alone and beside long work from other clients."""

import contextlib
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import mixwell as mx
from benchmarks.timing import run_rows
from mixwell.v1 import chains_pb2
from tests.serving import eventually, running_server

BAR_SECONDS, SECONDS = 0.1, 2.5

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
            call = mw._transport._method(request).future(request)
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


def rows(device: torch.device) -> Iterator[str]:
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
                        times = latencies(chains)
                    eventually(lambda: not server.metric("mixwell_open_calls"))
                    median, p99, worst = np.quantile(times, [0.5, 0.99, 1]) * 1e3
                    verdict = "met" if p99 < BAR_SECONDS * 1e3 else "MISSED"
                    yield (
                        f"{name + label:46s} {len(times):6,} calls | median {median:6.2f} ms | "
                        f"p99 {p99:6.2f} ms | worst {worst:6.1f} ms"
                    ) + f"  bar 100 ms: {verdict}" * (device.type == "cuda")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_rows(__doc__, rows)
