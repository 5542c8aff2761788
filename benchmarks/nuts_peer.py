"""Runs NumPyro, ChEES-HMC or nutpie on one posterior, and saves its draws and its time, compiling left out.

It imports nothing of Mixwell, so it can run in an environment of its own.
usage: python -m benchmarks.nuts_peer LIBRARY FOLDER MODEL CHAINS ITERATIONS PRECISION OUTPUT.npz
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.posteriors import MODELS, SERIES, Statements, load

CORES = len(os.sched_getaffinity(0))


def numpyro_model(model, data, chains, precision):
    """NumPyro's potential, starting points and way back to named values, with a key for each chain."""
    import numpyro

    numpyro.set_host_device_count(chains if chains <= 8 else 1)
    numpyro.enable_x64(precision == "float64")
    import jax
    from numpyro.infer.util import initialize_model

    class Sites(Statements):
        xp, scan, logsumexp = jax.numpy, staticmethod(jax.lax.scan), staticmethod(jax.nn.logsumexp)

        def uniform(self, name, *shape):
            return numpyro.sample(name, self.d.Uniform().expand(shape))

        def factor(self, log_likelihood):
            numpyro.factor("y", log_likelihood)

        def variable(self, name, distribution, shape, positive):
            return numpyro.sample(name, distribution.expand(shape))

        def observe(self, distribution, y):
            numpyro.sample("y", distribution, obs=y)

    arrays = {key: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for key, x in data.items()}
    keys = jax.random.split(jax.random.PRNGKey(1), chains)
    return initialize_model(keys, lambda: model(Sites(numpyro.distributions), **arrays)), keys


def run_numpyro(model, data, chains, iterations, precision):
    info, keys = numpyro_model(model, data, chains, precision)
    import jax
    from numpyro.infer.hmc import hmc

    start, transition = hmc(info.potential_fn, algo="NUTS")

    def chain(key, point):
        state = start(point, iterations, trajectory_length=None, rng_key=key)
        _, points = jax.lax.scan(
            lambda now, _: (after := transition(now), after.z), state, length=2 * iterations
        )
        return jax.tree.map(lambda x: x[iterations:], points)

    # On the CPU each chain gets a core; on the GPU the chains are vectorised.
    run = jax.pmap(chain) if jax.default_backend() == "cpu" else jax.jit(jax.vmap(chain))
    return timed(run, info, keys, info.param_info.z)


def run_tuned_numpyro(model, data, chains, iterations, precision):
    """Times draws alone. One untimed chain on the CPU finds the step size, the metric and the starts."""
    import jax
    from numpyro.infer import MCMC, NUTS
    from numpyro.infer.hmc import hmc

    with jax.default_device(jax.devices("cpu")[0]):
        info, keys = numpyro_model(model, data, 1, precision)
        pilot = MCMC(
            NUTS(potential_fn=info.potential_fn),
            num_warmup=1000,
            num_samples=4 * chains,
            thinning=4,
            progress_bar=False,
        )
        pilot.run(keys[0], init_params=jax.tree.map(lambda x: x[0], info.param_info.z))
        points, tuned = jax.device_get((pilot.get_samples(), pilot.last_state.adapt_state))
    start, transition = hmc(info.potential_fn, algo="NUTS")

    def chain(key, point):
        settings = {"step_size": tuned.step_size, "inverse_mass_matrix": tuned.inverse_mass_matrix}
        fixed = {"adapt_step_size": False, "adapt_mass_matrix": False, "trajectory_length": None}
        state = start(point, 0, **settings, **fixed, rng_key=key)
        return jax.lax.scan(lambda now, _: (after := transition(now), after.z), state, length=iterations)[1]

    keys = jax.random.split(jax.random.PRNGKey(2), chains)
    return timed(jax.jit(jax.vmap(chain)), info, keys, jax.device_put(points))


def run_chees(model, data, chains, iterations, precision):
    """The sampler that was made for many chains on a GPU: all take the same number of steps."""
    info, keys = numpyro_model(model, data, chains, precision)
    import blackjax
    import jax
    import optax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    def density(point):
        return -info.potential_fn(point)

    def all_chains(key, points):
        tuning_key, sampling_key = jax.random.split(key)
        quiet = get_filter_adapt_info_fn()
        tuning = blackjax.chees_adaptation(
            density, chains, mass_matrix_estimation="diagonal", adaptation_info_fn=quiet
        )
        (states, settings), _ = tuning.run(tuning_key, points, 0.01, optax.adam(0.1), iterations)
        transition = jax.vmap(blackjax.dhmc(density, **settings).step)
        _, draws = jax.lax.scan(
            lambda now, own: (after := transition(own, now)[0], after.position),
            states,
            jax.random.split(sampling_key, (iterations, chains)),
        )
        return jax.tree.map(lambda x: x.swapaxes(0, 1), draws)

    return timed(jax.jit(all_chains), info, keys[0], info.param_info.z)


def timed(run, info, *arguments):
    import jax

    compiled = run.lower(*arguments).compile()
    wait_for_turn()
    began = time.perf_counter()
    points = jax.block_until_ready(compiled(*arguments))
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
    runs = {
        "numpyro": run_numpyro,
        "tuned-numpyro": run_tuned_numpyro,
        "chees": run_chees,
        "nutpie": run_nutpie,
    }
    run = runs[library]
    seconds, draws = run(
        (MODELS | SERIES)[name], load(Path(folder), name), int(chains), int(iterations), precision
    )
    np.savez(output, seconds=seconds, **{name: np.asarray(values) for name, values in draws.items()})
