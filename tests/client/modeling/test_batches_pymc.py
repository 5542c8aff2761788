"""PyMC models in a batch: each entry has its own density, padded where that is right."""

import inspect

import numpy as np
import pytest
import scipy.sparse

import mixwell as mx
from mixwell.modeling.batches import group_targets
from tests.client.modeling.groups import ALONE, PADDED, SAME_SHAPE, assert_entry_matches, check_batch

pm, pytensor = pytest.importorskip("pymc"), pytest.importorskip("pytensor")
pt, sparse = pytensor.tensor, pytest.importorskip("pytensor.sparse")
CASES = []


def case(kind, short=False):
    def register(function):
        marks = [] if short else [pytest.mark.long]
        CASES.append(pytest.param(function, kind, id=function.__name__, marks=marks))
        return function

    return register


@case(PADDED)
def logistic(X, hit):
    pm.Bernoulli("obs", logit_p=X @ pm.Normal("b", shape=X.shape[1]), observed=hit, dims="row")


@case(PADDED, short=True)
def varying_intercepts(z, g, x, y, scale):
    u = pm.Normal("u", z + y.mean(), scale)
    mean = pm.Deterministic("mean", u[g] + pm.Normal("a") * (x - x.mean()) / x.std(), dims="row")
    pm.Normal("obs", mean, pm.HalfNormal("sigma"), observed=y, dims="row")


@case(PADDED)
def counts(x, count, n):
    rate = pt.exp(pm.Normal("a", 0, 1 / n) * x)
    pm.NegativeBinomial("obs", mu=rate, alpha=pm.Exponential("k", 1), observed=count)
    pm.Poisson("again", rate, observed=count)
    pm.Binomial("successes", count + 2, pm.Beta("p", 2, 2), observed=count)


@case(PADDED)
def categorical(X, h):
    pm.Categorical("obs", logit_p=X @ pm.Normal("w", shape=(3, 3)), observed=h)


@case(PADDED)
def mixture(y):
    pm.NormalMixture("obs", pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", shape=3), 1, observed=y)


@case(PADDED)
def multivariate(X):
    factor, _, _ = pm.LKJCholeskyCov("L", n=3, eta=2, sd_dist=pm.Exponential.dist(1))
    pm.MvNormal("obs", pm.Normal("mu", shape=3), chol=factor, observed=X)


@case(PADDED)
def two_indices_and_totals(g, h, y):
    u = pm.Normal("u", shape=(4, 3))
    pm.StudentT("obs", nu=4, mu=u[g, h], observed=y)
    pm.Potential("totals", -(pt.zeros(4)[g].inc(u[0, 0] * y) ** 2).sum())


@case(PADDED)
def autoregression(y):
    pm.Normal("obs", pm.Normal("a") * y[:-1] + pm.Normal("b") * pt.arange(1, y.shape[0]), observed=y[1:])


@case(PADDED)
def smoothing(y):
    a = pm.Beta("a", 2, 2)
    levels = pytensor.scan(
        lambda y, level, a: a * level + y, [y], [pt.zeros(())], non_sequences=[a], return_updates=False
    )
    pm.Normal("obs", levels, observed=y)


@case(SAME_SHAPE)
def latent_for_each_row(y):
    pm.Normal("obs", pm.Normal("u", dims="row"), observed=y)


@case(ALONE)
def counts_its_groups(count, y):
    pm.Normal("obs", pm.Normal("u", shape=count.max() + 1).sum(), observed=y)


@case(ALONE)
def masked(x, y):
    pm.Potential("kept", -((y[x > 0] - pm.Normal("a")) ** 2))


@pytest.mark.long
@pytest.mark.parametrize(
    "use",
    [
        lambda x: pt.stack([x, np.arange(5.0)], axis=1),
        lambda x: x @ np.arange(10.0).reshape(5, 2),
        lambda x: pt.alloc(x, 2, 5),
        lambda x: sparse.structured_dot(scipy.sparse.csr_matrix(np.eye(5)), x[:, None]),
    ],
)
def test_rows_may_meet_an_axis_that_the_model_fixes(use):
    def build(x):
        with pm.Model():
            pm.Potential("term", use(pm.Normal("a") * pm.Data("x", x)).sin())
            return mx.from_pymc()

    first = build(np.ones(5))
    (group,), _ = group_targets([first.with_data(x=np.arange(5.0))])
    assert_entry_matches(group, 0, build(np.arange(5.0)))


@pytest.mark.parametrize(("body", "kind"), CASES)
def test_each_entry_has_its_own_density(body, kind):
    def build(**data):
        rows = len(next(x for name, x in data.items() if name != "z"))
        with pm.Model(coords={"row": np.arange(rows)}):
            dims = {name: ("row", None)[: np.ndim(x)] or None for name, x in data.items() if name != "z"}
            body(**{name: pm.Data(name, x, dims=dims.get(name)) for name, x in data.items()})
            return mx.from_pymc()

    check_batch(build, inspect.signature(body).parameters, kind, (5, 70))


@pytest.mark.long
def test_one_observation_is_not_broadcast_over_a_sets_rows():
    with pm.Model():
        pm.Normal("obs", pm.Normal("a") * pm.Data("x", np.ones(5)), observed=pm.Data("y", np.ones(5)))
        first = mx.from_pymc()
    _, errors = group_targets([first, first.with_data(y=[2.0]), first.with_data(x=[1.0], y=[2.0])])
    assert list(errors) == [1] and "same length" in str(errors[1])
