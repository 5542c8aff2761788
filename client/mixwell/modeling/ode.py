"""Differential equations, for every front end: a flow over graph values becomes a solve on the server."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.positions import Shape
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, known, lift

DEFAULT_MAX_STEPS = 10_000
MAX_STEPS = 100_000
_METHODS = {False: 0, True: 1, None: 2}  # by `stiff`


@dataclass(frozen=True)
class Solver:
    """With `stiff=None`, a solve turns to the implicit method where the explicit one would not finish."""

    rtol: float = 1e-6
    atol: float = 1e-6
    stiff: bool | None = False
    max_steps: int = DEFAULT_MAX_STEPS  # of a whole solve, rejected ones included
    max_step: float = math.inf  # the longest

    def __post_init__(self) -> None:
        for name in "rtol", "atol", "max_step":
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not float(value) >= 0:
                raise Unsupported(f"the solver's {name} is {value!r}; give it a number that is not negative")
        if not (self.rtol < 1 and 0 < self.rtol + self.atol < math.inf and self.max_step > 0):
            raise Unsupported(
                f"the solver has rtol={self.rtol}, atol={self.atol} and max_step={self.max_step}; rtol "
                "must be below 1, one tolerance above 0, and max_step above 0"
            )
        if not isinstance(self.max_steps, numbers.Integral) or not 1 <= self.max_steps <= MAX_STEPS:
            raise Unsupported(
                f"the solver's max_steps is {self.max_steps!r}; give a whole number from 1 to {MAX_STEPS:,}"
            )
        if not (self.stiff is None or isinstance(self.stiff, bool | np.bool_)):
            raise Unsupported(f"the solver's stiff is {self.stiff!r}; use True or False")


def step_limit(given: float, intervals: int = 1) -> int:
    """For a library's limit on the steps in each of so many intervals, which is infinite if it has none."""
    return DEFAULT_MAX_STEPS if math.isinf(given) else int(min(given * max(intervals, 1), MAX_STEPS))


def check_shapes(state: Shape, times: Shape, t0: Shape) -> None:
    if not times or times[:-1] != state[: len(times) - 1] or t0 not in ((), times[:-1]):
        raise Unsupported(
            f"the first state has shape {state}, the times {times} and t0 {t0}. Give a vector of times and "
            "one t0; or, where the state's first axes are of subjects, a vector for each subject"
        )


def check_rates(state: Shape, rates: Shape) -> None:
    if rates != state and not math.prod(rates) == math.prod(state) == 1:
        raise Unsupported(
            f"the flow returns shape {rates} for a state of shape {state}; return one rate for each"
        )


def check_times(times: Any, t0: Any) -> None:
    """Of known arrays."""
    steps = np.diff(times - np.asarray(t0)[..., None], prepend=0)
    if (wrong := ~((steps >= 0) & np.isfinite(steps))).any():
        at = np.argwhere(wrong)[0].tolist()
        raise Unsupported(
            f"the solver's times{at} is {times[tuple(at)]:g}. The times must be finite and in order, and "
            "none may be before the first state's; sort them, or start earlier"
        )


def solve(
    graph: Graph,
    flow: Callable[[Value, Value], Tensor],
    y0: Tensor,
    times: Tensor,
    t0: Tensor = 0.0,
    solver: Solver = Solver(),
) -> Value:
    """The states at `times`, shaped (times, *y0.shape), where dy/dt = flow(t, y) and y(t0) = y0.

    `flow` is called once, and may use any earlier value. Parts of the state that do not meet, as those of
    different subjects, are solved side by side. So are the solves in a scan's steps, if no carry reaches
    them.

    Times of shape (*batch, times) give each entry along the first axes of `y0` times of its own. Then `t` has
    the shape `batch`, and the result is (*batch, times, ...).
    """
    shape, batch = np.shape(y0), np.shape(times)[:-1]
    check_shapes(shape, np.shape(times), np.shape(t0))
    if known(times, t0):
        check_times(np.asarray(times), t0)
    result = (*np.shape(times), *shape[len(batch) :])
    if 0 in result:
        return lift(graph, np.zeros(result))
    starts, outputs = [lift(graph, y0), lift(graph, t0).broadcast(batch)], lift(graph, times)
    number, source = graph.new_scan_number(), graph.source
    state, time = (graph.node("carry", [x], (number, place), x.shape) for place, x in enumerate(starts))
    rates = lift(graph, flow(time, state))
    graph.source = source
    check_rates(shape, rates.shape)
    settings = (solver.rtol, solver.atol, solver.max_step)
    inputs = [state, time, rates.reshape(shape), outputs]
    inputs += [graph.node("constant", [], (), (), value=float(x)) for x in settings]
    return graph.node("ode", inputs, (number, _METHODS[solver.stiff], solver.max_steps), result)
