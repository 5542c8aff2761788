"""Prometheus metrics. Their names and labels are public; docs/server.md lists them."""

from collections.abc import Callable, Iterator

import torch
from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mixwell_kernels.runtime import statistics
from mixwell_server.base.memory import Space, memory_of

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

RPC_CALLS = Counter("mixwell_rpc_calls", "Calls started.", ["method"])
RPC_ERRORS = Counter("mixwell_rpc_errors", "Calls that did not end with OK.", ["method", "code"])
RPC_SECONDS = Histogram("mixwell_rpc_duration_seconds", "Time to end a call.", ["method"], buckets=_SECONDS)
RPC_RECEIVED = Counter("mixwell_rpc_received_bytes", "Bytes of request messages.", ["method"])
RPC_SENT = Counter("mixwell_rpc_sent_bytes", "Bytes of response messages.", ["method"])
RESOURCES = Gauge("mixwell_resources", "Live resources.", ["kind"])
CREDENTIALS_STALE = Gauge("mixwell_credentials_stale", "1 while a changed token or TLS file cannot be used.")
OPEN_CALLS = Gauge("mixwell_open_calls", "Calls that have started and not ended.")
UNFINISHED_JOBS = Gauge("mixwell_unfinished_jobs", "Jobs that are queued or running.")
QUOTA_REFUSALS = Counter("mixwell_quota_refusals", "Requests refused at a quota.", ["quota"])
OFFLOADS = Counter("mixwell_offloads", "Idle resources moved off the device.")
EXPIRED = Counter("mixwell_expired", "Resources deleted because a lease or the ttl ran out.")
STATE_COMMIT_SECONDS = Histogram("mixwell_state_commit_seconds", "Time to save a change.", buckets=_SECONDS)
STATE_ERRORS = Counter("mixwell_state_errors", "Failed writes, and reads of damaged files.", ["cause"])
STATE_DISK = Gauge("mixwell_state_disk_bytes", "The state folder's disk; 0 without one.", ["state"])

DRAWS = Counter("mixwell_draws", "MCMC transitions, over all chains, warm-up included.")
GRADIENTS = Counter("mixwell_gradient_evaluations", "Leapfrog steps, over all chains.")
DIVERGENCES = Counter("mixwell_divergences", "Divergent transitions outside warm-up.")
BATCH_FITS = Counter("mixwell_batch_fits", "Targets that batch jobs have sampled.")
BATCH_LAUNCHES = Counter("mixwell_batch_launches", "Launches of sampling jobs. It rises during a long fit.")
EM_ROWS = Counter("mixwell_em_rows", "Rows read by EM, once for each iteration of each start.")
IMPORTANCE_SAMPLES = Counter("mixwell_importance_samples", "Samples weighed by importance sampling.")
VI_STEPS = Counter("mixwell_vi_steps", "Steps of variational fits.")
VI_FITS = Counter("mixwell_vi_fits", "Variational fits that stopped by themselves.", ["status"])
ELBO_ROWS = Counter("mixwell_elbo_rows", "Rows whose ELBO was evaluated.")
VAE_TRAINING_ROWS = Counter("mixwell_vae_training_rows", "Rows that VAEs were trained on, in each epoch.")
# What a Ray worker counts on these is added to the server's.
FORWARDED = (EM_ROWS, BATCH_FITS, BATCH_LAUNCHES, DRAWS, GRADIENTS, DIVERGENCES)


class RuntimeCollector(Collector):
    """Figures that the kernel runtime keeps itself, read at each scrape."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("mixwell_compiles", "Programs compiled.", statistics.compiles)
        seconds = statistics.compile_seconds
        yield CounterMetricFamily("mixwell_compile_seconds", "Time spent compiling.", seconds)
        yield CounterMetricFamily("mixwell_kernel_cache_hits", "Programs found on disk.", statistics.hits)
        free, total = memory_of(self._device)
        memory = GaugeMetricFamily("mixwell_device_memory_bytes", "Device memory.", labels=["state"])
        memory.add_metric(["free"], free)
        memory.add_metric(["total"], total)
        if self._device.type == "cuda":
            memory.add_metric(["allocated"], torch.cuda.memory_allocated(self._device))
        yield memory


def watch_load(calls: Callable[[], int], jobs: Callable[[], int], disk: Callable[[], Space] | None) -> None:
    OPEN_CALLS.set_function(calls)
    UNFINISHED_JOBS.set_function(jobs)
    for cause in "write", "damaged":
        STATE_ERRORS.labels(cause)
    for quota in "device", "memory", "disk", "jobs":
        QUOTA_REFUSALS.labels(quota)
    STATE_DISK.labels("free").set_function(lambda: disk().free if disk else 0)
    STATE_DISK.labels("total").set_function(lambda: disk().total if disk else 0)
