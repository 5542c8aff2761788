"""Terms that rows repeat, and checks that were meant for float64."""

import numpy as np
import pytest
import torch
from torch import distributions as d

import mixwell as mx
from mixwell_kernels.compiler import Op, ancestors, rewritten
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.density.precision import SAMPLING_TOLERANCE, float32_error
from mixwell_kernels.runtime import backend_for
from tests.densities import assert_matches, by_autograd, compiled, density_of, random_points


def counts(rows):
    random = np.random.default_rng(0)
    column = random.normal(size=rows)
    y = random.negative_binomial(4, 1 / (1 + np.exp(0.5 + 0.7 * column)))
    column, y = torch.tensor(column), torch.tensor(y).double()
    return lambda x: d.NegativeBinomial(x[0].exp(), logits=x[1] + x[2] * column).log_prob(y).sum()


def heavy_tails(rows):
    column, noise = random_points(2, rows)
    return lambda x: (
        d.StudentT(x[0].exp(), x[1] + x[2] * column, 1.0).log_prob(0.5 + 0.7 * column + noise).sum()
    )


def branches(rows):
    """Two columns of data, a choice by one of them, and a factor that the rows share."""
    column, trials = random_points(1, rows)[0], torch.arange(rows).double() % 5
    y = torch.arange(rows).double() % 3

    def log_prob(x):
        repeating = (y + x[0].exp()).lgamma() - (trials + x[1].exp()).lgamma()
        return (x[2] * torch.where(y > 0, repeating + (x[1] * column).sin(), (x[0] * column).cos())).sum()

    return log_prob


@pytest.mark.parametrize("model", [counts, heavy_tails, branches])
def test_repeated_terms_are_counted(device, model):
    log_prob, points = model(2501), random_points(3, 3)
    target, wanted = density_of(mx.Model(log_prob, {"x": mx.real(3)})), by_autograd(log_prob, points)
    assert all(
        node.size < 100
        for node in ancestors([rewritten(target.model)[0]])
        if node.op is Op.LGAMMA and node.varies
    )
    assert_matches(compiled(target, points, device), wanted)
    backend = backend_for(device)
    batched = BatchedDensity(target, backend, 32 if backend.gpu else 1, torch.float64, 3)
    assert_matches([x.cpu() for x in batched.evaluate(points)], wanted)


@pytest.mark.parametrize(("model", "centre"), [(counts, [1.39, 0.5, 0.7]), (heavy_tails, [3.0, 0.5, 0.7])])
def test_float32_is_good_enough_for_many_rows_that_share_a_shape(real_device, model, centre):
    target, backend = density_of(mx.Model(model(20_000), {"x": mx.real(3)})), backend_for(real_device)
    pair = (
        FusedDensity(target, backend, 512 if backend.gpu else 1, x) for x in (torch.float32, torch.float64)
    )
    assert float32_error(*pair, torch.tensor(centre) + 0.01 * random_points(64, 3)) < SAMPLING_TOLERANCE


def test_a_check_up_to_rounding_holds_in_float32_too(real_device):
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(8))
    shares = x[:7].exp() / x[:7].exp().sum()
    graph.term("x", -x * x)
    graph.require("the sum", (shares.sum() - 1 + x[7]).apply("abs").apply("less_equal", 1e-14))
    points = random_points(40, 8)
    points[:, 7] = (torch.arange(40) == 0) * 1e-3
    values, _ = compiled(density_of(graph), points, real_device, dtype=torch.float32)
    assert values.isfinite().tolist() == [False] + [True] * 39


def test_a_tiny_threshold_that_chooses_a_value_is_left_alone(real_device):
    def log_prob(x):
        return d.Normal(0, torch.where(x.abs() <= 1e-13, 0, x.abs())).log_prob(x)

    points = torch.tensor([[2e-5]], dtype=torch.float64)
    values, _ = compiled(
        density_of(mx.Model(log_prob, {"x": mx.real(1)})), points, real_device, dtype=torch.float32
    )
    assert values.item() == pytest.approx(log_prob(points).item(), rel=1e-5)


def test_sums_that_share_their_terms_are_visited_once():
    graph = mx.Graph()
    earlier = later = graph.parameter("x", mx.real())
    for _ in range(70):
        earlier, later = later, earlier + later
    graph.term("x", later)
    assert rewritten(density_of(graph).model)[0].op is Op.ADD
