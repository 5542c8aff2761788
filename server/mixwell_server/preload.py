"""Loads torch's CUDA libraries while the server is idle, so that the first call does not wait for them."""

import threading

import torch

from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter, pooled_metric
from mixwell_kernels.mcmc.diagnostics import summarize
from mixwell_kernels.mcmc.metric import Metric


def start_preloading(device: torch.device) -> None:
    if device.type == "cuda":
        threading.Thread(target=_preload, args=(device,), name="mixwell-preload", daemon=True).start()


def _preload(device: torch.device) -> None:
    draws = torch.randn(64, 500, 4, device=device)
    scatter = Scatter.of(draws.double(), -draws.double())
    pooled_metric(scatter, Metric.diagonal(scatter.own_scales()), direction_cost=0.0)
    summarize(draws)
