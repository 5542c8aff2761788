"""Differential equations, traced and compiled, against SciPy's tight solutions and closed forms."""

import math
import sys

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels import InputError, LimitError
from mixwell_kernels.compiler import NodeSpec, check_model
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.runtime import backend_for
from tests.densities import assert_matches, by_autograd, compiled, density_of, interpreted, random_points
from tests.equations import EQUATIONS

CPU, LONG = torch.device("cpu"), pytest.mark.long
TIMES = torch.tensor([0.3, 0.3, 1.0, 2.2, 5.0], dtype=torch.float64)
TIGHT = {"rtol": 1e-10, "atol": 1e-11}
GROWTH = 30  # of the error over a whole solve, from that of one step


def assert_solves(name, device, dtype, team=32, **settings):
    """A weighted sum of all states, and its slopes, err by at most GROWTH tolerances of their terms."""
    equation, weights = EQUATIONS[name], EQUATIONS[name].weights()
    target, (states, slopes) = density_of(equation.model(**settings)), equation.exact()
    point = torch.from_numpy(np.log(equation.values)).reshape(1, -1)
    value, gradient = compiled(target, point, device, team, dtype)
    allowed, terms = GROWTH * settings.get("rtol", 1e-6), weights[:, :, None] * slopes
    assert value.item() == pytest.approx((weights * states).sum(), rel=allowed)
    errors = np.abs(gradient[0].numpy() - terms.sum((0, 1)).ravel())
    assert errors.max() > 0 and (errors <= allowed * np.abs(terms).sum((0, 1)).ravel()).all()
    return target, point, states


@pytest.mark.parametrize("name", ["dosing", "robertson"])
def test_values_and_gradients(name, device):
    assert_solves(name, device, torch.float32 if backend_for(device).gpu else torch.float64, team=128)


@LONG
@pytest.mark.parametrize("name", ["lotka_volterra", "sir"])
def test_values_and_gradients_in_both_precisions(name, device, dtype):
    assert_solves(name, device, dtype, team=4 if name == "sir" else 32)


@LONG
@pytest.mark.parametrize("name", EQUATIONS)
def test_every_state_follows_a_tight_tolerance(name, real_device):
    target, point, states = assert_solves(name, real_device, torch.float64, rtol=1e-9, atol=1e-14)
    (found,) = target.outputs(["y"], point.to(real_device))
    np.testing.assert_allclose(found[0].cpu(), states, rtol=GROWTH * 1e-9, atol=GROWTH * 1e-14)


def test_the_solver_for_draws_compiles_ahead_and_imports_nothing_slow(real_device, monkeypatch):
    target, backend = density_of(EQUATIONS["sir"].model()), backend_for(real_device)
    monkeypatch.setattr(backend, "kernel_in_background", backend.kernel)
    target.prepare_outputs([], backend)
    loaded = backend.kernel.cache_info().misses
    monkeypatch.setitem(sys.modules, "torch.fx.experimental.symbolic_shapes", None)  # it imports SymPy
    (states,) = target.outputs(["y"], torch.zeros(3, target.dim, device=real_device))
    assert len(states) == 3 and backend.kernel.cache_info().misses == loaded


def in_a_model(solution, size=4):
    return density_of(mx.Model(lambda x: solution(x).sin().sum(), {"x": mx.real(size)}))


def decay(t, y, rate):
    return -rate * y


def moving_times(x):
    """The times, their start and the first state all have slopes, and the flow reads the time."""
    times, t0 = TIMES * x[0].exp() + 2, 2 * x[1].sigmoid()
    found = lambda: mx.ode(lambda t, y: -x[2].exp() * t * y / 9, x[3], times, t0=t0, **TIGHT)  # noqa: E731
    return found, x[3] * (-x[2].exp() * (times**2 - t0**2) / 18).exp()


def short_infusion(x):
    """At rest, then a pulse between two outputs, whose start is a parameter."""
    start, rate = 3 + x[0].sigmoid(), x[1].exp()

    def flow(t, y):
        return torch.where((t > start) & (t <= start + 0.01), 100 * x[2], 0) - rate * y

    level = 100 * x[2] / rate * -(-0.01 * rate).expm1() * (-rate * (TIMES - start - 0.01)).exp()
    return lambda: mx.ode(flow, 0.0, TIMES, **TIGHT), torch.where(TIMES > 4, level, 0)


