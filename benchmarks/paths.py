"""Near where they cross, the fused path against the batched one, and what the server's choice costs.

The time is that of one gradient of all chains, in float32 NUTS whose trees all reach one depth.
"""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks.timing import run_rows
from mixwell_kernels.density.base import TREE_COST
from mixwell_kernels.density.choice import choose_placement
from mixwell_kernels.density.target import Target
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import Backend, backend_for
from tests.kernels.density import models

MODELS = {
    "logistic, D 5": lambda rows: models.logistic(rows, 5),
    "logistic, D 50": lambda rows: models.logistic(rows, 50),
    "Poisson, 100 groups": lambda rows: models.hierarchical(rows, 100),
    "two groupings": models.crossed,
}
ROWS = 1000, 4000, 16_000, 64_000
PATHS = "fused", "batched"


def compiled(density: Target, backend: Backend, count: int, path: str) -> Chains:
    sampler, init = Nuts(6, step_size=1e-6), torch.full((density.dim,), 0.1)
    chains = Chains.create(density, backend, count, sampler, 1, init, "float32", path=path)
    chains.prepare(torch.float32).result()
    return chains


def gradient_seconds(chains: Chains, iterations: int = 16) -> float:
    list(chains.advance(4))
    began = time.perf_counter()
    steps = sum(trace.steps for trace in chains.advance(iterations))
    return (time.perf_counter() - began) * chains.count / steps


def rows(device: torch.device) -> Iterator[str]:
    backend, costs = backend_for(device), []
    counts = (4, 64, 1024) if backend.gpu else (4,)
    densities = {(name, size): make(size).density for name, make in MODELS.items() for size in ROWS}
    with ThreadPoolExecutor(8) as pool:
        made = {
            (key, count, path): pool.submit(compiled, densities[key], backend, count, path)
            for key, count, path in itertools.product(densities, counts, PATHS)
        }
    for key, count in itertools.product(densities, counts):
        seconds = {path: gradient_seconds(made.pop((key, count, path)).result()) for path in PATHS}
        chosen = choose_placement(densities[key], count, backend, TREE_COST).path
        costs.append(seconds[chosen] / min(seconds.values()))
        times = " | ".join(f"{path} {seconds[path] * 1e6:8.1f} us" for path in PATHS)
        yield f"{key[0]:20}{key[1]:7,} rows{count:5} chains | {times} | {chosen}, {costs[-1]:.2f}x the best"
    right = sum(cost == 1 for cost in costs)
    yield f"the quicker path in {right} of {len(costs)} cases; at worst {max(costs):.2f}x its time"


if __name__ == "__main__":
    run_rows(__doc__, rows)
