import numpy as np
import pandas
import pytest
import torch
from torch import distributions as d

import mixwell as mx
from tests.densities import density_of, interpreted, message_of

FRAME = pandas.DataFrame({"name": list("abcde"), "x": [1, 0, 2, 4, 3], "y": [1, 0, 0, 1, 1]})


@pytest.mark.parametrize("outcome", [int, bool])
def test_a_frame_with_text_and_integer_columns_serves_as_data(outcome):
    weights = torch.ones(1, 1)  # float32

    def log_prob(w, x, y, **_):
        return d.Bernoulli(logits=x[:, None] @ (weights @ w)).log_prob(y)

    density = density_of(mx.Model(log_prob, {"w": mx.real(1)}, FRAME.astype({"y": outcome})))
    value, _ = interpreted(density, torch.tensor([[0.3]], dtype=torch.float64))
    assert value.item() == pytest.approx((FRAME.y * 0.3 * FRAME.x - np.logaddexp(0, 0.3 * FRAME.x)).sum())
    with pytest.raises(mx.InvalidArgumentError, match="data\\['name'\\]"):
        message_of(mx.Model(lambda w, name: w, {"w": mx.real()}, FRAME))


@pytest.mark.parametrize(
    ("log_prob", "words"),
    [
        (lambda w, x, y: d.Normal(w[0] * x, 1).log_prob(y[:, None]), "values of 'y' are broadcast to 5 x 5"),
        (lambda w, x, y: d.Bernoulli(logits=w[:1] * x[:, None]).log_prob(y), "'y' are broadcast to 5 x 5"),
        (lambda w, x: w[x - 1], "index made from 'x' is -1"),
        (lambda w, x: (-((x[:, None] - x) ** 2) * w[0]).exp() + w[-1], None),
    ],
)
def test_common_slips_get_a_warning(log_prob, words):
    warnings = message_of(mx.Model(log_prob, {"w": mx.real(4)}, FRAME)).graph.warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_likelihoods_are_the_unsummed_terms_that_read_data():
    def log_prob(w, x, y):
        fit = d.Normal(w[0], 1).log_prob(y.log1p())
        return {"prior": -(w**2), "w": -w * x.max(), "x": -w[1] * x, "fit": fit, "y": fit.sum()}

    terms = density_of(mx.Model(log_prob, {"w": mx.real(2)}, FRAME)).model.terms
    assert [term.name for term in terms if term.role == "likelihood"] == ["x", "fit"]
