"""The table of graph operations: for each, its shape rule, torch form, gradient and C++ form.

Torch forms see one extra leading axis, of points. An operation with a `definition` is replaced by
simpler ones as the graph is built, unless that returns None. docs/graph.md lists the attributes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mixwell_kernels.compiler import incomplete, matrices

if TYPE_CHECKING:
    from mixwell_kernels.compiler.graph import Node

Shape = tuple[int, ...]
Attributes = tuple[int, ...]
# (adjoint, the node, its inputs) -> one contribution for each input, None where there is none.
Gradient = Callable[..., Sequence["Node | None"]]


@dataclass(frozen=True)
class Operation:
    arity: int | None  # None: one or more
    shape: Callable[[list[Shape], Attributes], Shape]
    torch: Any = None  # (*tensors, *attributes) -> tensor
    gradient: Gradient | None = None
    cpp: str = ""  # of elementwise operations; lower.py turns the others into loops
    cpp_in_loop: str = ""  # a quicker form, where it is run for every row
    cost: int = 1  # roughly, in instructions
    definition: Callable[..., Node | None] | None = None
    internal: bool = False  # not accepted from clients

    @property
    def elementwise(self) -> bool:
        return self.shape is _broadcast_inputs


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _attributes(attributes: Attributes, count: int, shape: Shape) -> Attributes:
    """Check that there are `count` attributes and that the first is an axis."""
    _require(len(attributes) == count, f"it takes {count} attributes")
    _require(0 <= attributes[0] < len(shape), f"axis {attributes[0]} is not one of shape {shape}")
    return attributes


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _broadcast_inputs(shapes: list[Shape], attributes: Attributes) -> Shape:
    _require(not attributes, "it takes no attributes")
    return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)


def _broadcast_shape(shapes: list[Shape], shape: Attributes) -> Shape:
    _require(np.broadcast_shapes(shapes[0], shape) == shape, f"{shapes[0]} does not broadcast to {shape}")
    return shape


def _reshape_shape(shapes: list[Shape], shape: Attributes) -> Shape:
    fits = min(shape, default=0) >= 0 and math.prod(shape) == math.prod(shapes[0])
    _require(fits, f"{shapes[0]} cannot be reshaped to {shape}")
    return shape


def _transpose_shape(shapes: list[Shape], order: Attributes) -> Shape:
    _require(
        sorted(order) == list(range(len(shapes[0]))), f"{order} is not an order of the axes of {shapes[0]}"
    )
    return tuple(shapes[0][axis] for axis in order)


def _slice_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    axis, start, stop = _attributes(attributes, 3, shapes[0])
    _require(
        0 <= start <= stop <= shapes[0][axis], f"{start}:{stop} is outside an axis of size {shapes[0][axis]}"
    )
    return _resized(shapes[0], axis, stop - start)


def _concat_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    (axis,) = _attributes(attributes, 1, shapes[0])
    fits = len({(len(shape), _resized(shape, axis, 0)) for shape in shapes}) == 1
    _require(fits, f"the shapes differ other than on axis {axis}")
    return _resized(shapes[0], axis, sum(shape[axis] for shape in shapes))


def _gather_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    (axis,) = _attributes(attributes, 1, shapes[0])
    _require(len(shapes[1]) == 1, "the index must have one axis")
    return _resized(shapes[0], axis, shapes[1][0])


def _scatter_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    axis, groups = _attributes(attributes, 2, shapes[0])
    _require(shapes[1] == (shapes[0][axis],) and groups >= 0, "it needs one index for each entry of the axis")
    return _resized(shapes[0], axis, groups)


def _sum_shape(shapes: list[Shape], axes: Attributes) -> Shape:
    fits = list(axes) == sorted(set(axes) & set(range(len(shapes[0]))))
    _require(fits, f"{axes} are not increasing axes of shape {shapes[0]}")
    return tuple(n for axis, n in enumerate(shapes[0]) if axis not in axes)


def _maximum_shape(shapes: list[Shape], axes: Attributes) -> Shape:
    shape = _sum_shape(shapes, axes)
    _require(all(shapes[0][axis] for axis in axes), "it cannot reduce an empty axis")
    return shape


def _cumsum_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    _require(_attributes(attributes, 2, shapes[0])[1] in (0, 1), "its second attribute, reverse, is 0 or 1")
    return shapes[0]


def _linear_recurrence_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    return shapes[1]


def _matmul_shape(shapes: list[Shape], attributes: Attributes) -> Shape:
    a, b = shapes
    fits = len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2] and not attributes
    _require(fits, "it needs shapes (..., m, k) and (..., k, n), and no attributes")
    return (*a[:-1], b[-1])


def _torch_broadcast(x: torch.Tensor, *shape: int) -> torch.Tensor:
    return x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:]).expand(len(x), *shape)


def _torch_concat(*arguments: Any) -> torch.Tensor:
    *pieces, axis = arguments
    points = max(map(len, pieces))
    return torch.cat([piece.expand(points, *piece.shape[1:]) for piece in pieces], axis + 1)


def _torch_scatter(x: torch.Tensor, index: torch.Tensor, axis: int, groups: int) -> torch.Tensor:
    rows = x.movedim(axis + 1, 0)
    # index_put_ sums in a fixed order on CUDA, where index_add_ does not.
    sums = rows.new_zeros(groups, *rows.shape[1:]).index_put_((index[0].long(),), rows, accumulate=True)
    return sums.movedim(0, axis + 1)


def _torch_cumsum(x: torch.Tensor, axis: int, reverse: int) -> torch.Tensor:
    return x.flip(axis + 1).cumsum(axis + 1).flip(axis + 1) if reverse else x.cumsum(axis + 1)


def _torch_linear_recurrence(a: torch.Tensor, b: torch.Tensor, axis: int, reverse: int) -> torch.Tensor:
    factors, terms = (x.unbind(axis + 1)[:: -1 if reverse else 1] for x in (a, b))
    states = [terms[0].expand(max(len(a), len(b)), *terms[0].shape[1:])]
    for factor, term in zip(factors, terms[1:], strict=True):
        states.append(torch.addcmul(term, factor, states[-1]))
    return torch.stack(states[:: -1 if reverse else 1], axis + 1)


def _linear_recurrence_gradient(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    """Steps whose states are not finite can only be ones that the density drops, and add nothing."""
    (axis, reverse), steps = y.attributes, a.shape[y.attributes[0]]
    back = _finite(a).where(a, 0.0).apply("linear_recurrence", g, attributes=(axis, 1 - reverse))
    before = y.slice(axis, reverse, reverse + steps)
    return [back.slice(axis, 1 - reverse, 1 - reverse + steps) * _finite(before).where(before, 0.0), back]


def _finite(x: Node) -> Node:
    return x.apply("abs").apply("less", math.inf)


def _broadcast_gradient(g: Node, out: Node, x: Node) -> list[Node]:
    padded = (1,) * (len(out.shape) - len(x.shape)) + x.shape
    return [g.sum(*(axis for axis, n in enumerate(padded) if n != out.shape[axis])).reshape(*x.shape)]


def _concat_gradient(g: Node, out: Node, *pieces: Node) -> list[Node]:
    (axis,) = out.attributes
    ends = np.cumsum([piece.shape[axis] for piece in pieces]).tolist()
    return [g.slice(axis, end - piece.shape[axis], end) for piece, end in zip(pieces, ends, strict=True)]


def _maximum_gradient(g: Node, out: Node, x: Node) -> list[Node]:
    """Ties share the gradient.

    Generated code may compute `x` again in another loop, whose rounding differs in the last digits. So
    whatever is within a hair of the maximum ties with it, or else nothing might.
    """
    axes, hair = out.attributes, out.apply("abs").apply("minimum", 1e38) * 2.0**-36
    chosen = (out - hair).spread(axes, x.shape).apply("less_equal", x)
    ties = chosen.sum(*axes).apply("maximum", 1.0)  # the hair is too fine for float32
    return [chosen.where((g / ties).spread(axes, x.shape), 0.0)]


def _matmul_gradient(g: Node, out: Node, a: Node, b: Node) -> list[Node]:
    return [g @ b.transposed(), a.transposed() @ g]


def _pow_gradient(g: Node, out: Node, x: Node, y: Node) -> list[Node]:
    return [y.where(g * y * x.apply("pow", y - 1.0), 0.0), g * out.apply("xlogy", x)]


def _choice_gradient(g: Node, first_wins: Node, tied: Node) -> list[Node]:
    share = first_wins + tied * 0.5
    return [g * share, g * (1.0 - share)]


def _logsumexp(x: Node, *axes: int) -> Node:
    peak = x.apply("reduce_max", attributes=axes)
    shift = _finite(peak).apply("select", peak, 0.0).apply("stop_gradient")
    return (x - shift.spread(axes, x.shape)).apply("exp").sum(*axes).apply("log") + shift


def _logaddexp(x: Node, y: Node) -> Node:
    ordered = x.apply("less", y)
    high, low = ordered.apply("select", y, x), ordered.apply("select", x, y)
    # Where both are the same infinity, their difference would be NaN.
    return high + high.apply("abs").apply("equal", math.inf).apply("select", 0.0, low - high).apply(
        "softplus"
    )


def _xlogy(x: Node, y: Node) -> Node:
    if y.op != "exp":
        y = x.apply("logical_or", (-y).apply("less", 0.0)).apply("select", y, 1.0)
    return x * y.apply("log")


def _choice(internal: bool) -> Operation:
    return _elementwise(
        3,
        lambda c, x, y: torch.where(c != 0, x, y),
        "{0} != 0 ? {1} : {2}",
        lambda g, _, c, x, y: [None, c.where(g, 0.0), c.where(0.0, g)],
        internal=internal,
    )


def _elementwise(arity: int, torch_form: Any, cpp: str, gradient: Gradient | None, **more: Any) -> Operation:
    return Operation(arity, _broadcast_inputs, torch_form, gradient, cpp, **more)


def _unary(
    torch_form: Any, name: str, slope: Callable[[Node, Node], Node], cost: int, **more: Any
) -> Operation:
    """`slope` gives the derivative from the input and the output."""
    return _elementwise(
        1, torch_form, f"mw::{name}({{0}})", lambda g, y, x: [g * slope(x, y)], cost=cost, **more
    )


def _test(torch_form: Any, cpp: str) -> Operation:
    return _elementwise(2, lambda x, y: torch_form(x, y).to(x.dtype), f"mw::indicator<real>({cpp})", None)


def _defined(arity: int, definition: Callable[..., Node]) -> Operation:
    return Operation(arity, _broadcast_inputs, definition=definition)


def _matrices(op: str, torch_form: Any, gradient: Gradient | None) -> Operation:
    shape = matrices.determinant_shape if op in matrices.DETERMINANTS else matrices.square_shape
    return Operation(1, shape, torch_form, gradient, definition=lambda a: matrices.once_for_each(op, a))


def _erf_slope(x: Node) -> Node:
    return (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))


def _erfcx_slope(x: Node, y: Node) -> Node:
    """Far to the right its two terms cancel, and this is the asymptotic series (A&S 7.1.23)."""
    s, series = (x * x).apply("reciprocal") * 0.5, x.graph.constant(0.0)
    for odd in range(23, 0, -2):
        series = (series + 1.0) * s * -float(odd)
    scale = 2 / math.sqrt(math.pi)
    return x.apply("less", 8.0).apply("select", x * y * 2.0 - scale, series * scale)


def _iterated(arity: int, torch_form: Any, cpp: str, gradient: Gradient | None = None) -> Operation:
    """From distribution_functions.cuh. One with no gradient is itself a slope."""
    return _elementwise(arity, torch_form, f"real(mw::{cpp})", gradient, cost=600, internal=not gradient)


def _i1e_gradient(g: Node, y: Node, x: Node) -> list[Node]:
    return [g * x.apply("select", x.apply("i0e") - y * (x.apply("sign") + x.apply("reciprocal")), 0.5)]


def _gammainc_gradient(g: Node, _: Node, a: Node, x: Node) -> list[Node]:
    return [
        g * a.apply("gammainc_slope", x),
        g * ((a - 1.0).apply("xlogy", x) - x - a.apply("lgamma")).apply("exp"),
    ]


def _betainc_gradient(g: Node, _: Node, a: Node, b: Node, x: Node) -> list[Node]:
    density = (a - 1.0).apply("xlogy", x) + (b - 1.0).apply("xlogy", 1.0 - x)
    density = density + (a + b).apply("lgamma") - a.apply("lgamma") - b.apply("lgamma")
    return [
        g * a.apply("betainc_slope_a", b, x),
        g * a.apply("betainc_slope_b", b, x),
        g * density.apply("exp"),
    ]


OPERATIONS: dict[str, Operation] = {
    "add": _elementwise(2, torch.add, "{0} + {1}", lambda g, *_: [g, g]),
    "mul": _elementwise(2, torch.mul, "{0} * {1}", lambda g, _, x, y: [g * y, g * x]),
    "neg": _defined(1, lambda x: -x),
    "sub": _defined(2, lambda x, y: x + -y),
    "div": _defined(2, lambda x, y: x * y.apply("reciprocal")),
    "reciprocal": _elementwise(
        1,
        torch.reciprocal,
        "1 / {0}",
        lambda g, y, _: [-(g * y) * y],
        cpp_in_loop="mw::fast_reciprocal({0})",
        cost=4,
    ),
    "pow": _elementwise(2, torch.pow, "mw::pow({0}, {1})", _pow_gradient, cost=60),
    "sqrt": _unary(
        torch.sqrt, "sqrt", lambda x, y: y.apply("reciprocal") * 0.5, 4, cpp_in_loop="mw::fast_sqrt({0})"
    ),
    "exp": _unary(torch.exp, "exp", lambda x, y: y, 5, cpp_in_loop="mw::fast_exp({0})"),
    "log": _unary(torch.log, "log", lambda x, y: x.apply("reciprocal"), 5, cpp_in_loop="mw::fast_log({0})"),
    "log1p": _unary(torch.log1p, "log1p", lambda x, y: (x + 1.0).apply("reciprocal"), 25),
    "expm1": _unary(torch.expm1, "expm1", lambda x, y: x.apply("exp"), 25),
    "sin": _unary(torch.sin, "sin", lambda x, y: x.apply("cos"), 30),
    "cos": _unary(torch.cos, "cos", lambda x, y: -x.apply("sin"), 30),
    "atan": _unary(torch.atan, "atan", lambda x, y: (x * x + 1.0).apply("reciprocal"), 20),
    "tanh": _unary(torch.tanh, "tanh", lambda x, y: 1.0 - y * y, 20),
    "abs": _unary(torch.abs, "abs", lambda x, y: x.apply("sign"), 1),
    "sigmoid": _unary(torch.sigmoid, "sigmoid", lambda x, y: y * (-x).apply("sigmoid"), 8),
    "softplus": _unary(
        lambda x: torch.logaddexp(x, x.new_zeros(())), "softplus", lambda x, y: x.apply("sigmoid"), 12
    ),
    "lgamma": _unary(torch.lgamma, "lgamma", lambda x, y: x.apply("digamma"), 60),
    "digamma": _unary(torch.digamma, "digamma", lambda x, y: x.apply("trigamma"), 60),
    "trigamma": _elementwise(
        1, lambda x: torch.polygamma(1, x), "mw::trigamma({0})", None, cost=60, internal=True
    ),
    "erf": _unary(torch.erf, "erf", lambda x, y: _erf_slope(x), 25),
    "erfc": _unary(torch.erfc, "erfc", lambda x, y: -_erf_slope(x), 50),
    "erfcx": _unary(torch.special.erfcx, "erfcx", _erfcx_slope, 50),
    "log_ndtr": _unary(torch.special.log_ndtr, "log_ndtr", lambda x, y: x.apply("log_ndtr_slope", y), 80),
    "log_ndtr_slope": _elementwise(
        2,
        lambda x, _: math.sqrt(2 / math.pi) / torch.special.erfcx(x * -math.sqrt(0.5)),
        "mw::log_ndtr_slope({0}, {1})",
        None,
        cost=10,
        internal=True,
    ),
    "erfinv": _iterated(1, torch.erfinv, "inverse_erf({0})", lambda g, y, _: [g / _erf_slope(y)]),
    "ndtri": _iterated(
        1,
        torch.special.ndtri,
        "normal_quantile({0})",
        lambda g, y, _: [g * (y * y * 0.5).apply("exp") * math.sqrt(2 * math.pi)],
    ),
    "i0e": _iterated(
        1,
        torch.special.i0e,
        "scaled_bessel(0, {0})",
        lambda g, y, x: [g * (x.apply("i1e") - x.apply("sign") * y)],
    ),
    "i1e": _iterated(1, torch.special.i1e, "scaled_bessel(1, {0})", _i1e_gradient),
    "gammainc": _iterated(
        2,
        lambda a, x: incomplete.gamma(a, x, upper=False)[0],
        "incomplete_gamma({0}, {1}, false).value",
        _gammainc_gradient,
    ),
    "gammaincc": _iterated(
        2,
        lambda a, x: incomplete.gamma(a, x, upper=True)[0],
        "incomplete_gamma({0}, {1}, true).value",
        lambda g, *nodes: _gammainc_gradient(-g, *nodes),
    ),
    "gammainc_slope": _iterated(
        2,
        lambda a, x: incomplete.gamma(a, x, upper=False)[1],
        "incomplete_gamma(mw::Dual({0}, 1), {1}, false).slope",
    ),
    "betainc": _iterated(
        3, lambda *x: incomplete.beta(*x)[0], "incomplete_beta({0}, {1}, {2}).value", _betainc_gradient
    ),
    "betainc_slope_a": _iterated(
        3, lambda *x: incomplete.beta(*x)[1], "incomplete_beta(mw::Dual({0}, 1), {1}, {2}).slope"
    ),
    "betainc_slope_b": _iterated(
        3,
        lambda a, b, x: incomplete.beta(a, b, x, slope_in_b=True)[1],
        "incomplete_beta({0}, mw::Dual({1}, 1), {2}).slope",
    ),
    "floor": _elementwise(1, torch.floor, "mw::floor({0})", None),
    "stop_gradient": _elementwise(1, torch.detach, "{0}", None),
    "sign": _defined(1, lambda x: (-x).apply("less", 0.0) - x.apply("less", 0.0)),
    "xlogy": _defined(2, _xlogy),
    "logaddexp": _defined(2, _logaddexp),
    "maximum": _elementwise(
        2,
        torch.maximum,
        "mw::larger({0}, {1})",
        lambda g, _, x, y: _choice_gradient(g, y.apply("less", x), x.apply("equal", y)),
    ),
    "minimum": _defined(2, lambda x, y: -(-x).apply("maximum", -y)),
    "less": _test(torch.lt, "{0} < {1}"),
    "less_equal": _test(torch.le, "{0} <= {1}"),
    "equal": _test(torch.eq, "{0} == {1}"),
    "logical_and": _test(torch.logical_and, "({0} != 0) & ({1} != 0)"),
    "logical_or": _test(torch.logical_or, "({0} != 0) | ({1} != 0)"),
    "logical_not": _defined(1, lambda x: x.apply("equal", 0.0)),
    "where": _choice(internal=False),
    # A `where` whose branches are both well defined, so that their gradients need no guard.
    "select": _choice(internal=True),
    "broadcast": Operation(1, _broadcast_shape, _torch_broadcast, _broadcast_gradient),
    "reshape": Operation(
        1, _reshape_shape, lambda x, *shape: x.reshape(len(x), *shape), lambda g, _, x: [g.reshape(*x.shape)]
    ),
    "transpose": Operation(
        1,
        _transpose_shape,
        lambda x, *order: x.permute(0, *(axis + 1 for axis in order)),
        lambda g, out, x: [g.transpose(*np.argsort(out.attributes).tolist())],
    ),
    # gradient.py gathers the slices of one input into one gradient.
    "slice": Operation(1, _slice_shape, lambda x, axis, start, stop: x.narrow(axis + 1, start, stop - start)),
    "concat": Operation(None, _concat_shape, _torch_concat, _concat_gradient),
    "gather": Operation(
        2,
        _gather_shape,
        lambda x, index, axis: x.index_select(axis + 1, index[0].long()),
        lambda g, out, x, index: [
            g.apply("scatter", index, attributes=(*out.attributes, x.shape[out.attributes[0]])),
            None,
        ],
    ),
    "scatter": Operation(
        2,
        _scatter_shape,
        _torch_scatter,
        lambda g, out, x, index: [g.apply("gather", index, attributes=out.attributes[:1]), None],
    ),
    "sum": Operation(
        1,
        _sum_shape,
        lambda x, *axes: x.sum([axis + 1 for axis in axes]),
        lambda g, out, x: [g.spread(out.attributes, x.shape)],
    ),
    "reduce_max": Operation(
        1, _maximum_shape, lambda x, *axes: x.amax([axis + 1 for axis in axes]), _maximum_gradient
    ),
    "logsumexp": Operation(1, _maximum_shape, definition=_logsumexp),
    "cumsum": Operation(
        1,
        _cumsum_shape,
        _torch_cumsum,
        lambda g, out, x: [g.apply("cumsum", attributes=(out.attributes[0], 1 - out.attributes[1]))],
    ),
    # y[0] = b[0] and y[t + 1] = a[t] * y[t] + b[t + 1] along an axis, or the same from the other end.
    "linear_recurrence": Operation(
        2, _linear_recurrence_shape, _torch_linear_recurrence, _linear_recurrence_gradient, internal=True
    ),
    "matmul": Operation(2, _matmul_shape, torch.matmul, _matmul_gradient),
    "cholesky": _matrices("cholesky", matrices.torch_cholesky, matrices.cholesky_gradient),
    "inverse": _matrices("inverse", lambda a: torch.linalg.inv_ex(a)[0], matrices.inverse_gradient),
    "log_abs_det": _matrices(
        "log_abs_det", lambda a: torch.linalg.slogdet(a)[1], matrices.log_determinant_gradient
    ),
    "det_sign": _matrices("det_sign", lambda a: torch.linalg.slogdet(a)[0], None),
    "triangular_solve": Operation(
        2,
        matrices.solve_shape,
        matrices.torch_solve,
        matrices.solve_gradient,
        definition=matrices.simpler_solve,
    ),
}
