"""Functions that take one of the program's functions: the ODE solvers, and map_rect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays
from mixwell.frontends.stan.library.signatures import Builtin, Call, typing_of
from mixwell.frontends.stan.syntax import INT, REAL, VECTOR, Function, Type
from mixwell.modeling import ode
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, graph_of, known, where

_REALS, _INTS = REAL.array(), INT.array()
_LOOSE_TOLERANCE = 1e-6
_CLIENT_TOLERANCE = 1e-8  # at most
_CLIENT_EVALUATIONS = 100_000  # of the flow, between two times


@dataclass(frozen=True)
class OdeForm:
    stiff: bool
    is_old: bool = False  # `integrate_ode_*`, whose state is an array and whose controls come last
    has_controls: bool = False
    tolerance: float = 1e-6  # Stan's default


ODE_FORMS = {
    "integrate_ode": OdeForm(False, is_old=True),
    "integrate_ode_rk45": OdeForm(False, is_old=True),
    "integrate_ode_adams": OdeForm(False, is_old=True, tolerance=1e-10),
    "integrate_ode_bdf": OdeForm(True, is_old=True, tolerance=1e-10),
}
for _method, _tolerance in {"rk45": 1e-6, "ckrk": 1e-6, "adams": 1e-10, "bdf": 1e-10}.items():
    ODE_FORMS[f"ode_{_method}"] = OdeForm(_method == "bdf", tolerance=_tolerance)
    ODE_FORMS[f"ode_{_method}_tol"] = OdeForm(_method == "bdf", has_controls=True)


def ode_call(name: str, types: Sequence[Type]) -> tuple[list[Type], Type, range] | None:
    """For the arguments after the flow: the flow's argument types and result, and the controls' places."""
    form, state = ODE_FORMS[name], _REALS if ODE_FORMS[name].is_old else VECTOR
    controls = range(6, len(types)) if form.is_old else range(3, 3 + 3 * form.has_controls)
    wanted = [state, REAL, _REALS, *([_REALS, _REALS, _INTS] if form.is_old else []), *[REAL] * len(controls)]
    if len(types) < len(wanted) or len(controls) not in (0, 3):
        return None
    if any(x.promotions(y) is None for x, y in zip(types, wanted, strict=False)):
        return None
    return [REAL, state, *(x for at, x in enumerate(types) if at > 2 and at not in controls)], state, controls


def ode_solver(name: str, flow: Function, controls: range) -> Builtin:
    form = ODE_FORMS[name]

    def run(call: Call, y0: Tensor, t0: Tensor, times: Tensor, *rest: Tensor) -> Tensor:
        settings = [_setting(rest[at - 3]) for at in controls] or [form.tolerance, form.tolerance, math.inf]
        extras = [x for at, x in enumerate(rest, 3) if at not in controls]
        # Stan's tolerances also bind the slopes, so loose ones give it more digits than they would here.
        rtol, atol = (min(x, max(x / 10, _LOOSE_TOLERANCE)) for x in settings[:2])
        solver = ode.Solver(rtol, atol, form.stiff, ode.step_limit(settings[2], times.shape[-1]))
        given = arrays.leaves((y0, t0, times, *extras))
        if not known(*given):
            extras = call.flow_arguments(flow, extras)
        # A solve that fails makes the density zero in whatever branch. So lanes that do not run stand still.
        active = call.active(as_known=known(*given))
        lanes = np.broadcast_shapes(*(x.shape[: len(call.lanes)] for x in (*given, active)))

        def masked(x: Tensor) -> Tensor:
            shape = (*lanes, *x.shape[len(lanes) :])
            return broadcast(where(arrays.expanded(active, x.ndim - len(lanes)), x, 0.0), shape)

        y0, t0, times = map(masked, (y0, t0, times))

        def rates(t: Tensor, y: Tensor) -> Tensor:
            result = call.invoke(flow, [t, y, *extras])
            arrays.same_sizes(y.shape[-1], result.shape[-1])
            return masked(result)

        if known(*given):
            return _solve_on_client(call, rates, y0, t0, times, solver)
        return ode.solve(graph_of(*given), rates, y0, times, t0, solver)

    return Builtin(name, lambda _: (_REALS if form.is_old else VECTOR).array(), run)


def _setting(x: Tensor) -> float:
    if not known(x) or np.ptp(x):
        raise Unsupported("the solver's tolerances and steps must be data, and the same in every iteration")
    return float(x.flat[0])


def _solve_on_client(call: Call, rates: Any, y0: Any, t0: Any, times: Any, solver: ode.Solver) -> Any:
    """All lanes as one banded system, with each lane's interval scaled to run from 0 to 1."""
    from scipy import integrate

    ode.check_times(times, t0)
    finite = np.isfinite(y0 + rates(t0, y0)).all(-1, keepdims=True)
    call.require(finite, "the first state and its rates must be finite")

    def scaled(share: float, flat: Any, start: Any, length: Any) -> Any:
        slopes = rates(start + share * length, flat.reshape(y0.shape)) * arrays.expanded(length)
        return np.where(finite, slopes, 0.0).ravel()

    states, state, width = np.empty((*times.shape, y0.shape[-1])), np.where(finite, y0, 0.0), y0.shape[-1] - 1
    rtol, atol = (min(x, _CLIENT_TOLERANCE) for x in (solver.rtol, solver.atol))
    for at in range(times.shape[-1] if y0.size else 0):
        start = times[..., at - 1] if at else t0
        system = integrate.LSODA(
            lambda share, flat: scaled(share, flat, start, times[..., at] - start),  # noqa: B023
            0.0, state.ravel(), 1.0, rtol=rtol, atol=atol, lband=width, uband=width,
        )  # fmt: skip
        while system.status == "running" and system.nfev < _CLIENT_EVALUATIONS:
            system.step()
        if system.status != "finished":
            raise Unsupported(
                f"the solver did not reach the time {times[..., at].max():g}; check the equation"
            )
        states[..., at, :] = state = system.y.reshape(y0.shape)
    return states


MAP_RECT_ARGUMENTS = [VECTOR, VECTOR, _REALS, _INTS]  # of the function


def map_rect(function: Function) -> Builtin:
    def run(call: Call, common: Tensor, *shards: Tensor) -> Tensor:
        arrays.same_sizes(*(x.shape[-2] for x in shards))
        return call.invoke_each(function, shards[0].shape[-2], [arrays.as_row(common), *shards])

    return Builtin("map_rect", typing_of("vector, vector[], real[][], int[][] -> vector"), run)