def after_pulses(starts, ends, rate):
    """The level at TIMES, with decay at `rate` and an inflow of 1 from each start to its end."""
    first, last = (TIMES[:, None] - x.minimum(TIMES[:, None]) for x in (starts, ends))
    return ((-rate * last).exp() - (-rate * first).exp()).sum(1) / rate


def periodic_infusion(x):
    """Both the period and the length of the pulses are parameters."""
    period, length, rate = 0.6 + 0.5 * x[0].sigmoid(), 0.01 * x[1].exp(), x[2].exp()
    starts = torch.arange(9) * period - 0.05
    level = 100 * after_pulses(starts.clamp(min=0), (starts + length).clamp(min=0), rate)
    return lambda: mx.ode(
        lambda t, y: 100.0 * ((t + 0.05) % period < length) - rate * y, 0.0, TIMES, **TIGHT
    ), level


def pulse_around_a_time(x):
    middle, rate = 3 + x[:1].sigmoid(), x[1].exp()

    def flow(t, y):
        return 50.0 * ((middle[0] - t).abs() < 0.01) - rate * y

    return lambda: mx.ode(flow, 0.0, TIMES, **TIGHT), 50 * after_pulses(middle - 0.01, middle + 0.01, rate)


def narrow_triangle(x):
    """With no decay, the level is the area that has passed."""
    peak, height = 3 + x[0].sigmoid(), x[1].exp()
    found = lambda: mx.ode(lambda t, y: height * (50 - 2500 * (t - peak).abs()).relu(), x[2], TIMES, **TIGHT)  # noqa: E731
    return found, x[2] + height * (TIMES > 4)


def table_of_inflows(x):
    """Read from its end, by a falling index."""
    inflows, start = torch.zeros(21, dtype=x.dtype).index_fill(0, torch.tensor(6), 1.0), torch.tensor([3.25])

    def flow(t, y):
        return inflows[(20 - 4 * t).long()] * x[1] - x[0].exp() * y

    return lambda: mx.ode(flow, 0.0, TIMES, **TIGHT), x[1] * after_pulses(start, start + 0.25, x[0].exp())


def coupled_by_a_matrix(x):
    """Two copies of a system, interleaved, with a flow of products, running sums and indices."""
    a = torch.stack([x[:3], x[1:], -x[:3]]).sin() - 2 * torch.eye(3)
    order, y0 = torch.tensor([2, 0, 0]), torch.stack([x[1:], torch.ones(3)], 1)

    def flow(t, y):
        return a @ y + 0.1 * y.cumsum(0) - 0.2 * y[order] + 0.3 * y.sum(0)

    whole = a + 0.1 * torch.ones(3, 3).tril() - 0.2 * torch.eye(3)[order] + 0.3
    exact = lambda: torch.linalg.matrix_exp(TIMES[:, None, None] * whole) @ y0  # noqa: E731
    return lambda: mx.ode(flow, y0, TIMES, stiff=True, **TIGHT), exact


def own_times(x):
    times = TIMES * torch.linspace(0.5, 1.5, 4)[:, None]
    return lambda: mx.ode(decay, x, times, x.exp(), **TIGHT), x[:, None] * (-x.exp()[:, None] * times).exp()


def subjects_in_a_scan(x):
    times = TIMES * torch.linspace(0.5, 1.5, 3)[:, None]

    def subject(_, entry):
        rate, own = entry
        return None, mx.ode(decay, x[3], own, rate.exp(), **TIGHT)

    return lambda: mx.scan(subject, None, (x[:3], times))[1], x[3] * (-x[:3, None].exp() * times).exp()


def repeated_doses(x):
    """Each solve starts from the last."""

    def dosing(advance):
        def step(level, entry):
            level = advance(level + entry * x[1], entry)
            return level, level

        return lambda: mx.scan(step, x[2:], TIMES)[1]

    return (
        dosing(lambda y, gap: mx.ode(decay, y, gap[None], x[0].exp(), **TIGHT)[0]),
        dosing(lambda y, gap: y * (-x[0].exp() * gap).exp()),
    )


def of_data_alone(x):
    found = lambda: x[0] * mx.ode(lambda t, y: [y[1], -y[0]], [0, 1], TIMES, **TIGHT)  # noqa: E731
    return found, x[0] * torch.stack([TIMES.sin(), TIMES.cos()], 1)


