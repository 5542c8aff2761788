"""Ordinary applied models on simulated data, each as a NumPyro user and a PyMC user would write it.

A library is imported only by the functions that use it, so that a peer's environment needs only its own.
"""

import numpy as np

FREQUENCIES = 24  # of the process with basis functions
HARMONICS = 4  # of the season, which give the filter 10 states


def simulate(name: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(7)
    if name in ("exact_process", "basis_process"):
        x = random.uniform(-5, 5, 150 if name == "exact_process" else 3000)
        return {"x": x, "y": np.cos(1.3 * x) + 0.2 * x + 0.4 * random.normal(size=len(x))}
    if name == "kalman_filter":
        weeks = np.arange(120)
        level = np.cumsum(0.02 + 0.15 * random.normal(size=len(weeks)))
        return {"y": level + np.cos(2 * np.pi * weeks / 13) + 0.25 * random.normal(size=len(weeks))}
    if name == "horseshoe":
        x = random.normal(size=(120, 250))
        return {"x": x, "y": x[:, :4] @ [1.5, -1.0, 0.8, 2.0] + 0.7 * random.normal(size=len(x))}
    if name == "growth_curves":
        child, age = random.integers(150, size=3000), random.uniform(-1, 1, 3000)
        own = random.multivariate_normal([3, 1], [[0.4, 0.1], [0.1, 0.2]], 150)[child]
        return {"child": child, "age": age, "y": own[:, 0] + own[:, 1] * age + random.normal(size=len(age))}
    clinic, week = random.integers([[60], [104]], size=(2, 8000))
    visits = np.exp(1.2 + 0.6 * random.normal(size=60)[clinic] + 0.3 * random.normal(size=104)[week])
    return {"clinic": clinic, "week": week, "y": random.negative_binomial(3, 3 / (3 + visits))}


def state_space() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The transition, the states that are observed, and which scale of shock each state has."""
    transition = np.eye(2 + 2 * HARMONICS)
    transition[0, 1] = 1
    for j in range(1, HARMONICS + 1):
        cos, sin = np.cos(2 * np.pi * j / 13), np.sin(2 * np.pi * j / 13)
        transition[2 * j : 2 * j + 2, 2 * j : 2 * j + 2] = [[cos, sin], [-sin, cos]]
    return transition, np.resize([1.0, 0.0], len(transition)), np.minimum(np.arange(len(transition)), 2)


def in_numpyro(name: str, data: dict[str, np.ndarray]) -> None:
    import jax
    import jax.numpy as jnp
    from numpyro import distributions as d
    from numpyro import factor, sample

    def normals(name, *shape):
        return sample(name, d.Normal().expand(shape))

    x, y = data.get("x"), data["y"]
    noise = sample("noise", d.HalfNormal(1))
    if name in ("exact_process", "basis_process"):
        length, height = sample("length", d.LogNormal(0.5, 0.5)), sample("height", d.HalfNormal(1.5))
    if name == "exact_process":
        apart = np.sqrt(3) * np.abs(x[:, None] - x) / length
        covariance = height**2 * (1 + apart) * jnp.exp(-apart) + (noise**2 + 1e-6) * jnp.eye(len(x))
        sample("y", d.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)
    elif name == "basis_process":
        waves = np.pi * np.arange(1, FREQUENCIES + 1) / 15
        power = height**2 * 12 * np.sqrt(3) / length**3 / (3 / length**2 + waves**2) ** 2
        basis = np.sin(waves * (x[:, None] + 7.5)) / np.sqrt(7.5)
        sample("y", d.Normal(basis @ (jnp.sqrt(power) * normals("weights", FREQUENCIES)), noise), obs=y)
    elif name == "kalman_filter":
        transition, seen, kinds = state_space()
        shocks = jnp.diag(sample("shocks", d.HalfNormal(0.3).expand([3]))[kinds] ** 2)

        def observe(belief, value):
            mean, covariance = transition @ belief[0], transition @ belief[1] @ transition.T + shocks
            shared = covariance @ seen
            variance, surprise = seen @ shared + noise**2, value - seen @ mean
            belief = mean + shared * surprise / variance, covariance - jnp.outer(shared, shared) / variance
            return belief, -(jnp.log(variance) + surprise**2 / variance) / 2

        factor("y", jax.lax.scan(observe, (jnp.zeros(len(seen)), jnp.eye(len(seen))), y)[1].sum())
    elif name == "horseshoe":
        spread = sample("global", d.HalfCauchy(0.005)) * sample("own", d.HalfCauchy(1).expand([x.shape[1]]))
        slopes = normals("raw", x.shape[1]) * 2 * spread / jnp.sqrt(4 + spread**2)
        sample("y", d.Normal(x @ slopes, noise), obs=y)
    elif name == "growth_curves":
        root = sample("spreads", d.HalfNormal(1).expand([2]))[:, None] * sample("root", d.LKJCholesky(2, 2))
        own = (5 * normals("typical", 2) + normals("raw", 150, 2) @ root.T)[data["child"]]
        sample("y", d.Normal(own[:, 0] + own[:, 1] * data["age"], noise), obs=y)
    else:
        spreads = sample("spreads", d.HalfNormal(1).expand([2]))
        clinics = sample("clinics", d.Normal(2 * normals("typical"), spreads[0]).expand([60]))
        weeks = sample("weeks", d.Normal(0, spreads[1]).expand([104]))
        sample(
            "y", d.NegativeBinomial2(jnp.exp(clinics[data["clinic"]] + weeks[data["week"]]), noise**-2), obs=y
        )


def in_pymc(name: str, data: dict[str, np.ndarray]):
    import pymc as pm
    import pytensor
    import pytensor.tensor as pt

    x, y = data.get("x"), data["y"]
    with pm.Model() as model:
        noise = pm.HalfNormal("noise", 1)
        if name in ("exact_process", "basis_process"):
            length, height = pm.LogNormal("length", 0.5, 0.5), pm.HalfNormal("height", 1.5)
            kernel = height**2 * pm.gp.cov.Matern32(1, length)
        if name == "exact_process":
            pm.gp.Marginal(cov_func=kernel).marginal_likelihood("y", x[:, None], y, sigma=noise)
        elif name == "basis_process":
            curve = pm.gp.HSGP(m=[FREQUENCIES], L=[7.5], cov_func=kernel).prior("curve", x[:, None])
            pm.Normal("y", curve, noise, observed=y)
        elif name == "kalman_filter":
            transition, seen, kinds = map(pt.as_tensor, state_space())
            shocks, states = pt.diag(pm.HalfNormal("shocks", 0.3, shape=3)[kinds] ** 2), 2 + 2 * HARMONICS

            def observe(value, mean, covariance, shocks, noise):
                mean, covariance = transition @ mean, transition @ covariance @ transition.T + shocks
                shared = covariance @ seen
                variance, surprise = seen @ shared + noise**2, value - seen @ mean
                belief = mean + shared * surprise / variance, covariance - pt.outer(shared, shared) / variance
                return *belief, -(pt.log(variance) + surprise**2 / variance) / 2

            first = [pt.zeros(states), pt.eye(states), None]
            terms = pytensor.scan(observe, [pt.as_tensor(y)], first, [shocks, noise], return_updates=False)[2]
            pm.Potential("y", terms.sum())
        elif name == "horseshoe":
            spread = pm.HalfCauchy("global", 0.005) * pm.HalfCauchy("own", 1, shape=x.shape[1])
            slopes = pm.Normal("raw", shape=x.shape[1]) * 2 * spread / pt.sqrt(4 + spread**2)
            pm.Normal("y", x @ slopes, noise, observed=y)
        elif name == "growth_curves":
            root, _, _ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.HalfNormal.dist(1, shape=2))
            own = 5 * pm.Normal("typical", shape=2) + pm.Normal("raw", shape=(150, 2)) @ root.T
            pm.Normal("y", own[data["child"], 0] + own[data["child"], 1] * data["age"], noise, observed=y)
        else:
            spreads = pm.HalfNormal("spreads", 1, shape=2)
            clinics = pm.Normal("clinics", 2 * pm.Normal("typical"), spreads[0], shape=60)
            weeks = pm.Normal("weeks", 0, spreads[1], shape=104)
            visits = pt.exp(clinics[data["clinic"]] + weeks[data["week"]])
            pm.NegativeBinomial("y", mu=visits, alpha=noise**-2, observed=y)
    return model


NAMES = "exact_process", "basis_process", "kalman_filter", "horseshoe", "growth_curves", "clinic_visits"
