"""New values, row counts and group sizes need no new code."""

import numpy as np
import pytest
import torch
from torch import distributions as d

import mixwell as mx
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.runtime import backend_for, statistics
from tests.densities import assert_matches, by_autograd, density_of, random_points
from tests.kernels.compiler.test_products import noise, structural_series

DIM = 83


def regression(rows):
    features, y = random_points(rows, 5, rows), random_points(1, rows, 1)[0]
    return lambda x: d.Normal(features @ x[:5] + float(y.mean()), x[5].exp()).log_prob(y).sum()


def wide(rows):
    features = random_points(rows, DIM, rows) / 9
    return lambda x: (features @ x).sin().sum()


def groups(rows):
    first, second = torch.tensor(np.random.default_rng(rows).integers([[40], [43]], size=(2, rows)))
    return lambda x: (x[:40][first] * x[40:][second] + noise(rows)).sin().sum()


def choices(rows):
    features = random_points(rows, 3, rows)
    return lambda x: (features[:, :, None] * x[:12].view(3, 4)).sum(1).log_softmax(1)[:, 0].sum()


def series(rows):
    def log_prob(x):
        y = noise(rows)
        smooth = mx.scan(lambda level, y: (level * x[0].sigmoid() + y, level), x[1], y)[1]
        rough = mx.scan(lambda level, y: ((level * x[2] + y).tanh(), level), x[3], y)[1]
        return (smooth * rough + (y * x[4]).tanh().cumsum(0) / 99).sin().sum()

    return log_prob


def process(rows):
    rows //= 8
    places, y = random_points(2, rows)

    def log_prob(x):
        covariance = (-((places[:, None] - places) ** 2) * x[0].exp()).exp() + torch.eye(rows)
        return d.MultivariateNormal(torch.zeros(rows), covariance).log_prob(y)

    return log_prob


def kalman(rows):
    return structural_series(9, rows // 16)


def check_reuse(model, compile_density):
    points = random_points(2, DIM) / 2
    for turn, rows in enumerate([569, 560, 576]):
        log_prob, before = model(rows), statistics.compiles
        density = compile_density(density_of(mx.Model(log_prob, {"x": mx.real(DIM)})))
        assert_matches([x.cpu() for x in density.evaluate(points)], by_autograd(log_prob, points))
        assert not turn or statistics.compiles == before, rows


@pytest.mark.parametrize("model", [regression, wide, groups, choices, series, process, kalman])
def test_the_fused_path(device, model):
    backend = backend_for(device)
    check_reuse(model, lambda target: FusedDensity(target, backend, 64 if backend.gpu else 1, torch.float64))


@pytest.mark.parametrize("model", [regression, groups])
def test_the_batched_path(device, model):
    backend = backend_for(device)
    check_reuse(
        model, lambda target: BatchedDensity(target, backend, 32 if backend.gpu else 1, torch.float64, 2)
    )


def test_two_loads_of_one_program_keep_their_own_numbers(real_device):
    models, points, backend = (
        [regression(301), regression(402)],
        random_points(2, DIM),
        backend_for(real_device),
    )
    targets = [density_of(mx.Model(model, {"x": mx.real(DIM)})) for model in models]
    densities = [FusedDensity(target, backend, 32 if backend.gpu else 1, torch.float64) for target in targets]
    for turn in 0, 1, 0:
        assert_matches([x.cpu() for x in densities[turn].evaluate(points)], by_autograd(models[turn], points))


def test_a_filters_code_does_not_grow_with_its_states():
    targets = [density_of(mx.Model(structural_series(n, 100), {"x": mx.real(4)})) for n in (12, 29, 52)]
    first, *others = (target.code(256, True).text.count("\n") for target in targets)
    assert max(others) < 1.6 * first
