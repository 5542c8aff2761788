"""Differential equations in NumPyro and PyMC, against closed forms and the libraries' own solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pymc as pm
import pytest
import torch
from jax.experimental.ode import odeint

import mixwell as mx
from mixwell.frontends.pymc.contexts import in_python
from mixwell_kernels.compiler.graph.system import Method, Solver
from tests.densities import assert_matches, by_autograd, compiled, density_of, random_points

CPU, LONG = torch.device("cpu"), pytest.mark.long
TIMES, DOSES = np.array([0.0, 0.4, 1.1, 2.5, 4.0]), np.array([2.0, 3.5, 1.2])
OWN_TIMES = TIMES * np.array([[1.0], [0.7], [1.6]])
TIGHT = {"rtol": 1e-9, "atol": 1e-10}


def absorbed(y, t, uptake, decay):
    return jnp.stack([-uptake * y[0], uptake * y[0] - decay * y[1]])


def exact_level(x, times):
    """Of the second state, (subjects, times)."""
    uptake, decay, times = x[:3, None].exp(), x[3].exp(), torch.from_numpy(times)
    return (
        torch.from_numpy(DOSES)[:, None]
        * uptake
        / (uptake - decay)
        * ((-decay * times).exp() - (-uptake * times).exp())
    )


def one_subject(uptake, decay, dose, times):
    return odeint(absorbed, jnp.stack([dose, 0.0]), times, uptake, decay, **TIGHT)[:, 1]


def with_vmap(uptake, decay):
    return jax.vmap(one_subject, (0, None, 0, None))(uptake, decay, DOSES, TIMES)


def with_vmap_over_times(uptake, decay):
    return jax.vmap(jax.jit(one_subject), (0, None, 0, 1))(uptake, decay, DOSES, OWN_TIMES.T)


def with_one_first_state(uptake, decay):
    return DOSES[:, None] * jax.vmap(lambda rate: one_subject(rate, decay, 1.0, TIMES))(uptake)


def with_a_tree_of_states(uptake, decay):
    def flow(y, t):
        return {"gut": -uptake * y["gut"], "blood": uptake * y["gut"] - decay * y["blood"]}

    return odeint(flow, {"gut": DOSES, "blood": jnp.zeros(3)}, TIMES, **TIGHT)["blood"].T


def with_a_scan(uptake, decay):
    return jax.lax.map(lambda x: one_subject(x[0], decay, *x[1:]), (uptake, DOSES, OWN_TIMES))


def with_diffrax(method):
    def levels(uptake, decay):
        diffrax = pytest.importorskip("diffrax")

        def one(rate, dose):
            return diffrax.diffeqsolve(
                diffrax.ODETerm(lambda t, y, rates: absorbed(y, t, *rates)),
                getattr(diffrax, method)(),
                *(0, 4, None, jnp.stack([dose, 0.0]), (rate, decay)),
                saveat=diffrax.SaveAt(t0=True, ts=TIMES[1:]),
                stepsize_controller=diffrax.PIDController(**TIGHT),
            ).ys[:, 1]

        return jax.vmap(one)(uptake, DOSES)

    return levels


def numpyro_target(levels):
    def model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (4,)))
        numpyro.factor("y", jnp.sin(levels(jnp.exp(x[:3]), jnp.exp(x[3]))))

    return mx.from_numpyro(model)


@pytest.mark.parametrize(
    "levels, times, method",
    [
        (with_vmap_over_times, OWN_TIMES, Method.EXPLICIT),
        pytest.param(with_vmap, TIMES, Method.EXPLICIT, marks=LONG),
        pytest.param(with_one_first_state, TIMES, Method.EXPLICIT, marks=LONG),
        pytest.param(with_a_tree_of_states, TIMES, Method.EXPLICIT, marks=LONG),
        pytest.param(with_a_scan, OWN_TIMES, Method.EXPLICIT, marks=LONG),
        pytest.param(with_diffrax("Tsit5"), TIMES, Method.EXPLICIT, marks=LONG),
        pytest.param(with_diffrax("Kvaerno5"), TIMES, Method.IMPLICIT, marks=LONG),
    ],
)
def test_subjects_in_jax_are_separate_systems(levels, times, method):
    target, points = density_of(numpyro_target(levels)), 0.5 * random_points(3, 4)
    (system,) = target.systems
    assert (len(system.states), len(system.free), system.solver.method) == (2, 2, method)
    wanted = by_autograd(lambda x: exact_level(x, times).sin().sum(), points)
    assert_matches(compiled(target, points, CPU), wanted, 2e-8)


def test_odeints_settings_are_read(monkeypatch):
    monkeypatch.setattr("mixwell.modeling.probe.make_probe", lambda *_, **__: None)

    def levels(uptake, decay):
        return odeint(
            absorbed, jnp.ones(2), TIMES, uptake[0], decay, rtol=3e-5, atol=2e-4, mxstep=70, hmax=0.5
        )

    assert density_of(numpyro_target(levels)).systems[0].solver == Solver(
        Method.EXPLICIT, 3e-5, 2e-4, 0.5, 280
    )


@LONG
def test_the_probe_allows_for_a_loose_solver_but_not_for_another_equation(mw):
    def levels(scale):
        def flow(y, t, uptake, decay):
            return absorbed(y, t, uptake, decay * scale) + jnp.sin(3 * t)

        return lambda uptake, decay: odeint(flow, jnp.ones(2), TIMES, uptake[0], decay, rtol=1e-4, atol=1e-4)

    target = numpyro_target(levels(1.0))
    assert np.isfinite(mw.log_density(target, np.zeros(4))[0])
    target._get_probe = numpyro_target(levels(2.0))._get_probe
    with pytest.raises(mx.MixwellError, match="two solvers"):
        mw.log_density(target, np.zeros(4))


@LONG
def test_other_calls_of_diffrax_are_refused_and_it_is_left_as_it_was():
    diffrax = pytest.importorskip("diffrax")
    call = type(diffrax.diffeqsolve).__call__

    def levels(method, **settings):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        return lambda _, decay: diffrax.diffeqsolve(term, method, 0, 1, 0.1, 1.0, decay, **settings).ys

    with pytest.raises(mx.ModelError, match=r"test_odes\.py.*PIDController"):
        numpyro_target(levels(diffrax.Euler()))
    with pytest.raises(mx.ModelError, match="SaveAt"):
        numpyro_target(levels(diffrax.Dopri5(), saveat=diffrax.SaveAt(steps=True)))
    assert type(diffrax.diffeqsolve).__call__ is call
    points = random_points(2, 4)
    found = compiled(density_of(numpyro_target(levels(diffrax.Dopri5()))), points, CPU)
    assert_matches(found, by_autograd(lambda x: (-x[3].exp()).exp().sin(), points), 1e-5)


@LONG
def test_pymc_turns_to_the_implicit_method_where_it_must(mw):
    def flow(y, t, p):
        return [-p[0] * y[0], p[0] * y[0] - p[1] * y[1]]

    with in_python():  # PyMC would compile the flow
        equation = pm.ode.DifferentialEquation(flow, TIMES[1:] + 3, n_states=2, n_theta=2, t0=3)
    with pm.Model() as model:
        x = pm.Flat("x", shape=4)
        pm.Potential("y", pm.math.sin(equation([DOSES[0], 0], pm.math.exp(x[::3]))[:, 1]))
    points = torch.tensor([[0.3, 0, 0, -0.5], [14, 0, 0, -0.2]], dtype=torch.float64)
    wanted = by_autograd(lambda x: exact_level(x, TIMES[1:])[0].sin().sum(), points)
    assert_matches(map(torch.tensor, mw.log_density(mx.from_pymc(model), points)), wanted, 1e-6)


KNOTS, HEIGHTS = np.array([0, 3.0, 3.05, 3.1, 4]), np.array([0, 0, 20.0, 0, 0])  # a pulse of area 1


def interpolated(uptake, decay):
    def flow(y, t):
        return decay * jnp.interp(t, KNOTS, HEIGHTS)

    return odeint(flow, uptake[0], TIMES, hmax=0.02, **TIGHT)  # JAX's own steps would pass over the pulse


def bell_in_diffrax(**settings):
    def levels(uptake, decay):
        diffrax = pytest.importorskip("diffrax")
        term = diffrax.ODETerm(lambda t, y, _: decay * jax.scipy.stats.norm.pdf(t, 3.05, 0.01))
        controller = diffrax.PIDController(**TIGHT, **settings) if settings else diffrax.ConstantStepSize()
        solution = diffrax.diffeqsolve(
            *(term, diffrax.Dopri5(), 0, 4, 0.002, uptake[0]),
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=controller,
            throw=False,
        )
        return jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys, 0)

    return levels


@LONG
@pytest.mark.parametrize("levels", [interpolated, bell_in_diffrax(), bell_in_diffrax(step_ts=KNOTS[1:3])])
def test_a_narrow_pulse_in_jax(levels):
    points = 0.5 * random_points(3, 4)
    wanted = by_autograd(lambda x: (x[0].exp() + x[3].exp() * torch.tensor(TIMES > 3)).sin().sum(), points)
    assert_matches(compiled(density_of(numpyro_target(levels)), points, CPU), wanted, 1e-6)
