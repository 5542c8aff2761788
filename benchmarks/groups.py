"""Time for one gradient of a hierarchical Bernoulli model with 100,000 rows: 900 groups against 8."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from torch.distributions import Bernoulli, HalfNormal, Normal

import mixwell as mx
from benchmarks.timing import Row, run_rows

ROWS = 100_000


def log_prob(offsets, spread, group, y):
    prior = Normal(0, 1).log_prob(offsets).sum() + HalfNormal(1).log_prob(spread)
    return prior + Bernoulli(logits=(spread * offsets)[group]).log_prob(y).sum()


def rows(device: torch.device) -> Iterator[Row]:
    random, seconds = np.random.default_rng(0), {}
    count, steps = (256, 500) if device.type == "cuda" else (4, 200)
    with mx.connect(device=str(device)) as mw:
        for groups in 8, 900:
            data = {
                "group": random.integers(groups, size=ROWS),
                "y": (random.random(ROWS) < 0.4).astype(float),
            }
            model = mx.Model(log_prob, {"offsets": mx.real(groups), "spread": mx.positive()}, data)
            chains = mw.create_chains(
                model, count, mx.HMC(1e-3, steps), np.zeros(groups + 1), precision="float32"
            )
            chains.step()
            began = time.perf_counter()
            chains.step()
            seconds[groups] = (time.perf_counter() - began) / steps
    yield Row(f"a gradient of {count} chains, 900 groups", seconds[900], "8 groups", seconds[8])


if __name__ == "__main__":
    run_rows(__doc__, rows)
