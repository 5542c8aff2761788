"""A server that keeps its address and its state folder when it is killed and started again.

Each is forked from a process that has only imported the server, which saves seconds at every start.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil

import mixwell as mx
from tests.serving import Server

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["mixwell_server.__main__", "mixwell_server.server", "pytest"])


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os._exit(1)


def _serve(arguments, output, log, prepare):
    from mixwell_server.__main__ import app
    from mixwell_server.base.memory import keep_freed_buffers
    from mixwell_server.rpc import info

    info._STARTED = time.monotonic()  # it was imported before the fork
    keep_freed_buffers()
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    os.dup2(output.fileno(), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    if prepare:
        prepare()
    app(arguments)


class Restartable:
    def __init__(self, folder, flags, prepare, durable):
        self.state, self._log, self._prepare = folder / "state", folder / "log", prepare
        self.address = f"unix:{folder}/socket"
        self._flags = ["--listen", self.address, "--metrics-listen", "127.0.0.1:0", "--log-level", "error"]
        self._flags += [*(["--state-dir", str(self.state)] if durable else []), *flags]
        self._child = self._server = None

    def launch(self):
        """Returns the server's first line, which is empty if it exits instead."""
        reading, writing = forks.Pipe(duplex=False)
        with reading:
            with writing:
                self._child = forks.Process(
                    target=_serve, args=(self._flags, writing, self._log, self._prepare)
                )
                self._child.start()
            with open(reading.fileno(), closefd=False) as output:
                return output.readline()

    def start(self):
        words = self.launch().split()
        assert words[:1] == ["serving"], self.log()
        self.address, self._server = words[1], Server(self._child, words[1], None, words[-1])
        return self

    def stop(self, number=signal.SIGKILL):
        """Returns the exit status."""
        if self._child and self._child.is_alive():
            os.kill(self._child.pid, number)
        return self._child and self.wait()

    def is_running(self):
        return self._child.is_alive()

    def wait(self):
        self._child.join(60)
        return self._child.exitcode

    def restart(self, number=signal.SIGKILL):
        self.stop(number)
        self.start()

    def connect(self, retry_seconds=120):
        return mx.connect(self.address, retry_seconds=retry_seconds)

    def metric(self, name, **labels):
        return self._server.metric(name, **labels)

    def log(self):
        return self._log.read_text()

    def files(self, resource_id=""):
        return sorted((self.state / "resources").glob(f"{resource_id}*"))

    @property
    def process(self):
        return psutil.Process(self._child.pid)


@contextlib.contextmanager
def restartable(*flags, device="cpu", durable=True, prepare=None, place="/tmp"):
    """Not yet started. `prepare` runs in the server's process."""
    with tempfile.TemporaryDirectory(dir=place) as folder:  # a socket's path must be short
        made = Restartable(Path(folder), ["--device", str(device), *flags], prepare, durable)
        try:
            yield made
        finally:
            made.stop()
