"""Functions of JAX's that the graph has whole. Their primitives would be slower, or lose a tail or a slope."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mixwell.graph import Shape, Value
from mixwell.traced import functions
from mixwell.traced.tensors import Tensor, graph_of, lift

_ELEMENTWISE = {
    **dict.fromkeys(["softplus", "log_ndtr", "ndtri", "erfcx"], 1),
    **dict.fromkeys(["logaddexp", "xlogy", "xlog1py"], 2),
}


def whole_function(name: str, equation: Any, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The results of a call to the function `name`, or None if its body is to be followed."""
    shape = tuple(equation.outvars[0].aval.shape)
    if _ELEMENTWISE.get(name) == len(inputs) and _broadcast_plainly([x.shape for x in inputs], shape):
        return [functions.ELEMENTWISE[name](*inputs)]
    if name not in ("solve", "inv", "det", "slogdet") or len(inputs) != 1 + (name == "solve"):
        return None
    a, *others = (lift(graph_of(*inputs), x) for x in inputs)
    if name == "solve":
        return [_solve(a, others[0], shape)]
    if name == "slogdet":
        return list(a.slogdet())
    return [a.inverse() if name == "inv" else functions.determinant(a)]


def _broadcast_plainly(shapes: list[Shape], result: Shape) -> bool:
    """Under `vmap`, a function's arguments may line up by their first axes, and not their last."""

    def fits(shape: Shape, part: Shape) -> bool:
        return all(n in (1, whole) for n, whole in zip(shape, part, strict=True))

    return (
        all(
            fits(shape, result[len(result) - len(shape) :])
            and (len(shape) in (0, len(result)) or not fits(shape, result[: len(shape)]))
            for shape in shapes
        )
        and np.broadcast_shapes(*shapes) == result
    )


def _solve(a: Value, b: Value, shape: Shape) -> Value:
    vectors = b.ndim == 1 or len(shape) < a.ndim or shape[-2] != a.shape[-1]
    return functions.solve(a, b.reshape((*b.shape, 1)) if vectors else b).reshape(shape)
