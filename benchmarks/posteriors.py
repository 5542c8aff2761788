"""Six posteriordb data sets, and one model of each, stated once for every library.

A model is a function of `s`, which declares variables in one library's terms, and of the data.
"""

import json
from pathlib import Path

import numpy as np


def eight_schools(s, y, sigma):
    effects = s.normal("mu", 0, 5) + s.half_cauchy("tau", 5) * s.normal("offsets", 0, 1, len(y))
    s.observe_normal(y, effects, sigma)


def wells(s, y, X):
    s.observe_logits(y, X @ s.normal("beta", 0, 5, X.shape[1]))


def radon(s, y, county, floor, counties):
    levels = s.normal("mu", 0, 10) + s.half_normal("spread", 1) * s.normal("offsets", 0, 1, counties)
    s.observe_normal(y, levels[county] + s.normal("beta", 0, 10) * floor, s.half_normal("sigma", 1))


def irt(s, y):
    items, people = y.shape
    scales = s.half_cauchy("scales", 2, 3)
    ability = s.normal("ability", 0, scales[0], people)
    discrimination = s.log_normal("discrimination", scales[1], items)
    difficulty = s.normal("difficulty", s.normal("mean_difficulty", 0, 5), scales[2], items)
    s.observe_logits(y, discrimination[:, None] * (ability[None, :] - difficulty[:, None]))


def garch(s, y, first_scale):
    mean, floor = s.normal("mean", 0, 10), s.half_normal("floor", 10)
    reaction = s.uniform("reaction")
    memory = s.uniform("share") * (1 - reaction)

    def step(variance, shock):
        return floor + reaction * shock**2 + memory * variance, variance

    s.observe_normal(y, mean, s.scan(step, first_scale**2, y - mean)[1] ** 0.5)


def hidden_markov(s, y):
    stay, low = s.uniform("stay", 2), s.normal("low", 3, 1)
    means = s.xp.stack([low, low + s.gamma("gap", 49, 7)])
    moves = s.xp.log(s.xp.stack([stay[0], 1 - stay[0], 1 - stay[1], stay[1]]).reshape(2, 2))
    emissions = s.d.Normal(means, 1.0).log_prob(y[:, None])

    def step(forward, emission):
        return s.logsumexp(forward[:, None] + moves, 0) + emission, None

    s.factor(s.logsumexp(s.scan(step, emissions[0], emissions[1:])[0], 0))


MODELS = {model.__name__: model for model in (eight_schools, wells, radon, irt)}
SERIES = {model.__name__: model for model in (garch, hidden_markov)}


def load(folder: Path, name: str) -> dict:
    file = {"wells": "wells_data", "radon": "radon_mn", "irt": "irt_2pl", "hidden_markov": "hmm_example"}.get(
        name, name
    )
    raw = {
        key: np.asarray(value, float)
        for key, value in json.loads((folder / f"{file}.json").read_text()).items()
    }
    if name == "wells":
        columns = np.ones_like(raw["dist"]), raw["dist"] / 100, raw["arsenic"], raw["educ"] / 4, raw["assoc"]
        return {"y": raw["switched"], "X": np.stack(columns, 1)}
    if name == "radon":
        county = raw["county_idx"].astype(int) - 1
        return {
            "y": raw["log_radon"],
            "county": county,
            "floor": raw["floor_measure"],
            "counties": int(raw["J"]),
        }
    if name == "garch":
        return {"y": raw["y"], "first_scale": raw["sigma1"]}
    return {key: raw[key] for key in ("y", "sigma") if key in raw}


class Statements:
    """The kinds of statement, for a library whose distributions have torch's names.

    SERIES also need `uniform`, `factor`, `scan`, `logsumexp`, and the array module `xp`.
    """

    def __init__(self, distributions) -> None:
        self.d = distributions

    def normal(self, name, mean, scale, *shape):
        return self.variable(name, self.d.Normal(mean, scale), shape, positive=False)

    def half_normal(self, name, scale, *shape):
        return self.variable(name, self.d.HalfNormal(scale), shape, positive=True)

    def half_cauchy(self, name, scale, *shape):
        return self.variable(name, self.d.HalfCauchy(scale), shape, positive=True)

    def log_normal(self, name, scale, *shape):
        return self.variable(name, self.d.LogNormal(0.0, scale), shape, positive=True)

    def gamma(self, name, concentration, rate, *shape):
        return self.variable(name, self.d.Gamma(float(concentration), float(rate)), shape, positive=True)

    def observe_normal(self, y, mean, scale):
        self.observe(self.d.Normal(mean, scale), y)

    def observe_logits(self, y, logits):
        self.observe(self.d.Bernoulli(logits=logits), y)
