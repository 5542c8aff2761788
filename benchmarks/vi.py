"""Variational fits on radon and wells against NumPyro's SVI, in time to come within a nat of the better ELBO.

Both sides start at the origin with deviations of 0.1, and work in float64, with compiling left out. A
side has arrived at its first step whose ELBO, judged afterwards on fresh draws, is that high.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch

import mixwell as mx
from benchmarks.nuts import torch_model
from benchmarks.posteriors import load
from benchmarks.timing import Row
from mixwell_kernels.density.base import Density
from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.runtime import backend_for, select_device
from mixwell_kernels.vi.assessment import draw_batches
from mixwell_kernels.vi.evaluator import Evaluator, keep_numpy_to_one_thread
from mixwell_kernels.vi.fit import Fit, FitState
from mixwell_kernels.vi.options import Options
from tests.densities import density_of
from tests.serving import running_server

CASES = [(name, family) for name in ("wells", "radon") for family in ("meanfield", "fullrank")]
SEEDS = range(5)
JUDGING_DRAWS = 4096


def timed_fit(compiled: Density, family: str, seed: int) -> list[tuple[float, FitState]]:
    """Each step's state, with the time since before the fit was made."""
    origin = torch.zeros(compiled.target.dim, dtype=torch.float64)
    began, steps = time.perf_counter(), []
    fit = Fit.create(compiled, Options(family), seed, origin)
    while fit.state.status == "running":
        fit.step()
        steps.append((time.perf_counter() - began, fit.state))
    return steps


def judged(compiled: Density, state: FitState) -> float:
    batches = draw_batches(Fit(Evaluator(compiled), state), JUDGING_DRAWS, 0)
    return float(torch.cat([log_p - log_q for _, log_p, log_q in batches]).mean())


def start_peer(options, name: str, family: str, elbo: float, on_gpu: bool) -> subprocess.Popen:
    command = [options.peer_python, "-m", "benchmarks.vi_peer", options.data, name, family, options.particles]
    command += [elbo, options.searches / f"{name}-{family}-{options.particles}.json"]
    env = os.environ | {
        "JAX_PLATFORMS": "cuda,cpu" if on_gpu else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    return subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env
    )


def report(compiled: Density, name: str, family: str, elbo: float, peer: dict) -> None:
    runs, goal = [timed_fit(compiled, family, seed) for seed in (0, *SEEDS)][1:], max(elbo, peer["elbo"]) - 1
    arrivals = [next((t, state.steps) for t, state in run if judged(compiled, state) >= goal) for run in runs]
    seconds, steps = statistics.median_low(arrivals)
    arrived = f"{peer['steps']:,} steps" if peer["arrivals"] else f"not there in {peer['steps']:,}"
    bar = 10 if compiled.backend.gpu else None
    print(Row(f"{name}, {family}, {steps} steps", seconds, f"NumPyro, {arrived}", peer["seconds"], bar))
    print(
        f"    final ELBO {elbo:.2f} after {statistics.median(run[-1][0] for run in runs) * 1e3:.1f} ms; "
        f"NumPyro's {peer['elbo']:.2f} on {peer['platform']}, steps by learning rate {peer['arrivals']}",
        flush=True,
    )


def whole_calls(mw: mx.Connection, models: dict[str, mx.Model]) -> None:
    """With default settings, from tracing the model until the fit and its k-hat are on the client."""
    for name, family in CASES:
        times = []
        for seed in range(4):
            began = time.perf_counter()
            fit = mw.fit_vi(models[name], family, seed=seed, progress=False)
            times.append(time.perf_counter() - began)
        print(f"{name}, the whole call: {statistics.median(times[1:]) * 1e3:.0f} ms, {fit}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with posteriordb's JSON data files")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--particles", type=int, default=1, help="NumPyro's draws in each step")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has NumPyro")
    parser.add_argument(
        "--searches", type=Path, help="a folder in which to keep NumPyro's learning-rate searches"
    )
    options = parser.parse_args()
    keep_numpy_to_one_thread()  # as a server does
    backend = backend_for(select_device(options.device))
    warnings.simplefilter("ignore", mx.MixwellWarning)
    print(backend.name)
    models = {name: torch_model(name, load(options.data, name)) for name, _ in CASES}
    compiled = {name: compile_for_points(density_of(model), backend) for name, model in models.items()}
    elbos = {
        (n, family): judged(compiled[n], timed_fit(compiled[n], family, 0)[-1][1]) for n, family in CASES
    }
    with contextlib.ExitStack() as stack:
        options.searches = options.searches or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        peers = {
            case: stack.enter_context(start_peer(options, *case, elbos[case], backend.gpu)) for case in CASES
        }
        for process in peers.values():
            stack.callback(process.kill)
        server = stack.enter_context(running_server("--device", str(backend.device)))
        if any(process.stdout.readline() != "ready\n" for process in peers.values()):
            raise RuntimeError("NumPyro failed; see its error above")
        for (name, family), process in peers.items():
            report(
                compiled[name], name, family, elbos[name, family], json.loads(process.communicate("\n")[0])
            )
        whole_calls(stack.enter_context(mx.connect(server.address)), models)


if __name__ == "__main__":
    main()
