"""Large models, through a server."""

import numpy as np
import pytest

import mixwell as mx

pytestmark = pytest.mark.filterwarnings("ignore::mixwell.MixwellWarning")


@pytest.mark.long
def test_twenty_thousand_parameters_have_their_exact_posterior(mw):
    random, groups = np.random.default_rng(0), 20_000
    group = random.integers(groups, size=3 * groups)
    y = random.normal(1, 2, groups)[group] + random.normal(size=len(group))

    def log_prob(level, group, y):
        return -((level - 1) / 2).square().sum() / 2 - (y - level[group]).square().sum() / 2

    model = mx.Model(log_prob, {"level": mx.real(groups)}, {"group": group, "y": y})
    post = mw.sample(model, chains=2, warmup=60, draws=40, seed=1, progress=False)
    assert post.path == "batched"
    precision = np.bincount(group, minlength=groups) + 0.25
    mean = (np.bincount(group, y, groups) + 0.25) / precision
    scores = (post["level"] - mean) * np.sqrt(precision)
    assert abs(scores.mean()) < 0.005
    assert abs(scores.var() - 1) < 0.01
    assert scores.mean((0, 1)).std() < 0.2  # every coordinate has moved about

    _, slopes = mw.log_density(model, mean + 1)
    np.testing.assert_allclose(slopes, -precision, rtol=1e-9)


@pytest.mark.long
def test_the_server_chooses_the_path_by_the_size_of_the_data(mw):
    random = np.random.default_rng(0)
    x = random.normal(size=(40_000, 30))
    y = x @ random.normal(size=30) + random.normal(size=len(x))
    settings = {"chains": 4, "warmup": 100, "draws": 100, "seed": 1, "progress": False}
    small, large = (mw.sample(mx.Regression(x[:n], y[:n], "normal"), **settings) for n in (200, len(x)))
    assert (small.path, large.path) == ("fused", "batched")
    scores = (large["beta"] - np.linalg.lstsq(x, y)[0]) * np.sqrt(len(x))
    assert np.abs(scores.mean((0, 1))).max() < 0.3
    assert abs(scores.std() - 1) < 0.05
