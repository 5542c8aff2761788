"""The time of a gradient of all chains, against XLA's on the same device and in the same precision.

Mixwell's is the sampling time of a default run over a chain's mean number of steps. So it includes the
sampler's own work, and every wait for the slowest chain. XLA's is that of bare gradients in a compiled loop.
"""

import argparse
import functools
import os
import time
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model

import mixwell as mx
from benchmarks.everyday_models import NAMES, in_numpyro, simulate
from benchmarks.timing import Row

LOOPED_GRADIENTS = 20


def our_seconds(post: mx.Posterior) -> float:
    return post.sampling_seconds / post.stats["n_steps"].sum(1).mean()


def compile_xla(model: Callable[[], None], chains: int) -> Callable[[], float]:
    """Returns a function that times it."""
    info = initialize_model(jax.random.key(0), model, validate_grad=False)
    start, unravel = ravel_pytree(info.param_info.z)
    gradient = jax.vmap(jax.grad(lambda position: info.potential_fn(unravel(position))))

    def descend(positions: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, LOOPED_GRADIENTS, lambda _, q: q - 1e-12 * gradient(q), positions)

    starts = jnp.tile(0.1 * start, (chains, 1))
    with jax.default_matmul_precision("highest"):
        compiled = jax.jit(descend).lower(starts).compile()

    def once() -> float:
        began = time.perf_counter()
        compiled(starts).block_until_ready()
        return (time.perf_counter() - began) / LOOPED_GRADIENTS

    return lambda: min(once() for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mx.MixwellWarning)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with mx.connect(device=options.device) as mw:
        print(device := mw.info().device)
        numpyro.set_platform("cuda,cpu" if "cuda" in device else "cpu")
        for name in options.models:
            model = functools.partial(in_numpyro, name, simulate(name))
            post = mw.sample(mx.from_numpyro(model), seed=1, progress=False)
            with jax.enable_x64(post.precision == "float64"):
                peer_seconds = compile_xla(model, post.num_chains)()
            label = f"{name}, {post.num_chains} chains, {post.precision}"
            print(
                Row(label, our_seconds(post), "XLA", peer_seconds, 1 if "cuda" in device else None),
                flush=True,
            )


if __name__ == "__main__":
    main()
