"""Runs `mixwell serve` on free loopback ports."""

import contextlib
import re
import subprocess
import sys
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

SERVE = [sys.executable, "-m", "mixwell", "serve"]


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    metrics_url: str

    def samples(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics_url) as page:
            return [
                s for family in text_string_to_metric_families(page.read().decode()) for s in family.samples
            ]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


@contextlib.contextmanager
def running_server(*flags, env=None):
    command = [*SERVE, "--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            line = process.stdout.readline()
            announced = re.fullmatch(r"serving (\S+) on .*, metrics at (\S+)\n", line)
            assert announced, f"the server did not start: {line!r}"
            yield Server(process, *announced.groups())
        finally:
            process.terminate()
