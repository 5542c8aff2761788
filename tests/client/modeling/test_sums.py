"""Sums over discrete latents against brute force, for joint densities that are stated as graphs."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import mixwell as mx
from mixwell.modeling.discrete import elimination
from mixwell.modeling.discrete.summation import DiscreteLatent, sum_out
from mixwell.modeling.pruning import pruned
from mixwell_kernels.compiler import Op, ancestors
from tests.densities import assert_matches, compiled, density_of, interpreted

POINTS = torch.tensor([[0.7, 0.0], [-0.4, 1.0]], dtype=torch.float64)


class Problem:
    """Each term is `weight * slopes[row, *values] + offsets[row, *values]`, at its scope's values."""

    def __init__(self, seed, sizes, scopes, impossible=0.15):
        """`sizes` has each latent's (elements, values), and a scope's columns are (latent, elements)."""
        random, self.sizes, self.terms = np.random.default_rng(seed), sizes, []
        for scope in scopes:
            shape = (len(scope[0][1]), *(sizes[latent][1] for latent, _ in scope))
            offsets = np.where(random.random(shape) < impossible, -np.inf, random.normal(size=shape))
            offsets[(slice(None), *[0] * len(scope))] = 0  # so that some combination is possible
            self.terms.append((scope, random.normal(size=shape), offsets))

    def density(self):
        graph = mx.Graph()
        weight = graph.parameter("position", mx.real(2))[0]
        latents = [graph.node("latent", [], (), (n,), name=f"z{at}") for at, (n, _) in enumerate(self.sizes)]
        for at, latent in enumerate(latents):
            graph.derived(f"z{at}", latent)
        for number, (scope, slopes, offsets) in enumerate(self.terms):
            places = graph.value(np.arange(len(slopes)))
            for latent, elements in scope:
                places = places * self.sizes[latent][1] + latents[latent].take(np.array(elements))
            graph.term(
                f"y{number}", (weight * slopes.ravel() + offsets.ravel()).take(places), likelihood=True
            )
        declared = [DiscreteLatent(f"z{at}", x, 0, self.sizes[at][1] - 1) for at, x in enumerate(latents)]
        assert not sum_out(graph, declared, ["position"])
        return density_of(pruned(graph, ["position"]))

    def combinations(self):
        """Each latent's values, (combinations, elements)."""
        every = np.array(list(itertools.product(*(range(k) for n, k in self.sizes for _ in range(n)))))
        return np.split(every, np.cumsum([n for n, _ in self.sizes])[:-1], 1)

    def rows(self, weight, values):
        """Each row's log density and its slope, (combinations, rows)."""
        parts = []
        for scope, slopes, offsets in self.terms:
            key = (np.arange(len(slopes)), *(values[latent][:, list(elements)] for latent, elements in scope))
            parts.append((weight * slopes[key] + offsets[key], slopes[key]))
        return (np.concatenate(each, 1) for each in zip(*parts, strict=True))


def chain(latent, start, stop, order=1):
    return [(latent, range(start + lag, stop - order + lag)) for lag in range(order + 1)]


STRUCTURES = {
    "rows": ([(5, 3)], [[(0, range(5))], [(0, [4, 0, 2, 1, 3])]]),
    "groups": ([(4, 3)], [[(0, [0, 2, 2, 1, 0, 2, 2])], [(0, [0, 0, 1, 1, 2, 2, 3, 3])]]),
    "two shared": ([(1, 7), (1, 5)], [[(0, [0] * 6), (1, [0] * 6)], [(1, [0])]]),
    "shared and rows": ([(1, 4), (5, 2)], [[(0, [0] * 5), (1, range(5))]]),
    "rows in groups": ([(3, 3), (6, 2)], [[(1, range(6)), (0, [0, 1, 1, 2, 0, 1])], [(0, range(3))]]),
    "chain": ([(8, 3)], [chain(0, 0, 8), [(0, range(8))], [(0, [0])]]),
    "second order": ([(12, 2)], [chain(0, 0, 12, 2), [(0, range(1, 12, 2))]]),
    "uneven chains": ([(15, 2)], [chain(0, 0, 7), chain(0, 7, 15), [(0, range(15))]]),
    "chain with a class": ([(9, 2), (1, 3)], [[*chain(0, 0, 9), (1, [0] * 8)], [(0, range(9))]]),
    "coupled chains": ([(5, 2), (5, 3)], [chain(0, 0, 5), chain(1, 0, 5), [(0, range(5)), (1, range(5))]]),
    "ring": ([(9, 2)], [[(0, range(9)), (0, [*range(1, 9), 0])]]),
    "crossed": ([(7, 2), (2, 3)], [[(0, [*range(7)] * 2), (1, [0] * 7 + [1] * 7)]]),
    "one wide row": ([(9, 2)], [[(0, [at]) for at in range(9)], [(0, [7]), (0, [2])]]),
    "an element twice": ([(4, 3)], [[(0, [0, 1, 2, 3]), (0, [0, 2, 2, 1])]]),
}


