"""Loops give what they would one iteration at a time, with a graph that does not grow with the rows."""

import json

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell.frontends.stan.loops import Loop
from mixwell.modeling.simulation import Fitted
from tests.client.frontends.stan import cases, random_loops
from tests.densities import compiled, density_of, interpreted

STEP = 1e-6


def on_client(target, points):
    """The random programs' density, from their transformed parameters as NumPy computes them."""
    fitted = Fitted({"p": points[None, :, :-1], "q": points[None, :, -1]}, len(points), ())
    x = target._simulator().predict(fitted, 0).derived
    return (
        x["total"] + x["a"] + 2 * x["b"] + (x["u"] + 3 * x["v"] + x["m"] @ [1, 2, 3]) @ random_loops.DATA["x"]
    )


def check_random_program(seed, monkeypatch, evaluate=interpreted):
    program = random_loops.random_program(seed)
    target, random = mx.from_stan(program, random_loops.DATA), np.random.default_rng(seed)
    points, directions = random.normal(0, 0.5, (2, 3, random_loops.SIZE + 1))
    values, slopes = (x.numpy() for x in evaluate(density_of(target), torch.from_numpy(points)))
    together = on_client(target, points)
    with monkeypatch.context() as patch:
        patch.setattr(Loop, "run_together", lambda *_, **__: False)
        wanted = np.concatenate([on_client(target, point[None]) for point in points])
        ahead, behind = on_client(
            target, np.concatenate([points + STEP * directions, points - STEP * directions])
        ).reshape(2, -1)
    np.testing.assert_allclose([values, together], [wanted, wanted], rtol=1e-9, atol=1e-9, err_msg=program)
    slope, size = (slopes * directions).sum(1), 1 + np.abs(wanted).max()
    np.testing.assert_allclose(
        slope, (ahead - behind) / (2 * STEP), rtol=1e-4, atol=1e-6 * size, err_msg=program
    )


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(x, marks=pytest.mark.long) for x in range(12, 150))]
)
def test_a_random_program_gives_what_it_would_one_iteration_at_a_time(seed, monkeypatch):
    check_random_program(seed, monkeypatch)


def more_rows(times):
    data = json.loads(cases.DATA.read_text())
    rows = {
        name: np.concatenate([x] * times) for name, x in data.items() if np.shape(x)[:1] in ((24,), (30,))
    }
    sizes = np.tile(data["sizes"], times) + np.arange(times).repeat(4) % 6 * np.tile([1, 1, -1, -1], times)
    return data | rows | {"N": 24 * times, "T": 30 * times, "J": 4 * times, "sizes": sizes}


@pytest.mark.parametrize(
    "name",
    [
        *(
            "loop_scratch",
            "loop_conditions",
            "loop_overwrites",
            "loop_triangles",
            "ragged_segments",
            "counters",
        ),
        *(
            "series_arma",
            "series_seasonal",
            "series_kalman",
            "series_learning",
            "series_renewal",
            "series_switching",
        ),
        *("hidden_markov", "brms_ordinal", "brms_zero_inflated", "brms_autoregressive", "brms_censored"),
    ],
)
def test_the_graph_does_not_grow_with_the_rows(name):
    few, many = (mx.from_stan(cases.path_of(name), more_rows(times))._translation.graph for times in (3, 12))
    assert len(many._message.nodes) <= 1.1 * len(few._message.nodes) < 600


def test_a_series_carries_only_its_last_entries():
    nodes = mx.from_stan(cases.path_of("series_arma"), more_rows(10))._translation.graph._message.nodes
    assert sorted(tuple(node.shape) for node in nodes if node.op == "carry") == [(), (2,)]


@pytest.mark.parametrize("gpu", [False, True])
def test_a_loop_over_rows_compiles_to_the_same_code_for_ten_times_as_many(gpu):
    program = """
    data { int N; int J; vector[N] x; vector[N] y; array[N] int g; }
    parameters { vector[J] a; real b; real<lower=0> sigma; }
    model { for (n in 1:N) y[n] ~ normal(a[g[n]] + b * x[n], sigma); }
    """
    targets = (density_of(mx.from_stan(program, more_rows(times) | {"J": 4})) for times in (40, 400))
    few, many = (target.code(32 if gpu else 1, gpu) for target in targets)
    assert few.text == many.text
    assert many.table_bytes > 5 * few.table_bytes


def test_a_scan_with_masks_runs_on_every_back_end(device):
    density = density_of(mx.from_stan(cases.path_of("series_learning"), cases.DATA))
    points = torch.from_numpy(cases.points_for(density.dim))
    for found, wanted in zip(compiled(density, points, device), interpreted(density, points), strict=True):
        torch.testing.assert_close(found, wanted)


def test_a_flow_in_a_recurrence_takes_a_tuple():
    program = """
    functions { vector f(real t, vector u, tuple(real, real) p) { return p.2 - p.1 * u; } }
    parameters { real k; }
    model {
      vector[1] u = [1]';
      for (n in 1:10) u = ode_rk45_tol(f, u, 0, {1}, 1e-10, 1e-10, 1000, (k, sin(n)))[1];
      target += u;
    }
    """
    wanted = 1.0
    for rest in np.sin(np.arange(1, 11)) / 0.5:
        wanted = rest + (wanted - rest) * np.exp(-0.5)
    values, _ = interpreted(density_of(mx.from_stan(program)), torch.tensor([[0.5]]).double())
    assert values.item() == pytest.approx(wanted)
