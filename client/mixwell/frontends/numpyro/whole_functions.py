"""JAX functions that the graph has whole. Their primitives would be slower, or lose a tail or a slope."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from mixwell.frontends.numpyro.equations import JAX, NUMPYRO, callers, nested
from mixwell.frontends.numpyro.evaluate import evaluate
from mixwell.modeling.elementwise import elementwise
from mixwell.modeling.graph import Value
from mixwell.modeling.matrices import determinant, expm
from mixwell.modeling.positions import Shape
from mixwell.modeling.tensors import Tensor, lift_all, reshape

_OPERAND_COUNTS = {
    **dict.fromkeys(["softplus", "log_ndtr", "ndtri", "erfcx"], 1),
    **dict.fromkeys(["logaddexp", "xlogy", "xlog1py"], 2),
}
# Some releases compute these from the bits of a float, which the graph cannot follow. By JAX's name, each has
# its name in modeling/elementwise.py and its number of operands.
_FROM_BITS = {
    "betaln": ("betaln", 2),
    "ndtr": ("ndtr", 1),
    "gamma_real": ("gamma", 1),
    "gammasgn": ("gamma_sign", 1),
    "signbit": ("signbit", 1),
}


def whole_function(name: str, equation: Any, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """The results of a call to the function `name`, or None if its body is to be followed."""
    shape = tuple(equation.outvars[0].aval.shape)
    if _OPERAND_COUNTS.get(name) == len(inputs) and _broadcast_plainly([x.shape for x in inputs], shape):
        return [elementwise(name, *inputs)]
    ours, count = _FROM_BITS.get(name, ("", None))
    if count == len(inputs) and any(x.primitive.name == "bitcast_convert_type" for x in nested([equation])):
        operands = inputs if count == 1 else _betaln_operands(equation, inputs)
        return None if operands is None else [elementwise(ours, *operands)]
    if name in ("eigh", "eigvalsh") and _in_a_constraint(equation):
        # NumPyro asks only whether the least eigenvalue is positive, as it is if there is a Cholesky factor.
        return [inputs[0].cholesky().diagonal(), None][: len(equation.outvars)]
    if name == "expm" and len(inputs) == 1 and _is_in_the_last_axes(equation):
        return [expm(inputs[0])]
    if name not in ("solve", "inv", "det", "slogdet") or len(inputs) != 1 + (name == "solve"):
        return None
    a, *others = lift_all(*inputs)
    if name == "solve":
        return None if (x := _solve(equation, a, *others)) is None else [x]
    if name == "slogdet":
        return list(a.slogdet())
    return [a.inverse() if name == "inv" else determinant(a)]


def _in_a_constraint(equation: Any) -> bool:
    caller = next((path for path, _ in callers(equation) if not path.startswith(JAX)), "")
    return caller == os.path.join(NUMPYRO, "distributions", "constraints.py")


def _is_in_the_last_axes(equation: Any) -> bool:
    """Under `vmap`, the matrices of `expm` may lie in other axes. Its column sums show which."""
    (given,), (result,) = ([x.aval.shape for x in atoms] for atoms in (equation.invars, equation.outvars))
    sums = (x.params["axes"] for x in nested([equation]) if x.primitive.name == "reduce_sum")
    return given == result and tuple(next(sums, ())) == (len(given) - 2,)


def _broadcast_plainly(shapes: list[Shape], result: Shape) -> bool:
    """Under `vmap`, a function's arguments may line up by their first axes, and not their last."""

    def fits(shape: Shape, part: Shape) -> bool:
        return all(n in (1, whole) for n, whole in zip(shape, part, strict=True))

    def lines_up(shape: Shape) -> bool:
        by_first = 0 < len(shape) != len(result) and fits(shape, result[: len(shape)])
        return fits(shape, result[len(result) - len(shape) :]) and not by_first

    return all(map(lines_up, shapes)) and np.broadcast_shapes(*shapes) == result


def _betaln_operands(equation: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """With the result's number of axes. Where `vmap` leaves a doubt about their places, the call is tried."""
    shape, random = tuple(equation.outvars[0].aval.shape), np.random.default_rng(0)
    if _broadcast_plainly([x.shape for x in inputs], shape):
        return inputs
    tried = [random.uniform(1, 5, x.aval.shape).astype(x.aval.dtype) for x in equation.invars]
    (wanted,) = evaluate(equation, tried, [True])
    for shapes in itertools.product(*(_placements(x.shape, len(shape)) for x in inputs)):
        with contextlib.suppress(ValueError):
            if np.allclose(special.betaln(*map(np.reshape, tried, shapes)), wanted, atol=1e-4):
                return list(map(reshape, inputs, shapes))
    return None


def _placements(shape: Shape, rank: int) -> Iterator[Shape]:
    """Each way to give it `rank` axes, by adding some of length 1."""
    for axes in itertools.combinations(range(rank), len(shape)):
        lengths = dict(zip(axes, shape, strict=True))
        yield tuple(lengths.get(axis, 1) for axis in range(rank))


def _solve(equation: Any, a: Value, b: Value) -> Value | None:
    """Under `vmap`, `b` may be a batch of vectors. Its shape cannot always tell, so the call is tried."""
    shape, random = tuple(equation.outvars[0].aval.shape), np.random.default_rng(0)
    tried = [random.normal(size=x.aval.shape).astype(x.aval.dtype) for x in equation.invars]
    tried[0] += 4 * a.shape[-1] * np.eye(a.shape[-1])
    (wanted,) = evaluate(equation, tried, [True])
    for columns in b.shape, (*b.shape, 1):
        with contextlib.suppress(ValueError):
            found = np.linalg.inv(tried[0]) @ tried[1].reshape(columns)
            if len(columns) > 1 and np.allclose(found.reshape(shape), wanted, atol=1e-5):
                b = b.reshape(columns)
                return (a.inverse() @ b).reshape(shape)
    return None
