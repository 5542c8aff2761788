"""Each entry of the table: its compiled value and gradient against torch's own function."""

import numpy as np
import pytest
import torch
from scipy import integrate, special
from torch.nn import functional

import mixwell as mx
from mixwell_kernels.compiler import OPERATIONS
from mixwell_kernels.compiler.graph.op import LEAVES
from tests.densities import assert_matches, by_autograd, compiled, density_of, random_points

# These have their own test, against SciPy, in test_distribution_functions.py.
ITERATED = {"erfinv", "ndtri", "i0e", "i1e", "gammainc", "gammaincc", "betainc"}
ELEMENTWISE = sorted({n for n, op in OPERATIONS.items() if op.elementwise and not op.internal} - ITERATED)
WITH_THEIR_OWN_TESTS = {"matrices", "matrix_functions", "drawing"}  # files of compiler/ops
POSITIVE = {"log", "log1p", "sqrt", "pow", "xlogy"}
SPELLED = {
    "softplus": lambda x: functional.softplus(x, threshold=700),
    "equal": torch.eq,
    "stop_gradient": torch.detach,
    "erfcx": torch.special.erfcx,
    "log_ndtr": torch.special.log_ndtr,
    "where": lambda c, x, y: torch.where(c != 0, x, y),
}
WIDTH = 9


def operands(name, x):
    """Rows of x, made positive or often zero where the operation calls for it."""
    rows = [x[row] for row in range(OPERATIONS[name].arity)]
    if name in POSITIVE:
        return [row.exp() for row in rows]
    if name.startswith("logical") or name in ("where", "equal"):
        return [rows[0] * (rows[0] > 0), *(rows[1:] if name == "where" else [r * (r > 0) for r in rows[1:]])]
    return [row * 3 for row in rows]


def test_every_elementwise_operation(device, dtype):
    """All in one program, each on parameters of its own, so that a wrong gradient names its operation."""
    graph = mx.Graph()
    for name in ELEMENTWISE:
        x = graph.parameter(name, mx.real(3, WIDTH))
        graph.term(name, graph.apply(name, *operands(name, x)).tanh() * x[2])

    def log_prob(q):
        total = 0
        for name, x in zip(ELEMENTWISE, q.reshape(-1, 3, WIDTH), strict=True):
            function = SPELLED.get(name) or getattr(torch, name)
            total = total + (function(*operands(name, x)).double().tanh() * x[2]).sum()
        return total

    density = density_of(graph)
    points = random_points(4, density.dim).float().double()
    (values, slopes), (wanted, wanted_slopes) = (
        compiled(density, points, device, 64, dtype),
        by_autograd(log_prob, points),
    )
    tolerance = 1e-4 if dtype == torch.float32 else 1e-8
    for name, ours, theirs in zip(
        ELEMENTWISE, slopes.split(3 * WIDTH, 1), wanted_slopes.split(3 * WIDTH, 1), strict=True
    ):
        assert (ours - theirs).abs().max() <= tolerance * (1 + theirs.abs().max()), name
    assert_matches([values], [wanted], tolerance)


def test_the_tails_stay_finite_and_accurate(device, dtype):
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(6))
    graph.term("x", x.softplus().log() + x.sigmoid().log() + x.apply("logaddexp", -float("inf")))
    points = torch.tensor([[-60.0, -17, -5.9, 5.9, 17, 60]], dtype=torch.float64)
    wanted = by_autograd(
        lambda q: (SPELLED["softplus"](q).log() + functional.logsigmoid(q) + q).sum(), points
    )
    assert_matches(
        compiled(density_of(graph), points, device, dtype=dtype),
        wanted,
        1e-4 if dtype == torch.float32 else 1e-12,
    )


def test_where_drops_the_untaken_branch_from_the_gradient(device):
    graph, rows = mx.Graph(), random_points(40, 3, 5)
    rows[::4, 1] = torch.nan
    complete = ~rows.isnan().any(1)
    x = graph.parameter("x", mx.real(3))
    graph.term("root", (x > 0).where(x.sqrt(), x * 2))
    graph.term("rows", graph.value(complete).where((graph.value(rows) @ x).apply("sin"), 0))
    points = random_points(5, 3)
    wanted = by_autograd(
        lambda q: torch.where(q > 0, q.abs().sqrt(), 2 * q).sum() + (rows[complete] @ q).sin().sum(), points
    )
    assert_matches(compiled(density_of(graph), points, device), wanted)