CASES = [moving_times, short_infusion, coupled_by_a_matrix, own_times, subjects_in_a_scan]
CASES += [repeated_doses, of_data_alone, periodic_infusion, pulse_around_a_time, narrow_triangle]
CASES += [table_of_inflows]


def exact_of(case):
    return lambda x: (exact() if callable(exact := case(x)[1]) else exact).sin().sum()


@pytest.mark.parametrize("case", [pytest.param(x, marks=LONG) for x in CASES])
def test_against_a_closed_form(case, device):
    model = mx.Model(lambda x: case(x)[0]().sin().sum(), {"x": mx.real(4)})
    target, points = density_of(model), 0.5 * random_points(3, 4)
    wanted = by_autograd(exact_of(case), points)
    assert_matches(compiled(target, points, device, team=8), wanted, 1e-8)
    if not backend_for(device).gpu:
        assert_matches(interpreted(target, points), wanted, 1e-8)
        untraced = by_autograd(lambda x: case(x.detach())[0]().sin().sum(), points[:1])
        torch.testing.assert_close(untraced[0], wanted[0][:1], rtol=1e-8, atol=1e-8)


@LONG
@pytest.mark.parametrize("t0", [0.0, pytest.param(2020.0, marks=LONG)])
def test_float32_meets_every_dose_of_a_long_course(t0, device):
    """Each of 200 doses adds x[0], in 1% of its period."""

    def solution(x):
        return mx.ode(lambda t, y: x[0] * 100 / 0.7 * ((t - t0) % 0.7 < 0.007), 0.0, [t0 + 139.9], t0=t0)

    target = density_of(mx.Model(lambda x: solution(x).sum(), {"x": mx.real(1)}))
    value, slope = compiled(target, torch.tensor([[0.5]], dtype=torch.float64), device, dtype=torch.float32)
    assert [value.item(), slope.item()] == pytest.approx([100, 200], rel=2e-3)  # one dose is 5e-3


def test_the_slopes_keep_steps_short_where_the_state_is_at_rest(device):
    target = in_a_model(lambda x: mx.ode(lambda t, y: 3 * (x[0] - y), x[1], TIMES), 2)
    points = torch.ones(1, 2, dtype=torch.float64)
    wanted = by_autograd(lambda x: (x[0] + (x[1] - x[0]) * (-3 * TIMES).exp()).sin().sum(), points)
    assert_matches(compiled(target, points, device), wanted, 1e-5)


@LONG
def test_the_batched_path_solves_and_counts(real_device):
    rows = torch.arange(600) % 5

    def log_prob(x):
        return mx.ode(lambda t, y: x[0] * y * y, 1.0, TIMES, **TIGHT)[rows].sin().sum()

    target, points = density_of(mx.Model(log_prob, {"x": mx.real(1)})), torch.tensor([[-0.4], [3.0]]).double()
    backend = backend_for(real_device)
    density = BatchedDensity(target, backend, 32 if backend.gpu else 1, torch.float64, 2)
    values, slopes = (x.cpu() for x in density.evaluate(points))
    assert_matches(
        (values[:1], slopes[:1]),
        by_autograd(lambda x: (1 / (1 - x * TIMES))[rows].sin().sum(), points[:1]),
        1e-8,
    )
    assert values[1] == -math.inf and density.take_failed_solves() == 1


def test_a_failed_solve_is_a_density_of_zero_and_is_counted(device):
    """One subject blows up, meets NaN, or needs too many steps. The density reads only another."""

    def solution(x):
        return mx.ode(
            lambda t, y: x * y * y + 0 * (x + 9e3).log() - 100 * x * (x < -50) * (1 - y),
            [1, 2],
            TIMES,
            max_steps=500,
        )[0, 0]

    backend = backend_for(device)
    density = FusedDensity(in_a_model(solution, 2), backend, 4 if backend.gpu else 1, torch.float64)
    values, _ = density.evaluate(torch.tensor([[-1, -2], [-1, 2], [-1, -1e4], [-1, -8e3]]))
    assert values.tolist() == [pytest.approx(math.sin(1 / 1.3), rel=1e-5), *[-math.inf] * 3]
    assert [int(density.take_failed_solves()) for _ in range(2)] == [3, 0]


