"""Times NumPyro's SVI on one posterior, up to the first step at which its ELBO is within a nat of the best.

It imports nothing of Mixwell, so it can run in an environment of its own. The search for the best learning
rate is read from SEARCH.json if that exists, and otherwise saved there.
usage: python -m benchmarks.vi_peer FOLDER MODEL FAMILY PARTICLES RIVAL_ELBO SEARCH.json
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


class Peer:
    def __init__(self, name: str, data: dict, family: str, particles: int) -> None:
        def model():
            arrays = {
                key: jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for key, x in data.items()
            }
            MODELS[name](Sites(numpyro.distributions), **arrays)

        self.model, self.particles = model, particles
        self.guide = GUIDES[family](model, init_loc_fn=init_to_feasible)
        self.first = self.svi(RATES[0])
        self.start = self.first.init(jax.random.PRNGKey(1))

    def svi(self, rate) -> SVI:
        return SVI(self.model, self.guide, numpyro.optim.Adam(rate), Trace_ELBO(self.particles))

    def advance(self, state, rate, steps):
        svi = self.svi(rate)
        svi.constrain_fn = self.first.constrain_fn
        return jax.lax.fori_loop(0, steps, lambda _, now: svi.update(now)[0], state)

    def elbo(self, state):
        parameters = self.first.get_params(state)
        return -Trace_ELBO(JUDGING_DRAWS).loss(jax.random.PRNGKey(2), parameters, self.model, self.guide)

    def search(self, rival_elbo: float) -> dict:
        """The best final ELBO, and the rate that comes within a nat of it, or of the rival's, soonest."""
        advance, elbo = jax.jit(self.advance), jax.jit(self.elbo)
        marks = np.unique(np.geomspace(30, STEPS, 120).astype(int)).tolist()
        paths = {rate: [self.start] for rate in RATES}
        for rate, states in paths.items():
            for steps in np.diff(marks, prepend=0):
                states.append(advance(states[-1], rate, steps))
        final = float(np.nanmax([elbo(states[-1]) for states in paths.values()]))
        goal, arrivals = max(final, rival_elbo) - 1, {}
        for rate, states in paths.items():
            if mark := next(
                (m for m, state in zip(marks, states[1:], strict=True) if elbo(state) >= goal), 0
            ):
                arrivals[rate] = mark
        rate = min(arrivals, key=arrivals.get, default=RATES[-1])
        return {"elbo": final, "arrivals": arrivals, "rate": rate, "steps": arrivals.get(rate, STEPS)}

    def timed(self, rate: float, steps: int) -> dict:
        """One compiled loop of known length, with nothing judged on the way."""
        start = jax.device_put(self.start, jax.devices()[0])
        run = jax.jit(lambda state: self.advance(state, rate, steps)).lower(start).compile()
        wait_for_turn()
        times = []
        while len(times) < 6 and sum(times) < 1:
            began = time.perf_counter()
            (device,) = jax.block_until_ready(run(start)).rng_key.devices()
            times.append(time.perf_counter() - began)
        return {"seconds": statistics.median(times[1:] or times), "platform": device.platform}


if __name__ == "__main__":
    folder, name, family, particles, rival_elbo, saved = sys.argv[1:]
    numpyro.enable_x64()
    # What is not timed stays off the GPU. The random numbers are the same.
    with jax.default_device(jax.devices("cpu")[0]):
        peer = Peer(name, load(Path(folder), name), family, int(particles))
        if not Path(saved).exists():
            Path(saved).write_text(json.dumps(peer.search(float(rival_elbo))))
    found = json.loads(Path(saved).read_text())
    print(json.dumps(found | peer.timed(found["rate"], found["steps"])))
