"""Clocks, the card's bandwidth, and the rows of a report."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from mixwell_kernels.runtime import backend_for, select_device


@dataclass(frozen=True)
class Row:
    """Our time beside a peer's, and the ratio peer / ours that counts as meeting the bar."""

    name: str
    seconds: float
    peer: str
    peer_seconds: float
    bar: float | None = None

    def __str__(self) -> str:
        ratio = self.peer_seconds / self.seconds
        verdict = (
            "" if self.bar is None else f"  bar {self.bar:.3g}x: {'met' if ratio >= self.bar else 'MISSED'}"
        )
        return (
            f"{self.name:44s} {self.seconds * 1e6:11,.0f} us | {self.peer:30s} "
            f"{self.peer_seconds * 1e6:11,.0f} us | {ratio:7.2f}x{verdict}"
        )


def wall_seconds(function: Callable[[], object], device: torch.device, budget: float = 0.3) -> float:
    """The median wall time of a call and a synchronise, after two calls to warm up."""
    times: list[float] = []
    while len(times) < 7 or sum(times[2:]) < budget:
        start = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written per second, in a large copy."""
    source = torch.randn(1 << (28 if device.type == "cuda" else 25), device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / wall_seconds(lambda: destination.copy_(source), device)


def run_rows(description: str | None, *families: Callable[[torch.device], Iterable[object]]) -> None:
    """A benchmark's command line: prints the device, then each row as it is measured."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="auto")
    device = select_device(parser.parse_args().device)
    print(backend_for(device).name)
    for rows in families:
        for row in rows(device):
            print(row, flush=True)
