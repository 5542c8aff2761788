"""A server that keeps its address and its state folder when it is killed and started again."""

import contextlib
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import mixwell as mx
from tests.serving import Server

ROOT = Path(__file__).parents[2]


class Restartable:
    def __init__(self, folder, flags, module):
        self.state, self.address, self.flags = folder / "state", f"unix:{folder}/socket", list(flags)
        self._module, self._log = module, folder / "log"
        self.server = None

    def command(self, address):
        places = "--listen", address, "--metrics-listen", "127.0.0.1:0", "--state-dir", str(self.state)
        return [sys.executable, "-m", self._module, *places, "--log-level", "error", *self.flags]

    def start(self):
        with self._log.open("a") as log:
            process = subprocess.Popen(
                self.command(self.address), stdout=subprocess.PIPE, stderr=log, text=True, cwd=ROOT
            )
        line = process.stdout.readline()
        self.server = Server(process, self.address, None, line.rpartition(" ")[2].strip())
        assert line.startswith("serving"), self.log()
        return self

    def stop(self, number=signal.SIGKILL):
        """Returns the exit status."""
        self.server.process.send_signal(number)
        return self.wait()

    def wait(self):
        self.server.process.stdout.close()
        return self.server.process.wait(60)

    def restart(self, number=signal.SIGKILL):
        self.stop(number)
        self.start()

    def connect(self, retry_seconds=120):
        return mx.connect(self.address, retry_seconds=retry_seconds)

    def metric(self, name, **labels):
        return self.server.metric(name, **labels)

    def log(self):
        return self._log.read_text()

    def files(self, resource_id=""):
        return sorted((self.state / "resources").glob(f"{resource_id}*"))

    @property
    def process(self):
        return psutil.Process(self.server.process.pid)


@contextlib.contextmanager
def restartable(*flags, device="cpu", module="mixwell_server"):
    """Not yet started."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        made = Restartable(Path(folder), ["--device", str(device), *flags], module)
        try:
            yield made
        finally:
            if made.server:
                made.stop()
