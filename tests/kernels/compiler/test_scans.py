"""Scans, traced and compiled, against autograd through a plain loop."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as d

import mixwell as mx
from mixwell_kernels import LimitError
from mixwell_kernels.compiler.codegen import pieces
from mixwell_kernels.density.base import TREE_COST
from mixwell_kernels.density.fused.density import choose_team
from tests.densities import assert_matches, by_autograd, compiled, density_of, interpreted, random_points

STEPS = 45
Y = random_points(STEPS, 3, 11)
LABELS = torch.from_numpy(np.random.default_rng(2).integers(0, 6, (STEPS, 2)))
GAPS = torch.where(torch.arange(STEPS) % 7 == 3, math.nan, Y[:, 0])


def garch(x):
    def step(variance, y):
        variance = x[0].exp() + x[1].sigmoid() * (y - x[2]) ** 2 + x[3].sigmoid() * variance
        return variance, variance

    last, variances = mx.scan(step, x[4].exp(), Y[:, 0])
    return d.Normal(x[2], variances.sqrt()).log_prob(Y[:, 1]).sum() + last


def hidden_markov(states):
    def log_prob(x):
        moves = (x[:states, None] * x[-states:]).log_softmax(1)

        def step(forward, y):
            return (forward[:, None] + moves).logsumexp(0) + d.Normal(x[2 : 2 + states], 1.5).log_prob(
                y
            ), None

        return mx.scan(step, x[:states], Y[:, 0])[0].logsumexp(0)

    return log_prob


def kalman_filter(size):
    def log_prob(x):
        moves, seen = (
            (x[:size, None] * x[-size:]).sin() / size,
            x[1 : 1 + size] * torch.tensor([[1.0], [0.5]]) + 1,
        )
        noise = torch.diag(x[3:5].exp())

        def step(belief, y):
            mean, cov = moves @ belief["mean"], moves @ belief["cov"] @ moves.T + torch.eye(size)
            forecast = d.MultivariateNormal(seen @ mean, seen @ cov @ seen.T + noise)
            gain = torch.cholesky_solve(seen @ cov, forecast.scale_tril).T
            cov = cov - gain @ seen @ cov
            return {"cov": (cov + cov.T) / 2, "mean": mean + gain @ (y - seen @ mean)}, forecast.log_prob(y)

        return mx.scan(step, {"mean": x[:size], "cov": torch.eye(size)}, Y[:9, :2])[1].sum()

    return log_prob


def several_carries_backwards(x):
    """A cycle of two that swap, a lagged input, a running sum, and one that never changes."""

    def step(carry, entry):
        (a, b, lagged, total, still), (y, weight) = carry, entry
        return (b, (a * weight + lagged @ x[:3]).tanh(), y, total + a * still, still), (
            a * b,
            {"y": y * total},
        )

    init = x[0], x[1], torch.zeros(3), 0.0, x[5]
    last, (products, scaled) = mx.scan(step, init, (Y, x[torch.arange(STEPS) % 12]), reverse=True)
    return sum(part.sum() for part in last) + (products * Y[:, 0]).sum() + (scaled["y"] * Y).sin().sum()


def indexed_by_the_step(x):
    """Ratings read and written by label, a table read by a counter, and a categorical outcome."""

    def step(carry, labels):
        ratings, t = carry
        surprise = (ratings[labels[0]] - ratings[labels[1] - 6] + Y[t, 1] * x[labels[0]]).sigmoid()
        ratings[labels[0]] += x[6] * surprise
        ratings = ratings.index_add(0, labels, x[7:9] * surprise)
        chance = d.Categorical(logits=ratings).log_prob(labels[1])
        return (ratings, t + 1), chance + x.reshape(2, 6)[labels % 2, labels].prod()

    return mx.scan(step, (x[:6], 0), LABELS)[1].sum()


def wide_state(x):
    """Too large for registers: the team shares each step, with totals, group sums and running sums in it."""
    places = torch.arange(70) * 5 % 12

    def step(state, entry):
        y, label = entry
        groups = torch.zeros(12).index_add(0, places, state).tanh()
        state = (groups[places] * x[places] + state.cumsum(0) / 70 + state.mean() * y + state[label]).sin()
        return state, state.amax()

    last, peaks = mx.scan(step, x[places], (Y[:6, 0], LABELS[:6, 0]))
    return (last * last).sum() + peaks.sum()


def nested(x):
    def series(level, rows):
        def step(state, y):
            return (state * level + x[3] * y).tanh(), state

        last, states = mx.scan(step, x[1], rows)
        return (level + last * x[2]).sin(), states.sum()

    last, sums = mx.scan(series, x[0], Y.reshape(9, 15))
    return last + sums.sin().sum()


def missing_entries(x):
    """The untaken branch is NaN, in a linear recurrence and in a general one."""

    def step(carry, y):
        smooth, rough = carry
        smooth = torch.where(y.isnan(), smooth, smooth * x[0].sigmoid() + y)
        return (smooth, torch.where(y.isnan(), rough, (rough * x[1] + y).tanh())), smooth * rough

    return mx.scan(step, (x[2], x[3]), GAPS)[1].sum()


def running_forms(x):
    rows = x[:3] * Y
    unit, _ = mx.scan(lambda state, _: (state.sin() * x[4], None), x[5:8], length=1)
    kept, none = mx.scan(lambda state, y: (state.sin() + y, state), x[8], Y[:0, 0])
    _, discounted = mx.scan(lambda later, y: (later * y.cos() + y, later), x[9:], rows, reverse=True)
    sums = rows.cumsum(0)
    return (
        rows.logcumsumexp(0).sin().sum()
        + rows.cos().cumprod(0).sum()
        + (sums[LABELS[:, 0] * 7] * Y).sin().sum()
        + (sums * discounted).mean()
        + (unit.sum() + kept + none.sum())
    )


CASES = {
    "garch": garch,
    "two states": hidden_markov(2),
    "several carries": several_carries_backwards,
    "indexed": indexed_by_the_step,
    "wide": wide_state,
    "nested": nested,
    "missing": missing_entries,
    "running": running_forms,
    "small filter": kalman_filter(3),
}
LARGER = {"six states": hidden_markov(6), "ten states": hidden_markov(10), "large filter": kalman_filter(9)}


def without_gaps(x):
    smooth, rough, total = x[2], x[3], 0
    for y in GAPS:
        before = smooth, rough
        smooth, rough = before if y.isnan() else (smooth * x[0].sigmoid() + y, (rough * x[1] + y).tanh())
        total = total + smooth * before[1]
    return total


def check(log_prob, device, team, dtype=torch.float64):
    density, points = density_of(mx.Model(log_prob, {"x": mx.real(12)})), random_points(3, 12, 4) * 0.7
    wanted = by_autograd(without_gaps if log_prob is missing_entries else log_prob, points)
    assert_matches(interpreted(density, points), wanted)
    assert_matches(
        compiled(density, points, device, team, dtype), wanted, 1e-9 if dtype == torch.float64 else 1e-3
    )
    return density


@pytest.mark.parametrize("name", CASES)
def test_a_scan_matches_its_plain_loop(device, name):
    check(CASES[name], device, (32, 8, 64)[list(CASES).index(name) % 3])


@pytest.mark.long
@pytest.mark.parametrize(("team", "dtype"), [(4, torch.float64), (128, torch.float32)])
@pytest.mark.parametrize("name", CASES | LARGER)
def test_a_scan_on_other_teams(device, name, team, dtype):
    check((CASES | LARGER)[name], device, team, dtype)


def test_the_plain_loop_stacks_outputs_in_the_order_of_its_input():
    last, seen = mx.scan(lambda total, y: (total + y, total), 0.5, [1.0, 2.0, 4.0], reverse=True)
    assert last == 7.5 and seen.tolist() == [6.5, 4.5, 0.5]


def test_a_check_inside_a_step_holds_at_every_step():
    model = mx.Model(
        lambda x: mx.scan(lambda level, _: (level - 1, d.Exponential(1.0).log_prob(level)), x, length=3)[1],
        {"x": mx.real()},
    )
    values, _ = compiled(density_of(model), torch.tensor([[2.5], [1.5]]).double(), torch.device("cpu"))
    assert values.tolist() == [-4.5, -math.inf]


def long_series(steps, step):
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(2))
    _, (states,) = graph.scan(
        lambda state, y: ([new := step(state[0], y[0], x)], [new]), [x[0]], [np.ones(steps)]
    )
    graph.term("y", states * states)
    return density_of(graph)


def test_the_code_does_not_grow_with_the_steps_and_the_team_knows_what_is_serial():
    rough = [long_series(steps, lambda state, y, x: (state * x[1] + y).tanh()) for steps in (1001, 30_001)]
    assert len(rough[1].code(32, True).text) < 1.2 * len(rough[0].code(32, True).text)
    assert rough[1].instructions(512) > 30_001 * 20
    card = type("Card", (), {"gpu": True, "processors": 132})
    assert choose_team(rough[1], 1024, card, TREE_COST) <= 64


@pytest.mark.parametrize("size", [8, *(pytest.param(size, marks=pytest.mark.long) for size in (7, 11))])
def test_a_filters_work_is_cubic_in_its_states(size):
    small, large = (density_of(mx.Model(kalman_filter(n), {"x": mx.real(12)})) for n in (5, size))
    assert large.instructions(1) < 1.5 * (size / 5) ** 3 * small.instructions(1)


def test_a_linear_recurrence_is_shared_by_the_team():
    smooth = long_series(30_001, lambda state, y, x: state * x[1] + y)
    assert smooth.instructions(128) < 30_001


def unrolled(steps):
    """Long straight-line code with a loop among it, and a loop whose body is as long."""

    def log_prob(x):
        variance, state, total = x[0].exp(), x[2:], 0
        for t in range(steps):
            y = Y[t % STEPS, 0] + t / steps
            total = total + d.Normal(x[1], variance.sqrt()).log_prob(y)
            variance = x[2].exp() + x[3].sigmoid() * (y - x[1]) ** 2 + x[4].sigmoid() * variance
            state = (state * x[5] + y).tanh().sin()
            if t == 7:
                total = total + (x[LABELS[:, 0]] * variance).cos().sum() * x[LABELS[0, :1]].sum()
        return total + state.cos().sum()

    return log_prob


@pytest.mark.parametrize("steps", [12, pytest.param(300, marks=pytest.mark.long)])
def test_a_python_loop_compiles_in_pieces(device, monkeypatch, steps):
    if steps < 100:
        monkeypatch.setattr(pieces, "_LONG", 60)
        monkeypatch.setattr(pieces, "_PIECE", 40)
    assert "noinline" in check(unrolled(steps), device, 8).code(8, True).text


def test_a_loop_with_very_many_functions_calls_them_on_a_gpu(device, monkeypatch):
    assert "= call_" not in density_of(mx.Model(unrolled(12), {"x": mx.real(12)})).code(8, True).text
    monkeypatch.setattr(pieces, "_MAX_INLINED", 200)
    assert "mw::tanh(v" not in check(unrolled(12), device, 8).code(8, True).text


def test_a_scan_with_a_long_step_compiles_in_pieces(device, monkeypatch):
    monkeypatch.setattr(pieces, "_LONG", 20)
    monkeypatch.setattr(pieces, "_PIECE", 15)
    assert "noinline" in check(hidden_markov(2), device, 4).code(4, True).text


def test_a_python_loop_that_is_too_long_is_refused_with_a_remedy(monkeypatch):
    model = mx.Model(unrolled(60), {"x": mx.real(12)})
    monkeypatch.setattr("mixwell_kernels.compiler.limits.MAX_STATEMENTS", 2000)
    with pytest.raises(LimitError, match=r"past the limit of 2,000 .* mixwell\.scan"):
        density_of(model).code(1, False)
    monkeypatch.setattr("mixwell.modeling.graph.Graph.max_nodes", 500)
    with pytest.raises(mx.LimitError, match=r"^test_scans\.py:\d+: .* mixwell\.scan"):
        density_of(model)
