"""NUTS on four posteriordb models against NumPyro, ChEES-HMC and nutpie, in smallest bulk ESS per second.

Time covers 500 iterations of warm-up and 500 draws, with compiling left out on both sides. Ours is the
whole call, until every draw is on the client. One estimator judges everybody's draws, and each side's means
are held against the other's.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

import mixwell as mx
from benchmarks.posteriors import MODELS, SERIES, Statements, load
from mixwell_kernels.mcmc.diagnostics import COLUMNS, summarize
from mixwell_kernels.runtime import select_device

ITERATIONS = 500
SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Run:
    seconds: float
    table: dict[str, torch.Tensor]

    @classmethod
    def of(cls, seconds: float, draws: Mapping[str, np.ndarray], device: torch.device) -> "Run":
        parts = [torch.as_tensor(draws[name]).reshape(*draws[name].shape[:2], -1) for name in sorted(draws)]
        return cls(seconds, dict(zip(COLUMNS, summarize(torch.cat(parts, 2).to(device)).T, strict=True)))

    @property
    def rate(self) -> float:
        return self.table["ess_bulk"].min().item() / self.seconds

    def disagreement(self, other: "Run") -> float:
        """The largest difference of means, in Monte Carlo errors."""
        error = torch.hypot(self.table["mcse_mean"], other.table["mcse_mean"])
        return ((self.table["mean"] - other.table["mean"]).abs() / error).max().item()


class Terms(Statements):
    """Collects log densities. Without values, it finds the parameters."""

    def __init__(self, values: dict | None = None) -> None:
        super().__init__(torch.distributions)
        self.values, self.terms, self.params = values, {}, {}

    def variable(self, name, distribution, shape, positive):
        self.params[name] = (mx.positive if positive else mx.real)(*shape)
        value = self.values[name] if self.values else torch.ones(shape, dtype=torch.float64)
        self.terms[name] = distribution.log_prob(value)
        return value

    def observe(self, distribution, y):
        self.terms["y"] = distribution.log_prob(y)


def torch_model(name: str, data: dict, kind: type[Terms] = Terms) -> mx.Model:
    def state(values: dict | None, arrays: dict) -> Terms:
        (MODELS | SERIES)[name](terms := kind(values), **{key: arrays[key] for key in data})
        return terms

    tensors = {key: torch.as_tensor(x) if isinstance(x, np.ndarray) else x for key, x in data.items()}
    return mx.Model(lambda **given: state(given, given).terms, state(None, tensors).params, data)


def ours(mw: mx.Connection, model: mx.Model, chains: int, device: torch.device) -> tuple[Run, float, str]:
    """The median run of three seeds, its time until every draw is on the client, and its precision."""
    runs = []
    for seed in (SEEDS[0], *SEEDS):  # the first one compiles
        began = time.perf_counter()
        post = mw.sample(model, chains, ITERATIONS, ITERATIONS, seed=seed, progress=False).load()
        delivered = time.perf_counter() - began
        runs.append(
            (Run.of(post.warmup_seconds + post.sampling_seconds, post, device), delivered, post.precision)
        )
    return sorted(runs[1:], key=lambda run: run[0].rate)[len(SEEDS) // 2]


@contextlib.contextmanager
def peer(
    options, library: str, name: str, chains: int, on_gpu: bool, precision: str, iterations: int = ITERATIONS
) -> Iterator[Callable]:
    """Starts compiling. Gives a function that waits for that, and returns one that makes the timed run."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "draws.npz")
        command = [options.peer_python, "-m", "benchmarks.nuts_peer", library, options.data, name, chains]
        command += [iterations, precision, output]
        env = os.environ | {
            "JAX_PLATFORMS": "cuda,cpu" if on_gpu else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        pipe = subprocess.PIPE
        with subprocess.Popen(
            list(map(str, command)), stdin=pipe, stdout=pipe, text=True, env=env
        ) as process:

            def run(device: torch.device) -> Run:
                process.communicate("\n")
                with np.load(output) as saved:
                    draws = dict(saved)
                return Run.of(float(draws.pop("seconds")), draws, device)

            def compiled() -> Callable:
                if "ready\n" not in iter(process.stdout.readline, ""):
                    raise RuntimeError(f"{library} failed on {name}; see its error above")
                return run

            try:
                yield compiled
            finally:
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with posteriordb's JSON data files")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--chains", type=int, nargs="+", choices=[4, 1024], default=[4, 1024])
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has the peers")
    options = parser.parse_args()
    device = select_device(options.device)
    warnings.simplefilter("ignore", mx.MixwellWarning)
    models = {name: torch_model(name, load(options.data, name)) for name in options.models}
    # chains -> peers, as (library, on the GPU, precision)
    contests = {
        4: [("numpyro", False, "float32")],
        1024: [("numpyro", True, "float32"), ("chees", True, "float32")],
    }
    contests = {chains: peers for chains, peers in contests.items() if chains in options.chains}
    if device.type == "cpu":
        contests = {4: [("numpyro", False, "float64"), ("nutpie", False, "float64")]}
    with contextlib.ExitStack() as stack:
        started = {
            (chains, name, library): stack.enter_context(peer(options, library, name, chains, *rest))
            for chains, peers in contests.items()
            for name in models
            for library, *rest in peers
        }
        mw = stack.enter_context(mx.connect(device=str(device)))
        ready = {key: compiled() for key, compiled in started.items()}
        print(mw.info().device)
        for chains, peers in contests.items():
            ratios = []
            for name, model in models.items():
                run, delivered, precision = ours(mw, model, chains, device)
                rate = run.rate * run.seconds / delivered
                line = f"{name:14}{chains:5} chains {precision} {rate:11,.0f}/s in {delivered:6.3f} s"
                line += f" ({run.seconds:.3f} s on the device)"
                theirs = [ready[chains, name, library](device) for library, *_ in peers]
                for (library, on_gpu, _), other in zip(peers, theirs, strict=True):
                    line += f" | {library} {'GPU' if on_gpu else 'CPU'} {other.rate:7,.0f}/s"
                    line += f" in {other.seconds:5.2f} s, z {run.disagreement(other):.1f}"
                ratios.append(rate / max(other.rate for other in theirs))
                print(f"{line} | {ratios[-1]:.1f}x", flush=True)
            print(f"geometric mean at {chains} chains: {statistics.geometric_mean(ratios):.1f}x", flush=True)


if __name__ == "__main__":
    main()
