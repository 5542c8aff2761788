"""Torch models in a batch: each entry has its own density, padded where that is right."""

import inspect
import math

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Categorical, MultivariateNormal, Normal, Poisson

import mixwell as mx
from tests.client.modeling.groups import ALONE, PADDED, SAME_SHAPE, check_batch

PARAMS = {"a": mx.real(), "b": mx.real(3), "u": mx.real(4), "s": mx.positive()}
CASES = {}


def case(kind):
    def register(function):
        CASES[function.__name__] = function, kind
        return function

    return register


@case(PADDED)
def logistic(b, X, hit):
    return {"hit": Bernoulli(logits=X @ b).log_prob(hit.double())}


@case(PADDED)
def varying_intercepts(a, u, s, z, g, x, y, scale):
    return {"u": Normal(a * z, scale).log_prob(u), "y": Normal(u[g] + a * x, s).log_prob(y)}


@case(PADDED)
def counts(a, x, count):
    return {"count": Poisson((a * x).exp()).log_prob(count)}


@case(PADDED)
def standardised(a, s, x, y):
    return {"y": Normal(a * (x - x.mean()) / x.std() + y.max() - x.min(), s).log_prob(y)}


@case(PADDED)
def functions_of_the_row_count(a, y, n):
    return -((y - a) ** 2).sum() / n - a**2 * math.sqrt(n) + a * math.log(len(y)) + a / math.sqrt(n - 1) + n


@case(PADDED)
def reductions_of_parameters(a, x, y):
    return (a * x).logsumexp(0) + (a * y).max() + (a * x).softmax(0) @ y


@case(PADDED)
def categorical(b, X, h):
    return {"h": Categorical(logits=X * b).log_prob(h)}


@case(PADDED)
def picked_by_row(b, X, h):
    return {"h": (X * b).log_softmax(1)[torch.arange(len(h)), h]}


@case(PADDED)
def two_indices(b, u, g, h, y):
    return {"y": -(((u[:, None] * b)[g, h] - y) ** 2)}


@case(PADDED)
def group_totals(a, u, g, y):
    return -((torch.zeros(4).index_add(0, g, a * y) - u) ** 2)


@case(PADDED)
def inner_products(b, X, y):
    return -b @ (X.T @ X) @ b + (X * b).T @ y


@case(PADDED)
def differences(a, s, y):
    """Padding by repeats would take the logarithm of zero."""
    return {"y": Normal(a * y[:-1], s).log_prob(y[1:]) + (s * (y[1:] - y[:-1]).abs()).log()}


@case(PADDED)
def ends(a, y):
    return a * y[0] + a**2 * y[-1] + (a * y[-3:] * y[:3]).sum()


@case(PADDED)
def running_sums(a, x, y):
    return {"y": -(((a * x).cumsum(0) - y) ** 2), "last": (a * x).cumsum(0)[-1]}


@case(PADDED)
def trends(a, y):
    return {"y": -((a * torch.arange(len(y)) + a**2 * torch.linspace(0, 1, len(y)) - y) ** 2)}


@case(PADDED)
def joined(a, x, y):
    return (torch.cat([a[None], x, a * y, a[None] ** 2]).cumsum(0) ** 2).sum()


@case(PADDED)
def reversed_rows(a, x, y):
    return {"y": (a * x).flip(0) * y}


@case(PADDED)
def smoothing(a, s, y):
    def step(level, y):
        return a.sigmoid() * level + y, Normal(level, s).log_prob(y)

    last, terms = mx.scan(step, a, y)
    return {"y": terms, "last": -(last**2)}


@case(PADDED)
def scan_that_must_not_overrun(a, y):
    """One step more than there are rows would take the root of a negative number."""
    left = torch.tensor(len(y) - 0.5)
    _, terms = mx.scan(lambda left, y: (left - 1, (left * a.exp()).sqrt() * y), left, y)
    return {"y": terms}


@case(PADDED)
def loop_of_fixed_length_over_all_rows(a, x, y):
    last, _ = mx.scan(lambda state, _: ((state * a).tanh() + state.mean(), None), x, length=3)
    return {"y": last * y}


@case(PADDED)
def infinite_rows_that_are_discarded(a, y):
    impossible = torch.where(y < 100, -math.inf, a * y).sum()
    return torch.logaddexp(impossible, -((a - y) ** 2).mean())


@case(SAME_SHAPE)
def all_pairs(s, x, y):
    covariance = (-((x[:, None] - x) ** 2)).exp() + s * torch.eye(len(x))
    return MultivariateNormal(torch.zeros(len(x)), covariance).log_prob(y)


@case(SAME_SHAPE)
def first_half(a, y):
    return a * y[: len(y) // 2]


@case(SAME_SHAPE)
def columns_end_to_end(a, X):
    return (a * X.T.reshape(-1)).cumsum(0).sum()


@case(SAME_SHAPE)
def backward_scan(a, y):
    return mx.scan(lambda level, y: (a * level / 4 + y, None), a, y, reverse=True)[0]


@case(lambda rows: PADDED if rows <= 100 else SAME_SHAPE)
def threshold(a, y):
    return {"y": -((y - a) ** 2) * (2.5 if len(y) > 100 else 1.5)}


@case(lambda rows: PADDED if rows <= 100 else SAME_SHAPE)
def capped(a, y):
    return {"y": -((y - a) ** 2) / min(len(y), 100)}


@case(lambda rows: SAME_SHAPE if rows == 70 else PADDED)
def one_special_count(a, y):
    return {"y": -((y - a) ** 2) * (2.5 if len(y) == 70 else 1.5)}


@case(ALONE)
def masked(a, x, y):
    return -((y[x > 0] - a) ** 2)


@case(ALONE)
def reads_a_number(a, y):
    return {"y": -((y - a) ** 2) * float(y.max())}


@case(ALONE)
def uses_numpy(a, g, y):
    return {"y": -((y - a) ** 2) * len(np.unique(g.numpy()))}


@case(ALONE)
def last_update_stays(a, u, g, y):
    return torch.zeros(4).index_put((g,), a * y) * u


@pytest.mark.parametrize("name", CASES)
def test_each_entry_has_its_own_density(name):
    function, kind = CASES[name]
    names = [name for name in inspect.signature(function).parameters if name not in PARAMS]
    check_batch(lambda **data: mx.Model(function, PARAMS, data), names, kind)


def test_derived_values_keep_their_axis_of_rows():
    def derived(b, X):
        return {"parts": (X * b).T, "total": (X @ b).sum()}

    groups = check_batch(lambda **data: mx.Model(logistic, PARAMS, data, derived), ["X", "hit"], PADDED)
    assert all(group.row_axes == {"hit": 0, "parts": 1} for group in groups)
