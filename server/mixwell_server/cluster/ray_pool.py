"""Units as Ray tasks. Ray places them, carries their inputs, and runs again those that it loses."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from prometheus_client import Counter, Gauge
from ray import exceptions
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixwell.errors import MixwellError, PreconditionError
from mixwell.version import __version__
from mixwell_kernels import KernelError
from mixwell_kernels.runtime import statistics
from mixwell_server.base.metrics import FORWARDED
from mixwell_server.cluster import this_machine
from mixwell_server.cluster.context import Payload
from mixwell_server.cluster.pool import RETRIES, Answers, Arguments, Pool, Running, Shared, Unit
from mixwell_server.cluster.worker import Outcome, perform

_POLL_SECONDS = 0.05
_COUNT_SECONDS = 1.0
_NODE_DIGITS = 12  # of a node's id, in a label
# Ray would hide all but a task's own GPU, which binds a reused process to the first one that it had.
_ALL_GPUS_VISIBLE = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
_log = logging.getLogger("mixwell_server.cluster.ray_pool")

# From what each unit reports. docs/cluster.md lists them.
WORKERS = Gauge("mixwell_ray_workers", "GPUs of the Ray cluster, or its CPUs if units run on those.")
OPEN_UNITS = Gauge("mixwell_ray_open_units", "Units that wait for a worker, or run.")
UNITS = Counter("mixwell_ray_units", "Units that came back.", ["kind", "node"])
BUSY = Counter("mixwell_ray_busy_seconds", "Time that workers spent on those units.", ["node"])
STARTS = Counter("mixwell_ray_worker_starts", "Worker processes that answered for the first time.", ["node"])
MEMORY = Gauge("mixwell_ray_memory_bytes", "The device of a node's last unit.", ["node", "state"])
_reported_nodes: set[str] = set()


def _task(version: str, work: Payload, key: str, shared: Payload | None) -> Outcome:
    # Ray cancels by SIGINT, which a node that a script started in the background has been told to ignore.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    context = ray.get_runtime_context()
    if context.is_canceled():  # while this process was loading
        raise KeyboardInterrupt
    choice = "cpu"
    if assigned := ray.get_gpu_ids():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        choice = f"cuda:{visible.split(',').index(str(assigned[0])) if visible else assigned[0]}"
    return perform(version, context.get_node_id(), choice, work, key, shared)


class RayPool(Pool):
    suffix = "+ray"

    def __init__(self, address: str, device: str, split_rows: int) -> None:
        starts = address == this_machine.ADDRESS
        options = this_machine.OPTIONS if starts else {}
        try:
            ray.init(address, log_to_driver=False, configure_logging=False, **options)
        except Exception as error:
            if starts:
                raise PreconditionError(
                    f"--ray is {address!r}, and Ray did not start ({error}). Its logs are in "
                    "ray/session_latest under RAY_TMPDIR or /tmp, which must be a short, writable path"
                ) from error
            raise PreconditionError(
                f"--ray is {address!r}, where no Ray cluster could be joined ({error}). Run `ray start` on "
                "this machine first, as the head or with --address"
            ) from error
        self.gpu = device == "cuda" or (device == "auto" and ray.cluster_resources().get("GPU", 0) >= 1)
        self.split_rows = split_rows
        needs: dict[str, Any] = {"num_gpus": 1, "runtime_env": _ALL_GPUS_VISIBLE} if self.gpu else {}
        # With max_calls=0, a process and its loaded kernels outlive a task on a GPU too.
        self._task = ray.remote(num_cpus=1, max_calls=0, max_retries=RETRIES, **needs)(_task)
        self._workers: list[str] = []  # the node of each
        self._count_workers()
        threading.Thread(target=self._keep_counting, name="mixwell-ray-nodes", daemon=True).start()
        _log.info("joined Ray", extra={"workers": len(self._workers), "gpu": self.gpu})

    def workers(self) -> int:
        return len(self._workers)

    def share(self, value: Any) -> Shared:
        with _translating_errors():
            return Shared(ray.put(Payload.of(value)))

    def run(self, unit: Unit, arguments: Arguments, shared: Sequence[Shared] = ()) -> Running:
        pending: dict[Any, int] = {}
        values, devices = [None] * len(arguments), [""] * len(arguments)
        began, slowest = time.monotonic(), 0.0
        try:
            with _translating_errors():
                for index, own in enumerate(arguments):
                    inputs = (shared[index].key, shared[index].stored) if shared else ("", None)
                    task = self._task.options(scheduling_strategy=self._strategy(index, shared))
                    pending[task.remote(__version__, Payload.of((unit.function, own)), *inputs)] = index
                    OPEN_UNITS.inc()
            while pending:
                with _translating_errors():
                    ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=_POLL_SECONDS)
                    outcomes: list[Outcome] = ray.get(ready)
                for reference, outcome in zip(ready, outcomes, strict=True):
                    index = pending.pop(reference)
                    _note_unit(unit.label, outcome)
                    if isinstance(value := outcome.value.open(), Exception):
                        raise value
                    values[index], devices[index] = value, f"{outcome.device} on Ray"
                    slowest = max(slowest, outcome.seconds)
                if pending:
                    yield None
        finally:
            for reference in pending:
                OPEN_UNITS.dec()
                ray.cancel(reference)
        yield Answers(values, devices, time.monotonic() - began - slowest)

    def _strategy(self, index: int, shared: Sequence[Shared]) -> Any:
        """Parts with inputs of their own ask for the same node each time, since those are cached there."""
        workers = self._workers
        if workers and len({each.key for each in shared}) > 1:
            return NodeAffinitySchedulingStrategy(workers[index % len(workers)], soft=True)
        return "DEFAULT"

    def _count_workers(self) -> None:
        needs = ("GPU", "CPU") if self.gpu else ("CPU",)
        self._workers = sorted(
            node["NodeID"]
            for node in ray.nodes()
            if node["Alive"]
            for _ in range(int(min(node["Resources"].get(name, 0) for name in needs)))
        )
        _note_workers(self._workers)

    def _keep_counting(self) -> None:
        while True:
            time.sleep(_COUNT_SECONDS)
            try:
                self._count_workers()
            except Exception as error:
                _log.warning("Ray did not list its nodes", extra={"cause": str(error)})


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, MixwellError | KernelError):
            raise error.cause from None
        raise RuntimeError(f"a Ray worker could not start a unit: {error.cause!r}") from error
    except (exceptions.OutOfMemoryError, exceptions.ObjectStoreFullError, exceptions.OutOfDiskError) as error:
        raise MemoryError(f"on the Ray cluster: {error}") from error
    except (exceptions.WorkerCrashedError, exceptions.NodeDiedError) as error:
        raise RuntimeError(f"Ray lost the same unit of work {RETRIES + 1} times: {error}") from error


def _note_unit(kind: str, outcome: Outcome) -> None:
    node = outcome.node[:_NODE_DIGITS]
    OPEN_UNITS.dec()
    UNITS.labels(kind, node).inc()
    BUSY.labels(node).inc(outcome.seconds)
    STARTS.labels(node).inc(outcome.first_of_process)
    for state, size in outcome.memory._asdict().items():
        MEMORY.labels(node, state).set(size)
    _reported_nodes.add(node)
    for counter, count in zip(FORWARDED, outcome.counts, strict=True):
        counter.inc(count)
    for name, added in outcome.compiling.items():
        vars(statistics)[name] += added


def _note_workers(nodes: Sequence[str]) -> None:
    """`nodes` has each worker's. One that has gone has no memory to report."""
    WORKERS.set(len(nodes))
    for node in _reported_nodes - {node[:_NODE_DIGITS] for node in nodes}:
        _reported_nodes.discard(node)
        for state in "free", "total":
            with contextlib.suppress(KeyError):
                MEMORY.remove(node, state)
