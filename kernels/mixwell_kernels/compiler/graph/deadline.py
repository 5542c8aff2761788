"""Bounds the time and the memory of each stage that prepares a graph.

The time is the thread's own processor time, so that a busy server refuses no more than an idle one.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from mixwell_kernels.compiler import limits
from mixwell_kernels.errors import LimitError
from mixwell_kernels.runtime import host_memory

CHECK_PERIOD = 256  # nodes, expressions or lines that a stage makes between two checks
_MEMORY_PERIOD_SECONDS = 0.2
_REMEDY = "replace Python loops with tensor operations, or with mixwell.scan"

P = ParamSpec("P")
T = TypeVar("T")


class _Stage(threading.local):
    began: float | None = None
    memory_checked = 0.0


_stage = _Stage()


def with_deadline(stage: Callable[P, T]) -> Callable[P, T]:
    """A stage inside another has that one's deadline."""

    @functools.wraps(stage)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _stage.began is not None:
            check_deadline()
            return stage(*args, **kwargs)
        _stage.began = _stage.memory_checked = time.thread_time()
        try:
            return stage(*args, **kwargs)
        finally:
            _stage.began = None

    return run


def check_deadline() -> None:
    """Does nothing outside a stage."""
    if _stage.began is None:
        return
    if (now := time.thread_time()) - _stage.began > limits.PREPARE_SECONDS:
        raise LimitError(
            f"preparing the graph took longer than the limit of {limits.PREPARE_SECONDS:g} s; {_REMEDY}"
        )
    if now - _stage.memory_checked > _MEMORY_PERIOD_SECONDS:
        _stage.memory_checked = now
        if (free := host_memory.free_if_short(0)) is not None:
            raise LimitError(
                f"preparing the graph has left only {free / 2**30:,.2f} GiB of host memory free; delete "
                f"resources that you no longer need, or {_REMEDY}"
            )
