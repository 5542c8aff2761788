import math
import warnings

import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from mixwell_kernels.compiler import Graph, Interpreter, Op
from mixwell_kernels.importance import loo
from mixwell_kernels.importance.term_rows import TermRows

ROWS = 23


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


def term_of(kind):
    """A log-likelihood over a position of 6 numbers."""
    graph = Graph()
    theta, index = graph.parameter(6), graph.add_data(torch.arange(ROWS) % 6)

    def data(*shape):
        return graph.add_data(normal(*shape))

    def linear():
        return (data(ROWS, 6) @ theta.reshape(6, 1)).reshape(ROWS)

    def classes():
        scores = data(ROWS, 2) @ theta.reshape(2, 3)
        return scores.slice(1, 0, 1).reshape(ROWS) - scores.apply(Op.LOGSUMEXP, attributes=[1])

    def joined():
        columns = linear().reshape(ROWS, 1), theta.apply(Op.GATHER, index, attributes=[0]).reshape(ROWS, 1)
        return columns[0].apply(Op.CONCAT, columns[1], attributes=[1]).apply(Op.CUMSUM, attributes=[1, 0])

    def both_axes():
        return linear().reshape(ROWS, 1) - linear() * 0.5

    mean = {
        "regression": linear,
        "groups": lambda: theta.apply(Op.GATHER, index, attributes=[0]),
        "classes": classes,
        "rows last": lambda: (theta.reshape(3, 2) @ data(2, ROWS)).apply(Op.TANH),
        "transposed": lambda: (data(ROWS, 2) @ theta.reshape(2, 3)).transpose(1, 0),
        "batched": lambda: (data(ROWS, 2, 3) @ theta.reshape(3, 2).broadcast(ROWS, 3, 2)).sum(1),
        "joined": joined,
        "both axes": both_axes,
        "series": lambda: linear().apply(Op.CUMSUM, attributes=[0, 0]) * 0.3,
        "flattened": lambda: joined().reshape(2 * ROWS),
        "scalar": lambda: theta.total(),
    }[kind]()
    error = data(*mean.shape) - mean
    return error * error * -0.5


SEPARABLE = ["regression", "groups", "classes", "rows last", "transposed", "batched", "joined"]


def run(term, positions, efficiency=1.0, **options):
    device = positions.device
    plan = loo.LooPlan({"y": term}, Interpreter(device), len(positions), efficiency, device)
    return plan.run(positions, **options)


def by_arviz(term, positions, efficiency=1.0):
    arviz = pytest.importorskip("arviz", "0.20")
    if not arviz.__version__.startswith("0."):
        pytest.skip("psislw is of ArviZ 0.x")
    (table,) = Interpreter(torch.device("cpu")).evaluate([term], positions.cpu().double())
    table = table.reshape(len(table), -1).T.numpy()
    with warnings.catch_warnings(action="ignore"):
        weights, shapes = arviz.psislw(-table, efficiency)
    pointwise = logsumexp(weights + table, 1)
    return pointwise, shapes, (logsumexp(table, 1) - math.log(table.shape[1]) - pointwise).sum()


def assert_as_arviz(term, positions, efficiency=1.0):
    ours, (pointwise, shapes, p_eff) = run(term, positions, efficiency), by_arviz(term, positions, efficiency)
    np.testing.assert_allclose(ours.pointwise, pointwise, rtol=1e-8, atol=1e-10)
    np.testing.assert_allclose(ours.pareto_k, shapes, rtol=1e-6, atol=1e-7)
    assert ours.p_eff == pytest.approx(p_eff)
    return ours


@pytest.fixture
def tiles(monkeypatch, real_device):
    def choose(tile, tails):
        monkeypatch.setitem(loo.TILE_ELEMENTS, real_device.type, tile)
        monkeypatch.setitem(loo.TAIL_ELEMENTS, real_device.type, tails)

    return choose