@pytest.mark.parametrize("team", [4, 32, 128])
def test_the_structural_operations(device, team):
    """Crossed groups, with empty and lopsided ones, and the other operations that move or reduce."""
    generator, graph = torch.Generator().manual_seed(0), mx.Graph()
    first, second = (torch.rand(701, generator=generator) ** 3 * 40).long() * 2, torch.arange(701) % 5
    mixing = random_points(2, 2, 3)
    a, b = graph.parameter("a", mx.real(83)), graph.parameter("b", mx.real(5, 2))
    rows = (a.cumsum().take(first) * 0.2 + (b @ mixing).transpose([1, 0]).take(second, 1)).tanh()
    graph.term("groups", rows.group_sums(first, 83, 1).apply("sin").reduce("logsumexp", 1))
    graph.term(
        "joined", graph.concat([a[3:70], b.reshape([10]).broadcast([2, 10]).sum(0)]).reduce("reduce_max")
    )

    def log_prob(q):
        a, b = q[:83], q[83:].reshape(5, 2)
        rows = (a.cumsum(0)[first] * 0.2 + (b @ mixing).T[:, second]).tanh()
        sums = torch.zeros(2, 83).index_add(1, first, rows)
        return sums.sin().logsumexp(1).sum() + torch.cat([a[3:70], 2 * b.flatten()]).max()

    used = {node.op for node in graph._message.nodes}
    listed = {name for name, op in OPERATIONS.items() if not op.elementwise and not op.internal}
    modules = {name: type(OPERATIONS[name]).__module__.rpartition(".")[2] for name in listed - LEAVES}
    assert used >= {name for name, module in modules.items() if module not in WITH_THEIR_OWN_TESTS}
    points = random_points(3, 93)
    assert_matches(compiled(density_of(graph), points, device, team), by_autograd(log_prob, points))


def test_log_ndtr_in_both_tails(device, dtype):
    graph = mx.Graph()
    graph.term("x", graph.parameter("x", mx.real()).apply("log_ndtr"))
    points = torch.tensor([-40, -12.5, -11.5, -1, 0, 3, 8], dtype=torch.float64)[:, None]
    wanted = by_autograd(lambda q: torch.special.log_ndtr(q[0]), points)
    for got, exact in zip(compiled(density_of(graph), points, device, dtype=dtype), wanted, strict=True):
        torch.testing.assert_close(got, exact, rtol=1e-4 if dtype == torch.float32 else 1e-9, atol=0)


def test_slopes_far_out_in_the_tails(device, dtype):
    """Against SciPy. Autograd's own forms cancel there."""
    graph, x = mx.Graph(), np.array([-2, 0.5, 7.9, 8.1, 24, 26, 1e3, 1e6])
    graph.term("erfcx", graph.parameter("a", mx.real(8)).apply("erfcx"))
    graph.term("log_ndtr", graph.parameter("b", mx.real(8)).apply("log_ndtr"))
    _, slopes = compiled(density_of(graph), torch.tensor(np.r_[x, -x][None]), device, dtype=dtype)
    # erfcx(x) is the Laplace transform, at 2x, of 2 exp(-t^2) / sqrt(pi).
    scales = np.maximum(x, 1)
    moments = [
        integrate.quad(lambda u, at=at, s=s: u * np.exp(-((u / s) ** 2) - 2 * at * u / s), 0, 60, epsabs=0)[0]
        / s**2
        for at, s in zip(x, scales, strict=True)
    ]
    wanted = np.r_[
        -4 / np.sqrt(np.pi) * np.array(moments), np.sqrt(2 / np.pi) / special.erfcx(x / np.sqrt(2))
    ]
    np.testing.assert_allclose(slopes[0], wanted, rtol=2e-4 if dtype == torch.float32 else 1e-9)
