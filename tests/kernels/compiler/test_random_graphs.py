"""Seeded random programs, traced and compiled, against torch autograd."""

import math
import random

import pytest
import torch

import mixwell as mx
from mixwell_kernels.compiler import OPERATIONS, Graph, Interpreter
from tests.densities import assert_matches, by_autograd, compiled, density_of, interpreted, random_points

LENGTHS = (1, 2, 3, 5, 9, 37, 70, 300)
MAX_SIZE = 6000


def random_shape(chance, limit):
    while (
        math.prod(shape := [chance.choice(LENGTHS) for _ in range(chance.choice((0, 1, 1, 2, 2, 3)))]) > limit
    ):
        pass
    return tuple(shape)


def fitted(x, shape):
    count = math.prod(shape)
    return x.flatten().repeat(-(-count // x.numel()))[:count].reshape(shape)


def scanned(chance, xs, values, depth):
    """A loop along the first axis, whose step is a random program of its own."""
    seed, reverse = chance.random(), chance.random() < 0.3
    init = [fitted(chance.choice(values), random_shape(chance, 80)) for _ in range(chance.randint(1, 3))]

    def body(carries, entry):
        chance = random.Random(seed)
        inside = [chance.choice(values), entry, *carries]
        for _ in range(chance.randint(1, 4)):
            inside.append(step(chance, inside, depth + 1))
        # Each is a contraction, or nearly, so that rounding does not grow with the steps.
        updates = [
            lambda old, new: 0.5 * old.sin() + 0.1 * new.tanh(),
            lambda old, new: old * fitted(entry, old.shape).sin() + fitted(entry, old.shape).cos(),
            lambda old, new: old + 0.03 * new.tanh(),
        ]
        following = [chance.choice(updates)(x, fitted(chance.choice(inside[-3:]), x.shape)) for x in carries]
        return following, inside[-1].flatten()[:50]

    last, outputs = mx.scan(body, init, xs[: 40 if not depth else 4], reverse=reverse)
    return outputs + last[0].mean() if chance.random() < 0.7 else last[-1]


def factored(chance, x, other):
    n, batch = chance.choice((1, 2, 3, 5, 9)), chance.choice([(), (), (2,), (9,)])
    square = fitted(x, (*batch, n, n)).tanh() + torch.linspace(0, 9, n * n).sin().reshape(n, n)
    factor = torch.linalg.cholesky(square @ square.mT / n + torch.eye(n))
    sides = fitted(other, (*chance.choice([batch, (3, *batch)]), n, chance.choice((1, 2, 37))))
    return chance.choice(
        [
            lambda: factor,
            lambda: torch.linalg.solve_triangular(factor, sides, upper=False),
            lambda: torch.cholesky_solve(sides, factor),
            lambda: (square + (2 * n + 1) * torch.eye(n)).flip(-1).inverse() @ sides,
            lambda: (square + (2 * n + 1) * torch.eye(n)).flip(-1).slogdet()[1],
        ]
    )()


def step(chance, values, depth=0):
    """One random operation on earlier values. Its choices depend on shapes alone."""
    x = chance.choice(values[-4:] if chance.random() < 0.6 else values)

    def indices(count, size):
        return torch.tensor([chance.randrange(size) for _ in range(count)])

    x = x if x.ndim else x[None]
    axis, length = chance.randrange(x.ndim), chance.choice(LENGTHS)
    size = x.shape[axis]
    other = chance.choice(values)
    start = chance.randrange(size)
    row = (
        other.flatten()[indices(size, other.numel())] if chance.random() < 0.5 else other.mean().expand(size)
    )
    row = row.reshape([-1 if each == axis else 1 for each in range(x.ndim)])
    constant = torch.linspace(-1, 1.3, x.numel()).mul(chance.uniform(1, 90)).sin().reshape(x.shape)
    wide = torch.linspace(0, 50, size * length).sin().reshape(size, length) / size**0.5
    choices = [
        lambda: chance.choice([torch.sin, torch.tanh, torch.sigmoid, torch.erf, torch.abs, torch.neg])(x),
        lambda: chance.choice([torch.log, torch.sqrt, torch.lgamma, torch.reciprocal])(1.3 + x * x),
        lambda: chance.choice([torch.add, torch.mul, torch.sub, torch.logaddexp])(
            x, chance.choice([row, constant])
        ),
        lambda: x * chance.uniform(-2, 2) + x * other.mean() - x / (2 + other.sum().cos()),
        lambda: torch.where(constant > 0, x.cos(), row),
        lambda: torch.where(x > 0.123, x * x, row * x),
        lambda: x[..., None] * other.flatten()[:length].tanh(),
        lambda: x.sum(axis, keepdim=chance.random() < 0.5) / size**0.5,
        lambda: x.logsumexp(axis),
        lambda: (x + 0.37 * constant).amax(axis),
        lambda: x.softmax(axis),
        lambda: x.cumsum(axis) / size**0.5,
        lambda: x.movedim(axis, -1) @ wide,
        lambda: x.reshape(size, -1).T.tanh() @ x.reshape(size, -1) / size,
        lambda: x.transpose(axis, 0).reshape(-1, chance.choice(x.shape)),
        lambda: x.narrow(axis, start, chance.randint(1, size - start)),
        lambda: x.select(axis, start),
        lambda: x.flatten()[::2] + x.flatten().flip(0)[::2],
        lambda: x.index_select(axis, indices(length, size)),
        lambda: (
            x.new_zeros(*x.shape[:axis], length, *x.shape[axis + 1 :])
            .index_add(axis, indices(size, length), x)
            .sin()
        ),
        lambda: torch.cat([x.sin(), constant, x.narrow(axis, start, 1)], axis),
        lambda: torch.stack([x, x * row], chance.randint(0, x.ndim)),
    ]
    if depth < 2:
        choices += [lambda: scanned(chance, x.movedim(axis, 0), values, depth)] * (3 - 2 * depth)
    choices += [lambda: factored(chance, x, other)] * 2
    result = chance.choice(choices)()
    return result if result.numel() <= MAX_SIZE and result.ndim <= 5 else x.tanh()


def random_model(seed):
    chance = random.Random(seed)
    shapes = {f"p{number}": random_shape(chance, 400) for number in range(chance.randint(1, 3))}

    def log_prob(**parameters):
        chance, values = random.Random(seed), list(parameters.values())
        for _ in range(chance.randint(4, 14)):
            values.append(step(chance, values))
        return sum((value * (1 + place / 7)).sin().sum() for place, value in enumerate(values[-4:]))

    def flat(q):
        parts = q.split([math.prod(shape) for shape in shapes.values()])
        return log_prob(
            **{name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        )

    return mx.Model(log_prob, {name: mx.real(*shape) for name, shape in shapes.items()}), flat


def test_a_maximum_keeps_its_gradient_when_its_terms_round_differently():
    """The generated loops compute the terms anew, which here makes them a digit too low."""
    x = Graph().parameter(5)
    peak = x.apply("reduce_max", attributes=[0])
    points = torch.tensor([[0.3, -2.0, 1.7, 1.69, 0.0], [-4.0, -3.0, -9.0, -3.0, -5.0]], dtype=torch.float64)
    (slope,) = OPERATIONS["reduce_max"].gradient(peak * 0.0 + 1.0, peak, x - x.apply("abs") * 2.0**-51)
    assert Interpreter(torch.device("cpu")).evaluate([slope], points)[0].tolist() == [
        [0, 0, 1, 0, 0],
        [0, 0.5, 0, 0.5, 0],
    ]


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 100))]
)
def test_generated_code_matches_autograd(device, seed):
    model, flat = random_model(seed)
    density = density_of(model)
    points = random_points(3, density.dim, seed)
    wanted = by_autograd(flat, points)
    assert_matches(interpreted(density, points), wanted, 1e-8)
    assert_matches(compiled(density, points, device, team=(32, 4, 128, 1, 16)[seed % 5]), wanted, 1e-8)
