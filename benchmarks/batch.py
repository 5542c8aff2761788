"""One model over many data sets of 50 to 500 rows, from the arrays to one summary frame.

Everybody runs 4 chains of 1,000 draws for each set, after 500 iterations of warm-up. Each side is timed twice
in a new process: first with empty caches, and then on other data. nutpie's loop is timed on a few sets, and
scaled up. NumPyro's chains are vectorised over all sets, which are padded to one size, and it summarises
on the device with means, deviations and split R-hat alone.
"""

import argparse
import atexit
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import numpy as np
import psutil

from benchmarks.cold import with_caches_in

MODELS = ("logistic", "intercepts")
COLUMNS, GROUPS = 5, 10
CHAINS, WARMUP, DRAWS = 4, 500, 1000
LOOPED_SETS = 12
MOST_ROWS = 500
WARMUP_DEPTH = 5  # of NumPyro's trees. Every transition waits for the deepest of all sets.


def simulate(name: str, count: int, seed: int) -> list[dict]:
    random, sets = np.random.default_rng(seed), []
    for rows in random.integers(50, MOST_ROWS + 1, count):
        if name == "logistic":
            x = np.column_stack([np.ones(rows), random.normal(size=(rows, COLUMNS - 1))])
            sets.append({"x": x, "y": 1 * (x @ random.normal(0, 0.7, COLUMNS) > random.logistic(size=rows))})
        else:
            group, x = random.integers(GROUPS, size=rows), random.normal(size=rows)
            y = 1 + 0.6 * random.normal(size=GROUPS)[group] + 0.4 * x + random.normal(size=rows)
            sets.append({"group": group, "x": x, "y": y})
    return sets


def in_numpyro(x, y, group=None, mask=True):
    import numpyro
    import numpyro.distributions as d

    if group is None:
        observed = d.Bernoulli(logits=x @ numpyro.sample("beta", d.Normal(0, 2).expand([COLUMNS])))
    else:
        level, beta = numpyro.sample("level", d.Normal(0, 5)), numpyro.sample("beta", d.Normal(0, 2))
        spread, noise = (numpyro.sample(name, d.HalfNormal(1)) for name in ("spread", "noise"))
        offsets = numpyro.sample("offsets", d.Normal().expand([GROUPS]))
        observed = d.Normal(level + spread * offsets[group] + beta * x, noise)
    numpyro.sample("y", observed.mask(mask), obs=y)


def in_pymc(x, y, group=None):
    import pymc as pm

    with pm.Model() as model:
        x, y = pm.Data("x", x), pm.Data("y", y)
        if group is None:
            pm.Bernoulli("seen", logit_p=x @ pm.Normal("beta", 0, 2, shape=COLUMNS), observed=y)
        else:
            level, beta = pm.Normal("level", 0, 5), pm.Normal("beta", 0, 2)
            spread, noise = (pm.HalfNormal(name, 1) for name in ("spread", "noise"))
            offsets = pm.Normal("offsets", shape=GROUPS)[pm.Data("group", group)]
            pm.Normal("seen", level + spread * offsets + beta * x, noise, observed=y)
    return model


# Each of these returns a function from data sets to the seconds that they took, and the means of beta.
Timed = Callable[[list[dict]], tuple[float, np.ndarray]]


def ours(front: str, device: str, notes: dict) -> Timed:
    import mixwell as mx

    __import__(front)
    mw, first = mx.connect(device=device), []
    mw.info()
    atexit.register(mw.close)

    def run(sets: list[dict]) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        if not first:
            first.append(
                mx.from_pymc(in_pymc(**sets[0]))
                if front == "pymc"
                else mx.from_numpyro(in_numpyro, **sets[0])
            )
        job = mw.submit_sample_batch([first[0].with_data(**data) for data in sets], variables=[], seed=1)
        submitted = time.perf_counter() - began
        summary = job.summary(progress=False)
        seconds = time.perf_counter() - began
        server = max(child.memory_info().rss for child in psutil.Process().children())
        notes.update(
            submit=round(submitted, 2), failed=job.status().failed, server_gib=round(server / 2**30, 2)
        )
        notes.update(median_least_ess=round(summary["ess_bulk"].groupby("entry").min().median()))
        return seconds, summary["mean"].xs("beta" if "group" in sets[0] else "beta[0]", level=1).to_numpy()

    return run


