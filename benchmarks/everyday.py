"""The whole wait for ordinary models, on each side's defaults and with every cache empty.

The clock runs from a model until the draws of its free variables are in the user's process. Each run has a
new process, and Mixwell a new server; imports and the server's start are not timed. Every run has 4 cores, or
all if there are fewer. With more, the peers run side by side, each on cores of its own.
"""

import argparse
import json
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.cold import with_caches_in
from benchmarks.everyday_models import NAMES, in_numpyro, in_pymc, simulate

CORES = 4
OURS = {"numpyro": "mixwell-numpyro", "nutpie": "mixwell-pymc"}  # for the models that each peer takes
JUDGED_CHAINS = 8  # the ESS of more is scaled up from these


def run_mixwell(name: str, front: str, device: str) -> tuple[float, dict, str]:
    import mixwell as mx

    data = simulate(name)
    if front == "pymc":
        model = in_pymc(name, data)
    else:
        import numpyro  # noqa: F401 (so that the import is not timed)
    with mx.connect(device=device) as mw:
        mw.info()
        began = time.perf_counter()
        target = mx.from_pymc(model) if front == "pymc" else mx.from_numpyro(in_numpyro, name, data)
        post = mw.sample(target, seed=1, progress=False)
        draws = {variable: post[variable] for variable in target.layout}
        return (
            time.perf_counter() - began,
            draws,
            f"{post.precision} {post.path}, {post.divergences} divergences",
        )


def run_numpyro(name: str) -> tuple[float, dict, str]:
    import numpyro

    numpyro.set_host_device_count(4)
    numpyro.enable_x64()
    import jax

    data, began = simulate(name), time.perf_counter()
    kernel = numpyro.infer.NUTS(lambda: in_numpyro(name, data))
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    mcmc.run(jax.random.key(1))
    draws = jax.device_get(mcmc.get_samples(group_by_chain=True))
    return time.perf_counter() - began, draws, f"{mcmc.get_extra_fields()['diverging'].sum()} divergences"


def run_nutpie(name: str) -> tuple[float, dict, str]:
    import nutpie

    model = in_pymc(name, simulate(name))
    began = time.perf_counter()
    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(compiled, chains=4, cores=len(os.sched_getaffinity(0)), seed=1, progress_bar=False)
    draws = {variable.name: trace.posterior[variable.name].values for variable in model.free_RVs}
    return time.perf_counter() - began, draws, f"{int(trace.sample_stats['diverging'].sum())} divergences"


def report_one(tool: str, name: str, device: str) -> None:
    """One estimator judges everybody's draws. Their answers are compared by the variable "noise"."""
    warnings.simplefilter("ignore")
    peers = {"numpyro": run_numpyro, "nutpie": run_nutpie}
    seconds, draws, note = (
        peers[tool](name) if tool in peers else run_mixwell(name, tool.partition("-")[2], device)
    )
    from numpyro.diagnostics import effective_sample_size

    def ess(x: np.ndarray) -> float:
        return np.nanmin(effective_sample_size(np.asarray(x[:JUDGED_CHAINS], float))) * max(
            len(x) / JUDGED_CHAINS, 1
        )

    noise = np.asarray(draws["noise"], float)
    answer = {"mean": noise.mean(), "error": noise.std() / np.sqrt(ess(noise))}
    print(json.dumps({"seconds": seconds, "ess": min(map(ess, draws.values())), "note": note, **answer}))


def in_new_process(tool: str, name: str, free_cores: queue.Queue, options: argparse.Namespace) -> dict:
    cores = free_cores.get()
    try:
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | with_caches_in(cache) | {"JAX_PLATFORMS": "cpu"}
            command = [
                "taskset",
                "-c",
                ",".join(map(str, cores)),
                sys.executable,
                "-m",
                "benchmarks.everyday",
            ]
            command += ["--one", tool, "--models", name, "--device", options.device]
            done = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=options.limit)
        return json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        return {"seconds": np.inf, "ess": np.nan, "mean": np.nan, "error": np.nan, "note": "past the limit"}
    finally:
        free_cores.put(cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--peers", nargs="+", choices=OURS, default=list(OURS))
    parser.add_argument("--limit", type=float, default=600, help="seconds for one process")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return report_one(options.one, *options.models, options.device)
    cores, ours_free = sorted(os.sched_getaffinity(0)), queue.Queue()
    ours_free.put(cores[:CORES])
    peers_free = queue.Queue() if len(cores) >= 2 * CORES else ours_free
    for first in range(CORES, len(cores) - CORES + 1, CORES):
        peers_free.put(cores[first : first + CORES])
    pairs, ratios = [(name, peer) for name in options.models for peer in options.peers], []
    with ThreadPoolExecutor(2 * len(pairs)) as pool:
        theirs = {
            (name, peer): pool.submit(in_new_process, peer, name, peers_free, options) for name, peer in pairs
        }
        ours = {}
        for name, peer in pairs:
            ours[name, peer] = in_new_process(OURS[peer], name, ours_free, options)
            own, other = ours[name, peer], theirs[name, peer].result()
            for tool, run in (OURS[peer], own), (peer, other):
                print(
                    f"{name:15}{tool:16}{run['seconds']:7.2f} s  least ESS {run['ess']:8,.0f}  {run['note']}"
                )
            apart = abs(own["mean"] - other["mean"]) / np.hypot(own["error"], other["error"])
            print(
                f"{'':15}{other['seconds'] / own['seconds']:.1f}x; means {apart:.1f} errors apart", flush=True
            )
    for name in options.models:
        quickest = min(options.peers, key=lambda peer: theirs[name, peer].result()["seconds"])
        ratios.append(theirs[name, quickest].result()["seconds"] / ours[name, quickest]["seconds"])
    print(f"geometric mean against the quickest peer: {statistics.geometric_mean(ratios):.1f}x")


if __name__ == "__main__":
    main()
