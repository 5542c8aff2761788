"""Twelve model families, each written for torch, PyMC and NumPyro as that library's users write it."""

import numpy as np

NAMES = [
    "eight_schools",
    "logistic",
    "varying_intercepts",
    "negative_binomial",
    "ordered_mixture",
    "ordinal",
    "lkj_effects",
    "stochastic_volatility",
    "garch",
    "hidden_markov",
    "gaussian_process",
    "censored",
]


def data_of(name):
    """Simulated, with a few outliers, so that some rows are far in a tail."""
    random, rows, groups = np.random.default_rng(NAMES.index(name)), 57, 7
    X, group, noise = (
        random.normal(size=(rows, 3)),
        random.integers(groups, size=rows),
        random.normal(size=rows),
    )
    X[0] *= 6
    x, linear = X[:, 0], X @ [0.8, -0.5, 0.3]
    returns = noise * np.exp(np.sin(np.arange(rows) / 6))
    levels = random.normal(size=groups)[group] + 0.5 * x + 0.4 * noise
    places = np.sort(random.uniform(0, 8, 19))
    return {
        "eight_schools": {
            "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
            "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
        },
        "logistic": {"X": X, "y": (linear + random.logistic(size=rows) > 0).astype(int)},
        "varying_intercepts": {"group": group, "x": x, "y": levels},
        "negative_binomial": {"X": X / 3, "y": random.poisson(np.exp(1 + linear / 3 + 0.5 * noise))},
        "ordered_mixture": {"y": np.append(np.array([-3.0, 0.5, 4])[group % 3] + 0.7 * noise, 30)},
        "ordinal": {"X": X / 3, "y": np.digitize(linear + random.logistic(size=rows), [-1, 0.2, 1.5])},
        "lkj_effects": {"group": group, "x": x, "y": levels},
        "stochastic_volatility": {"y": returns},
        "garch": {"y": returns},
        "hidden_markov": {"y": np.array([-2.0, 1, 5])[np.arange(rows) // 8 % 3] + noise},
        "gaussian_process": {"x": places, "y": np.sin(places) + 0.2 * noise[:19]},
        "censored": {"x": x, "y": np.clip(0.3 + 0.8 * x + noise, -1, 1.5)},
    }[name]
