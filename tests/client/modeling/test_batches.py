"""How a batch is grouped, whatever the front end."""

import warnings

import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, Normal

import mixwell as mx
from mixwell.modeling.batches import group_targets
from mixwell.modeling.sharing import capacity_for
from mixwell.modeling.user_code import UserCode
from mixwell_kernels.errors import InputError
from tests.client.modeling.groups import PADDED, SAME_SHAPE, check_batch, entry_message, table
from tests.densities import assert_matches, compiled, interpreted, message_of, random_points, spec_of

PARAMS = {"a": mx.real(), "u": mx.real(4)}


def log_prob(a, u, g, x, hit):
    logits = u[g] + a * (x - x.mean()) / len(x)
    return {"u": Normal(0, 1).log_prob(u), "hit": Bernoulli(logits=logits).log_prob(hit.double())}


def data(rows, seed=0):
    return {name: table(rows, seed)[name] for name in ("g", "x", "hit")}


def find(groups, place):
    return next((group, group.entries.index(place)) for group in groups if place in group.entries)


def test_capacities():
    assert [capacity_for(n) for n in (1, 48, 49, 65, 97, 129, 500)] == [48, 48, 64, 96, 128, 192, 512]


def test_many_row_counts_take_few_traces():
    calls = []

    def counted(**arguments):
        calls.append(len(arguments["x"]))
        return log_prob(**arguments)

    first = mx.Model(counted, PARAMS, data(10))
    groups, errors = group_targets([first.with_data(**data(rows)) for rows in range(50, 501)])
    assert not errors and [group.capacity for group in groups] == [64, 96, 128, 192, 256, 384, 512]
    assert set(calls) == {50, 53, 58, 67, 500}
    assert [message_of(group.target).graph.HasField("probe") for group in groups] == [True] + [False] * 6
    assert {group.probed_in for group in groups} == {0}


def test_an_entry_does_not_depend_on_its_neighbours():
    first = mx.Model(log_prob, PARAMS, data(70))
    others = [first.with_data(**data(rows, 1)) for rows in (3, 96, 400)]
    batches = [first], [first.with_data(**data(70))] * 2, [*others, first]
    messages = [entry_message(*find(group_targets(batch)[0], len(batch) - 1)) for batch in batches]
    assert messages[0] == messages[1] == messages[2]


def test_bad_sets_spoil_neither_the_traces_nor_the_probe():
    first, good = mx.Model(log_prob, PARAMS, data(10)), data(30)
    changes = [
        {"x": np.full(30, np.nan)},
        {"g": good["g"] + 4},
        {"hit": good["hit"] + 2},
        {"x": ["a"] * 30},
        {"x": np.zeros(31)},
        {},
    ]
    groups, errors = group_targets([*(first.with_data(**good | change) for change in changes), "text"])
    assert list(errors) == [1, 2, 3, 6]
    assert "out of bounds" in str(errors[1]) and "data['x']" in str(errors[3])
    shared, _ = find(groups, 5)
    assert shared.entries == [5, 0] and message_of(shared.target).graph.HasField("probe")
    with pytest.raises(mx.ModelError, match="size"):
        message_of(find(groups, 4)[0].target)


@pytest.mark.parametrize(
    ("function", "index"),
    [
        (lambda a, u, g, h: (a * u[:, None] * torch.ones(3))[g, h], 3),  # would reach the next row
        (lambda a, u, g, h: (a * g)[h], 30),  # would reach the padding
        (lambda a, u, g, h: a * torch.nn.functional.one_hot(h, 3), 3),
    ],
)
def test_an_index_out_of_range_is_never_read(function, index):
    first = mx.Model(function, PARAMS, {"g": np.zeros(30, int), "h": np.ones(30, int)})
    (group,), _ = group_targets([first, first.with_data(h=np.full(30, index))])
    good, bad = (spec_of(entry_message(group, at)).build() for at in (0, 1))
    points = random_points(2, 5)
    assert interpreted(good, points)[0].isfinite().all() and interpreted(bad, points)[0].isneginf().all()


def test_a_negative_index_keeps_its_warning():
    first = mx.Model(log_prob, PARAMS, data(10))
    groups, _ = group_targets([first, first.with_data(g=np.full(10, -1))])
    warnings = [" ".join(message_of(find(groups, place)[0].target).graph.warnings) for place in (0, 1)]
    assert not warnings[0] and "counts from the end" in warnings[1]