def nutpie_loop() -> Timed:
    import arviz
    import nutpie
    import pandas

    compiled = []

    def run(sets: list[dict]) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        compiled[:] = compiled or [nutpie.compile_pymc_model(in_pymc(**sets[0]))]
        looping, frames = time.perf_counter(), []
        for data in sets[:LOOPED_SETS]:
            options = {"chains": CHAINS, "tune": WARMUP, "draws": DRAWS, "seed": 1, "save_warmup": False}
            trace = nutpie.sample(compiled[0].with_data(**data), progress_bar=False, **options)
            frames.append(arviz.summary(trace, round_to="none"))
        means = pandas.concat(frames)["mean"]["beta" if "group" in sets[0] else "beta[0]"].to_numpy(float)
        return looping - began + (time.perf_counter() - looping) * len(sets) / LOOPED_SETS, means

    return run


def numpyro_vmap() -> Timed:
    import jax
    import jax.numpy as jnp
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import constrain_fn, potential_energy

    def chain(key, data):
        shapes = {"beta": (COLUMNS,)}
        if "group" in data:
            shapes = dict.fromkeys(["beta", "level", "spread", "noise"], ()) | {"offsets": (GROUPS,)}
        keys = jax.random.split(key, len(shapes))
        point = {
            x: jax.random.uniform(own, shapes[x], minval=-2, maxval=2)
            for x, own in zip(shapes, keys, strict=True)
        }
        start, transition = hmc(lambda q: potential_energy(in_numpyro, (), data, q), algo="NUTS")
        state = start(point, WARMUP, trajectory_length=None, max_tree_depth=(WARMUP_DEPTH, 10), rng_key=key)
        points = jax.lax.scan(
            lambda now, _: (after := transition(now), after.z), state, length=WARMUP + DRAWS
        )[1]
        return jax.vmap(lambda q: constrain_fn(in_numpyro, (), data, q))(
            jax.tree.map(lambda x: x[WARMUP:], points)
        )

    def summary(draws):
        halves = draws.reshape(2 * CHAINS, DRAWS // 2, -1)
        within = halves.var(1, ddof=1).mean(0)
        return jnp.stack(
            [halves.mean((0, 1)), halves.std((0, 1)), jnp.sqrt(1 + halves.mean(1).var(0) / within)]
        )

    @jax.jit
    @jax.vmap
    def fit(key, data):
        return jax.tree.map(summary, jax.vmap(chain, (0, None))(jax.random.split(key, CHAINS), data))

    def run(sets: list[dict]) -> tuple[float, np.ndarray]:
        began = time.perf_counter()
        means = jax.device_get(fit(jax.random.split(jax.random.key(1), len(sets)), padded(sets)))["beta"][
            :, 0, 0
        ]
        return time.perf_counter() - began, means

    return run


def padded(sets: list[dict]) -> dict:
    rows = np.arange(MOST_ROWS)
    data = {name: np.stack([each[name][rows % len(each[name])] for each in sets]) for name in sets[0]}
    return data | {"mask": rows < np.array([[len(each["y"])] for each in sets])}


def report_one(tool: str, name: str, counts: list[int], device: str) -> None:
    warnings.simplefilter("ignore")
    notes: dict = {}
    if tool == "numpyro":
        run = numpyro_vmap()
    else:
        run = nutpie_loop() if tool == "nutpie" else ours(tool.partition("-")[2], device, notes)
    for seed, count in enumerate(counts):
        seconds, means = run(simulate(name, count, seed))
        print(
            json.dumps(
                {"sets": count, "seconds": seconds, "means": means[:LOOPED_SETS].tolist(), "notes": notes}
            )
        )


def in_new_process(tool: str, name: str, counts: list[int], device: str) -> list[dict]:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | with_caches_in(cache) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        env["JAX_PLATFORMS"] = "" if tool == "numpyro" and device != "cpu" else "cpu"
        command = [
            sys.executable,
            "-m",
            "benchmarks.batch",
            "--one",
            tool,
            "--models",
            name,
            "--device",
            device,
        ]
        done = subprocess.run(
            [*command, "--counts", *map(str, counts)], env=env, stdout=subprocess.PIPE, check=True
        )
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{")]


def main() -> None:
    tools = ["mixwell-pymc", "nutpie", "mixwell-numpyro", "numpyro"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--counts", type=int, nargs="+", default=[1000, 1000], help="of sets, in each run")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return report_one(options.one, *options.models, options.counts, options.device)
    for name in options.models:
        first = None
        for tool in options.tools:
            runs = in_new_process(tool, name, options.counts, options.device)
            first = first or runs
            for run, own in zip(runs, first, strict=True):
                apart = np.abs(np.subtract(run["means"], own["means"])).max()
                line = f"{name:11}{tool:16}{run['sets']:7,} sets {run['seconds']:8.2f} s"
                print(
                    f"{line} {run['seconds'] / own['seconds']:6.1f}x; means {apart:.3f} apart",
                    run["notes"] or "",
                    flush=True,
                )


if __name__ == "__main__":
    main()