@pytest.mark.parametrize(
    "settings, number", [({}, "real"), ({"rtol": 1e-7}, "double"), ({"stiff": True}, "double")]
)
def test_a_tolerance_that_float32_cannot_meet_is_solved_in_float64(settings, number):
    target = in_a_model(lambda x: mx.ode(decay, x, TIMES, 1.0, **settings), 1)
    assert f"using Number = {number};" in target.code(32, True).text


def test_subjects_share_code_and_data_need_no_slopes():
    def code(subjects):
        def flow(t, y, p):
            return torch.stack([-p[:, 0] * y[:, 0], p[:, 0] * y[:, 0] - p[:, 1] * y[:, 1]], 1)

        def solution(x):
            return mx.ode(
                flow, torch.ones(subjects, 2), TIMES, torch.stack([x, torch.linspace(1, 2, subjects)], 1)
            )

        (system,) = (target := in_a_model(solution, subjects)).systems
        assert (len(system.states), len(system.free)) == (2, 1)
        text = target.code(1, False).text
        return (
            text[text.index("struct Flow0") : text.index("struct Density")]
            .split("settings()")[1]
            .partition("\n")[2]
        )

    assert code(3) == code(200)


@pytest.mark.parametrize(
    "solution, error, message",
    [
        (lambda x: mx.ode(decay, x, [1, 3, 2], 1), mx.ModelError, r"test_odes.py.*times\[2\] is 2"),
        (lambda x: mx.ode(decay, x, [1, 2], 1, t0=1.5), mx.ModelError, r"times\[0\] is 1"),
        (lambda x: mx.ode(decay, x, [1, math.nan], 1), mx.ModelError, "finite"),
        (lambda x: mx.ode(decay, x, 1.0, 1), mx.ModelError, "vector of times"),
        (lambda x: mx.ode(decay, "a", [1], 1), mx.ModelError, "y0 is a str"),
        (lambda x: mx.ode(x, decay, [1]), mx.ModelError, "first argument"),
        (lambda x: mx.ode(lambda t, y: y[:2], x, [1]), mx.ModelError, r"shape \(2,\) for a state"),
        (lambda x: mx.ode(decay, x, [1], 1, rtol=-1), mx.ModelError, "rtol is -1"),
        (lambda x: mx.ode(decay, x, [1], 1, max_steps=10**6), mx.ModelError, "100,000"),
        (lambda x: mx.ode(lambda t, y: y if t > 1 else -y, x, [1]), mx.ModelError, "torch.where"),
        (lambda x: mx.ode(lambda t, y: y.inverse(), x.view(2, 2), [1]), InputError, "applies inverse"),
        (lambda x: mx.ode(lambda t, y: y.flip(0), x, TIMES.expand(4, 5)), InputError, "couples"),
        (lambda x: mx.ode(lambda t, y: y.mean() - y, x.repeat(9), [1], stiff=True), LimitError, "36 states"),
    ],
)
def test_refusals(solution, error, message):
    with pytest.raises(error, match=message):
        in_a_model(solution)


@pytest.mark.parametrize(
    "inputs, attributes, message",
    [
        ((4, 5, 4, 1, 2, 2), (0, 0, 9), "its inputs must be"),
        ((4, 5, 5, 1, 2, 2, 3), (0, 0, 9), "do not fit"),
        ((4, 5, 4, 4, 2, 2, 3), (0, 0, 9), "inside its own flow"),
        ((4, 5, 4, 1, 5, 2, 3), (0, 0, 9), "constant scalars"),
        ((4, 5, 4, 1, 3, 2, 3), (0, 0, 9), "rtol from 0 to 1"),
        ((4, 5, 4, 1, 2, 2, 3), (0, 3, 9), "method"),
        ((4, 5, 4, 1, 2, 2, 3), (0, 0, 10**9), "max_steps"),
    ],
)
def test_a_graph_is_not_trusted(inputs, attributes, message):
    specs = [
        NodeSpec("parameter", shape=(2,), name="x"),
        NodeSpec("exp", (0,), shape=(2,)),
        *(NodeSpec("constant", value=x) for x in (1e-6, 2.0)),
        NodeSpec("carry", (0,), (0, 0), (2,)),
        NodeSpec("carry", (2,), (0, 1)),
        NodeSpec("ode", inputs, attributes, (2, 2)),
    ]
    with pytest.raises(InputError, match=message):
        check_model(specs, {}, [("y", 6, "prior")], [("x", 0)])
