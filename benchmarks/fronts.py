"""Radon as PyMC and NumPyro users write it: its speed beside the torch model's, and its wait beside nutpie's.

Speed is the smallest bulk ESS per second, as in benchmarks.nuts. The wait runs from a built PyMC model to a
printed summary, at each sampler's defaults: first with every cache empty, then again for a new model object.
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
from benchmarks.posteriors import load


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


def waits(data: dict, address: str) -> None:
    """Of nutpie if there is no address. Runs in a process of its own, and starts when it is told to."""
    import arviz

    if address:
        mw = mx.connect(address)
    else:
        import nutpie
    sys.stdin.readline()
    for label in "empty caches", "second time":
        model, began = in_pymc(**data), time.perf_counter()
        if address:
            target, prepared = mx.from_pymc(model), time.perf_counter()
            summary = mw.sample(target, progress=False).summary()
        else:
            compiled, prepared = nutpie.compile_pymc_model(model), time.perf_counter()
            summary = arviz.summary(nutpie.sample(compiled, progress_bar=False), round_to="none")
        print(
            f"{'mixwell' if address else 'nutpie':8}{label:13} {time.perf_counter() - began:6.2f} s to the summary, "
            f"{prepared - began:.2f} s of it to {'trace' if address else 'compile'}; smallest bulk ESS "
            f"{np.min(summary['ess_bulk']):,.0f}, beta {summary.loc['beta', 'mean']:.3f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with posteriordb's JSON data files")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--chains", type=int, nargs="*", default=[64, 1024])
    parser.add_argument("--without-nutpie", action="store_true")
    parser.add_argument("--waits", help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = load(options.data, "radon")
    warnings.simplefilter("ignore", mx.MixwellWarning)
    if options.waits is not None:
        return waits(data, options.waits)

    from benchmarks.nuts import ours, torch_model
    from mixwell_kernels.runtime import select_device
    from tests.serving import running_server

    device = select_device(options.device)
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"MIXWELL_CACHE_DIR": cache, "NUMBA_CACHE_DIR": cache}
        env["PYTENSOR_FLAGS"] = f"base_compiledir={cache}"
        serving = running_server("--device", str(device), env=env, stderr=subprocess.DEVNULL)
        with serving as server, mx.connect(server.address) as mw:
            command = [sys.executable, "-m", "benchmarks.fronts", str(options.data), "--waits"]
            addresses = [server.address, ""][: 2 - options.without_nutpie]
            children = [subprocess.Popen([*command, a], stdin=subprocess.PIPE, env=env) for a in addresses]
            models = {"torch": torch_model("radon", data), "PyMC": mx.from_pymc(in_pymc(**data))}
            models["NumPyro"] = mx.from_numpyro(in_numpyro, **data)
            print(mw.info().device, f"and {len(os.sched_getaffinity(0))} cores", flush=True)
            for child in children:
                child.communicate(b"\n")
            for chains in options.chains:
                runs = {name: ours(mw, model, chains, device) for name, model in models.items()}
                for name, (run, _, precision) in runs.items():
                    print(
                        f"{name:8}{chains:5} chains {precision} {run.rate:11,.0f}/s in {run.seconds:6.3f} s, "
                        f"{run.rate / runs['torch'][0].rate:.2f} of torch's, z {run.disagreement(runs['torch'][0]):.1f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
