"""Random functions of discrete latents. The reference takes them as parameters, and tries all values."""

import itertools

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell.modeling.discrete.summation import DiscreteLatent, sum_out
from mixwell.modeling.pruning import pruned
from tests.densities import density_of, interpreted

SHIFTS = range(1, 7)
COMBINATIONS = torch.tensor(list(itertools.product(SHIFTS, *[range(2)] * 6)), dtype=torch.float64)
POINT = torch.linspace(-1, 1.3, 12, dtype=torch.float64)


def random_graph(seed, op):
    """Of a parameter, and two more leaves of the operation `op`. It reports each term."""
    random, graph = np.random.default_rng(seed), mx.Graph()
    x = graph.parameter("x", mx.real(12))
    shift, labels = graph.node(op, [], (), (), name="shift"), graph.node(op, [], (), (6,), name="labels")

    def by_latent(source, index):
        shape = (index.size, *source.shape[1:])
        inputs = [source, index.reshape([index.size])]
        taken = graph.node("gather" if op == "latent" else "pick", inputs, [0], shape)
        return taken.reshape((*index.shape, *shape[1:]))

    def any_of():
        return values[-1] if random.random() < 0.5 else values[random.integers(len(values))]

    def data(*shape):
        return random.integers(0, 3, shape).astype(float)

    def looped(a):
        def step(carries, entries):
            return [(carries[0] * 0.5 + entries[0]).tanh()], [carries[0] + entries[0]]

        return graph.scan(step, [x[:4]], [a], reverse=bool(random.integers(2)))[1][0]

    rows = np.arange(6)[:, None]
    values = [  # all are (6, 4)
        by_latent(x[:8].reshape((2, 4)), labels),
        (rows < shift).where(x[0], x[1]).broadcast((6, 4)),
        (rows + data(4) < shift).where(x[2], x[3]),
        by_latent(x, labels.reshape((6, 1)) * 3 + data(6, 4)),
        (x[:4] * data(6, 4)),
    ]
    steps = [
        lambda a: a + any_of(),
        lambda a: a * any_of(),
        lambda a: a * data(6, 4),
        lambda a: (a * data(6, 1) + data(4)).tanh(),
        lambda a: graph.value(data(6, 4)).where(a, any_of()),
        lambda a: (a > 0.05).where(any_of(), data(6, 1)),
        lambda a: (rows >= shift).where(a, any_of()),
        lambda a: a.transposed().reshape((6, 4)),
        lambda a: a.take(random.integers(6, size=6)),
        lambda a: graph.concat([a[1:], any_of()[:1]]),
        lambda a: by_latent(a, (labels + rows[:, 0]).apply("minimum", 5)),
        lambda a: by_latent(a.reshape([24]), shift + data(6, 4) + rows * 3),
        lambda a: a.reduce(random.choice(["sum", "logsumexp"]), int(random.integers(2)), True).broadcast(
            (6, 4)
        ),
        lambda a: graph.node("cumsum", [a], random.integers(2, size=2).tolist(), (6, 4)),
        lambda a: a.group_sums(random.integers(6, size=6), 6),
        lambda a: (data(6, 6) > 1) * 0.5 @ a,
        lambda a: a @ any_of()[:4],
        lambda a: (a[:4] @ a[:4].transposed() + np.eye(4)).cholesky().take(np.arange(6) % 4),
        looped,
    ]
    for _ in range(random.integers(1, 7)):
        values.append(steps[random.integers(len(steps))](any_of()))
    terms = [values[-1] * 0.3, (any_of() - any_of()).sum(int(random.integers(2))).sum() * 0.2]
    for number, term in enumerate(terms):
        if op == "latent":
            graph.term(f"term {number}", term)
        graph.derived(f"term {number}", term)
    graph.derived("shift", shift)
    graph.derived("labels", labels)
    return graph, [DiscreteLatent("shift", shift, 1, 6), DiscreteLatent("labels", labels, 0, 1)]


@pytest.mark.parametrize(
    "seed", [*range(15), *(pytest.param(x, marks=pytest.mark.long) for x in range(15, 400))]
)
def test_the_sum_and_the_values_at_a_draw(seed):
    reference, names = density_of(random_graph(seed, "parameter")[0]), ["term 0", "term 1"]
    every = reference.outputs(names, torch.cat([POINT.expand(len(COMBINATIONS), -1), COMBINATIONS], 1))
    graph, latents = random_graph(seed, "latent")
    assert not sum_out(graph, latents, ["x"])
    target = density_of(pruned(graph, ["x"]))
    value, slopes = interpreted(target, POINT[None])
    torch.testing.assert_close(
        value[0], (every[0].sum((1, 2)) + every[1]).logsumexp(0), rtol=1e-11, atol=1e-11
    )
    assert slopes.isfinite().all()
    shift, labels, *found = target.outputs(["shift", "labels", *names], POINT)
    torch.testing.assert_close(found, reference.outputs(names, torch.cat([POINT, shift[None], labels])))
