"""NumPyro models in a batch: each entry has its own density, padded where that is right."""

import functools
import inspect

import numpy as np
import pytest

import mixwell as mx
from mixwell.modeling.batches import group_targets
from tests.client.modeling.groups import (
    ALONE,
    PADDED,
    SAME_SHAPE,
    assert_entry_matches,
    check_batch,
    entry_message,
    table,
)
from tests.densities import interpreted, random_points, spec_of

numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
jnp, dist, sample = jax.numpy, numpyro.distributions, numpyro.sample
CASES = []


def case(kind, short=False):
    def register(function):
        marks = [] if short else [pytest.mark.long]
        CASES.append(pytest.param(function, kind, id=function.__name__, marks=marks))
        return function

    return register


def normal(name, *shape):
    return sample(name, dist.Normal(0, 1).expand(shape))


@case(PADDED)
def logistic(X, hit):
    sample("hit", dist.Bernoulli(logits=X @ normal("b", X.shape[1])), obs=hit)


@case(PADDED, short=True)
def varying_intercepts(n, z, g, x, y, scale):
    with numpyro.plate("group", len(z)):
        u = sample("u", dist.Normal(z, scale))
    mean = numpyro.deterministic("mean", u[g] + normal("a") * (x - x.mean()) / x.std())
    sigma = sample("sigma", dist.HalfNormal(y.max() - y.min()))
    with numpyro.plate("row", n):
        sample("y", dist.StudentT(4, mean, sigma), obs=y)


@case(PADDED)
def counts(x, count):
    rate = jnp.exp(normal("a") * x)
    sample("count", dist.NegativeBinomial2(rate, sample("k", dist.Exponential(1))), obs=count)
    sample("again", dist.Poisson(rate), obs=count)
    sample("successes", dist.Binomial(count + 2, logits=normal("b")), obs=count)


@case(PADDED)
def categorical(X, h):
    sample("h", dist.Categorical(logits=X @ normal("w", 3, 3)), obs=h)


@case(PADDED)
def mixture(y):
    weights = dist.Categorical(sample("w", dist.Dirichlet(jnp.ones(3))))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(normal("mu", 3), 1)), obs=y)


@case(PADDED)
def multivariate(X):
    factor = sample("L", dist.LKJCholesky(3))
    sample("X", dist.MultivariateNormal(normal("mu", 3), scale_tril=factor), obs=X)


@case(PADDED)
def masked_and_scaled(x, y):
    a = normal("a")
    with numpyro.handlers.mask(mask=x > 0), numpyro.handlers.scale(scale=10 / len(y)):
        sample("y", dist.Normal(a, 1), obs=y)


@case(PADDED)
def two_indices_and_totals(g, h, y):
    u = normal("u", 4, 3)
    sample("y", dist.Normal(u[g, h], 1), obs=y)
    numpyro.factor("totals", -(jnp.zeros(4).at[g].add(u[0, 0] * y) ** 2).sum())


@case(PADDED)
def autoregression(y):
    sample("y", dist.Normal(normal("a") * y[:-1] + normal("b") * jnp.arange(1, len(y)), 1), obs=y[1:])


@case(PADDED)
def smoothing(y):
    a = sample("a", dist.Beta(2, 2))
    last, levels = jax.lax.scan(lambda level, y: (a * level + (1 - a) * y, level), 0.0, y)
    numpyro.deterministic("last", last)
    sample("y", dist.Normal(levels, 1), obs=y)


@case(PADDED)
def bound_from_the_data(y):
    sample("y", dist.Normal(sample("a", dist.Uniform(y.min(), y.max())), 1), obs=y)


@case(SAME_SHAPE)
def latent_for_each_row(y):
    sample("y", dist.Normal(normal("u", len(y)), 1), obs=y)


@case(ALONE, short=True)
def counts_its_groups(g, y):
    sample("y", dist.Normal(normal("u", int(g.max()) + 1)[g], 1), obs=y)


@case(ALONE)
def uses_numpy(x, y):
    sample("y", dist.Normal(normal("a") * np.exp(x[x > 0]).sum(), 1), obs=y)


@pytest.mark.parametrize(("model", "kind"), CASES)
def test_each_entry_has_its_own_density(model, kind):
    check_batch(functools.partial(mx.from_numpyro, model), inspect.signature(model).parameters, kind, (5, 70))


@pytest.mark.long
def test_a_number_of_groups_splits_the_batch_and_dicts_hold_data():
    def model(groups, data):
        sample("y", dist.Normal(normal("u", groups)[data["g"]], 1), obs=data["y"])

    sets = [
        (groups, {name: table(rows)[name] for name in "gy"}) for groups, rows in [(4, 9), (30, 30), (4, 30)]
    ]
    first = mx.from_numpyro(model, *sets[0])
    targets = [first.with_data(groups=groups, data=data) for groups, data in sets]
    groups, _ = group_targets(targets)
    assert sorted((sorted(group.entries), group.capacity) for group in groups) == [([0, 2], 48), ([1], 48)]
    for group in groups:
        for at, place in enumerate(group.entries):
            assert_entry_matches(group, at, mx.from_numpyro(model, *sets[place]))
    np.testing.assert_array_equal(targets[2]._labels().observed["y"], sets[2][1]["y"])
    assert not targets[2]._digest


@pytest.mark.long
def test_numpyros_checks_of_data_go_with_the_graph():
    def model(p, hit):
        normal("a")
        sample("hit", dist.Bernoulli(p, validate_args=True), obs=hit)

    first = mx.from_numpyro(model, np.array([0.5, 0.2, 0.5]), np.ones(3, int))
    (group,), _ = group_targets([first, first.with_data(p=np.array([0.5, 1.5, 0.5]))])
    values = [interpreted(spec_of(entry_message(group, at)).build(), random_points(1, 1))[0] for at in (0, 1)]
    assert values[0].isfinite().all() and values[1].isneginf().all()
