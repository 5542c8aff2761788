"""Checks the `--ray` flags, and joins or starts the cluster."""

import contextlib
import importlib.util
import os
import socket

from mixwell.errors import InvalidArgumentError, PreconditionError
from mixwell_server.base.settings import Settings, split_address
from mixwell_server.cluster import this_machine
from mixwell_server.cluster.pool import RETRIES, Pool

# A task's max_retries does not cover kills by Ray's memory monitor, which by default are repeated for ever.
MEMORY_RETRIES_VARIABLE = "RAY_task_oom_retries"
_CONNECT_SECONDS = 10.0


def join(settings: Settings) -> Pool | None:
    """Call it before setting signal handlers, since Ray sets its own."""
    if not settings.ray:
        return None
    # Given some other words, Ray would start a cluster, with its default reports to outside hosts.
    local = settings.ray == this_machine.ADDRESS
    head = None if local or settings.ray == "auto" else split_address("--ray", settings.ray)
    if settings.ray_device not in ("auto", "cuda", "cpu"):
        raise InvalidArgumentError(f"--ray-device is {settings.ray_device!r}; use auto, cuda or cpu")
    if settings.ray_split_rows < 1:
        raise InvalidArgumentError(f"--ray-split-rows is {settings.ray_split_rows}; it must be at least 1")
    if importlib.util.find_spec("ray") is None:
        raise PreconditionError("--ray needs Ray; run `pip install '.[ray]'` in Mixwell's folder")
    if head:
        try:  # Ray would keep trying for many minutes
            socket.create_connection(head, _CONNECT_SECONDS).close()
        except OSError as error:
            raise PreconditionError(
                f"--ray is {settings.ray!r}, where nothing answers ({error}). Run `ray start` first, and "
                "give the address of the head"
            ) from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault(MEMORY_RETRIES_VARIABLE, str(RETRIES))
    with this_machine.private_environment() if local else contextlib.nullcontext():
        from mixwell_server.cluster.ray_pool import RayPool

        return RayPool(settings.ray, settings.ray_device, settings.ray_split_rows)
