import numpy as np
import pytest
import torch
from torch.distributions import constraints

import mixwell as mx
from mixwell.frontends.torch.trace import _TorchOps
from tests.densities import density_of, interpreted, random_points


def increasing(x):
    return (x.diff() > 0).all()


def whole(x):
    return x


# A support, what its values satisfy, and the coordinates on which its density is stated.
CASES = [
    (mx.real(2, 3), lambda x: x.isfinite(), whole),
    (mx.positive(), lambda x: x > 0, whole),
    (mx.interval(-3, 7.5, 4), lambda x: (x > -3) & (x < 7.5), whole),
    (mx.interval([0, 10], 12), lambda x: (x > torch.tensor([0, 10])) & (x < 12), whole),
    (mx.interval(2, np.inf, 2), lambda x: x > 2, whole),
    (mx.interval(-np.inf, -1), lambda x: x < -1, whole),
    (mx.simplex(2, 4), constraints.simplex.check, lambda x: x[..., :-1]),
    (mx.simplex(23), constraints.simplex.check, lambda x: x[:-1]),
    (mx.ordered(1), increasing, whole),
    (mx.ordered(5), increasing, whole),
    (mx.positive_ordered(3), lambda x: increasing(x) & (x > 0), whole),
    (mx.corr_cholesky(4), constraints.corr_cholesky.check, lambda x: x[tuple(torch.tril_indices(4, 4, -1))]),
]


@pytest.mark.parametrize(("support", "holds", "coordinates"), CASES, ids=lambda case: type(case).__name__)
def test_a_support_maps_onto_its_set_with_the_right_jacobian(support, holds, coordinates):
    graph = mx.Graph()
    graph.parameter("x", support)
    density = density_of(graph)
    points = random_points(4, density.dim)
    (values,), (log_jacobians, _) = density.outputs(["x"], points), interpreted(density, points)

    def forward(free):
        return coordinates(support.constrain(free.reshape(support.free_shape), _TorchOps())[0]).flatten()

    for point, value, log_jacobian in zip(points, values, log_jacobians, strict=True):
        assert value.shape == support.shape and holds(value).all()
        torch.testing.assert_close(coordinates(value).flatten(), forward(point))
        torch.testing.assert_close(
            log_jacobian, torch.autograd.functional.jacobian(forward, point).slogdet()[1]
        )
    np.testing.assert_allclose(graph._unconstrain({"x": values}), points, atol=1e-9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mx.real(0), "at least 1"),
        (lambda: mx.positive(2.5), "whole number"),
        (lambda: mx.interval(1, 1), "below high"),
        (lambda: mx.interval([0, 0], 1, 3), "do not fit"),
        (mx.simplex, "needs a length"),
        (lambda: mx.Model(print, {"x": 3}), "support"),
        (lambda: mx.Model(print, {"x": mx.real()}, {"x": [1]}), "both a parameter and data"),
        (lambda: mx.Model(print, {"x": mx.simplex(2)})._unconstrain({"x": [0.5, 0.7]}), "inside its support"),
        (lambda: mx.Model(print, {"x": mx.real()})._unconstrain({"y": 1}), "needs some or all"),
    ],
)
def test_a_bad_declaration_is_refused(make, message):
    with pytest.raises(mx.InvalidArgumentError, match=message):
        make()
