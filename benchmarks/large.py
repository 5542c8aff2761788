"""Large data on one card: the time and the memory of a gradient, and NUTS against NumPyro.

A gradient's time is that of a long HMC trajectory over its steps, so it includes the step itself.
The contests are in smallest bulk ESS per second of warm-up and sampling, compiling left out.
"""

import argparse
import contextlib
import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Bernoulli, HalfNormal, Normal

import mixwell as mx
from benchmarks.large_peer import COLUMNS, GROUP_COLUMNS, JUDGED_GROUPS, ROWS_PER_GROUP, simulate
from benchmarks.nuts import Run
from benchmarks.timing import Row, bandwidth
from mixwell_kernels.density.builtin import regression_target
from mixwell_kernels.density.target import Target
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.hmc import Hmc
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import Backend, backend_for, select_device
from tests.densities import density_of

# The model, its rows, the chains, iterations of warm-up and as many draws, and the ratio that meets the bar.
CONTESTS = [("logistic", 100_000, 256, 500, 10), ("hierarchical", 500_000, 4, 200, 3)]


def hierarchical(beta, mu, tau, z, x, group, y):
    prior = Normal(0, 5).log_prob(beta).sum() + Normal(0, 5).log_prob(mu) + HalfNormal(1).log_prob(tau)
    logits = x @ beta + mu + tau * z[group]
    return prior + Normal(0, 1).log_prob(z).sum() + Bernoulli(logits=logits).log_prob(y).sum()


@functools.cache
def density(name: str, rows: int) -> Target:
    data = simulate(name, rows)
    if name == "logistic":
        return regression_target(torch.from_numpy(data["x"]), torch.from_numpy(data["y"]))
    params = {"beta": mx.real(GROUP_COLUMNS), "mu": mx.real(), "tau": mx.positive()}
    return density_of(mx.Model(hierarchical, params | {"z": mx.real(rows // ROWS_PER_GROUP)}, data))


def gradient(backend: Backend, rows: int, count: int, steps: int = 64) -> tuple[float, int]:
    """Seconds for one gradient of all chains of a logistic regression, and the device's peak bytes."""
    target = density("logistic", rows)
    sampler, init = Hmc(steps, step_size=1e-4), torch.full((target.dim,), 0.1)
    gc.collect()
    before = torch.cuda.memory_allocated() if backend.gpu else 0
    chains = Chains.create(target, backend, count, sampler, 1, init, "float32")
    list(chains.advance(1))
    if backend.gpu:
        torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    list(chains.advance(4))
    seconds = (time.perf_counter() - began) / (4 * steps)
    return seconds, torch.cuda.max_memory_allocated() - before if backend.gpu else 0


def gradients(backend: Backend, scale: float) -> Iterator[object]:
    few, many = int(100_000 * scale), int(1_000_000 * scale)
    reading = 4 * many * (COLUMNS + 1) / bandwidth(backend.device)
    yield Row(
        f"a gradient, {many:,} rows, 4 chains",
        gradient(backend, many, 4)[0],
        "one read of the data",
        reading,
        0.5,
    )
    base = gradient(backend, few, 256)
    for rows, count in (many, 256), (few, 2560):
        seconds, memory = gradient(backend, rows, count)
        yield Row(
            f"a gradient, {rows:,} rows, {count} chains",
            seconds,
            f"10 x {few:,} rows, 256 chains",
            10 * base[0],
            10 / 11,
        )
        yield f"    memory {memory / 2**20:,.0f} MiB against {base[1] / 2**20:,.0f} MiB"


def ours(backend: Backend, name: str, rows: int, count: int, iterations: int, seed: int) -> tuple[Run, str]:
    target = density(name, rows)
    chains = Chains.create(target, backend, count, Nuts(), seed)
    for dtype in torch.float32, torch.float64:
        chains.prepare(dtype).result()
        chains.density(dtype).evaluate(chains.state.positions)
    began = time.perf_counter()
    steps = sum(trace.steps for trace in chains.warm_up(iterations))
    warmed, traces = time.perf_counter(), list(chains.advance(iterations, 1))
    seconds, steps = time.perf_counter() - began, steps + sum(trace.steps for trace in traces)
    names, positions = list(target.model.variables), [x.draws for x in traces if x.draws is not None]
    blocks = [dict(zip(names, target.outputs(names, block), strict=True)) for block in positions]
    draws = {k: torch.cat([x[k][..., JUDGED_GROUPS] if k == "z" else x[k] for x in blocks], 1) for k in names}
    how = f"{chains.state.path}, {chains.dtype}, {steps // count:,} gradients a chain"
    how += f", {warmed - began:.2f} s of warm-up"
    return Run.of(seconds, draws, backend.device), how  # type: ignore[arg-type]


@contextlib.contextmanager
def peer(python: str, name: str, rows: int, count: int, iterations: int) -> Iterator[Callable]:
    """Starts compiling. Gives a function that waits for that, and returns one that makes the timed run."""
    with tempfile.TemporaryDirectory() as folder:
        output, pipe = Path(folder, "draws.npz"), subprocess.PIPE
        command = map(str, [python, "-m", "benchmarks.large_peer", name, rows, count, iterations, output])
        env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with subprocess.Popen(list(command), stdin=pipe, stdout=pipe, text=True, env=env) as process:

            def run(device: torch.device) -> tuple[Run, str]:
                process.communicate("\n")
                with np.load(output) as saved:
                    draws = dict(saved)
                how = f"{int(draws.pop('rounds')):,} gradients of all chains"
                return Run.of(float(draws.pop("seconds")), draws, device), how

            def compiled() -> Callable:
                if "ready\n" not in iter(process.stdout.readline, ""):
                    raise RuntimeError(f"NumPyro failed on {name}; see its error above")
                return run

            try:
                yield compiled
            finally:
                process.kill()


def described(who: str, run: Run, how: str) -> str:
    r_hat = run.table["r_hat"].max()
    return f"    {who}: {run.rate:,.1f} ESS/s in {run.seconds:.2f} s, R-hat {r_hat:.3f} ({how})"


def verdict(run: Run, other: Run, bar: float) -> str:
    ratio = run.rate / other.rate
    met = "met" if ratio >= bar else "MISSED"
    return (
        f"    {ratio:.1f}x, bar {bar}x: {met}; means differ by at most {run.disagreement(other):.1f} errors"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--scale", type=float, default=1, help="of every number of rows")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has NumPyro")
    options = parser.parse_args()
    backend = backend_for(select_device(options.device))
    print(backend.name)
    for row in gradients(backend, options.scale):
        print(row, flush=True)
    for name, rows, count, iterations, bar in CONTESTS:
        sizes = name, int(rows * options.scale), count, iterations
        print(f"{name}, {sizes[1]:,} rows, {count} chains", flush=True)
        run, how = ours(backend, *sizes, seed=1)
        print(described("Mixwell", run, how), flush=True)
        with peer(options.peer_python, *sizes) as compiled:
            other, how = compiled()(backend.device)
        print(described("NumPyro", other, how), verdict(run, other, bar), sep="\n", flush=True)


if __name__ == "__main__":
    main()
