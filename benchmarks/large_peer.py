"""The large posteriors' data, and NumPyro's vectorised NUTS on them, with compiling left out of its time.

It imports nothing of Mixwell, so it can run in an environment of its own.
usage: python -m benchmarks.large_peer MODEL ROWS CHAINS ITERATIONS OUTPUT.npz
"""

import sys
import time

import numpy as np

from benchmarks.nuts_peer import wait_for_turn

COLUMNS = 50
GROUP_COLUMNS = 5
ROWS_PER_GROUP = 25
JUDGED_GROUPS = slice(None, None, 50)  # both sides are judged on these, and on everything else


def simulate(name: str, rows: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, COLUMNS if name == "logistic" else GROUP_COLUMNS), np.float32)
    data, logits = {"x": x}, x @ (0.3 * random.standard_normal(x.shape[1], np.float32))
    if name == "hierarchical":
        data["group"] = random.integers(rows // ROWS_PER_GROUP, size=rows)
        logits += (0.7 * random.standard_normal(rows // ROWS_PER_GROUP) - 0.4)[data["group"]]
    return data | {"y": (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.float32)}


def run(name, rows, chains, iterations):
    import jax
    import jax.numpy as jnp
    from numpyro.infer.hmc import hmc

    data = {key: jnp.asarray(values) for key, values in simulate(name, rows).items()}
    shapes = {"beta": data["x"].shape[1:]}
    if name == "hierarchical":
        shapes |= {"mu": (), "tau": (), "z": (rows // ROWS_PER_GROUP,)}

    def potential(data, beta, mu=None, tau=None, z=None):
        logits, energy = jnp.dot(data["x"], beta, precision="highest"), (beta * beta).sum() / 50
        if z is not None:
            logits += mu + jnp.exp(tau) * z[data["group"]]
            energy += mu * mu / 50 + jnp.exp(2 * tau) / 2 - tau + (z * z).sum() / 2
        return energy + (jax.nn.softplus(logits) - data["y"] * logits).sum()

    def judged(point):
        return (
            point | {"tau": jnp.exp(point["tau"]), "z": point["z"][JUDGED_GROUPS]} if "z" in point else point
        )

    def chain(key, data):
        start, transition = hmc(lambda point: potential(data, **point), algo="NUTS")
        key, *keys = jax.random.split(key, len(shapes) + 1)
        point = {
            k: jax.random.uniform(r, shapes[k], minval=-2, maxval=2)
            for k, r in zip(shapes, keys, strict=True)
        }
        state = start(point, iterations, trajectory_length=None, rng_key=key)
        _, (points, steps) = jax.lax.scan(
            lambda now, _: (after := transition(now), (judged(after.z), after.num_steps)),
            state,
            length=2 * iterations,
        )
        return jax.tree.map(lambda x: x[iterations:], points), steps

    keys = jax.random.split(jax.random.PRNGKey(1), chains)
    compiled = jax.jit(jax.vmap(chain, (0, None))).lower(keys, data).compile()
    wait_for_turn()
    began = time.perf_counter()
    points, steps = jax.block_until_ready(compiled(keys, data))
    return {"seconds": time.perf_counter() - began, "rounds": np.asarray(steps).max(0).sum(), **points}


if __name__ == "__main__":
    model, *sizes, output = sys.argv[1:]
    np.savez(output, **{key: np.asarray(value) for key, value in run(model, *map(int, sizes)).items()})
