"""Times NumPyro's SVI on one posterior, up to the first step at which its ELBO is within a nat of the best.

It imports nothing of Mixwell, so it can run in an environment of its own.
usage: python -m benchmarks.vi_peer FOLDER MODEL FAMILY PARTICLES RIVAL_ELBO
"""

import json
import statistics
import sys
import time
from pathlib import Path

import jax
import numpy as np
import numpyro
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_feasible

from benchmarks.nuts_peer import wait_for_turn
from benchmarks.posteriors import MODELS, Statements, load

RATES = (0.03, 0.01, 0.003)
STEPS = 10_000
JUDGING_DRAWS = 1024
GUIDES = {"meanfield": autoguide.AutoDiagonalNormal, "fullrank": autoguide.AutoMultivariateNormal}


class Sites(Statements):
    def variable(self, name, distribution, shape, positive):
        return numpyro.sample(name, distribution.expand(shape).to_event())

    def observe(self, distribution, y):
        numpyro.sample("y", distribution.to_event(), obs=y)


def race(name: str, data: dict, family: str, particles: int, rival_elbo: float) -> dict:
    def model():
        arrays = {key: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for key, x in data.items()}
        MODELS[name](Sites(numpyro.distributions), **arrays)

    guide = GUIDES[family](model, init_loc_fn=init_to_feasible)

    def svi(rate):
        return SVI(model, guide, numpyro.optim.Adam(rate), Trace_ELBO(particles))

    # The search for the best rate is not timed, so it stays off the GPU. The random numbers are the same.
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    first = svi(RATES[0])
    start = first.init(jax.random.PRNGKey(1))

    def stepper(rate):
        at_rate = svi(rate)
        at_rate.constrain_fn = first.constrain_fn
        return lambda _, state: at_rate.update(state)[0]

    @jax.jit
    def advance(state, rate, steps):
        return jax.lax.fori_loop(0, steps, stepper(rate), state)

    @jax.jit
    def elbo(state):
        return -Trace_ELBO(JUDGING_DRAWS).loss(jax.random.PRNGKey(2), first.get_params(state), model, guide)

    marks = np.unique(np.geomspace(30, STEPS, 120).astype(int)).tolist()
    paths = {rate: [start] for rate in RATES}
    for rate, states in paths.items():
        for steps in np.diff(marks, prepend=0):
            states.append(advance(states[-1], rate, steps))
    final = float(np.nanmax([elbo(states[-1]) for states in paths.values()]))
    goal, arrivals = max(final, rival_elbo) - 1, {}
    for rate, states in paths.items():
        if mark := next((m for m, state in zip(marks, states[1:], strict=True) if elbo(state) >= goal), None):
            arrivals[rate] = mark
    rate = min(arrivals, key=arrivals.get, default=RATES[-1])
    steps = arrivals.get(rate, STEPS)

    # Timed as one compiled loop of known length, with nothing judged on the way.
    jax.config.update("jax_default_device", jax.devices()[0])
    start = jax.device_put(start, jax.devices()[0])
    run = jax.jit(lambda state: jax.lax.fori_loop(0, steps, stepper(rate), state))
    (device,) = jax.block_until_ready(run(start)).rng_key.devices()
    wait_for_turn()
    times = []
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(run(start))
        times.append(time.perf_counter() - began)
    return {
        "seconds": statistics.median(times),
        "steps": steps,
        "rate": rate,
        "arrivals": arrivals,
        "elbo": final,
        "platform": device.platform,
    }


if __name__ == "__main__":
    folder, name, family, particles, rival_elbo = sys.argv[1:]
    numpyro.enable_x64()
    print(json.dumps(race(name, load(Path(folder), name), family, int(particles), float(rival_elbo))))
