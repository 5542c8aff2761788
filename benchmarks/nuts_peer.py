"""Runs NumPyro or nutpie on one posterior, and saves its draws and its time, compiling left out.

It imports nothing of Mixwell, so it can run in an environment of its own.
usage: python -m benchmarks.nuts_peer LIBRARY FOLDER MODEL CHAINS ITERATIONS PRECISION OUTPUT.npz
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.posteriors import MODELS, Statements, load

CORES = len(os.sched_getaffinity(0))


def run_numpyro(model, data, chains, iterations, precision):
    import numpyro

    numpyro.set_host_device_count(chains if chains <= 8 else 1)
    numpyro.enable_x64(precision == "float64")
    import jax
    from numpyro.infer.hmc import hmc
    from numpyro.infer.util import initialize_model

    class Sites(Statements):
        def variable(self, name, distribution, shape, positive):
            return numpyro.sample(name, distribution.expand(shape))

        def observe(self, distribution, y):
            numpyro.sample("y", distribution, obs=y)

    arrays = {key: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for key, x in data.items()}
    keys = jax.random.split(jax.random.PRNGKey(1), chains)
    info = initialize_model(keys, lambda: model(Sites(numpyro.distributions), **arrays))
    start, transition = hmc(info.potential_fn, algo="NUTS")

    def chain(key, point):
        state = start(point, iterations, trajectory_length=None, rng_key=key)
        _, points = jax.lax.scan(
            lambda now, _: (after := transition(now), after.z), state, length=2 * iterations
        )
        return jax.tree.map(lambda x: x[iterations:], points)

    # On the CPU each chain gets a core; on the GPU the chains are vectorised.
    run = jax.pmap(chain) if jax.default_backend() == "cpu" else jax.jit(jax.vmap(chain))
    compiled = run.lower(keys, info.param_info.z).compile()
    wait_for_turn()
    began = time.perf_counter()
    points = jax.block_until_ready(compiled(keys, info.param_info.z))
    seconds = time.perf_counter() - began
    return seconds, jax.vmap(jax.vmap(info.postprocess_fn))(jax.device_get(points))


def run_nutpie(model, data, chains, iterations, precision):
    import nutpie
    import pymc

    class Variables:
        def normal(self, name, mean, scale, *shape):
            return pymc.Normal(name, mean, scale, shape=shape)

        def half_normal(self, name, scale, *shape):
            return pymc.HalfNormal(name, scale, shape=shape)

        def half_cauchy(self, name, scale, *shape):
            return pymc.HalfCauchy(name, scale, shape=shape)

        def log_normal(self, name, scale, *shape):
            return pymc.LogNormal(name, 0, scale, shape=shape)

        def observe_normal(self, y, mean, scale):
            pymc.Normal("y", mean, scale, observed=y)

        def observe_logits(self, y, logits):
            pymc.Bernoulli("y", logit_p=logits, observed=y)

    with pymc.Model() as stated:
        model(Variables(), **data)
    compiled = nutpie.compile_pymc_model(stated)
    settings = {"chains": chains, "cores": CORES, "seed": 1, "progress_bar": False, "save_warmup": False}
    nutpie.sample(compiled, draws=10, tune=10, **settings)
    wait_for_turn()
    began = time.perf_counter()
    nutpie.sample(compiled, draws=iterations, tune=iterations, return_raw_trace=True, **settings)
    seconds = time.perf_counter() - began
    # The same seed gives the same draws again, with the conversion to ArviZ left out of the time.
    posterior = nutpie.sample(compiled, draws=iterations, tune=iterations, **settings).posterior
    return seconds, {variable.name: posterior[variable.name].values for variable in stated.free_RVs}


def wait_for_turn():
    """Peers compile side by side, and are timed one at a time."""
    print("ready", flush=True)
    sys.stdin.readline()


if __name__ == "__main__":
    library, folder, name, chains, iterations, precision, output = sys.argv[1:]
    run = {"numpyro": run_numpyro, "nutpie": run_nutpie}[library]
    seconds, draws = run(MODELS[name], load(Path(folder), name), int(chains), int(iterations), precision)
    np.savez(output, seconds=seconds, **{name: np.asarray(values) for name, values in draws.items()})
