"""Radon in PyMC, NumPyro and Stan: its speed beside the torch model's, and its wait beside nutpie's.

Speed is the smallest bulk ESS per second, as in benchmarks.nuts. The wait runs from a built PyMC model to a
printed summary, at each sampler's defaults: first with every cache empty, then again for a new model object.
`rows` times a whole fit with a new number of rows beside a repeat, each from a new model object.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pymc as pm

import mixwell as mx
from benchmarks.cold import with_caches_in
from benchmarks.posteriors import load
from mixwell.modeling.targets import Target

FRONTS = ["pymc", "numpyro", "stan"]


def in_pymc(y, county, floor, counties):
    with pm.Model(coords={"county": range(counties), "house": range(len(y))}) as model:
        county, floor = pm.Data("county_of", county, dims="house"), pm.Data("floor", floor, dims="house")
        levels = pm.Normal("mu", 0, 10) + pm.HalfNormal("spread", 1) * pm.Normal("offsets", dims="county")
        mean = levels[county] + pm.Normal("beta", 0, 10) * floor
        pm.Normal("y", mean, pm.HalfNormal("sigma", 1), observed=y, dims="house")
    return model


def in_numpyro(y, county, floor, counties):
    from numpyro import plate, sample
    from numpyro.distributions import HalfNormal, Normal

    mu, spread = sample("mu", Normal(0, 10)), sample("spread", HalfNormal(1))
    with plate("county", counties):
        levels = mu + spread * sample("offsets", Normal(0, 1))
    beta, sigma = sample("beta", Normal(0, 10)), sample("sigma", HalfNormal(1))
    with plate("house", len(y)):
        sample("y", Normal(levels[county] + beta * floor, sigma), obs=y)


def in_stan(y, county, floor, counties):
    data = {"N": len(y), "J": counties, "county": np.asarray(county) + 1, "ground": floor, "y": y}
    return mx.from_stan(Path(__file__).with_name("stan") / "radon.stan", data)


def waits(data: dict, address: str) -> None:
    """Of nutpie if there is no address. Imports are not timed."""
    import arviz

    if address:
        mw = mx.connect(address)
    else:
        import nutpie
    for label in "empty caches", "second time":
        model, began = in_pymc(**data), time.perf_counter()
        if address:
            target, prepared = mx.from_pymc(model), time.perf_counter()
            summary = mw.sample(target, progress=False).summary()
        else:
            compiled, prepared = nutpie.compile_pymc_model(model), time.perf_counter()
            summary = arviz.summary(nutpie.sample(compiled, progress_bar=False), round_to="none")
        seconds, name = time.perf_counter() - began, "mixwell" if address else "nutpie"
        print(
            f"{name:8}{label:13} {seconds:6.2f} s to the summary, {prepared - began:.2f} s of it to prepare; "
            f"smallest bulk ESS {np.min(summary['ess_bulk']):,.0f}, beta {summary.loc['beta', 'mean']:.3f}",
            flush=True,
        )


def compare_waits(folder: Path, device: str) -> None:
    from tests.serving import running_server

    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | with_caches_in(cache)
        with running_server("--device", device, env=env, stderr=subprocess.DEVNULL) as server:
            for address in server.address, "":
                command = [sys.executable, "-m", "benchmarks.fronts", "one-wait", str(folder)]
                subprocess.run([*command, "--address", address], env=env, check=True)


def target_of(front: str, data: dict) -> Target:
    from benchmarks.nuts import torch_model

    if front == "pymc":
        return mx.from_pymc(in_pymc(**data))
    if front == "numpyro":
        return mx.from_numpyro(in_numpyro, **data)
    return in_stan(**data) if front == "stan" else torch_model("radon", data)


def compare_rows(data: dict, options: argparse.Namespace) -> None:
    def seconds(front: str, dropped: int) -> float:
        own = {name: x[dropped:] if np.ndim(x) else x for name, x in data.items()}
        began = time.perf_counter()
        mw.sample(target_of(front, own), seed=1, progress=False).load()
        return time.perf_counter() - began

    with mx.connect(device=options.device) as mw:
        print(mw.info().device)
        for front in "torch", *options.fronts:
            seconds(front, 0)  # compiles
            repeat, new = np.median([[seconds(front, 0), seconds(front, k)] for k in (1, 7, 30)], 0)
            print(
                f"{front:8}a repeat {repeat:.3f} s, a new row count {new:.3f} s: {new / repeat:.2f}x",
                flush=True,
            )


def compare_speeds(data: dict, options: argparse.Namespace) -> None:
    from benchmarks.nuts import ours
    from mixwell_kernels.runtime import select_device

    device = select_device(options.device)
    models = {front: target_of(front, data) for front in ("torch", *options.fronts)}
    with mx.connect(options.address) if options.address else mx.connect(device=str(device)) as mw:
        print(mw.info().device)
        for chains in options.chains:
            runs = {}
            for name, model in models.items():
                run, _, precision = ours(mw, model, chains, device)
                first = runs.setdefault("torch", run)
                print(
                    f"{name:8}{chains:5} chains {precision} {run.rate:11,.0f}/s in {run.seconds:6.3f} s, "
                    f"{run.rate / first.rate:.2f} of torch's, z {run.disagreement(first):.1f}",
                    flush=True,
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contest", choices=["speed", "rows", "wait", "one-wait"])
    parser.add_argument("data", type=Path, help="a folder with posteriordb's JSON data files")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--address", default="", help="a running server, for speed and one-wait")
    parser.add_argument("--chains", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--fronts", nargs="+", choices=FRONTS, default=FRONTS)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mx.MixwellWarning)
    if options.contest == "speed":
        compare_speeds(load(options.data, "radon"), options)
    elif options.contest == "rows":
        compare_rows(load(options.data, "radon"), options)
    elif options.contest == "wait":
        compare_waits(options.data, options.device)
    else:
        waits(load(options.data, "radon"), options.address)


if __name__ == "__main__":
    main()
