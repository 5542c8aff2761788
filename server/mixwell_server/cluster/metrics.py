"""Metrics of the workers, from what each unit reports. docs/cluster.md lists them."""

import contextlib
from collections.abc import Sequence

from prometheus_client import Counter, Gauge

from mixwell_kernels.runtime import statistics
from mixwell_server.base.metrics import FORWARDED
from mixwell_server.cluster.worker import Outcome

WORKERS = Gauge("mixwell_ray_workers", "GPUs of the Ray cluster, or its CPUs if units run on those.")
OPEN_UNITS = Gauge("mixwell_ray_open_units", "Units that wait for a worker, or run.")
UNITS = Counter("mixwell_ray_units", "Units that came back.", ["kind", "node"])
BUSY = Counter("mixwell_ray_busy_seconds", "Time that workers spent on those units.", ["node"])
STARTS = Counter("mixwell_ray_worker_starts", "Worker processes that answered for the first time.", ["node"])
MEMORY = Gauge("mixwell_ray_memory_bytes", "The device of a node's last unit.", ["node", "state"])

_NODE_DIGITS = 12
_known: set[str] = set()


def note_unit(kind: str, outcome: Outcome) -> None:
    node = outcome.node[:_NODE_DIGITS]
    OPEN_UNITS.dec()
    UNITS.labels(kind, node).inc()
    BUSY.labels(node).inc(outcome.seconds)
    STARTS.labels(node).inc(outcome.first_of_process)
    for state, size in outcome.memory._asdict().items():
        MEMORY.labels(node, state).set(size)
    _known.add(node)
    for counter, count in zip(FORWARDED, outcome.counts, strict=True):
        counter.inc(count)
    for name, added in outcome.compiling.items():
        vars(statistics)[name] += added


def note_workers(nodes: Sequence[str]) -> None:
    """`nodes` has each worker's. One that has gone has no memory to report."""
    WORKERS.set(len(nodes))
    for node in _known - {node[:_NODE_DIGITS] for node in nodes}:
        _known.discard(node)
        for state in "free", "total":
            with contextlib.suppress(KeyError):
                MEMORY.remove(node, state)
