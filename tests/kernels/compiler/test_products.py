"""Products that are routines of the team, and the closed forms of large factors, against torch autograd."""

import math

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import distributions as d
from torch import linalg

import mixwell as mx
from mixwell_kernels.compiler import Op, ancestors, rewritten
from mixwell_kernels.runtime import blas
from tests.densities import assert_matches, by_autograd, compiled, density_of, random_points
from tests.kernels.compiler.test_matrices import DIM, filled


def noise(*shape):
    """A model may not draw with torch."""
    return torch.tensor(np.random.default_rng(shape).normal(size=shape))


def check(log_prob, device, team, dtype=torch.float64, tolerance=1e-9):
    points, target = random_points(2, DIM), density_of(mx.Model(log_prob, {"x": mx.real(DIM)}))
    assert_matches(compiled(target, points, device, team, dtype), by_autograd(log_prob, points), tolerance)
    return target


def products(x):
    """Small, large and by a vector, with operands that are transposed, sliced, repeated, sparse and data."""
    small, wide, tall = filled(x, 3, 13, 9), filled(x, 70, 45), filled(x.flip(0), 131, 70)
    data, sparse = noise(67, 131), torch.eye(13).roll(1, 0) - 0.5 * torch.eye(13)
    results = [
        sparse @ small @ small[0].T @ sparse.T,
        small[:, 2:9].mT @ small[:, 5:12, :6],
        data @ tall @ wide / 99,
        wide[3:40].T @ tall.T[:37, ::2],
        data @ tall[:, 3] / 9,
        tall[:67, 0] @ data / 9,
        tall @ wide[:, 1] / 9,
        noise(70, 132) @ filled(x, 132) / 9,  # rows of whole 16-byte loads
    ]
    return sum(result.sin().sum() for result in results)


@pytest.mark.parametrize(
    ("team", "dtype", "tolerance"),
    [
        (256, torch.float64, 1e-9),
        pytest.param(32, torch.float32, 1e-3, marks=pytest.mark.long),
        pytest.param(4, torch.float64, 1e-9, marks=pytest.mark.long),
    ],
)
def test_products_of_every_kind(device, team, dtype, tolerance):
    text = check(products, device, team, dtype, tolerance).code(32, True).text
    assert all(
        name in text for name in ("small_product", "large_product", "times_vector<0>", "times_vector<1>")
    )


def covariance(x, *shape):

    *batch, n = shape
    places = filled(x, *batch, n, 1) * 3
    return (-((places - places.mT) ** 2)).exp() + torch.eye(n) * (0.3 + x[0] ** 2)


def normal(x, n=67):
    return d.MultivariateNormal(filled(x, n), covariance(x, n)).log_prob(noise(n))


def several_normals(x, n=35):
    normals = d.MultivariateNormal(filled(x, 2, n), covariance(x, 2, n))
    return (normals.log_prob(noise(3, 2, n)) * filled(x, 3, 2)).sum()


def by_two_solves(x, n=41):
    factor, y = linalg.cholesky(covariance(x, n)), filled(x, n, 2)
    return (y.cos() * torch.cholesky_solve(y, factor)).sum() - factor.diagonal().log().sum()