@pytest.mark.parametrize("kind", [*SEPARABLE, "both axes", "series", "flattened", "scalar"])
def test_every_form_of_term_matches_arviz_however_it_is_tiled(kind, real_device, tiles):
    term, positions = term_of(kind), (0.3 * normal(301, 6)).to(real_device)
    assert_as_arviz(term, positions, 0.7)
    for sizes in (20_000, 1 << 20), (2000, 900):  # the second splits draws, and the elements of a row
        tiles(*sizes)
        assert_as_arviz(term, positions, 0.7)


@pytest.mark.parametrize("kind", SEPARABLE)
def test_a_few_rows_are_computed_without_the_others(kind):
    assert TermRows(term_of(kind), Interpreter(torch.device("cpu"))).fixed_elements < ROWS + 6


def test_repeated_draws_tie_at_the_cutoff(real_device, tiles):
    repeats = torch.from_numpy(np.random.default_rng(0).integers(1, 9, 90))
    positions = (0.3 * normal(90, 6)).repeat_interleave(repeats, 0).to(real_device, torch.float32)
    tiles(2000, 900)
    assert_as_arviz(term_of("groups"), positions)


@pytest.mark.parametrize("draws", [2, 7, 21, 26])
def test_few_draws(draws, real_device):
    result = assert_as_arviz(term_of("regression"), (0.3 * normal(draws, 6)).to(real_device))
    assert "Take more draws" in result.warnings[0]


@pytest.mark.parametrize("spread", [2.0, 30.0])
def test_one_weight_that_dwarfs_the_rest_does_not_round_them_away(spread, real_device):
    positions = 0.3 * normal(3000, 6)
    positions[17] = spread * 3
    result = assert_as_arviz(term_of("groups"), positions.to(real_device))
    assert f"worst y[{result.pareto_k.argmax()}]" in result.warnings[0]


def test_constant_and_impossible_observations(real_device):
    graph = Graph()
    theta = graph.parameter()
    varying = theta * graph.add_data(torch.tensor([0.1, 0.0, 0.1])) - 2.5
    term = theta.apply(Op.LESS, graph.add_data(torch.tensor([9.0, 9.0, 1.0]))).where(varying, -math.inf)
    result = run(term, normal(400, 1).to(real_device))
    assert result.pointwise[1] == pytest.approx(-2.5) and result.pareto_k[1] == 0
    assert result.pointwise[2] == result.elpd == -math.inf and result.pareto_k[2] == math.inf
    assert (
        len(result.warnings) == 1 and "1 of 3 observations (first y[2]) is not finite" in result.warnings[0]
    )


def test_it_stops_when_cancelled(real_device, tiles):
    tiles(2000, 900)
    checks = iter(range(3))
    with pytest.raises(StopIteration):
        run(term_of("series"), normal(301, 6).to(real_device), check_cancelled=lambda: next(checks))


@pytest.mark.parametrize("series", [False, True])
@pytest.mark.parametrize("efficiency", [1.0, 0.001])
def test_the_plan_for_a_huge_table_stays_within_two_gibibytes(series, efficiency):
    graph = Graph()
    mean = graph.add_data(torch.zeros(100_000, 2)) @ graph.parameter(2, 1)
    term = (mean.apply(Op.CUMSUM, attributes=[0, 0]) if series else mean).apply(Op.SOFTPLUS)
    gpu = torch.device("cuda")
    assert loo.LooPlan({"y": term}, Interpreter(gpu), 64_000, efficiency, gpu).working_bytes < 1.5 * 2**30


@pytest.mark.gpu
@pytest.mark.parametrize("series", [False, True])
def test_the_memory_taken_is_near_the_plan(series):
    graph, gpu = Graph(), torch.device("cuda", 0)
    mean = graph.add_data(normal(50_000, 2)) @ graph.parameter(2, 1)
    term = -(mean.apply(Op.CUMSUM, attributes=[0, 0]) if series else mean).apply(Op.SOFTPLUS)
    positions, plan = normal(16_000, 2).to(gpu), loo.LooPlan({"y": term}, Interpreter(gpu), 16_000, 1.0, gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    plan.run(positions)
    assert torch.cuda.max_memory_allocated(gpu) - before < min(1.5 * plan.working_bytes, 2 << 30)
