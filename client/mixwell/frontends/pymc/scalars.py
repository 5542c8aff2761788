"""PyTensor's scalar operations, by the name of their class."""

# ruff: noqa: SIM905 (lists of names read better as words)

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mixwell.modeling.bessel import scaled_bessel
from mixwell.modeling.elementwise import cast, elementwise, whole_quotient
from mixwell.modeling.graph import Value
from mixwell.modeling.refusals import Unsupported
from mixwell.modeling.tensors import Tensor, broadcast, graph_of, known, lift, lift_all

_SAME = """Sub Pow Neg Abs Sign Floor Ceil Trunc Reciprocal Sqrt Exp Exp2 Expm1 Log Log2 Log10 Log1p
    Log1mexp Sin Cos Tan Sinh Cosh Tanh Erf Erfc Erfcx Erfinv Sigmoid Softplus Gamma GammaInc GammaIncC
    BetaInc Maximum Minimum LT LE GT GE EQ IsNan IsInf I0 I1 I0e I1e""".split()
# PyTensor's elementwise operations, and their names in modeling/elementwise.py.
ELEMENTWISE = {
    **{name: name.lower() for name in _SAME},
    **{f"Arc{name}": f"a{name.lower()}" for name in "Sin Cos Tan Tan2 Sinh Cosh Tanh".split()},
    "ScalarMaximum": "maximum",
    "ScalarMinimum": "minimum",
    "TrueDiv": "div",
    "IntDiv": "floor_divide",
    "Mod": "remainder",
    "Sqr": "square",
    "NEQ": "ne",
    "Switch": "where",
    "GammaLn": "lgamma",
    "Psi": "digamma",
    "RoundHalfToEven": "round_half_even",
    "RoundHalfAwayFromZero": "round_half_away",
    "XlogY0": "xlogy",
}
LOGIC = {"AND": "and", "OR": "or", "XOR": "xor", "Invert": "not"}


def chained(name: str, *operands: Tensor) -> Tensor:
    """A function of two operands, for any number. Values come first, so that each step has one."""
    return functools.reduce(functools.partial(elementwise, name), sorted(operands, key=known))


def _clip(*operands: Tensor) -> Value:
    x, low, high = lift_all(*operands)
    return (x < low).where(low, (x > high).where(high, x))


_RULES: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(elementwise, ours) for name, ours in ELEMENTWISE.items()},
    **dict.fromkeys(["Identity", "Real", "Conj"], lambda x: x),
    "Add": functools.partial(chained, "add"),
    "Mul": functools.partial(chained, "mul"),
    "Second": lambda like, x: broadcast(x, np.broadcast_shapes(np.shape(like), np.shape(x))),
    "Clip": _clip,
    "Deg2Rad": lambda x: x * (math.pi / 180),
    "Rad2Deg": lambda x: x * (180 / math.pi),
    "Erfcinv": lambda x: (x * 0.5).apply("ndtri") * -math.sqrt(0.5),
    "XlogX": lambda x: x.apply("xlogy", x),
    "Iv": lambda order, x: scaled_bessel(order, x) * x.apply("abs").exp(),
    "Ive": scaled_bessel,
}


def scalar_operation(op: Any, node: Any, operands: list[Tensor]) -> Tensor:
    name, shape = type(op).__name__, np.broadcast_shapes(*map(np.shape, operands))
    if name == "Composite" and len(node.outputs) == 1:
        return _composite(op.fgraph, operands)
    if name == "Cast":
        return cast(operands[0], np.dtype(node.inputs[0].dtype).kind, np.dtype(node.outputs[0].dtype).kind)
    if name in ("IntDiv", "Mod") and np.dtype(node.outputs[0].dtype).kind != "f":
        x, y = operands
        quotient = whole_quotient(x, y, floored=True)
        return quotient if name == "IntDiv" else x - quotient * y
    if name in LOGIC and all(x.dtype in ("bool", "int8") for x in node.inputs):
        return (elementwise if len(operands) < 3 else chained)(LOGIC[name], *operands)
    if name in LOGIC:
        raise unsupported(name, "Compare the integers first, as in (a > 0) | (b > 0)")
    if name not in _RULES:
        raise unsupported(name)
    return broadcast(_RULES[name](*operands), shape)


def _composite(inner: Any, operands: list[Tensor]) -> Value:
    """Several scalar operations fused into one, as PyTensor rewrites an integer power."""
    graph = graph_of(*operands)
    values = dict(zip(inner.inputs, operands, strict=True))
    for node in inner.toposort():
        inputs = [lift(graph, x.data if hasattr(x, "data") else values[x]) for x in node.inputs]
        values[node.outputs[0]] = scalar_operation(node.op, node, inputs)
    return values[inner.outputs[0]]


def unsupported(name: str, remedy: str = "") -> Unsupported:
    remedy = remedy or "Write that step with other PyTensor operations, or apply it to data alone"
    return Unsupported(f"PyTensor's operation {name!r} cannot depend on a parameter. {remedy}")
