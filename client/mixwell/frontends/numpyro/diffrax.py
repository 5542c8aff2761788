"""diffrax's plain calls: one `ODETerm`, saved at given times.

The jaxpr of `diffeqsolve` hides its flow and its settings among loops and callbacks. So while a model is
traced, each call becomes a `cond` between diffrax's own solve and the same equation in `odeint`. JAX always
takes the first branch, so the probe has diffrax's numbers. The translator takes the second.
"""

import contextlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.ode import odeint

from mixwell.frontends.numpyro import equations as eq
from mixwell.modeling import ode
from mixwell.modeling.refusals import Unsupported

_LEAST_FIXED_ORDER = 4  # fixed steps of a lower order make a model of their own
_patch_lock = threading.RLock()


@contextlib.contextmanager
def restating_solves() -> Iterator[None]:
    """On this thread. `diffeqsolve` is an object, so this reaches it however it was imported."""
    if not (diffrax := sys.modules.get("diffrax")):
        yield
        return
    kind, thread = type(diffrax.diffeqsolve), threading.get_ident()

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is not diffrax.diffeqsolve or threading.get_ident() != thread:
            return original(function, *args, **kwargs)
        arguments = inspect.signature(function.__wrapped__).bind(*args, **kwargs)
        arguments.apply_defaults()
        given = arguments.arguments | {"throw": False}
        return _restated(diffrax, lambda: original(function, **given), given)

    with _patch_lock:
        original, kind.__call__ = kind.__call__, call
        try:
            yield
        finally:
            kind.__call__ = original


def restated_as_stiff(branches: Any) -> bool | None:
    """None unless these are the branches of a restated solve."""
    name, place = eq.source_of(branches[-1])
    return name == "implicit" if place.startswith(__file__) else None


def _restated(diffrax: Any, solve: Callable[[], Any], given: dict[str, Any]) -> Any:
    import equinox

    term, method, saved = given["terms"], given["solver"], given["saveat"].subs
    controller = getattr(given["stepsize_controller"], "controller", given["stepsize_controller"])
    at_times = isinstance(saved, diffrax.SubSaveAt) and not saved.steps and not given["saveat"].dense
    if (
        type(term) is not diffrax.ODETerm
        or given["event"]
        or not at_times
        or saved.fn is not diffrax.SubSaveAt(t1=True).fn
    ):
        raise Unsupported(
            "diffeqsolve may have one ODETerm, no event, and a SaveAt with only ts, t0 or t1; compute "
            "anything else from the solution's ys"
        )
    if isinstance(controller, diffrax.PIDController):
        settings = {"rtol": controller.rtol, "atol": controller.atol, "hmax": controller.dtmax or math.inf}
    elif isinstance(controller, diffrax.ConstantStepSize) and (method.order(term) or 0) >= _LEAST_FIXED_ORDER:
        settings = {"rtol": ode.Solver.rtol, "atol": ode.Solver.atol}
    else:
        raise Unsupported("give diffeqsolve a PIDController, or write its fixed steps with lax.scan")
    if not all(isinstance(x, int | float) for x in settings.values()):
        raise Unsupported("the PIDController's rtol, atol and dtmax must be Python numbers")
    parts = [given["t0"]] * saved.t0 + [saved.ts] * (saved.ts is not None) + [given["t1"]] * saved.t1
    times = jnp.concatenate([jnp.asarray(x, float).ravel() for x in (given["t0"], *parts)])
    # odeint's limit is for each interval.
    steps = math.ceil(max(given["max_steps"] or 0, ode.DEFAULT_MAX_STEPS) / (len(times) - 1))
    solution, stops = solve(), []
    if _reads_time(term, given):  # only then could a step pass over something that diffrax's steps meet
        stops = _stops(given["stepsize_controller"])
        if isinstance(controller, diffrax.ConstantStepSize) and isinstance(given["dt0"], int | float):
            settings["hmax"] = abs(given["dt0"])

    def explicit() -> Any:
        y0 = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), given["y0"], solution.ys)
        wanted, places = times, slice(1, None)
        if stops:  # the solver stops at each time that it is asked for
            wanted = jnp.concatenate([times, jnp.clip(jnp.concatenate(stops), times[0], times[-1])])
            order = jnp.argsort(wanted, stable=True)
            wanted, places = wanted[order], jnp.argsort(order)[1 : len(times)]
        ys = odeint(lambda y, t: term.vf(t, y, given["args"]), y0, wanted, mxstep=steps, **settings)
        return jax.tree.map(lambda x: x[places], ys)

    def implicit() -> Any:
        return explicit()

    restated = implicit if isinstance(method, diffrax.AbstractImplicitSolver) else explicit
    ys = jax.lax.cond(False, restated, lambda: solve().ys)
    # A failed solve is a density of zero, so a model that checks the result may take it for a success.
    results = times[1:], ys, diffrax.RESULTS.successful
    return equinox.tree_at(lambda x: (x.ts, x.ys, x.result), solution, results)


def _reads_time(term: Any, given: dict[str, Any]) -> bool:
    y0 = jax.tree.map(lambda x: jnp.asarray(x, float), given["y0"])
    jaxpr = jax.make_jaxpr(lambda t: term.vf(t, y0, given["args"]))(0.0).jaxpr
    return jaxpr.invars[0] in eq.needed(jaxpr.eqns, jaxpr.outvars)[1]


def _stops(controller: Any) -> list[Any]:
    """The times at which diffrax is told to end a step."""
    each = (getattr(controller, name, None) for name in ("step_ts", "jump_ts"))
    return [jnp.asarray(x, float).ravel() for x in each if x is not None]
