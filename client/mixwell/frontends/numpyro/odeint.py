"""`jax.experimental.ode.odeint`, read back from its jaxpr.

That is a scan over the times, around a loop over the steps, around a scan over the stages. The flow is taken
from a stage, because there `vmap` has put every system's time and state on the same leading axes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mixwell.frontends.numpyro import equations as eq
from mixwell.frontends.numpyro.loops import BodyTranslator
from mixwell.modeling import ode
from mixwell.modeling.graph import Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, move_axis, reshape

_UNKNOWN = "Mixwell cannot read odeint in this release of JAX; use a release that its manual names"


def is_odeint(equation: Any) -> bool:
    name = equation.primitive.name
    return name == "custom_vjp_call" and eq.library_function(eq.called(equation)) == "odeint"


class _Body:
    """A jaxpr whose variables are translated when they are asked for, and its inputs only then too."""

    def __init__(self, translator: BodyTranslator, jaxpr: Any, fetch: Callable[[int], Tensor]) -> None:
        self._translator, self._fetch = translator, fetch
        self.jaxpr, self.values = eq.opened(jaxpr)

    def __call__(self, atom: Any) -> Tensor:
        _, live = eq.needed(self.jaxpr.eqns, [atom], self.values)
        for place, variable in enumerate(self.jaxpr.invars):
            if variable in live and variable not in self.values:
                self.values[variable] = self._fetch(place)
        self._translator.compute(self.jaxpr.eqns, [atom], self.values)
        return eq.value_of(atom, self.values)

    def inside(self, jaxpr: Any, inputs: Sequence[Any]) -> "_Body":
        return _Body(self._translator, jaxpr, lambda place: self(inputs[place]))

    def all(self, *names: str) -> list[Any]:
        if not (found := [x for x in self.jaxpr.eqns if x.primitive.name in names]):
            raise Unsupported(_UNKNOWN)
        return found

    def user_of(self, variable: Any, name: str) -> Any:
        """The one equation of that name that reads the variable, as it is or with another type."""
        found = [x for x in self.all(name, "convert_element_type") if any(y is variable for y in x.invars)]
        if len(found) != 1:
            raise Unsupported(_UNKNOWN)
        return found[0] if found[0].primitive.name == name else self.user_of(found[0].outvars[0], name)


def translate_odeint(
    translator: BodyTranslator, jaxpr: Any, inputs: list[Tensor], stiff: bool
) -> list[Tensor]:
    whole = _Body(translator, jaxpr, inputs.__getitem__)
    over_times = whole.all("scan")[-1]
    interval = whole.inside(over_times.params["jaxpr"], over_times.invars)
    over_steps = interval.all("while")[0]
    step = interval.inside(
        over_steps.params["body_jaxpr"], over_steps.invars[over_steps.params["cond_nconsts"] :]
    )
    over_stages = step.all("scan")[0]
    stage = step.inside(over_stages.params["jaxpr"], over_stages.invars)
    while calls := [
        x for x in stage.jaxpr.eqns if x.primitive.name == "closed_call" and len(stage.jaxpr.eqns) < 3
    ]:
        stage = stage.inside(eq.called(calls[0]), calls[0].invars)
    sums = [x.outvars[0] for x in stage.all("add") if x.outvars[0].aval.dtype.kind in "fc"]
    (time, state), rates = sums[:2], stage.all("scatter")[-1].invars[2]

    def flow(t: Value, y: Value) -> Tensor:
        stage.values |= {time: t, state: y}
        outer, translator.in_flow = translator.in_flow, True
        try:
            return reshape(stage(rates), y.shape)
        finally:
            translator.in_flow = outer

    first_state, _, first_time = over_times.invars[eq.scan_counts(over_times)[0] :][:3]
    times, batch = whole(over_times.invars[-1]), tuple(time.aval.shape)
    if (first_state.aval.shape, first_time.aval.shape) != (state.aval.shape, batch):
        raise Unsupported(_UNKNOWN)
    if times.shape[1:] not in ((), batch):
        raise Unsupported(
            "only one of two vmaps around odeint maps its times; map them in both, or in neither"
        )
    length = times.shape[0]
    solver = _solver(step, interval.inside(over_steps.params["cond_jaxpr"], ()), length, stiff)
    times = broadcast(move_axis(times, 0, -1), (*batch, length))
    solution = ode.solve(translator.graph, flow, whole(first_state), times, whole(first_time), solver)
    whole.values[over_times.outvars[-1]] = move_axis(solution, len(batch), 0)
    return [whole(x) for x in whole.jaxpr.outvars]


def _solver(step: _Body, condition: _Body, intervals: int, stiff: bool) -> ode.Solver:
    """From `atol + rtol * max(|y0|, |y1|)`, `clip(dt, 0, hmax)` and `i < mxstep`."""
    relative = step.user_of(step.all("max")[0].outvars[0], "mul")
    absolute = step.user_of(relative.outvars[0], "add")
    clips = [x for x in step.all(*eq.CALLS) if eq.library_function(eq.called(x)) == "clip"]
    if len(clips) != 1:
        raise Unsupported(_UNKNOWN)
    rtol, atol, hmax, mxstep = map(_literal_of, (relative, absolute, clips[0], condition.all("lt")[-1]))
    return ode.Solver(rtol, atol, stiff, ode.step_limit(mxstep, intervals), hmax)


def _literal_of(equation: Any) -> float:
    """The largest."""
    literals = [float(np.max(eq.value_of(x, {}))) for x in equation.invars if not eq.variables([x])]
    if not literals or any(map(math.isnan, literals)):
        raise Unsupported("odeint's rtol, atol, mxstep and hmax must be Python numbers")
    return max(literals)
