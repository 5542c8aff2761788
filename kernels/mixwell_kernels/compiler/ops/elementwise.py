"""The elementwise operations. Each is an entry of the last table: torch form, C++ form and gradient."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import special

from mixwell_kernels.compiler.graph.nodes import Attributes, Fold, Node, Parts, Shape
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.elements import Element, Lowering, Requests, TensorOperation, require
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind
from mixwell_kernels.compiler.ops.incomplete import beta, gamma

Gradient = Callable[..., Parts]  # of the adjoint, the node and its inputs
Slope = Callable[[Node, Node], Node]  # a derivative, from the input and the output


@dataclass(eq=False)
class Elementwise(TensorOperation):
    """Its inputs broadcast against each other."""

    arity: int
    function: Any = None  # of torch tensors
    cpp: str = ""
    backward: Gradient | None = None  # None: its gradient is zero
    cpp_in_loop: str = ""  # a quicker form, where it is run for every row
    cost: int = 1  # roughly, in instructions
    definition: Callable[..., Node | None] | None = None  # simpler nodes to use instead, unless it gives None
    finite_slopes: bool = False  # so its gradient needs no mask
    internal: bool = False
    elementwise = True

    @property
    def loop_form(self) -> str:
        return self.cpp_in_loop or self.cpp

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        require(not attributes, "it takes no attributes")
        return _common(shapes)

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node:
        """Works at the smallest shape and broadcasts afterwards, so that nothing is computed twice."""
        graph, cores = inputs[0].graph, [x.core for x in inputs]
        result = self.definition(*cores) if self.definition else None
        if result is None and all(x.literal is not None for x in cores):
            values = (torch.tensor(x.literal, dtype=torch.float64) for x in cores)
            result = graph.constant(self.function(*values).item())
        if result is None:
            common = _common([x.shape for x in cores])
            result = graph.node(self.op, tuple(x.broadcast(*common) for x in cores), (), common)
        return result.broadcast(*shape)

    def torch_form(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)

    def gradient(self, g: Node, out: Node, *inputs: Node) -> Parts:
        return self.backward(g, out, *inputs) if self.backward else [None] * len(inputs)

    def masked(self, parts: Parts, g: Node, out: Node, fold: Fold) -> Parts:
        is_scaling = self.op is Op.MUL and any(
            x.literal is not None and math.isfinite(x.literal) for x in out.inputs
        )
        return parts if self.finite_slopes or is_scaling else [part and g.where(part, 0.0) for part in parts]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        args = []
        for source in node.inputs:
            args.append((yield source, at))
        return lowering.scalars.apply(self.op, *args)


def _common(shapes: list[Shape]) -> Shape:
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)


def _without(neutral: float) -> Callable[[Node, Node], Node | None]:
    return lambda x, y: y if x.literal == neutral else x if y.literal == neutral else None


def _simple_power(x: Node, exponent: Node) -> Node | None:
    power = exponent.literal
    if power is None or power not in (0, 0.5, -0.5, 1, -1, 2, -2, 3, 4):
        return None
    if power < 0:
        return x.apply(Op.POW, -power).apply(Op.RECIPROCAL)
    if power == 0.5:
        return x.apply(Op.SQRT)
    return x.apply(Op.POW, power - 1) * x if power else x.graph.constant(1.0)


def _pow_gradient(g: Node, out: Node, x: Node, y: Node) -> list[Node]:
    return [y.where(g * y * x.apply(Op.POW, y - 1.0), 0.0), g * out.apply(Op.XLOGY, x)]


def _maximum_gradient(g: Node, _: Node, x: Node, y: Node) -> list[Node]:
    share = y.apply(Op.LESS, x) + x.apply(Op.EQUAL, y) * 0.5
    return [g * share, g * (1.0 - share)]


def _logaddexp(x: Node, y: Node) -> Node:
    ordered = x.apply(Op.LESS, y)
    high, low = ordered.apply(Op.SELECT, y, x), ordered.apply(Op.SELECT, x, y)
    # Where both are the same infinity, their difference would be NaN.
    gap = high.apply(Op.ABS).apply(Op.EQUAL, math.inf).apply(Op.SELECT, 0.0, low - high)
    return high + gap.apply(Op.SOFTPLUS)


def _xlogy(x: Node, y: Node) -> Node:
    if y.op is not Op.EXP:
        y = x.apply(Op.LOGICAL_OR, (-y).apply(Op.LESS, 0.0)).apply(Op.SELECT, y, 1.0)
    return x * y.apply(Op.LOG)


def _where(internal: bool) -> Elementwise:
    return Elementwise(
        3,
        lambda c, x, y: torch.where(c != 0, x, y),
        "{0} != 0 ? {1} : {2}",
        lambda g, _, c, x, y: [None, c.where(g, 0.0), c.where(0.0, g)],
        definition=lambda c, x, y: None if c.literal is None else x if c.literal else y,
        finite_slopes=True,
        internal=internal,
    )


def _exponent(x: Node) -> Node | None:
    return x.inputs[0] if x.op is Op.EXP else None


def _unary(
    torch_form: Any, name: str, slope: Slope, cost: int, fast: bool = False, **more: Any
) -> Elementwise:
    """Its C++ form is mw::NAME, and with `fast` mw::fast_NAME in loops."""
    cpp, in_loop = f"mw::{name}({{0}})", f"mw::fast_{name}({{0}})" * fast
    return Elementwise(1, torch_form, cpp, lambda g, y, x: [g * slope(x, y)], in_loop, cost, **more)


def _predicate(torch_form: Any, cpp: str, internal: bool = False) -> Elementwise:
    cpp = f"mw::indicator<real>({cpp})"
    return Elementwise(2, lambda x, y: torch_form(x, y).to(x.dtype), cpp, internal=internal)


def _defined(arity: int, definition: Callable[..., Node]) -> Elementwise:
    return Elementwise(arity, definition=definition)


def _erf_slope(x: Node) -> Node:
    return (-(x * x)).apply(Op.EXP) * (2 / math.sqrt(math.pi))


def _erfcx_slope(x: Node, y: Node) -> Node:
    """Far to the right its two terms cancel, and this is the asymptotic series (A&S 7.1.23)."""
    s, series = (x * x).apply(Op.RECIPROCAL) * 0.5, x.graph.constant(0.0)
    for odd in range(23, 0, -2):
        series = (series + 1.0) * s * -float(odd)
    scale = 2 / math.sqrt(math.pi)
    return x.apply(Op.LESS, 8.0).apply(Op.SELECT, x * y * 2.0 - scale, series * scale)


def _log_ndtr_slope(x: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return math.sqrt(2 / math.pi) / special.erfcx(x * -math.sqrt(0.5))


def _iterative(arity: int, torch_form: Any, cpp: str, gradient: Gradient | None = None) -> Elementwise:
    """From distribution_functions.cuh. One with no gradient is itself a slope."""
    return Elementwise(arity, torch_form, f"real(mw::{cpp})", gradient, cost=600, internal=not gradient)


def _ndtri_gradient(g: Node, y: Node, _: Node) -> list[Node]:
    return [g * (y * y * 0.5).apply(Op.EXP) * math.sqrt(2 * math.pi)]


def _i0e_gradient(g: Node, y: Node, x: Node) -> list[Node]:
    return [g * (x.apply(Op.I1E) - x.apply(Op.SIGN) * y)]


def _i1e_gradient(g: Node, y: Node, x: Node) -> list[Node]:
    return [g * x.apply(Op.SELECT, x.apply(Op.I0E) - y * (x.apply(Op.SIGN) + x.apply(Op.RECIPROCAL)), 0.5)]


def _incomplete_gamma(upper: bool) -> Elementwise:
    def gradient(g: Node, _: Node, a: Node, x: Node) -> list[Node]:
        g = -g if upper else g
        in_a = g * a.apply(Op.GAMMAINC_SLOPE, x)
        return [in_a, g * ((a - 1.0).apply(Op.XLOGY, x) - x - a.apply(Op.LGAMMA)).apply(Op.EXP)]

    cpp = f"incomplete_gamma({{0}}, {{1}}, {str(upper).lower()}).value"
    return _iterative(2, lambda a, x: gamma(a, x, upper)[0], cpp, gradient)


def _beta_gradient(g: Node, _: Node, a: Node, b: Node, x: Node) -> list[Node]:
    density = (a - 1.0).apply(Op.XLOGY, x) + (b - 1.0).apply(Op.XLOGY, 1.0 - x)
    density = density + (a + b).apply(Op.LGAMMA) - a.apply(Op.LGAMMA) - b.apply(Op.LGAMMA)
    in_shapes = [g * a.apply(op, b, x) for op in (Op.BETAINC_SLOPE_A, Op.BETAINC_SLOPE_B)]
    return [*in_shapes, g * density.apply(Op.EXP)]


# Its keys are all `Op`s, but a scalar expression of any kind may be looked up.
ELEMENTWISE: dict[Op | Kind, Elementwise] = {
    Op.ADD: Elementwise(
        2, torch.add, "{0} + {1}", lambda g, *_: [g, g], definition=_without(0), finite_slopes=True
    ),
    Op.MUL: Elementwise(2, torch.mul, "{0} * {1}", lambda g, _, x, y: [g * y, g * x], definition=_without(1)),
    Op.NEG: _defined(1, lambda x: -x),
    Op.SUB: _defined(2, lambda x, y: x + -y),
    Op.DIV: _defined(2, lambda x, y: x * y.apply(Op.RECIPROCAL)),
    Op.RECIPROCAL: Elementwise(
        1, torch.reciprocal, "1 / {0}", lambda g, y, _: [-(g * y) * y], "mw::fast_reciprocal({0})", 4
    ),
    Op.POW: Elementwise(2, torch.pow, "mw::pow({0}, {1})", _pow_gradient, cost=60, definition=_simple_power),
    Op.SQRT: _unary(torch.sqrt, "sqrt", lambda x, y: y.apply(Op.RECIPROCAL) * 0.5, 4, fast=True),
    Op.EXP: _unary(torch.exp, "exp", lambda x, y: y, 5, fast=True),
    Op.LOG: _unary(torch.log, "log", lambda x, y: x.apply(Op.RECIPROCAL), 5, fast=True, definition=_exponent),
    Op.LOG1P: _unary(torch.log1p, "log1p", lambda x, y: (x + 1.0).apply(Op.RECIPROCAL), 25),
    Op.EXPM1: _unary(torch.expm1, "expm1", lambda x, y: x.apply(Op.EXP), 25),
    Op.SIN: _unary(torch.sin, "sin", lambda x, y: x.apply(Op.COS), 30),
    Op.COS: _unary(torch.cos, "cos", lambda x, y: -x.apply(Op.SIN), 30),
    Op.ATAN: _unary(torch.atan, "atan", lambda x, y: (x * x + 1.0).apply(Op.RECIPROCAL), 20),
    Op.TANH: _unary(torch.tanh, "tanh", lambda x, y: 1.0 - y * y, 20),
    Op.ABS: _unary(torch.abs, "abs", lambda x, y: x.apply(Op.SIGN), 1),
    Op.SIGMOID: _unary(torch.sigmoid, "sigmoid", lambda x, y: y * (-x).apply(Op.SIGMOID), 8),
    Op.SOFTPLUS: _unary(
        lambda x: x.logaddexp(x.new_zeros(())), "softplus", lambda x, y: x.apply(Op.SIGMOID), 12
    ),
    Op.LGAMMA: _unary(torch.lgamma, "lgamma", lambda x, y: x.apply(Op.DIGAMMA), 60),
    Op.DIGAMMA: _unary(torch.digamma, "digamma", lambda x, y: x.apply(Op.TRIGAMMA), 60),
    Op.TRIGAMMA: Elementwise(1, lambda x: x.polygamma(1), "mw::trigamma({0})", cost=60, internal=True),
    Op.ERF: _unary(torch.erf, "erf", lambda x, y: _erf_slope(x), 25),
    Op.ERFC: _unary(torch.erfc, "erfc", lambda x, y: -_erf_slope(x), 50),
    Op.ERFCX: _unary(special.erfcx, "erfcx", _erfcx_slope, 50),
    Op.LOG_NDTR: _unary(special.log_ndtr, "log_ndtr", lambda x, y: x.apply(Op.LOG_NDTR_SLOPE, y), 80),
    Op.LOG_NDTR_SLOPE: Elementwise(
        2, _log_ndtr_slope, "mw::log_ndtr_slope({0}, {1})", cost=10, internal=True
    ),
    Op.ERFINV: _iterative(1, torch.erfinv, "inverse_erf({0})", lambda g, y, _: [g / _erf_slope(y)]),
    Op.NDTRI: _iterative(1, special.ndtri, "normal_quantile({0})", _ndtri_gradient),
    Op.I0E: _iterative(1, special.i0e, "scaled_bessel(0, {0})", _i0e_gradient),
    Op.I1E: _iterative(1, special.i1e, "scaled_bessel(1, {0})", _i1e_gradient),
    Op.GAMMAINC: _incomplete_gamma(upper=False),
    Op.GAMMAINCC: _incomplete_gamma(upper=True),
    Op.GAMMAINC_SLOPE: _iterative(
        2, lambda a, x: gamma(a, x, upper=False)[1], "incomplete_gamma(mw::Dual({0}, 1), {1}, false).slope"
    ),
    Op.BETAINC: _iterative(3, lambda *x: beta(*x)[0], "incomplete_beta({0}, {1}, {2}).value", _beta_gradient),
    Op.BETAINC_SLOPE_A: _iterative(
        3, lambda *x: beta(*x)[1], "incomplete_beta(mw::Dual({0}, 1), {1}, {2}).slope"
    ),
    Op.BETAINC_SLOPE_B: _iterative(
        3, lambda a, b, x: beta(a, b, x, True)[1], "incomplete_beta({0}, mw::Dual({1}, 1), {2}).slope"
    ),
    Op.FLOOR: Elementwise(1, torch.floor, "mw::floor({0})", None),
    Op.STOP_GRADIENT: Elementwise(1, torch.detach, "{0}", None),
    # Its input, which generated code computes in double precision; see codegen/doubles.py.
    Op.PRECISE: Elementwise(1, torch.clone, "{0}", lambda g, *_: [g], finite_slopes=True, internal=True),
    Op.SIGN: _defined(1, lambda x: (-x).apply(Op.LESS, 0.0) - x.apply(Op.LESS, 0.0)),
    Op.XLOGY: _defined(2, _xlogy),
    Op.LOGADDEXP: _defined(2, _logaddexp),
    Op.MAXIMUM: Elementwise(2, torch.maximum, "mw::larger({0}, {1})", _maximum_gradient),
    Op.MINIMUM: _defined(2, lambda x, y: -(-x).apply(Op.MAXIMUM, -y)),
    Op.LESS: _predicate(torch.lt, "{0} < {1}"),
    Op.LESS_EQUAL: _predicate(torch.le, "{0} <= {1}"),
    # The tolerance is for float64. Float32 has 29 bits fewer.
    Op.WITHIN_ROUNDING: _predicate(torch.le, "{0} <= {1} * (sizeof(real) == 4 ? 1 << 29 : 1)", internal=True),
    Op.EQUAL: _predicate(torch.eq, "{0} == {1}"),
    Op.LOGICAL_AND: _predicate(torch.logical_and, "({0} != 0) & ({1} != 0)"),
    Op.LOGICAL_OR: _predicate(torch.logical_or, "({0} != 0) | ({1} != 0)"),
    Op.LOGICAL_NOT: _defined(1, lambda x: x.apply(Op.EQUAL, 0.0)),
    Op.WHERE: _where(internal=False),
    # A `where` whose branches are both well defined, so that their gradients need no guard.
    Op.SELECT: _where(internal=True),
}
COSTS = {op: operation.cost for op, operation in ELEMENTWISE.items()}
for _op, _operation in ELEMENTWISE.items():
    assert isinstance(_op, Op)
    _operation.register(_op)
