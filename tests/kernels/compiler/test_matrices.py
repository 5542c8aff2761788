"""Factors, solves and determinants, traced and compiled, against torch autograd."""

import math

import pytest
import torch
from torch import linalg

import mixwell as mx
from tests.densities import assert_matches, by_autograd, compiled, density_of, interpreted, random_points

DIM = 17


def filled(x, *shape):
    """Every element depends on the parameters in a way of its own."""
    places = torch.arange(math.prod(shape)).reshape(shape)
    return (x[places % DIM] + (places.double() ** 2 * 0.37) % math.tau).sin()


def every_operation(batch, n, columns):
    def log_prob(x):
        square, sides = filled(x, *batch, n, n), filled(x.flip(0), *batch, n, columns)
        factor = linalg.cholesky(square @ square.mT + torch.eye(n))
        # Rows out of order call for pivoting. Solves must ignore the other triangle.
        general = (square + (n + 1) ** 0.5 * 2 * torch.eye(n)).roll(1, -2)
        sign, size = linalg.slogdet(general * torch.linspace(-1.1, 2.6, n))
        results = [
            factor,
            torch.cholesky_solve(sides, factor),
            linalg.solve_triangular(square / n + 2 * torch.eye(n), sides, upper=True),
            linalg.solve(general, sides),
            sign * size,
        ]
        return sum((result * (1 + place)).sin().sum() for place, result in enumerate(results))

    return log_prob


SHAPES = [((), 3, 1, 32), ((), 11, 2, 32), ((37,), 2, 2, 8), ((2,), 5, 7, 64), ((), 67, 5, 64)]
LARGER = [
    ((3,), 6, 20, 64),
    ((), 1, 3, 4),
    ((2, 3), 4, 3, 128),
    ((70,), 5, 1, 32),
    ((), 40, 1, 128),
    ((), 33, 33, 512),
    ((2,), 9, 9, 1),
    ((), 8, 300, 16),
    ((2,), 71, 3, 8),
    ((), 97, 130, 256),
    ((40,), 34, 1, 64),
]


@pytest.mark.parametrize(
    ("batch", "n", "columns", "team"), [*SHAPES, *(pytest.param(*x, marks=pytest.mark.long) for x in LARGER)]
)
def test_every_matrix_operation(device, batch, n, columns, team):
    log_prob, points = every_operation(batch, n, columns), random_points(2, DIM)
    density, wanted = density_of(mx.Model(log_prob, {"x": mx.real(DIM)})), by_autograd(log_prob, points)
    assert_matches(interpreted(density, points), wanted)
    assert_matches(compiled(density, points, device, team), wanted)


def test_a_failed_factor_is_a_density_of_zero(device):
    """Even where nothing reads the failed part. A factor that is only reported decides nothing."""
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(3))
    for place, n in enumerate((2, 7)):
        matrices = graph.concat([graph.value(0).reshape([1]), x[place : place + 1]]).reshape((2, 1, 1))
        graph.term(f"order {n}", (matrices * (1 - torch.eye(n)) + torch.eye(n) * 4).cholesky()[0][0][0])
    graph.derived("factor", x[2].reshape((1, 1)).cholesky())
    points = torch.tensor([[1, 1, -1], [5, 1, 1], [1, -0.7, 1]], dtype=torch.float64)
    density = density_of(graph)
    for values, _ in compiled(density, points, device), interpreted(density, points):
        assert values.tolist() == [pytest.approx(4), -math.inf, -math.inf]
    assert "positive definite" in density.model.explain(points[1])


def test_a_shared_factor_stores_nothing_for_each_row():
    rows = random_points(5000, 3)

    def log_prob(mean, scales, factor):
        normal = torch.distributions.MultivariateNormal(mean, scale_tril=scales[:, None] * factor)
        return normal.log_prob(rows)

    params = {"mean": mx.real(3), "scales": mx.positive(3), "factor": mx.corr_cholesky(3)}
    assert density_of(mx.Model(log_prob, params)).code(32, True).scratch < 500


def test_a_product_with_a_matrix_for_each_row_stores_nothing_for_it():
    rows = random_points(2000, 49).reshape(-1, 7, 7)
    model = mx.Model(lambda a: -((a @ rows - 1) ** 2).sum(), {"a": mx.real(7, 7)})
    assert density_of(model).code(32, True).scratch < 500


def chained_products(x):
    """Stacks whose products are too large to unroll, with a shared matrix, and inside a scan's step."""
    stack, shared = filled(x, 3, 7, 8), filled(x.flip(0), 8, 6)
    stack = ((stack @ shared / 8).tanh() @ shared.mT + stack).sin()
    last, _ = mx.scan(
        lambda state, y: ((state @ stack.mT / 8 + y) @ state / 7, None), stack, torch.tensor([0.5, -1.0])
    )
    return last.sin().sum()


def test_a_chain_of_products_of_stacks(device):
    points = random_points(2, DIM)
    density = density_of(mx.Model(chained_products, {"x": mx.real(DIM)}))
    assert_matches(compiled(density, points, device), by_autograd(chained_products, points))
