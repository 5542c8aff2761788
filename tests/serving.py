"""Runs `mixwell serve` on free loopback ports."""

import contextlib
import re
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

SERVE = [sys.executable, "-m", "mixwell", "serve"]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return page.read().decode()


def eventually(attempt, seconds=30):
    """The first true value that `attempt` returns."""
    deadline = time.monotonic() + seconds
    while not (value := attempt()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.1)
    return value


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    health_address: str | None
    metrics_url: str

    def metrics_page(self):
        return fetch(self.metrics_url)

    def samples(self):
        return [s for family in text_string_to_metric_families(self.metrics_page()) for s in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


@contextlib.contextmanager
def running_server(*flags, env=None, stderr=None):
    command = [*SERVE, "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env) as process:
        try:
            line = process.stdout.readline()
            announced = re.fullmatch(r"serving (\S+) on .*?(?:, health at (\S+))?, metrics at (\S+)\n", line)
            assert announced, f"the server did not start: {line!r}"
            yield Server(process, *announced.groups())
        finally:
            process.terminate()