def test_the_probe_checks_the_mask(mw):
    (group,), _ = group_targets([mx.Model(log_prob, PARAMS, data(30))])
    mw.create_chains(group.target).delete()
    for name, array in group.data.items():
        if np.array_equal(array[0], np.arange(48) < 30):
            group.target.graph._data[name] = np.ones(48)
    with pytest.raises(mx.MixwellError, match="at a test point"):
        mw.create_chains(group.target)


@pytest.mark.long
def test_a_padded_scan_compiles(device):
    def smoothing(a, u, y):
        last, terms = mx.scan(lambda level, y: (a.sigmoid() * level + y, -((y - level) ** 2)), u[0], y[1:])
        return {"y": terms, "last": -(last**2), "sums": (a * y[:-1]).cumsum(0).sin()}

    target, points = mx.Model(smoothing, PARAMS, {"y": table(37)["y"]}), random_points(3, 5)
    (group,), _ = group_targets([target])
    assert group.capacity == 48
    wanted = interpreted(spec_of(message_of(target)).build(), points)
    assert_matches(compiled(spec_of(message_of(group.target)).build(), points, device), wanted)


@pytest.mark.parametrize(("family", "name"), [("bernoulli", "hit"), ("poisson", "count"), ("normal", "y")])
def test_a_regression_has_the_servers_density(family, name):
    class Renamed:
        def __init__(self, X, **response):
            self.target = mx.Regression(X, response[name], family, prior_scale=2.5, sigma_scale=0.7)
            self._message_without_probe = self.target._message_without_probe

        def with_data(self, X, **response):
            return self.target.with_data(X=X, y=response[name])

    check_batch(Renamed, ["X", name], PADDED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 2]}, r"y\[1\] is 2; the bernoulli"),
        ({"X": [[1], [np.nan]]}, r"X\[1, 0\] is nan"),
        ({"y": [0]}, "y has shape"),
        ({"X": [1, 2]}, "X has shape"),
    ],
)
def test_a_regression_refuses_what_the_server_does(change, message):
    first = mx.Regression([[1.0], [2.0]], [0, 1])
    groups, errors = group_targets([first.with_data(**change), first])
    assert [group.entries for group in groups] == [[1]]
    with pytest.raises(mx.InvalidArgumentError, match=message):
        raise errors[0]
    with pytest.raises(InputError):
        spec_of(message_of(first.with_data(**change))).build()


def test_graphs_of_one_shape_share_a_group():
    def build(x, y):
        graph = mx.Graph()
        residuals = graph.data("y", y) - graph.parameter("a", mx.real()) * graph.data("x", x)
        graph.term("y", -(residuals**2) * 0.3, likelihood=True)
        return graph

    assert len(check_batch(build, ["x", "y"], SAME_SHAPE, (20, 20, 20))) == 1


def test_targets_without_a_graph_and_large_ones_are_not_padded():
    large = mx.Regression(np.ones((20_001, 1)), np.ones(20_001))
    groups, _ = group_targets([mx.Gaussian([0.0]), large, large])
    assert [(group.entries, group.capacity) for group in groups] == [([0], 0), ([1, 2], 0)]


def checks_its_input(x, family):
    if x.ndim == 2 or family == "normal":
        return x[x > 0]
    if len(x) < 2:
        raise ValueError(f"{len(x)} rows")


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (checks_its_input, False),
        (lambda x, k: x if k == 2 else -x, False),
        (lambda x: x if 10 < len(x) < 20 else -x, True),
        (lambda x: x * (x.shape[0] % 10), True),
    ],
)
def test_code_that_may_single_out_a_row_count_is_noticed(function, expected):
    assert UserCode(function).may_branch_on_lengths(given_as_number=False) == expected


def test_targets_that_hold_one_refilled_buffer_are_pointed_out():
    X, y = np.ones((3, 1)), np.zeros(3)
    first = mx.Regression(X, y)
    with pytest.warns(mx.MixwellWarning, match=r"targets\[0\] and targets\[1\] hold the very same"):
        group_targets([first, mx.Regression(X, y)])
    with warnings.catch_warnings(action="error"):
        group_targets([first, first, first.with_data(y=y), mx.Regression(X, y, prior_scale=1.0)])
