"""Models with a scan or a Cholesky factor, through a server, against posteriors in closed form."""

import numpy as np
import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import mixwell as mx

TIMES = np.linspace(0, 4, 9)
Y = np.sin(TIMES) + 1.5


def assert_normal(post, name, mean, variance):
    draws = post[name].reshape(-1, len(mean))
    error = np.sqrt(variance / post.min_ess)
    assert (np.abs(draws.mean(0) - mean) < 4.5 * error).all()
    assert (np.abs(draws.var(0) / variance - 1) < 4.5 * np.sqrt(2 / post.min_ess)).all()


def test_a_latent_second_order_series(mw):
    """Its states are linear in the shocks, so their posterior is normal."""

    def states(shocks):
        def step(lags, shock):
            state = 0.9 * lags[0] - 0.4 * lags[1] + shock
            return (state, lags[0]), state

        return mx.scan(step, (0.0, 0.0), shocks)[1]

    model = mx.Model(
        lambda shocks, y: {
            "shocks": Normal(0, 1).log_prob(shocks),
            "y": Normal(states(shocks), 0.7).log_prob(y),
        },
        {"shocks": mx.real(9)},
        {"y": Y},
        derived=lambda shocks: {"states": states(shocks)},
    )
    post = mw.sample(model, seed=1)
    whitening = np.eye(9) - 0.9 * np.eye(9, k=-1) + 0.4 * np.eye(9, k=-2)
    covariance = np.linalg.inv(whitening.T @ whitening + np.eye(9) / 0.49)
    assert post.path == "fused"
    assert_normal(post, "states", covariance @ Y / 0.49, np.diag(covariance))


def test_a_gaussian_process_against_quadrature(mw):
    def log_prob(log_length, x, y):
        covariance = torch.exp(-0.5 * ((x[:, None] - x) / log_length.exp()) ** 2) + 0.1 * torch.eye(9)
        return Normal(0, 1).log_prob(log_length) + MultivariateNormal(torch.ones(9), covariance).log_prob(y)

    post = mw.sample(mx.Model(log_prob, {"log_length": mx.real()}, {"x": TIMES, "y": Y}), seed=1)
    grid = torch.linspace(-5, 5, 201, dtype=torch.float64)
    weights = torch.stack([log_prob(at, torch.tensor(TIMES), torch.tensor(Y)) for at in grid]).softmax(0)
    mean = (weights @ grid).item()
    assert post["log_length"].mean() == pytest.approx(
        mean, abs=4.5 * ((weights @ (grid - mean) ** 2).item() / post.min_ess) ** 0.5
    )


def test_one_hot_takes_a_step_s_label(mw):
    def log_prob(rate, labels):
        def step(values, label):
            return values + rate * (torch.nn.functional.one_hot(label, 3) - values), values[label]

        return mx.scan(step, torch.zeros(3), labels)[1].sum()

    model = mx.Model(log_prob, {"rate": mx.real()}, {"labels": np.array([2, 0, 2, 2])})
    np.testing.assert_allclose(mw.log_density(model, [0.5])[0], 0.25 + 0.625)


def leaking(x):
    seen = []
    mx.scan(lambda total, y: (seen.append(total) or total + y, None), 0.0, x)
    return -(seen[-1] ** 2)


def counting(x):
    turns = iter(range(100))
    return -(mx.scan(lambda total, y: (total + y * next(turns), None), 0.0, x)[0] ** 2) - x @ x


def never_definite(x):
    return torch.linalg.cholesky(-torch.outer(x, x) - torch.eye(3)).sum()


@pytest.mark.parametrize(
    ("log_prob", "message"),
    [
        (leaking, r"test_series_and_factors.py:\d+.*return it from the step"),
        (counting, "depend on something besides its arguments"),
        (lambda x: mx.scan(lambda c, y: (c + x[(y > 0).long()], None), 0.0, x)[0], "depends on a parameter"),
        (never_definite, r"positive definite matrix.*test_series_and_factors.py:\d+"),
    ],
)
def test_what_cannot_be_sampled_is_refused(mw, log_prob, message):
    with pytest.raises(mx.MixwellError, match=message):
        mw.sample(mx.Model(log_prob, {"x": mx.real(3)}), seed=1)
