"""A real Ray cluster in a network namespace that has only loopback. Clients reach it by Unix sockets."""

import contextlib
import importlib.util
import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import mixwell as mx
from mixwell_kernels.runtime.cache import directory
from tests.serving import SERVE, Server, eventually

RAY = [sys.executable, "-um", "ray.scripts.scripts"]
ADDRESS = "127.0.0.1:6379"  # the namespace is this cluster's alone
_IN_BACKGROUND = ["sh", "-c", 'trap "" INT; exec "$@"', "sh"]  # a script's `&` ignores SIGINT likewise
_FOREIGN = re.compile("^ray_|_proxy$", re.IGNORECASE)  # variables
# Brings loopback up (SIOCSIFFLAGS), lists the interfaces, and holds the namespace until its input ends.
_HOLD = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print(*(name for _, name in socket.if_nameindex()), flush=True)
sys.stdin.read()
"""
# A head that takes no units, and nodes of one worker each. Lists their raylets, and waits likewise.
_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster, quiet = Cluster(), {"include_dashboard": False, "resources": {"TPU": 0}}
cluster.add_node(num_cpus=0, gcs_server_port=6379, object_store_memory=1 << 29, **quiet)
nodes = [cluster.add_node(num_cpus=1, num_gpus=int(gpus), **quiet) for gpus in sys.argv[1:]]
print("raylets", *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
sys.stdin.read()
"""
_FETCH = """
import sys, urllib.request as r
print(r.build_opener(r.ProxyHandler({})).open(sys.argv[1]).read().decode(), end="")
"""


class InsideServer(Server):
    cluster = None

    def metrics_page(self):
        command = self.cluster.inside(sys.executable, "-S", "-c", _FETCH, self.metrics_url)
        return subprocess.check_output(command, text=True, timeout=60)

    def connect(self, **options):
        return mx.connect(self.address, **options)


class Cluster:
    def __init__(self, folder, holder):
        self.folder, self.node, self._holder, self._started = folder, None, holder, []
        self._raylets = []
        # Without this file Ray asks the clouds' metadata services where it is, whatever else is set.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {name: value for name, value in os.environ.items() if not _FOREIGN.search(name)}
        self.env |= {
            "HOME": str(folder),
            "MIXWELL_CACHE_DIR": str(directory()),
            "RAY_TMPDIR": str(folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # told that statistics are off
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def inside(self, *command):
        return ["nsenter", "-t", str(self._holder.pid), "-U", "-n", "--preserve-credentials", *command]

    def start(self, *command, **options):
        self._started.append(process := subprocess.Popen(self.inside(*command), env=self.env, **options))
        return process

    def start_node(self, cpus, gpus=0):
        """The only one: with its address held to loopback, `ray start` lets no second node join."""
        flags = ["--head", "--block", "--include-dashboard", "false", "--resources", '{"TPU": 0}']
        flags += ["--num-cpus", str(cpus), "--num-gpus", str(gpus), "--object-store-memory", str(1 << 30)]
        # Given a killed head's address file, Ray would take another test's cluster for this one.
        (self.folder / "ray/ray_current_cluster").unlink(missing_ok=True)
        log = self.folder / f"node-{len(self._started)}.log"
        with log.open("w") as output:
            self.node = self.start(*_IN_BACKGROUND, *RAY, "start", *flags, stdout=output, stderr=output)
        eventually(lambda: "Ray runtime started" in log.read_text() or self.node.poll() is not None, 120)
        assert self.node.poll() is None, log.read_text()

    def start_nodes(self, count, gpus=0):
        """Several on one machine, from Ray's own test kit. All have the same GPU."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.node = self.start(sys.executable, "-c", _NODES, *[str(gpus)] * count, **pipes)
        line = next(line for line in self.node.stdout if line.startswith("raylets"))
        self._raylets = [psutil.Process(int(pid)) for pid in line.split()[1:]]

    def kill_node(self):
        """One of `start_nodes`, with its worker and its share of the object store."""
        raylet = self._raylets.pop()
        _kill([raylet, *raylet.children(recursive=True)])

    def workers(self):
        """The processes that are running a unit now."""
        found = []
        for process in _family(self.node):
            with contextlib.suppress(psutil.Error, IndexError):
                found += [process] * process.cmdline()[0].startswith("ray::_task")
        return found

    def kill(self, process):
        _kill(_family(process))
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout)):
            pipe.close()

    def serve(self, *flags, name="socket"):
        listen = ["--listen", f"unix:{self.folder / name}", "--metrics-listen", "127.0.0.1:0"]
        process = self.start(
            *SERVE, *listen, "--log-level", "warning", *flags, stdout=subprocess.PIPE, text=True
        )
        with process.stdout:
            words = process.stdout.readline().split()
        assert words[:1] == ["serving"], words
        server = InsideServer(process, words[1], None, words[-1])
        server.cluster = self
        return server

    def close(self):
        for process in reversed(self._started):
            self.kill(process)


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _family(process):
    with contextlib.suppress(psutil.Error):
        if process.poll() is None:
            root = psutil.Process(process.pid)
            return [root, *root.children(recursive=True)]
    return []


@contextlib.contextmanager
def isolated_cluster():
    """Not yet started. Skips the test where it cannot be kept from the network."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        holder = subprocess.Popen(["unshare", "-rn", sys.executable, "-S", "-c", _HOLD], text=True, **pipes)
    except OSError as error:
        pytest.skip(f"Ray runs only in a network namespace, and none can be made: {error}")
    with holder, tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        if (interfaces := holder.stdout.readline().split()) != ["lo"]:
            cause = interfaces or holder.stderr.read()
            pytest.skip(
                f"Ray runs only in a network namespace with loopback alone, and none can be made: {cause}"
            )
        with contextlib.closing(Cluster(Path(folder), holder)) as cluster:
            yield cluster
