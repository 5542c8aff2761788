"""The operations that only reported values may use."""

import math

import pytest
import torch
from scipy import stats

import mixwell as mx
from mixwell_kernels.errors import InputError
from tests.densities import density_of


def with_values(build):
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(3))
    graph.term("x", -x * x)
    for name, value in build(graph, x).items():
        graph.derived(name, value)
    return density_of(graph)


def test_random_numbers_are_uniform_independent_and_fixed_by_the_position(real_device):
    target = with_values(lambda graph, x: {f"u{at}": graph.node("uniform", [x], [at, 5], (5,)) for at in range(2)})
    points = torch.ones(20_000, 3, dtype=torch.float64)
    points[:, 1] += torch.arange(20_000) * 2.0**-23  # neighbours in float32
    values = torch.cat(target.outputs(["u0", "u1"], points.to(real_device)), 1).cpu()
    assert stats.kstest(values.flatten(), "uniform").pvalue > 1e-4
    correlations = torch.cat([values[1:], values[:-1]], 1).T.corrcoef() - torch.eye(20)
    assert correlations.abs().max() < 4.5 / math.sqrt(20_000)
    assert torch.equal(target.outputs(["u1"], points[7:9])[0], values[7:9, 5:])


def test_pick_moves_an_index_into_range(real_device):
    target = with_values(lambda graph, x: {"y": graph.node("pick", [graph.value([5.0, 6, 7]), x], [0], (3,))})
    points = torch.tensor([[2, 1.5, 0], [-1, 9, math.nan]], device=real_device)
    assert target.outputs(["y"], points)[0].tolist() == [[7, 6, 5], [5, 7, 5]]


@pytest.mark.parametrize("op", ["uniform", "pick"])
def test_the_density_cannot_use_them(op):
    def build(graph, x):
        graph.term("y", graph.node(op, [x, x], [0, 3] if op == "uniform" else [0], (3,)))
        return {}

    with pytest.raises(InputError, match="only a reported value can"):
        with_values(build)
