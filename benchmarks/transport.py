"""Calls through the client against a bare gRPC server, both on loopback TCP, taken in turns."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

import grpc
import numpy as np
import torch

import mixwell as mx
from benchmarks.timing import Row, run_rows
from tests.serving import running_server

CHAINS, DIM, UPLOAD_BYTES, CHUNK_BYTES = 2048, 64, 256 << 20, 1 << 20


@contextlib.contextmanager
def bare_channel() -> Iterator[grpc.Channel]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.bare_server"], stdout=subprocess.PIPE) as server:
        try:
            address = f"127.0.0.1:{int(server.stdout.readline())}"
            with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
                yield channel
        finally:
            server.terminate()


def in_turns(calls: list[Callable[[], object]], rounds: int, each: int) -> list[float]:
    """Each call's median time. The first round only warms up."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, taken in zip(calls, times, strict=True):
            for _ in range(each):
                start = time.perf_counter()
                result = call()
                taken.append(time.perf_counter() - start)
                if isinstance(result, mx.Data):
                    result.delete()
    return [statistics.median(taken[each:]) for taken in times]


def rows(device: torch.device) -> Iterator[Row]:
    random = np.random.default_rng(0)
    with (
        running_server("--device", str(device), stderr=subprocess.DEVNULL) as server,
        mx.connect(server.address) as mw,
        bare_channel() as bare,
    ):
        start = random.standard_normal((CHAINS, DIM), np.float32)
        chains = mw.create_chains(
            mx.Gaussian(np.zeros(DIM)), CHAINS, mx.HMC(0.1, 10), start, precision="float32"
        )
        step = chains.step()
        size, fetch = b"%d" % (step.positions.nbytes + step.accepted.nbytes), bare.unary_unary("/Bare/Fetch")
        ours, theirs = in_turns([chains.step, lambda: fetch(size)], rounds=8, each=100)
        bar = 1 / 1.5 if device.type == "cuda" else None
        yield Row(f"step of {CHAINS:,} x {DIM} chains", ours, "bare call, same bytes", theirs, bar)

        array, swallow = (
            random.standard_normal(UPLOAD_BYTES // 4, np.float32),
            bare.stream_unary("/Bare/Swallow"),
        )
        content = array.view(np.uint8)

        def stream() -> None:
            chunks = (content[at : at + CHUNK_BYTES].tobytes() for at in range(0, UPLOAD_BYTES, CHUNK_BYTES))
            assert int(swallow(chunks)) == UPLOAD_BYTES

        ours, theirs = in_turns([lambda: mw.upload(array), stream], rounds=7, each=1)
        yield Row("upload of 256 MiB", ours, "bare byte stream", theirs, 0.8)


if __name__ == "__main__":
    run_rows(__doc__, rows)
