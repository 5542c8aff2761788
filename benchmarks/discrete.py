"""Models with discrete latents against the same models summed by hand, in smallest bulk ESS per second.

Both go through the client on default settings. The time is that of the whole `sample` call, with the kernel
compiled. Reading the latents comes after that, and is timed apart.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
from numpyro import plate, sample
from numpyro.contrib.control_flow import scan

import mixwell as mx

BAR = 1.5  # times the wait for the same ESS


def latent_classes(rows: int, by_hand: bool) -> Any:
    """Three classes and eight yes-or-no items, in PyMC. The priors tell the classes apart."""
    random = np.random.default_rng(0)
    rates = np.where(np.arange(8) % 3 == np.arange(3)[:, None], 0.85, 0.2)
    answers = (random.random((rows, 8)) < rates[random.choice(3, rows, p=[0.5, 0.3, 0.2])]).astype(int)
    with pm.Model() as model:
        shares, rate = pm.Dirichlet("shares", np.ones(3)), pm.Beta("rate", 20 * rates, 20 * (1 - rates))
        if by_hand:
            each = pm.logp(pm.Bernoulli.dist(rate), answers[:, None]).sum(-1)
            pm.Potential("y", pm.math.logsumexp(pm.math.log(shares) + each, axis=1))
        else:
            pm.Bernoulli("y", rate[pm.Categorical("z", shares, shape=rows)], observed=answers)
    return mx.from_pymc(model)


def switching_regression(rows: int, by_hand: bool) -> Any:
    random, slopes = np.random.default_rng(1), np.array([-2.0, 0.5, 3.0])
    x = random.normal(size=rows)
    y = random.normal(slopes[random.integers(3, size=rows)] * x, 0.7)

    def model() -> None:
        shares, slope = (
            sample("shares", dist.Dirichlet(jnp.ones(3))),
            sample("slope", dist.Normal(slopes, 0.1)),
        )
        scale = sample("scale", dist.HalfNormal().expand([3]))
        if by_hand:
            each = dist.Normal(slope * x[:, None], scale).log_prob(y[:, None])
            numpyro.factor("y", jax.nn.logsumexp(jnp.log(shares) + each, 1))
            return
        with plate("rows", rows):
            z = sample("z", dist.Categorical(shares))
            sample("y", dist.Normal(slope[z] * x, scale[z]), obs=y)

    return mx.from_numpyro(model)


def hidden_markov(rows: int, by_hand: bool) -> Any:
    random, means = np.random.default_rng(2), np.array([-2.0, 0.0, 2.5])
    y = random.normal(
        means[np.cumsum((random.random(rows // 4) < 0.2) * random.integers(1, 3, rows // 4)) % 3], 0.7
    )

    def model() -> None:
        moves, mean = (
            sample("moves", dist.Dirichlet(jnp.ones(3)).expand([3])),
            sample("mean", dist.Normal(means, 0.1)),
        )
        scale = sample("scale", dist.HalfNormal())

        def forward(state: Any, each: Any) -> tuple[Any, None]:
            return jax.nn.logsumexp(state[:, None] + jnp.log(moves), 0) + each, None

        def step(state: Any, value: Any) -> tuple[Any, None]:
            state = sample("z", dist.Categorical(moves[state]))
            sample("y", dist.Normal(mean[state], scale), obs=value)
            return state, None

        if by_hand:
            each = dist.Normal(mean, scale).log_prob(y[:, None])
            numpyro.factor(
                "y", jax.nn.logsumexp(jax.lax.scan(forward, jnp.log(moves[0]) + each[0], each[1:])[0])
            )
        else:
            scan(step, 0, y)

    return mx.from_numpyro(model)


MODELS: dict[str, Callable[[int, bool], Any]] = {
    make.__name__: make for make in (latent_classes, switching_regression, hidden_markov)
}


def timed(mw: mx.Connection, target: Any, seed: int) -> tuple[float, float, mx.Posterior]:
    """The seconds of a call, and its ESS per second."""
    start = time.perf_counter()
    post = mw.sample(target, seed=seed)
    seconds = time.perf_counter() - start
    return seconds, post.summary(list(target.layout))["ess_bulk"].min() / seconds, post


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", mx.MixwellWarning)
    with mx.connect(device=options.device) as mw:
        print(mw.info().device)
        for name in options.models:
            targets = [MODELS[name](options.rows, by_hand) for by_hand in (False, True)]
            for target in targets:
                mw.sample(target, draws=10, warmup=100).delete()  # compiles
            runs = [[timed(mw, target, seed) for target in targets] for seed in range(options.repeats)]
            (seconds, rate), (hand_seconds, hand_rate) = (
                [statistics.median(run[side][part] for run in runs) for part in (0, 1)] for side in (0, 1)
            )
            start, ours, theirs = time.perf_counter(), *(post for *_, post in runs[-1])
            latents = ours["z"]
            reading = time.perf_counter() - start
            one, other = (post.summary(list(targets[0].layout)) for post in (ours, theirs))
            z = ((one["mean"] - other["mean"]) / np.hypot(one["mcse_mean"], other["mcse_mean"])).abs().max()
            print(
                f"{name:21}{rate:9,.0f}/s in {seconds:5.2f} s | "
                f"by hand {hand_rate:9,.0f}/s in {hand_seconds:5.2f} s, z {z:.1f} | "
                f"{hand_rate / rate:.2f}x the wait, bar {BAR}x: "
                f"{'met' if hand_rate <= BAR * rate else 'MISSED'} | "
                f"{latents.size:,} latents in {reading:.2f} s",
                flush=True,
            )
            for *_, post in (side for run in runs for side in run):
                post.delete()


if __name__ == "__main__":
    main()
