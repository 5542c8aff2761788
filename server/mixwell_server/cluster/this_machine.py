"""`--ray local`: a cluster of this machine alone, which starts and ends with the server."""

import contextlib
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mixwell_kernels.runtime import cache

ADDRESS = "local"  # also Ray's own word for a new cluster
# With no count of TPUs, Ray would ask a cloud's metadata service for them.
OPTIONS = {"include_dashboard": False, "resources": {"TPU": 0}}


@contextlib.contextmanager
def private_environment() -> Iterator[None]:
    """Import and start Ray inside it. Its processes then listen on loopback, need a token that only they and
    the server have, and contact no other host."""
    home = Path(tempfile.mkdtemp(prefix="mixwell-ray-"))
    # Without this file in its home, the head asks the clouds' metadata services where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, it makes the node's address 127.0.0.1
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:1",  # Ray reports once that statistics are off
        # The workers must still find these under the real home.
        MIXWELL_CACHE_DIR=str(cache.directory()),
        PYTHONUSERBASE=site.getuserbase(),
    )
    real_home, os.environ["HOME"] = os.path.expanduser("~"), str(home)
    try:
        yield
    finally:
        os.environ["HOME"] = real_home
