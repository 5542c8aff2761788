"""Loads torch's CUDA code while the server is idle, so that the first calls do not wait for it."""

import contextlib
import os
import threading

import torch

from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter, pooled_metric
from mixwell_kernels.mcmc.diagnostics import summarize
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.runtime import cache

# The libraries have other kernels for each range of sizes.
_DRAWS_AND_DIMS = ((1000, 4), (500, 64))


def start_preloading(device: torch.device) -> None:
    # torch compiles a few kernels of its own, and prints a warning if it cannot make its default folder.
    with contextlib.suppress(OSError):
        cache.directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := cache.directory() / "torch").mkdir(exist_ok=True)
        os.environ.setdefault("PYTORCH_KERNEL_CACHE_PATH", str(folder))
    # torch loads its linear algebra at the first use, and fails if two threads are both the first.
    torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))
    threading.Thread(target=_preload, args=(device,), name="mixwell-preload", daemon=True).start()


def _preload(device: torch.device) -> None:
    for count, dim in _DRAWS_AND_DIMS:
        draws = torch.randn(64, count, dim, device=device)
        scatter = Scatter.of(draws.double(), -draws.double())
        pooled_metric(scatter, Metric.diagonal(scatter.own_scales()), direction_cost=0.0)
        summarize(draws.index_select(2, torch.arange(4, device=device)))
