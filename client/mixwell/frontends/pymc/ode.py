"""`pm.ode.DifferentialEquation`."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors

from mixwell.modeling import ode
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast

# PyMC calls SciPy's odeint, which has these tolerances, and turns to a stiff method by itself.
_SOLVER = ode.Solver(rtol=1.49012e-8, atol=1.49012e-8, stiff=None)


class FlowTranslator(Protocol):
    """What a solve needs of `translate.Translator`."""

    graph: Graph

    def rewritten(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any: ...
    def compute(self, output: Any, values: dict[Any, Tensor]) -> Tensor: ...


def solve(translator: FlowTranslator, op: Any, y0: Tensor, theta: Tensor) -> Value:
    """The first output of `op`. Its second, the sensitivities, has no translation."""
    inputs = [pt.vector(shape=(op.n_states,)), pt.scalar(), pt.vector(shape=(op.n_theta,))]
    returned = op.func(*inputs)
    rates = pt.stack(returned) if isinstance(returned, list | tuple) else pt.atleast_1d(returned)
    if shared := [x for x in ancestors([rates]) if isinstance(x, SharedVariable)]:
        raise Unsupported(
            f"its differential equation reads {shared[0].name or 'a shared variable'!r}, which can change; "
            "pass that in theta, or make it a plain array"
        )
    body = translator.rewritten(inputs, [rates.flatten()])

    def flow(t: Value, y: Value) -> Tensor:
        return translator.compute(body.outputs[0], dict(zip(body.inputs, (y, t, theta), strict=True)))

    times = np.asarray(op.times, float)
    return ode.solve(translator.graph, flow, broadcast(y0, [op.n_states]), times, float(op.t0), _SOLVER)
