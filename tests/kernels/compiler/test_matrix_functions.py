"""Eigenvalues, QR, the exponential and the Lyapunov equation, compiled, against torch autograd and SciPy."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import linalg

import mixwell as mx
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.runtime import nvrtc
from tests.densities import assert_matches, by_autograd, compiled, density_of, interpreted, random_points
from tests.kernels.compiler.test_matrices import DIM, filled
from tests.kernels.mcmc.programs import GPU


def weighted(*results):
    return sum((result * (1 + place / 3)).sin().sum() for place, result in enumerate(results))


def every_function(batch, n, rows):
    def log_prob(x):
        square, tall = filled(x, *batch, n, n), filled(x.flip(0), *batch, rows, n)
        values, vectors = linalg.eigh(square + square.mT)
        exponential = linalg.matrix_exp(square * 3 / n**0.5 - 2 * torch.eye(n))
        return weighted(
            values, vectors * values.cos()[..., None, :] @ vectors.mT, *linalg.qr(tall), exponential
        )

    return log_prob


# The last is the team's size: groups are a member, part of a warp, a warp, or the whole block.
SHAPES = [((3,), 7, 40, 32)]
LARGER = [
    ((), 1, 3, 4),
    ((), 2, 1, 32),
    ((37,), 3, 3, 8),
    ((2, 70), 4, 6, 64),
    ((5,), 6, 2, 128),
    ((), 12, 300, 128),
    ((), 10, 10, 16),
    ((2,), 35, 37, 64),
]


def cases(short, long):
    return [*short, *(pytest.param(*x, marks=pytest.mark.long) for x in long)]


@pytest.mark.parametrize(("batch", "n", "rows", "team"), cases(SHAPES, LARGER))
def test_eigh_qr_and_the_exponential(device, batch, n, rows, team):
    log_prob, points = every_function(batch, n, rows), random_points(3, DIM)
    density, wanted = density_of(mx.Model(log_prob, {"x": mx.real(DIM)})), by_autograd(log_prob, points)
    assert_matches(interpreted(density, points), wanted)
    assert_matches(compiled(density, points, device, team), wanted)


def awkward_matrices(n):
    """Stable and not, with repeated eigenvalues, with too few eigenvectors, and one that only permutes."""
    random, shift = np.random.default_rng(n), np.eye(n, k=1)
    companion = shift.copy()
    companion[:2, 0] = [0.5, 0.3][:n]
    dense = random.normal(size=(n, n)) / n**0.5
    similar = np.linalg.inv(dense + 2 * np.eye(n)) @ (shift + 0.4 * np.eye(n)) @ (dense + 2 * np.eye(n))
    cycle = 0.9 * np.roll(np.eye(n), 1, 0)
    return np.stack([0.6 * dense, 2.5 * dense, companion, shift.T, 0 * shift, similar / 2, cycle])


@pytest.mark.parametrize(("n", "team"), cases([(5, 32)], [(1, 4), (2, 8), (3, 1), (13, 16), (20, 512)]))
def test_the_lyapunov_equation(device, n, team):
    matrices, random = awkward_matrices(n), np.random.default_rng(0)
    weights, noise = random.normal(size=matrices.shape), random.normal(size=matrices.shape)
    graph = mx.Graph()
    a, q = graph.parameter("a", mx.real(*matrices.shape)), graph.parameter("q", mx.real(*matrices.shape))
    graph.term("solutions", a.discrete_lyapunov(q) * weights)

    def log_prob(x):
        systems = [
            (torch.eye(n * n) - torch.kron(a, a), q.flatten())
            for a, q in zip(*x.view(2, -1, n, n), strict=True)
        ]
        return torch.cat([linalg.solve(*system) for system in systems]) @ torch.tensor(weights).flatten()

    points = torch.tensor(np.stack([matrices, noise])).view(1, -1)
    density, wanted = density_of(graph), by_autograd(log_prob, points)
    solutions = np.stack(list(map(scipy.linalg.solve_discrete_lyapunov, matrices, noise)))
    assert wanted[0].item() == pytest.approx((solutions * weights).sum())
    assert_matches(interpreted(density, points), wanted)
    assert_matches(compiled(density, points, device, team), wanted)


PLACES = torch.linspace(0, 3, 14, dtype=torch.float64)
GAPS = (PLACES[:, None] - PLACES).abs()
KERNELS = {
    # Long scales leave half of the eigenvalues to rounding, and short ones make them all 1.
    "smooth": lambda x: (-0.5 * (GAPS / x[0].exp()) ** 2).exp(),
    "exchangeable": lambda x: torch.eye(14) + x[0].exp(),
    "rank two": lambda x: (x[0] * PLACES).cos().outer((x[0] * PLACES).cos()) + 1,
}


@pytest.mark.parametrize("name", cases(["smooth"], [["exchangeable"], ["rank two"]]))
@pytest.mark.parametrize("dtype", cases([torch.float32], [[torch.float64]]), ids=str)
def test_gradients_are_sound_where_eigenvalues_repeat(device, dtype, name):
    y, kernel = (2 * PLACES).sin() + 0.3 * random_points(1, 14)[0], KERNELS[name]

    def by_eigenvalues(x):
        values, vectors = linalg.eigh(kernel(x))
        variances = values + x[1].exp()
        return -((y @ vectors) ** 2 / variances + variances.log()).sum()

    def by_solving(x):
        covariance = kernel(x) + x[1].exp() * torch.eye(14)
        return -y @ linalg.solve(covariance, y) - covariance.logdet()

    points = torch.tensor([[-5, -1], [-3, -1], [-1, -2], [0.3, -2], [1, -1], [4, 0]], dtype=torch.float64)
    density, wanted = density_of(mx.Model(by_eigenvalues, {"x": mx.real(2)})), by_autograd(by_solving, points)
    assert_matches(interpreted(density, points), wanted)
    assert_matches(
        compiled(density, points, device, 32, dtype), wanted, 1e-4 if dtype == torch.float32 else 1e-9
    )


@pytest.mark.long
def test_stiff_and_defective_exponentials_keep_their_small_entries(device):
    """A chain of equal rates has one eigenvector. Its entries are Poisson probabilities, down to 1e-130."""
    times, chain = np.array([1e-3, 1, 30, 300]), np.eye(5, k=1) - np.eye(5)
    graph = mx.Graph()
    rate = graph.parameter("rate", mx.real())
    graph.term("first row", (rate * (times[:, None, None] * chain)).matrix_exp().narrow(1, 0, 1).log())

    def log_prob(x):
        return torch.distributions.Poisson(x * torch.tensor(times)).log_prob(torch.arange(5)[:, None]).sum()

    points = torch.tensor([[1.0], [0.4]], dtype=torch.float64)
    assert_matches(compiled(density_of(graph), points, device), by_autograd(log_prob, points), 1e-12)


@pytest.mark.long
def test_the_functions_serve_in_a_scan_and_behind_a_branch(device):
    def step(state, time):
        values, vectors = linalg.eigh(state + state.mT)
        turned = linalg.qr(state + 2 * torch.eye(3)).Q @ (vectors * values.tanh() @ vectors.mT)
        return linalg.matrix_exp(turned * time) / 2, values

    def log_prob(x):
        last, values = mx.scan(step, filled(x, 3, 3), torch.tensor([0.5, -1.0, 0.3]))
        singular = torch.stack([last, last * 0])
        return weighted(values, torch.where(torch.arange(2)[:, None, None] == 0, linalg.qr(singular).Q, 0))

    def without_the_branch(x):
        last, values = mx.scan(step, filled(x, 3, 3), torch.tensor([0.5, -1.0, 0.3]))
        return weighted(values, linalg.qr(last).Q)

    points = random_points(2, DIM)
    density = density_of(mx.Model(log_prob, {"x": mx.real(DIM)}))
    assert_matches(compiled(density, points, device), by_autograd(without_the_branch, points))


@pytest.mark.long
def test_a_matrix_that_is_not_finite_gives_nan(device):
    graph = mx.Graph()
    a = graph.parameter("a", mx.real(4, 6, 6)).exp()
    results = a[0].eigh()[0], a[1].qr()[0], a[2].matrix_exp(), a[3].discrete_lyapunov(np.eye(6))
    for place, result in enumerate(results):
        graph.term(f"result {place}", result)
    points = random_points(5, 144) - 2
    points[range(4), [6, 42, 78, 114]] = 1000
    for values, _ in compiled(density_of(graph), points, device), interpreted(density_of(graph), points):
        assert values.isfinite().tolist() == [False] * 4 + [True]


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "team", "dtype", "architecture"),
    [
        ((6, 6), 32, torch.float32, "sm_80"),
        ((40, 40), 256, torch.float64, "sm_90"),
        ((9, 2, 2), 8, torch.float32, "sm_90"),
    ],
)
def test_the_routines_compile_as_cuda(shape, team, dtype, architecture):
    graph = mx.Graph()
    a = graph.parameter("a", mx.real(*shape))
    graph.term("all", (a.eigh()[1] + a.qr()[0]).discrete_lyapunov(a.matrix_exp()))
    program = FusedDensity(density_of(graph), GPU, team, dtype).program(FusedDensity.evaluate_kernel)
    assert nvrtc.compile_cubin(program, architecture).startswith(b"\x7fELF")