def random_structure(seed):
    random = np.random.default_rng(seed)
    sizes = [
        (int(random.integers(5, 9)), 2),
        (int(random.integers(1, 4)), 3),
        (1, int(random.integers(1, 5))),
    ]
    scopes = [chain(0, 0, sizes[0][0])] * int(random.integers(2))
    for _ in range(random.integers(1, 5)):
        rows, latents = random.integers(1, 7), random.choice(3, random.integers(1, 4), p=[0.6, 0.3, 0.1])
        scopes.append([(x, random.integers(sizes[x][0], size=rows).tolist()) for x in latents])
    return sizes, scopes


def assert_exact(problem, draws):
    target, values = problem.density(), problem.combinations()
    totals, slopes = interpreted(target, POINTS)
    names = [f"y{number}" for number in range(len(problem.terms))]
    pointwise = torch.cat(target.outputs(names, POINTS, terms=True), 1)
    for point, total, slope, found in zip(POINTS, totals, slopes, pointwise, strict=True):
        rows, row_slopes = problem.rows(float(point[0]), values)
        joint = rows.sum(1)
        assert float(total) == pytest.approx(special.logsumexp(joint), abs=1e-10)
        assert float(slope[0]) == pytest.approx(special.softmax(joint) @ row_slopes.sum(1), abs=1e-10)
        without = [special.logsumexp(np.delete(rows, at, 1).sum(1)) for at in range(rows.shape[1])]
        if all(math.prod(problem.sizes[x][1] for x, _ in scope) <= 81 for scope, *_ in problem.terms):
            np.testing.assert_allclose(found, special.logsumexp(joint) - np.array(without), atol=1e-7)
    # The second coordinate changes only the random numbers.
    points = torch.stack([POINTS[-1, :1].expand(draws), torch.arange(draws, dtype=torch.float64)], 1)
    drawn = [x.long().numpy() for x in target.outputs([f"z{at}" for at in range(len(values))], points)]
    (log_conditional,) = target.model.host.evaluate([target.model.log_conditional], points)
    at_draws = next(problem.rows(float(POINTS[-1, 0]), drawn)).sum(1)
    np.testing.assert_allclose(log_conditional, at_draws - special.logsumexp(joint), atol=1e-9)
    sizes = [k for n, k in problem.sizes for _ in range(n)]
    counts = np.bincount(np.ravel_multi_index(np.concatenate(drawn, 1).T, sizes), minlength=len(joint))
    expected = draws * special.softmax(joint)
    order = np.argsort(expected)
    bins = np.unique((np.cumsum(expected[order]) - 1e-6).clip(0) // 20, return_inverse=True)[1]
    counts, expected = (np.bincount(bins, x[order]) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    assert len(counts) == 1 or stats.chisquare(counts, expected).pvalue > 1e-5


@pytest.mark.parametrize("name", STRUCTURES)
def test_the_sum_the_draws_and_the_likelihoods_are_exact(name, monkeypatch):
    monkeypatch.setattr(elimination, "_FEW_ELEMENTS", 0)  # so that short chains stand for long ones
    assert_exact(Problem(0, *STRUCTURES[name]), 4000)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(x, marks=pytest.mark.long) for x in range(6, 150))]
)
def test_random_structures(seed):
    assert_exact(Problem(seed, *random_structure(seed)), 1000)


@pytest.mark.long
@pytest.mark.parametrize("name", ["shared and rows", "uneven chains", "chain with a class", "two shared"])
def test_compiled_code_has_finite_slopes_beside_impossible_values(name, device):
    target = Problem(1, *STRUCTURES[name], impossible=0.4).density()
    assert_matches(compiled(target, POINTS, device), interpreted(target, POINTS))


def work(target):
    return sum(
        x.size for x in ancestors([target.model.log_density()]) if x.varies and x.op is not Op.BROADCAST
    )


def test_two_change_points_cost_far_less_than_their_pairs_times_the_rows():
    y, graph = np.random.default_rng(0).normal(size=90), mx.Graph()
    means = graph.parameter("position", mx.real(3))
    a, b = (graph.node("latent", [], (), (), name=name) for name in "ab")
    graph.term(
        "y",
        -0.5 * (y - (np.arange(90) < a).where(means[0], (np.arange(90) < b).where(means[1], means[2]))) ** 2,
    )
    sum_out(graph, [DiscreteLatent("a", a, 0, 89), DiscreteLatent("b", b, a, 89)], ["position"])
    target, point = density_of(pruned(graph, ["position"])), np.array([0.3, -0.2, 0.1])
    pairs = itertools.combinations_with_replacement(range(90), 2)
    exact = special.logsumexp(
        [-0.5 * ((y - np.repeat(point, [i, j - i, 90 - j])) ** 2).sum() for i, j in pairs]
    )
    assert float(interpreted(target, torch.tensor(point[None]))[0]) == pytest.approx(exact)
    assert work(target) < 90**3 / 3


def test_a_long_chain_has_no_more_nodes_than_a_short_one():
    counts = [
        len(Problem(0, [(n, 2)], [chain(0, 0, n), [(0, range(n))]]).density().model.graph) for n in (50, 5000)
    ]
    assert counts[0] == counts[1]


def test_a_grid_is_refused_with_its_size():
    cells = np.arange(900).reshape(30, 30)
    edges = [[(0, x[:-1].ravel().tolist()), (0, x[1:].ravel().tolist())] for x in (cells, cells.T)]
    with pytest.raises(mx.ModelError, match=r"'z0' takes 2\^60 \(about 10\^18\) combinations"):
        Problem(0, [(900, 2)], edges).density()
