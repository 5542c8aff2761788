"""Models of every shape that the rows' kernel knows, as torch functions of one flat position."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch.distributions import Bernoulli, Categorical, Gamma, Normal, Poisson, StudentT

import mixwell as mx
from tests.densities import by_autograd, density_of


@dataclass(frozen=True)
class Case:
    """`passes` is how many times a gradient must go through rows."""

    model: mx.Model
    function: object
    dim: int
    passes: int

    @functools.cached_property
    def density(self):
        return density_of(self.model)

    def exact(self, points):
        return by_autograd(self.function, points)


def case(log_prob, dim, passes=1, **data):
    tensors = {name: torch.as_tensor(value) for name, value in data.items()}
    model = mx.Model(log_prob, {"q": mx.real(dim)}, data)
    return Case(model, lambda q: log_prob(q, **tensors), dim, passes)


def logistic(rows=331, width=13):
    random = np.random.default_rng(1)
    x = random.normal(0.3, 1, (rows, width)) / np.sqrt(width)
    y = (random.random(rows) < 1 / (1 + np.exp(-x @ random.normal(size=width)))).astype(float)

    def log_prob(q, x, y):
        return Bernoulli(logits=x @ q).log_prob(y).sum() + Normal(0.5, 2).log_prob(q).sum()

    return case(log_prob, width, x=x, y=y)


def crossed(rows=523, groups=37):
    """Intercepts and slopes by one grouping, intercepts by another, a matrix, and groups with no rows."""
    random = np.random.default_rng(2)

    def log_prob(q, x, dose, person, item, y):
        by_person, by_item, beta = q[: 2 * groups].reshape(groups, 2), q[-15:-6], q[-6:-2]
        mean = by_person[person, 0] + dose * by_person[person, 1] + (q[-2].exp() * by_item)[item] + x @ beta
        return Normal(mean, q[-1].exp()).log_prob(y).sum() + Normal(0, 1).log_prob(q).sum()

    person = np.minimum(random.integers(2, 2 * groups, rows), groups - 2)  # one group has half of the rows
    data = {"x": random.normal(size=(rows, 4)), "dose": random.random(rows), "y": random.normal(1, 2, rows)}
    return case(log_prob, 2 * groups + 15, 2, person=person, item=random.integers(9, size=rows), **data)


def hierarchical(rows=700, groups=300):
    random = np.random.default_rng(3)

    def log_prob(q, group, y):
        rate = (q[0] + q[1].exp() * 0.3 * q[2:][group]).exp()
        return Poisson(rate).log_prob(y).sum() + Normal(0, 1).log_prob(q).sum()

    return case(
        log_prob, groups + 2, group=random.integers(groups, size=rows), y=random.poisson(2, rows) * 1.0
    )


def softmax():
    random = np.random.default_rng(4)

    def log_prob(q, x, y):
        logits = torch.cat([x @ q.reshape(5, 3), x.new_zeros(len(x), 1)], 1)
        return Categorical(logits=logits).log_prob(y).sum() - q.square().sum()

    return case(log_prob, 15, x=random.normal(size=(290, 5)), y=random.integers(4, size=290))


def flat_slopes(rows=307, width=4):
    """Each row of a reshaped position has one slope for every group. The first group has no rows."""
    random = np.random.default_rng(10)

    def log_prob(q, x, group, y):
        return -(y - (x * q.reshape(width, 11).T[group]).sum(1)).square().sum() - q.square().sum()

    data = {"x": random.normal(size=(rows, width)), "y": random.normal(size=rows)}
    return case(log_prob, 11 * width, group=random.integers(1, 11, rows), **data)


def many_groupings(rows, count):
    random = np.random.default_rng(11)

    def log_prob(q, groups, y):
        return -(y - sum(q[group] for group in groups)).square().sum() - q.square().sum()

    return case(log_prob, 9, count, groups=random.integers(9, size=(count, rows)), y=random.normal(size=rows))


def two_tables():
    """A product written as a sum, a scale with predictors of its own, and a factor outside a sum."""
    random = np.random.default_rng(5)

    def log_prob(q, x, z, y, other):
        first = StudentT(4.0, (x * q[:6]).sum(1), (z @ q[6:9] / 4).exp()).log_prob(y).sum()
        return first - q[9].exp() * (other - q[10]).square().sum() / 2 - q.square().sum()

    data = {
        "x": random.normal(size=(400, 6)),
        "z": random.normal(size=(400, 3)),
        "y": random.normal(size=400),
    }
    return case(log_prob, 11, 2, other=random.normal(size=270), **data)


def table_of_answers():
    """Rows that are two axes, and missing answers."""
    random = np.random.default_rng(6)
    y = np.where(random.random((41, 35)) < 0.1, np.nan, random.integers(2, size=(41, 35)))

    def log_prob(q, y):
        logits = q[:41, None] - q[None, 41:]
        terms = y.nan_to_num() * logits - torch.nn.functional.softplus(logits)
        return torch.where(y.isnan(), 0.0, terms).sum() - q.square().sum()

    return case(log_prob, 76, 2, y=y)


def mixture_of_scalars():
    def log_prob(q, y):
        parts = Normal(q[:3], q[3:6].exp()).log_prob(y[:, None]) + q[6:].log_softmax(0)
        return parts.logsumexp(1).sum() - q.square().sum()

    return case(log_prob, 9, y=np.random.default_rng(7).normal(size=300))


def latent_rows():
    """One parameter for each row, behind a cumulative sum."""
    random = np.random.default_rng(8)

    def log_prob(q, x, y):
        return Normal(x @ q[:3] + q[3:].cumsum(0) / 9, 2.0).log_prob(y).sum() - q.square().sum()

    return case(log_prob, 263, x=random.normal(size=(260, 3)), y=random.normal(size=260))


def positive_rates():
    """The density is zero wherever any row's rate is not positive."""
    random = np.random.default_rng(9)

    def log_prob(q, x, y):
        return Gamma(2.0, 3 + x @ q).log_prob(y).sum()

    return case(log_prob, 3, x=random.uniform(-1, 1, (280, 3)), y=random.gamma(2, size=280))
