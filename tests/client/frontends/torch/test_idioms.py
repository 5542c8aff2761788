"""Ways to write a model: each is recorded right, or refused with the user's line and a remedy."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch import distributions as d
from torch.nn import functional as f

import mixwell as mx
from mixwell.frontends.torch.trace import _float64
from tests.densities import assert_matches, density_of, interpreted, random_points

INDEX = torch.tensor([4, 0, -1, 2, 2, 3])
MASK = torch.tensor([True, False, True, True, False, True])
COUNTS = torch.tensor([0.0, 3, 1, 7, 2, 0], dtype=torch.float64)
UNIT = (COUNTS + 1) / 9


def filled_in_a_loop(x):
    path = torch.zeros(30)
    for t in range(1, 30):
        path[t] = 0.9 * path[t - 1] + x[t % 6]
    return path


def written_through_views(x):
    grid = torch.ones(3, 3)
    row, column = grid[1], grid[:, 2]
    row += x[:3]
    column.mul_(x[3:])
    grid.diagonal().sub_(x[0])
    return torch.cat([grid.flatten(), row])


def written_by_index(x):
    y = x * 2
    y[INDEX[:2]] = x[1:3].exp()
    y[MASK] += 1
    y[y < 0] = 0.25
    return y.index_put((INDEX,), x, accumulate=True)


def overwritten(x):
    y = x.exp() * 1
    earlier = y[:2]
    y.zero_().add_(x).unsqueeze_(0)
    return torch.cat([earlier, y[0]])


def printed(x):
    assert "tensor" in f"{x} {x[0]:.2f}"
    return x


def correlation(x):
    rho, one = x[0].tanh(), torch.ones(())
    return torch.stack([torch.stack([one, rho]), torch.stack([rho, one])]) @ x[1:3]


def covariance(x):
    return torch.outer(x[:3], x[:3]) + torch.diag(x[3:].exp())


def square(x):
    return torch.outer(x[:3], x[3:]).sin() + 3 * torch.eye(3).flip(0)


def lower(x):
    return torch.linalg.cholesky(covariance(x))


ROWS = random_points(8, 3, 3)
RIGHT = [
    filled_in_a_loop,
    written_through_views,
    written_by_index,
    overwritten,
    printed,
    correlation,
    lambda x: x[INDEX] * x[MASK].sum() + x[::2].sum() + x[-2],
    lambda x: x.reshape(2, 3)[INDEX % 2, INDEX % 3] + x.reshape(3, 2).T.reshape(-1),
    lambda x: torch.cat([x.roll(2), x.flip(0), x.repeat(2), x.unfold(0, 3, 2).flatten(), x.diff()]),
    lambda x: torch.outer(x, x).tril(-1) + x.diag() + torch.outer(x, x.exp()).trace(),
    lambda x: torch.einsum("ij,kj->ik", x.reshape(2, 3), x.reshape(2, 3).cos()),
    lambda x: f.linear(x.reshape(3, 2), x[:4].reshape(2, 2), x[4:]),
    lambda x: sum(a * b for a, b in zip(x, x.split(1), strict=True)) + x.chunk(2)[1],
    lambda x: f.pad(x, (2, -1), value=0.3) + x[:0].sum(),
    lambda x: torch.zeros(5).scatter_add(0, INDEX % 5, x) + torch.ones(5).scatter(0, INDEX[:2], x),
    lambda x: torch.stack(
        [x.max(), x.min(0).values, x.mean(), x.var(), x.std(correction=0), x.norm(), x.prod()]
    ),
    lambda x: x.cumprod(0) + x.cumsum(0) + x.softmax(0) + x.log_softmax(0) + x.logsumexp(0),
    lambda x: x.clamp(-0.5, 0.7) + x.relu() + f.elu(x) + f.gelu(x) + f.silu(x) + f.leaky_relu(x),
    lambda x: f.softplus(x, 2) + f.logsigmoid(x) + x.sigmoid().logit() + x.asinh() + x.sinh() * x.cosh(),
    lambda x: 2**x + x**3 + x.exp() ** x + x.exp().rsqrt() + x.exp().log10() + (1 - x) / x.atan().exp(),
    lambda x: x * (x > 0).double() + x * x.floor() + x % 0.7 + x * x.long() + x * ((x > 0) & ~(x > 1)),
    lambda x: torch.where(x > x.mean(), x, 2.0) + x.masked_fill(MASK, 1) + torch.maximum(x, x.roll(1)),
    lambda x: f.cross_entropy(x.reshape(2, 3), torch.tensor([2, 0])) + f.mse_loss(x, COUNTS),
    lambda x: torch.special.ndtr(x) + torch.special.xlog1py(COUNTS, x.exp()) + torch.lerp(x, COUNTS, 0.3),
    lambda x: torch.zeros_like(x) + x.new_ones(6) * x * math.pi * np.float64(0.3),
    lambda x: d.Normal(x, x[0].exp()).log_prob(COUNTS) + d.StudentT(x[1].exp() + 1, x, 2.0).log_prob(COUNTS),
    lambda x: d.Gamma(x.exp(), x[0].exp()).log_prob(UNIT) + d.Beta(x.exp(), 2.0).log_prob(UNIT),
    lambda x: d.Poisson(x.exp()).log_prob(COUNTS) + d.Binomial(9, x.sigmoid()).log_prob(COUNTS),
    lambda x: d.NegativeBinomial(x.exp(), logits=x).log_prob(COUNTS) + d.Geometric(logits=x).log_prob(COUNTS),
    lambda x: d.Geometric(x.sigmoid()).log_prob(COUNTS),
    lambda x: (
        d.Bernoulli(x.sigmoid()).log_prob(MASK.double()) + d.Bernoulli(logits=x).log_prob(MASK.double())
    ),
    lambda x: d.Categorical(logits=x).log_prob(INDEX % 6) + d.Categorical(x.softmax(0)).log_prob(INDEX % 6),
    lambda x: (
        d.Dirichlet(x.exp()).log_prob(x.flip(0).softmax(0)) + d.Multinomial(13, logits=x).log_prob(COUNTS)
    ),
    lambda x: (
        d.LogNormal(x, 1.5).log_prob(x.exp())
        + d.HalfCauchy(x.exp()).log_prob(UNIT)
        + d.Cauchy(x, 1).cdf(UNIT)
    ),
    lambda x: (
        d.Weibull(x.exp(), 1.5).log_prob(UNIT)
        + d.Exponential(x.exp()).log_prob(UNIT)
        + d.Gumbel(x, 2.0).log_prob(UNIT)
    ),
    lambda x: (
        d.Uniform(-x.exp(), 1 + x.exp()).log_prob(UNIT)
        + d.Laplace(x, 2).log_prob(UNIT)
        + d.InverseGamma(3.0, x.exp()).log_prob(UNIT)
    ),
    lambda x: d.MixtureSameFamily(d.Categorical(logits=x[:3]), d.Normal(x[3:], 1.0)).log_prob(COUNTS),
    lambda x: x.tanh().asin() + 2 * x.sigmoid().acos() + torch.special.log_ndtr(x) + (x * 2).nansum(),
    lambda x: d.Independent(d.Normal(x.reshape(2, 3), 1.0), 1).log_prob(UNIT[:3]),
    lambda x: d.MultivariateNormal(x[:3], covariance(x)).log_prob(ROWS),
    lambda x: d.MultivariateNormal(ROWS * x[0], precision_matrix=covariance(x)).log_prob(x[3:]),
    lambda x: d.MultivariateNormal(x.reshape(2, 3), scale_tril=lower(x)).log_prob(ROWS[:, None]),
    lambda x: d.MultivariateNormal(torch.ones(3), ROWS.T @ ROWS).log_prob(x.reshape(2, 3)),
    lambda x: d.LowRankMultivariateNormal(x[:3], x.reshape(3, 2), x[3:].exp()).log_prob(ROWS),
    lambda x: d.LKJCholesky(3, x[0].exp()).log_prob(f.normalize(lower(x), dim=1)),
    lambda x: d.Wishart(torch.tensor(4.5), covariance(-x)).log_prob(covariance(x)),
    lambda x: d.MixtureSameFamily(
        d.Categorical(x[:2].softmax(0)),
        d.MultivariateNormal(x.reshape(2, 3), torch.stack([covariance(x), covariance(-x)])),
    ).log_prob(ROWS),
    lambda x: torch.linalg.cholesky(covariance(x), upper=True) + torch.cholesky_inverse(lower(x)),
    lambda x: torch.cholesky_solve(ROWS.T, lower(x).T, upper=True),
    lambda x: torch.linalg.solve_triangular(square(x), ROWS, upper=True, left=False, unitriangular=True),
    lambda x: torch.linalg.solve(square(x), x[:3]) + torch.linalg.solve(square(x), ROWS, left=False),
    lambda x: torch.linalg.solve(torch.stack([square(x), covariance(x)]), x.reshape(2, 3)),
    lambda x: square(x).inverse() + square(x).det() + covariance(x).logdet() + square(x).slogdet()[1],
    lambda x: torch.linalg.matrix_power(square(x), -2) + torch.kron(x[:3, None], x[None, 3:]),
    lambda x: torch.cdist(ROWS / x[:3].exp(), ROWS / x[:3].exp()) + torch.cdist(ROWS, ROWS + x[3:], p=1),
    lambda x: torch.cdist(ROWS.repeat(4, 1) * x[:3], x.reshape(2, 3)),
    lambda x: (
        torch.linalg.cholesky(torch.outer(x, x).fill_diagonal_(20)) @ torch.block_diag(lower(x), square(x))
    ),
    lambda x: x.logcumsumexp(0) + torch.special.erfcx(x) + x.repeat(3).cos().cumprod(0)[::3],
    lambda x: x * x.round() + x * x.round(decimals=1) + (3 * x).frac() + x.fmod(0.7),
    lambda x: (x.exp() + 1).acosh() + torch.atan2(x, x.roll(1)) + torch.atan2(x, COUNTS - 2.5),
    lambda x: torch.cat([square(x).diag(), torch.diag(square(x), -1)]),
]


def weighted(idiom):
    def log_prob(x):
        result = idiom(x).flatten()
        return (result * torch.linspace(1, 2, len(result))).sum()

    return log_prob


@pytest.mark.parametrize(
    "idiom", RIGHT, ids=lambda idiom: f"{idiom.__name__}:{idiom.__code__.co_firstlineno}"
)
def test_an_idiom_is_recorded_right(idiom):
    density, points = density_of(mx.Model(weighted(idiom), {"x": mx.real(6)})), random_points(6, 6, seed=1)
    values, slopes = interpreted(density, points)
    # Central differences, since autograd refuses some of these writes.
    with _float64():
        function, steps = weighted(idiom), 1e-6 * torch.eye(6)
        wanted = torch.stack([function(x) for x in points])
        rises = torch.tensor([[function(x + step) - function(x - step) for step in steps] for x in points])
    assert_matches([values], [wanted], 1e-10)
    assert_matches([slopes], [rises / 2e-6], 1e-6)


def branch_inside_try(x):
    with contextlib.suppress(Exception):
        return x if x[0] > 0 else -x
    return x


WRONG = [
    (lambda x: x if x[0] > 1 else -x, "torch.where"),
    (branch_inside_try, "torch.where"),
    (lambda x: max(x[0], x[1]), "torch.where"),
    (lambda x: x * torch.equal(x, COUNTS), "torch.where"),
    (lambda x: torch.tensor([[1, x[0]], [x[0], 1]]), "torch.stack"),
    (lambda x: torch.Tensor([x[0], x[1]]), "keep it a tensor"),
    (lambda x: x * math.exp(x[0]), "keep it a tensor"),
    (lambda x: x * x.sum().item(), "keep it a tensor"),
    (lambda x: x * sum(x.tolist()), "keep it a tensor"),
    (lambda x: torch.full((3,), x[0]), "keep it a tensor"),
    (lambda x: torch.as_tensor(np.exp(x)), "in place of NumPy"),
    (lambda x: torch.from_numpy(x.detach().numpy()), "in place of NumPy"),
    (lambda x: x[x > 0], "torch.where"),
    (lambda x: x[x > 1e9].sum() + x, "torch.where"),
    (lambda x: COUNTS[x.max(0).indices[None]], "torch.where"),
    (lambda x: x.sort().values, "`sort`"),
    (lambda x: x.view(torch.int64), "dtype"),
    (lambda x: x + torch.randn(6), "pass them in as data"),
    (lambda x: x[INDEX + 2], "index 6 is out of bounds for dimension 0 with size 6"),
    (lambda x: x + torch.ones(5), "must match"),
    (lambda x: torch.linalg.svdvals(torch.outer(x, x)), "`_linalg_svd`"),
    (lambda x: mx.scan(lambda c, y: (c + y, None), 0.0, x[:, None] * x)[0], r"returns carry of shape (6,)"),
    (lambda x: mx.scan(lambda c, y: c + y, 0.0, x), "must return (carry, output)"),
    (lambda x: mx.scan(lambda c, y: (c, None), x, (x, x[1:])), "first axis of the same length"),
    (lambda x: mx.scan(lambda c, y: (c, None), x), "pass length"),
    (lambda x: mx.scan(lambda c, y: (c if y > 0 else -c, None), x, COUNTS)[0], "the entries of xs"),
]


@pytest.mark.parametrize(("idiom", "remedy"), WRONG, ids=range(len(WRONG)))
def test_what_cannot_be_recorded_is_refused_with_its_line(idiom, remedy):
    line = idiom.__code__.co_firstlineno + 2 * (idiom is branch_inside_try)
    with pytest.raises(mx.ModelError, match=rf"^test_idioms\.py:{line}: ") as refusal:
        density_of(mx.Model(idiom, {"x": mx.real(6)}))
    assert remedy in str(refusal.value)
    assert torch.get_default_dtype() == torch.float32


def test_a_failed_argument_check_is_a_density_of_zero():
    model = mx.Model(
        lambda x: d.Exponential(2.0).log_prob(x[0]) + d.Beta(1.0, 1.0).log_prob(x[1]), {"x": mx.real(2)}
    )
    values, _ = interpreted(density_of(model), torch.tensor([[1.0, 0.5], [-1.0, 0.5], [1.0, 1.5]]).double())
    assert values.tolist() == [pytest.approx(math.log(2) - 2), -math.inf, -math.inf]


def test_data_that_the_function_changes_stay_as_they_were():
    y = np.arange(3.0)
    density = density_of(mx.Model(lambda x, y: -((x - y.add_(1)) ** 2), {"x": mx.real(3)}, {"y": y}))
    assert interpreted(density, torch.zeros(1, 3).double())[0] == -14 and y.tolist() == [0, 1, 2]