def nearly_closed(x, n=34):
    """Each sum differs a little from one that has a closed form."""
    factor, y = linalg.cholesky(covariance(x, n)), filled(x, n, n)
    white, other = (linalg.solve_triangular(a, y, upper=up) for a, up in ((factor, False), (factor.T, True)))
    logs = factor.diagonal()[1:].log().sum() + factor[torch.arange(n) // 2, torch.arange(n) // 2].log().sum()
    return logs + (white**2).sum(1).sqrt().sum() + (other**2).sum() + (white[1:] ** 2).sum()


FORMS = {
    normal: {Op.MAHALANOBIS, Op.CHOLESKY_LOG_DET},
    several_normals: {Op.CHOLESKY_LOG_DET},
    by_two_solves: {Op.CHOLESKY_SOLVE, Op.CHOLESKY_LOG_DET},
    nearly_closed: set(),
}


@pytest.mark.parametrize("log_prob", FORMS)
def test_closed_forms_are_found_where_they_hold(device, log_prob):
    density, _ = rewritten(check(log_prob, device, 128).model)
    found = {node.op for node in ancestors([density])} & set().union(*FORMS.values())
    assert found >= FORMS[log_prob] and bool(found) == bool(FORMS[log_prob])


def test_a_normal_takes_one_factor_and_one_inverse(device):
    text = check(normal, device, 64, torch.float32, 1e-3).code(64, True).text
    names = "blocked_cholesky", "invert_triangles", "square_triangles", "large_product"
    assert [text.count(name) for name in names] == [1, 1, 1, 0]


@pytest.mark.long
@pytest.mark.parametrize("order", [300, 2000])
def test_a_normal_of_a_high_order(real_device, order):
    check(lambda x: normal(x, order), real_device, 512, tolerance=1e-8)


def test_a_large_factor_that_fails_is_a_density_of_zero(device):
    graph, dent = mx.Graph(), torch.zeros(70, 70)
    dent[40, 40] = 1
    factor = (graph.parameter("x", mx.real()) * dent + torch.eye(70)).cholesky()
    graph.term("y", factor[0][0])
    values, _ = compiled(density_of(graph), torch.tensor([[1.0], [-2.0]]).double(), device, 64)
    assert values.tolist() == [pytest.approx(1), -math.inf]


def structural_series(period, steps=7):
    """A trend and a season, whose transition is mostly zeros and ones."""
    k = period + 1
    move = torch.eye(k, dtype=torch.float64).roll(1, 0)
    move[:3], move[0, :2], move[1, 1], move[2, 2:] = 0, 1, 0.9, -1
    read = torch.eye(k, dtype=torch.float64)[[0, 2]].sum(0)

    def log_prob(x):
        shocks = torch.diag(torch.cat([x[:3] ** 2, torch.zeros(k - 3)]))

        def step(belief, y):
            mean, cov = belief
            variance, miss = read @ cov @ read + x[3].exp(), y - read @ mean
            gain = cov @ read / variance
            cov = move @ (cov - variance * gain[:, None] * gain) @ move.T + shocks
            return (move @ (mean + gain * miss), cov), -(variance.log() + miss**2 / variance) / 2

        return mx.scan(step, (torch.zeros(k), torch.eye(k)), noise(steps))[1].sum()

    return log_prob


@pytest.mark.parametrize(
    "period", [9, *(pytest.param(n, marks=pytest.mark.long) for n in (5, 12, 15, 29, 52))]
)
def test_a_filter_with_a_sparse_transition(device, period):
    check(structural_series(period), device, 64)


def test_a_filter_keeps_no_outer_products_of_its_steps():
    steps, k = 500, 13
    target = density_of(mx.Model(structural_series(k - 1, steps), {"x": mx.real(DIM)}))
    # The covariances, their adjoints, and those moved by the transition on one side and on both.
    assert 4 * steps * k * k < target.code(512, True).scratch < 5 * steps * k * k


def sparse_designs(x):
    """Few nonzeros, of any value, on either side of a large state. One design differs along the stack."""
    design = torch.zeros(9, dtype=torch.float64)
    design[[1, 4, 8]] = torch.tensor([-1, 0.7, 1], dtype=torch.float64)
    along_the_stack = design[:, None, None].expand(9, 1, 9)

    def step(state, y):
        row, column = design @ state, state @ design.roll(2)
        following = (state * y + row[:, None] * column + design @ column).sin()
        return following, (along_the_stack @ following.expand(9, 9, 9)).cos().sum() + row.sum()

    return mx.scan(step, filled(x, 9, 9), noise(4))[1].sum()


@pytest.mark.parametrize("team", [256, pytest.param(8, marks=pytest.mark.long)])
def test_sparse_vectors_times_a_shared_state(device, team):
    check(sparse_designs, device, team)


def test_sparse_designs_do_not_multiply_the_code_of_updates_in_turn():
    def lines(design):
        def log_prob(x):
            def step(cov, y):
                for row in range(4):
                    gain = cov @ design.roll(row)
                    cov = cov - gain[:, None] * gain / (design.roll(row) @ cov @ design.roll(row) + y**2)
                return cov, None

            return mx.scan(step, filled(x, 16, 16), noise(50))[0].sum()

        return density_of(mx.Model(log_prob, {"x": mx.real(DIM)})).code(256, True).text.count("\n")

    assert lines(noise(16) * (torch.arange(16) < 4)) < 1.5 * lines(noise(16))


def nested_from_one_start(x):
    """Every outer step runs an inner loop of matrices from the same first state."""
    start = filled(x, 9, 9)

    def outer(state, y):
        inner, _ = mx.scan(lambda inner, z: ((inner @ state / 9 + z).sin(), None), start, noise(3))
        return (inner + y).cos(), None

    return mx.scan(outer, start.T, noise(4))[0].sin().sum()


def test_an_inner_loop_starts_afresh_at_every_outer_step(device):
    check(nested_from_one_start, device, 128)


def test_the_cpu_keeps_blas_to_one_thread_only_while_it_launches():
    def threads():
        return [
            pool["num_threads"] for pool in threadpool_info() if "scipy" in pool["filepath"].split("/")[-2]
        ]

    blas.addresses()
    with threadpool_limits(2, "blas"):
        with blas.ONE_THREAD:
            check(normal, torch.device("cpu"), 1)
            assert threads() == [1]
        assert threads() == [2]


@pytest.mark.parametrize(
    ("points", "columns"),
    [
        (19, 1),
        (70, 2),
        *(pytest.param(*x, marks=pytest.mark.long) for x in [(7, 2), (40, 3), (40, 6), (90, 12), (24, 20)]),
    ],
)
def test_distances_that_are_clipped_at_zero_have_the_right_slope(device, points, columns):
    """As PyMC writes them. On the diagonal, rounding decides the branch, and three slopes must cancel."""

    def log_prob(x):
        scaled = noise(points, columns) / x[torch.arange(columns) % DIM].exp() / 3
        squares = (scaled**2).sum(1)
        apart = -2 * (scaled @ scaled.T) + squares[:, None] + squares
        return ((-torch.where(apart < 0, 0, apart)).exp() * noise(points, points)).sum()

    check(log_prob, device, 64)
