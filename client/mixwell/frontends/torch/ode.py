"""`mixwell.ode`: one call of the flow recorded while a model is traced, and SciPy's solve at any other time.

The probe therefore compares the server's solver with one that shares nothing with it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import integrate
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

from mixwell.frontends.torch.breaks import MARGIN, Breaks
from mixwell.frontends.torch.recorder import Recorder, here
from mixwell.modeling import ode
from mixwell.modeling.graph import Value
from mixwell.modeling.refusals import Unsupported

Flow = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_LEAST_RTOL = 1e-13  # that SciPy takes


def solve(
    function: Any, y0: Any, times: Any, args: tuple[Any, ...], t0: Any, settings: dict[str, Any]
) -> Any:
    try:
        if not callable(function):
            raise Unsupported("ode's first argument must be the flow, a function of (t, y, *args)")
        solver = ode.Solver(**settings)
        y0, times, t0 = _tensor("y0", y0), _tensor("times", times), _tensor("t0", t0)
        ode.check_shapes(*(tuple(x.shape) for x in (y0, times, t0)))

        def flow(t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
            rates = _tensor("rates", function(t, y, *args))
            ode.check_rates(tuple(y.shape), tuple(rates.shape))
            return rates

        recorder = next((x for x in _get_current_dispatch_mode_stack() if isinstance(x, Recorder)), None)
        t0 = t0.expand(times.shape[:-1])
        return (
            _record(recorder, flow, y0, times, t0, solver) if recorder else _run(flow, y0, times, t0, solver)
        )
    except Unsupported as problem:
        raise here().error(str(problem)) from None


def _tensor(name: str, value: Any) -> torch.Tensor:
    """A list or a tuple is stacked along a new first axis."""
    if isinstance(value, torch.Tensor):
        return value.double()
    if isinstance(value, list | tuple) and any(isinstance(x, torch.Tensor) for x in tree_leaves(value)):
        return torch.stack(torch.broadcast_tensors(*(_tensor(name, x) for x in value)))
    if (array := np.asarray(value)).dtype.kind not in "biuf":
        raise Unsupported(f"ode's {name} is a {type(value).__name__}; use a tensor, or a list of them")
    return torch.from_numpy(array.astype(float))


def _record(
    recorder: Recorder,
    flow: Flow,
    y0: torch.Tensor,
    times: torch.Tensor,
    t0: torch.Tensor,
    solver: ode.Solver,
) -> torch.Tensor:
    """The result stands for all times, but holds the numbers of the first state."""

    def traced(t: Value, y: Value) -> Value:
        return recorder.value(flow(recorder.stand_in(t0, t), recorder.stand_in(y0, y)))

    if not (recorder.memory.varies(times) or recorder.memory.varies(t0)):
        ode.check_times(times.numpy(force=True), t0.numpy(force=True))
    example, outer_requirements = y0.unsqueeze(t0.ndim), recorder.requirements
    first_state, outputs, first_time = map(recorder.value, (y0, times, t0))
    recorder.graph.source, recorder.detached = here().name, True
    recorder.requirements = {}  # a trial step may leave any range, and only rates of NaN reject it
    recorder.open_flows += 1
    try:
        solution = ode.solve(recorder.graph, traced, first_state, outputs, first_time, solver)
    finally:
        recorder.requirements = outer_requirements
        recorder.open_flows -= 1
    return recorder.stand_in(example, solution)


class _WithoutGradient(torch.autograd.Function):
    """Keeps autograd from taking a solution for a constant."""

    @staticmethod
    def forward(_: Any, solution: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return solution.clone()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("outside a model, mixwell.ode has no gradient; use log_density on the model")


def _run(
    flow: Flow, y0: torch.Tensor, times: torch.Tensor, t0: torch.Tensor, solver: ode.Solver
) -> torch.Tensor:
    """All systems are solved as one, in the time since each one's start. What is not reached is NaN."""
    starts, wanted = t0.numpy(force=True), times.numpy(force=True)
    if not (times.requires_grad or t0.requires_grad):
        ode.check_times(wanted, starts)
    first_rates = flow(t0.clone(), y0.clone())
    elapsed = wanted - starts[..., None]
    grid, places = np.unique(elapsed, return_inverse=True)
    breaks = Breaks(lambda t: flow(t, y0.clone()), t0)
    margin = MARGIN * float(np.abs([*starts.flat, *wanted.flat]).max(initial=0))

    def rates(t: float, y: NDArray[Any]) -> NDArray[Any]:
        return flow(torch.tensor(starts + t), torch.tensor(y).view(y0.shape)).numpy(force=True).ravel()

    with torch.no_grad(), np.errstate(all="ignore"):
        stops = []
        if breaks.reads_time and grid.size and np.isfinite(margin):
            stops = [*breaks.before(grid[-1], margin, solver.max_steps), *grid]
        states = _integrate(rates, y0.numpy(force=True).ravel(), grid, stops, margin, solver)
    series = states.reshape(len(grid), starts.size, y0.numel() // max(starts.size, 1))
    own = series[places.reshape(starts.size, times.shape[-1]), np.arange(starts.size)[:, None]]
    solution = torch.from_numpy(own).reshape(*times.shape, *y0.shape[t0.ndim :])
    return _WithoutGradient.apply(solution, y0, times, t0, first_rates)


def _integrate(
    rates: Callable[..., Any],
    y: NDArray[Any],
    times: NDArray[Any],
    stops: list[float],
    margin: float,
    solver: ode.Solver,
) -> NDArray[Any]:
    states, t, steps = np.full((len(times), len(y)), np.nan), 0.0, 0
    states[times == 0] = y
    if not (states.size and np.isfinite(times).all() and np.isfinite(y).all()):
        return states
    method = integrate.DOP853 if solver.stiff is False else integrate.LSODA
    # Among many systems, the mean error would hide one's own.
    rtol, atol = max(solver.rtol / 10, _LEAST_RTOL), solver.atol / 10
    for stop in sorted({x for x in (*stops, times[-1]) if 0 < x <= times[-1]}):
        if stop - t <= 2 * margin:  # a break and a time that differ only by rounding
            states[(times > t) & (times <= stop)], t = y, stop
            continue
        inside = t + margin, stop - margin  # a switch at either end must not flip
        if not np.isfinite(rates(inside[0], y)).all():
            break
        stepper = method(
            lambda t, y, inside=inside: rates(np.clip(t, *inside), y),
            *(t, y, stop),
            rtol=rtol,
            atol=atol,
            max_step=solver.max_step,
        )
        while stepper.status == "running":
            steps += 1
            if steps > solver.max_steps + len(stops) or stepper.step():  # which returns only a failure
                return states
            if (passed := (times > t) & (times <= stepper.t)).any():
                states[passed] = stepper.dense_output()(times[passed]).T
            t, y = stepper.t, stepper.y
    return states
