"""The batched gradient against autograd on the user's own function."""

import functools

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels.density.batched import split
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.batched.estimates import batched_team
from mixwell_kernels.density.batched.split import split_model
from mixwell_kernels.runtime import backend_for
from tests.densities import assert_matches, by_autograd, density_of, interpreted, random_points
from tests.kernels.compiler.test_random_graphs import random_model
from tests.kernels.density import models

LONG = pytest.mark.long
TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-11}


def batched(density, device, dtype, chains):
    backend = backend_for(device)
    return BatchedDensity(density, backend, batched_team(density, chains, backend), dtype, chains)


def evaluated(compiled, points):
    return [result.cpu().double() for result in compiled.evaluate(points)]


def check(case, device, dtype, chains, points):
    compiled, at = (
        batched(case.density, device, dtype, chains),
        random_points(points, case.dim).float().double(),
    )
    assert len(compiled.passes.all) == case.passes
    assert_matches(evaluated(compiled, at / 2), case.exact(at / 2), TOLERANCES[dtype])
    return compiled


@pytest.mark.parametrize(
    ("build", "dtype", "chains"),
    [
        (models.crossed, torch.float32, 19),
        pytest.param(models.crossed, torch.float64, 3, marks=LONG),
        pytest.param(models.logistic, torch.float32, 4, marks=LONG),
        pytest.param(models.logistic, torch.float64, 260, marks=LONG),
        pytest.param(models.hierarchical, torch.float32, 5, marks=LONG),
        pytest.param(functools.partial(models.hierarchical, 4000, 2100), torch.float64, 9, marks=LONG),
        pytest.param(models.softmax, torch.float32, 64, marks=LONG),
        pytest.param(models.flat_slopes, torch.float64, 5, marks=LONG),
        pytest.param(models.two_tables, torch.float64, 9, marks=LONG),
        pytest.param(models.table_of_answers, torch.float32, 33, marks=LONG),
        pytest.param(models.mixture_of_scalars, torch.float64, 2, marks=LONG),
        pytest.param(models.latent_rows, torch.float64, 2, marks=LONG),
    ],
)
def test_value_and_gradient_match_autograd(device, build, dtype, chains):
    check(build(), device, dtype, chains, chains + 7)


@LONG
@pytest.mark.parametrize(
    ("width", "dtype"), [(101, torch.float32), (330, torch.float64), (2203, torch.float32)], ids=str
)
def test_wide_matrices_are_shared_between_warps(device, width, dtype):
    compiled = check(models.logistic(270, width), device, dtype, 9, 9)
    assert not compiled.backend.gpu or compiled.passes.all[0].tiling.feature_warps > 1


@LONG
def test_a_row_outside_its_support_is_a_density_of_zero(device):
    case, points = models.positive_rates(), torch.tensor([[0.5, 1, -1], [2, 2, 2], [0.1, 0, 0]]).double()
    values, slopes = evaluated(batched(case.density, device, torch.float64, 3), points)
    assert values[1] == -np.inf
    assert_matches((values[::2], slopes[::2]), case.exact(points[::2]))


@LONG
def test_an_input_that_every_row_drops_spoils_no_gradient(real_device):
    def log_prob(q, y):
        return torch.where(y * q[0] > 0, y * q[0].sqrt(), -y * q[1].square()).sum()

    case = models.case(log_prob, 2, y=np.linspace(1, 2, 300))
    point = torch.tensor([[-1.0, 2.0]]).double()
    values, slopes = evaluated(batched(case.density, real_device, torch.float64, 1), point)
    assert_matches((values, slopes), (torch.tensor([-1800.0]), torch.tensor([[0, -1800.0]])))


@LONG
def test_a_rounded_scale_is_not_multiplied_by_the_rows(real_device):
    random = np.random.default_rng(0)
    x = random.normal(size=(1_000_000, 3))
    density = density_of(mx.Regression(x, x @ [1, 2, 3] + 0.7 * random.normal(size=len(x)), "normal"))
    points = (torch.tensor([1, 2, 3, np.log(0.7)]) + 1e-3 * random_points(16, 4)).float().double()
    errors = (
        evaluated(batched(density, real_device, torch.float32, 16), points)[0]
        - interpreted(density, points)[0]
    )
    assert (errors - errors.mean()).abs().max() < 0.005  # rounding 1 / sigma alone gives 0.05


@LONG
@pytest.mark.parametrize(
    "seed", [*range(4), 15, 16, 24, 47, 59, 68, 85, 92, 95, 156]
)  # most of these have rows
def test_random_programs_match_autograd(real_device, monkeypatch, seed):
    monkeypatch.setattr(split, "MIN_ROWS", 30)
    model, flat = random_model(seed)
    density = density_of(model)
    points = random_points(3, density.dim, seed)
    got = evaluated(batched(density, real_device, torch.float64, 3), points)
    assert_matches(got, by_autograd(flat, points), 1e-8)


def test_the_rows_of_a_reshaped_position_share_one_pass():
    (likelihood,) = models.flat_slopes().density.analysed(split_model).likelihoods
    assert (len(likelihood.effects), likelihood.passes) == (4, 1)


def test_a_check_of_all_rows_at_once_is_made_row_by_row():
    graph, x = mx.Graph(), np.linspace(1, 2, 300)
    rate = graph.parameter("slope", mx.real()) * x + 1
    graph.term("y", -rate)
    failures = [rate.apply("less", 0.0).sum(), (-rate).apply("less", -9.0).sum()]
    graph.require(
        "rates", failures[0].apply("equal", 0.0).apply("logical_and", failures[1].apply("equal", 0.0))
    )
    density = density_of(graph)
    assert density.analysed(split_model).violations.literal == 0
    values, _ = batched(density, torch.device("cpu"), torch.float64, 3).evaluate(
        torch.tensor([[-0.6], [1], [4.1]])
    )
    assert values.tolist() == [-np.inf, pytest.approx(-750), -np.inf]


@LONG
def test_a_check_of_all_rows_inside_a_term_is_made_row_by_row():
    graph = mx.Graph()
    slope = graph.parameter("slope", mx.real())
    rate = slope * np.linspace(1, 2, 300) + 1
    checked = rate.apply("less", 0.0).sum().apply("equal", 0.0).apply("where", -rate, -np.inf)
    graph.term("y", slope.apply("less", -2.0).apply("where", rate, checked))
    density = density_of(graph)
    compiled = batched(density, torch.device("cpu"), torch.float64, 3)
    assert compiled.code.instructions < 300
    values, slopes = compiled.evaluate(torch.tensor([[-0.6], [1], [-3]]))
    assert values.tolist() == pytest.approx([-np.inf, -750, -1050])
    assert slopes[1:, 0].tolist() == pytest.approx([-450, 450])


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "chains"), [(100_003, 256), (300_001, 4), (50_000, 3000)])
def test_long_tables_on_a_card(dtype, rows, chains):
    for case in models.logistic(rows, 50), models.crossed(rows, 3000):
        compiled, at = (
            batched(case.density, torch.device("cuda", 0), dtype, chains),
            random_points(chains, case.dim),
        )
        at = at.float().double() / 2
        values, slopes = evaluated(compiled, at)
        some = [0, 1, chains // 2, chains - 1]
        assert_matches((values[some], slopes[some]), case.exact(at[some]), 2 * TOLERANCES[dtype])
        assert all(map(torch.equal, (values, slopes), evaluated(compiled, at)))
