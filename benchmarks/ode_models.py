"""Three models with differential equations, in NumPyro, with simulated data. stan/ has the same in Stan.

Every parameter is unbounded, and both languages declare them in one order, so all share their positions.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import sample
from scipy.integrate import solve_ivp

SOLVER = {"rtol": 1e-6, "atol": 1e-6}


def predators(y, t, p):
    return [(p[0] - p[1] * y[1]) * y[0], (p[3] * y[0] - p[2]) * y[1]]


def epidemic(y, t, p, population):
    infections = p[0] * y[0] * y[1] / population
    return [-infections, infections - p[1] * y[1], p[1] * y[1]]


def compartments(y, t, p):
    absorbed, exchanged = p[0] * y[0], p[2] * y[1] - p[3] * y[2]
    return [-absorbed, absorbed - p[1] * y[1] - exchanged, exchanged]


def solved(flow, y0, times, *args):
    """At time 0, and then at `times`."""
    return odeint(lambda *x: jnp.stack(flow(*x)), y0, np.r_[0.0, times], *args, **SOLVER)


def lotka_volterra(times, log_counts):
    log_rates = sample("log_rates", dist.Normal(np.log([1, 0.05, 1, 0.05]), 0.5))
    log_first = sample("log_first", dist.Normal(np.log([10, 10]), 1))
    log_noise = sample("log_noise", dist.Normal(-np.ones(2), 1))
    sizes = solved(predators, jnp.exp(log_first), times, jnp.exp(log_rates))
    sample("log_counts", dist.Normal(jnp.log(sizes), jnp.exp(log_noise)), obs=log_counts)


def sir(times, population, cases):
    log_rates = sample("log_rates", dist.Normal(np.log([0.6, 0.2]), 0.5))
    first = jnp.exp(sample("log_first", dist.Normal(1, 1)))
    dispersion = jnp.exp(sample("log_dispersion", dist.Normal(3, 1)))
    sizes = solved(
        epidemic, jnp.stack([population - first, first, 0.0]), times, jnp.exp(log_rates), population
    )
    sample("cases", dist.NegativeBinomial2(sizes[1:, 1], dispersion), obs=cases)


def dosing(times, doses, log_levels):
    log_rates = sample("log_rates", dist.Normal(np.log([1, 0.3, 0.3, 0.2]), 0.5))
    log_spreads = sample("log_spreads", dist.Normal(np.log(np.full(4, 0.25)), 0.3))
    scores = sample("scores", dist.Normal(np.zeros((len(doses), 4)), 1))
    noise = jnp.exp(sample("log_noise", dist.Normal(-2, 1)))
    levels = jax.vmap(lambda dose, p: solved(compartments, jnp.stack([dose, 0.0, 0.0]), times, p)[1:, 1])(
        doses, jnp.exp(log_rates + jnp.exp(log_spreads) * scores)
    )
    sample("log_levels", dist.Normal(jnp.log(levels), noise), obs=log_levels)


MODELS = {model.__name__: model for model in (lotka_volterra, sir, dosing)}


def simulate(name: str) -> dict:
    random = np.random.default_rng(0)

    def truth(flow, y0, times, *args):
        return solve_ivp(lambda t, y: flow(y, t, *args), (0, times[-1]), y0, t_eval=times, rtol=1e-9).y.T

    if name == "lotka_volterra":
        sizes = truth(predators, [33, 6], np.arange(21.0), [0.55, 0.028, 0.8, 0.024])
        return {"times": np.arange(1.0, 21), "log_counts": random.normal(np.log(sizes), 0.25)}
    if name == "sir":
        times, population = np.arange(1.0, 51), 10_000.0
        infected = truth(epidemic, [population - 4, 4, 0], times, [0.5, 0.17], population)[:, 1]
        cases = random.negative_binomial(25, 25 / (25 + infected))
        return {"times": times, "population": population, "cases": cases}
    times, doses = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24]), random.uniform(5, 15, 100)
    rates = [1.2, 0.25, 0.4, 0.15] * random.lognormal(0, 0.25, (100, 4))
    levels = [truth(compartments, [x, 0, 0], times, p)[:, 1] for x, p in zip(doses, rates, strict=True)]
    return {"times": times, "doses": doses, "log_levels": random.normal(np.log(levels), 0.15)}
