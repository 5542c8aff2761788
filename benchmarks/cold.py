"""Runs that start from nothing: each has a new process, a new server and empty caches.

Several processes start side by side, since that is slow and is not timed. They then run one at a time.
"""

import contextlib
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import mixwell as mx

_CACHES = ("MIXWELL_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")
_START_SECONDS = 300
_SETTLE_SECONDS = 3  # the other servers are still loading libraries when they first answer
_shared: dict[str, Any] = {}


def with_caches_in(folder: str) -> dict[str, str]:
    """Environment variables that send every compiler's cache there."""
    return dict.fromkeys(_CACHES, folder) | {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}


def _begin(folder: str, started: threading.Barrier, turn: threading.Lock) -> None:
    os.environ.update(with_caches_in(tempfile.mkdtemp(dir=folder)), JAX_PLATFORMS="cpu")
    warnings.simplefilter("ignore")
    _shared.update(started=started, turn=turn)


@contextlib.contextmanager
def cold_server(device: str) -> Iterator[mx.Connection]:
    """For a function that `cold_runs` calls. Its block begins when no other such process is at work."""
    with mx.connect(device=device) as mw:
        mw.info()
        _shared["started"].wait(_START_SECONDS)
        time.sleep(_SETTLE_SECONDS)
        with _shared["turn"]:
            yield mw
        _shared["started"].wait()  # ending is work too


def cold_runs(function: Callable[..., Any], cases: Sequence[tuple], side_by_side: int) -> Iterator[Any]:
    """The function's result for each tuple of arguments, in order."""
    context = multiprocessing.get_context("spawn")
    for first in range(0, len(cases), side_by_side):
        group = cases[first : first + side_by_side]
        started = context.Barrier(len(group))
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(len(group), context, _begin, (folder, started, context.Lock())) as pool,
        ):
            runs = [pool.submit(function, *case) for case in group]
            for run in runs:
                run.add_done_callback(lambda done, gate=started: done.exception() and gate.abort())
            yield from (run.result() for run in runs)
