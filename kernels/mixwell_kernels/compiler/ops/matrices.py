"""Factors, solves and determinants of the matrices in the last two axes.

Up to order 4, or in a scan's small step, they are unrolled. Others are routines of the team, which work in
scratch memory: a column at a time up to order 32 (matrices.cuh), and above that in blocks (blocked.cuh).
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Fold, Node, Parts, Shape, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import TINY, Element, Lowering, Requests, TensorOperation
from mixwell_kernels.compiler.lowering.operands import operand, stored
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind, Region, Routine, Scalars, Spare
from mixwell_kernels.compiler.ops.products import SMALL_ORDER, tiled_cost

BLOCKED = "compiler/ops/blocked.cuh"
_BY_COLUMNS = "compiler/ops/matrices.cuh"
_BLOCK_INSTRUCTIONS = 2500  # to factor or invert one diagonal block
_FACTORING_SPEED = 64  # multiplications that a factorisation of data makes in the time of one element
_ALWAYS_BLOCKED = 128  # the order
_COLUMN_INSTRUCTIONS = 40  # to start one column or row of a factorisation, and to sync after it


class Factoring(TensorOperation):
    """An operation that factors the square matrices of its first input, or solves with them."""

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        shape = shapes[0]
        fits = len(shape) >= 2 and shape[-1] == shape[-2] > 0 and not attributes
        elements.require(fits, "it needs a shape (..., n, n) with n above 0, and no attributes")
        return shape

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        """A matrix that a broadcast repeats is factored once."""
        core = _unrepeated(inputs[0])
        return None if core is inputs[0] else core.apply(self.op).broadcast(*shape)

    def work(self, inputs: list[Node], out: Node, varies: bool) -> int:
        order = inputs[0].shape[-1]
        solving = inputs[-1].size * (order if varies else 1)
        if varies and _is_blocked(inputs[0]):
            solving //= elements.BLOCKED_SPEED
        return max(solving, inputs[0].size * order // _FACTORING_SPEED)

    def masked(self, parts: Parts, g: Node, out: Node, fold: Fold) -> Parts:
        batch = out.inputs[0].shape[:-2]
        used = g.apply(Op.ABS).sum(*range(len(batch), len(out.shape))).reshape(*batch, 1, 1)
        return [part and used.where(part, 0.0) for part in parts]

    def step_attributes(self, attributes: Attributes, steps: int) -> Attributes:
        return attributes

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True


class _Triangular(Factoring):
    """One that needs no pivoting, and so can be unrolled."""

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return not (node.varies and (max(node.shape[-2:]) <= TINY or lowering.is_private(node)))

    def iteration(self, lowering: Lowering, node: Node) -> elements.Iteration | None:
        """One member takes a whole tiny matrix."""
        if self.is_stored(lowering, node) or lowering.is_private(node):
            return None
        count = math.prod(node.shape[:-2])
        variable = lowering.scalars.variable(count, 0) if count > 1 else None
        batch = lowering.scalars.unflatten(variable or 0, node.shape[:-2])
        places = itertools.product(*map(range, node.shape[-2:]))
        return elements.Iteration(variable, [(*batch, *at) for at in places])

    def step_work(self, node: Node) -> float:
        return node.size * node.inputs[0].shape[-1]


class Cholesky(_Triangular, op=Op.CHOLESKY):
    def requirement(self, factor: Node) -> tuple[str, Node]:
        """A failure reaches the factor's last element."""
        axes, n = len(factor.shape), factor.shape[-1]
        exists = (-factor.slice(axes - 2, n - 1, n).slice(axes - 1, n - 1, n)).apply(Op.LESS, 0.0)
        return "the Cholesky factor, which needs a positive definite matrix,", exists

    def torch_form(self, a: Tensor) -> Tensor:
        factor, failed = torch.linalg.cholesky_ex(a)
        return factor.masked_fill((failed != 0)[..., None, None], math.nan)

    def gradient(self, g: Node, factor: Node, a: Node) -> Parts:
        """Murray, "Differentiation of the Cholesky decomposition" (2016)."""
        upper = factor.transposed()
        half = upper.apply(Op.TRIANGULAR_SOLVE, _halved_diagonal(upper @ g), attributes=[0])
        whole = upper.apply(Op.TRIANGULAR_SOLVE, half.transposed(), attributes=[0])
        return [_halved_diagonal(whole + whole.transposed())]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, batch = lowering.scalars, at[:-2]
        if self.is_stored(lowering, node):
            factor = yield from _stored_factor(lowering, node)
            return lowering.load(factor, scalars.flatten((*batch, at[-1], at[-2]), node.shape))
        if not (place := _unrolled_place(at)):
            return (yield from lowering.from_memory(node, at))
        row, column = place
        if column > row:
            return scalars.zero
        rest = yield node.inputs[0], at
        for k in range(column):
            rest = _minus(scalars, rest, (yield node, (*batch, row, k)), (yield node, (*batch, column, k)))
        if row > column:
            return scalars.mul(rest, scalars.apply(Op.RECIPROCAL, (yield node, (*batch, column, column))))
        positive = scalars.apply(Op.LESS, scalars.zero, rest)
        return scalars.apply(Op.SQRT, scalars.apply(Op.SELECT, positive, rest, scalars.literal(math.nan)))


def _stored_factor(lowering: Lowering, node: Node) -> Requests[Expr]:
    """In column-major order."""
    if node not in lowering.results:
        region, order = Region(node.size), node.shape[-1]
        count = node.size // order**2
        if _is_blocked(node):
            arguments = region, Spare(2 * 32 * 33), count, order
            routine = Routine("blocked_cholesky", (), arguments, _blocked_cost(node, 1 / 6), BLOCKED)
        else:
            cost = _cost(order, node.size * (order / 6 + 1))
            routine = Routine("cholesky", (count, order), (region,), cost, _BY_COLUMNS)
        filled = yield from lowering.filled(node.inputs[0].transposed(), region)
        lowering.results[node] = lowering.call(routine, filled)
    return lowering.results[node]


class TriangularSolve(_Triangular, op=Op.TRIANGULAR_SOLVE):
    arity = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        fits = super().shape(shapes, ())[:-1] == shapes[1][:-1] and attributes in ((0,), (1,))
        elements.require(
            fits, "it needs shapes (..., n, n) and (..., n, k), and one attribute, lower, of 0 or 1"
        )
        return shapes[1]

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        """A matrix that serves many columns is inverted once. The product fuses with a pass over data."""
        (a, b), (n, columns), core = inputs, shape[-2:], _unrepeated(inputs[0])
        if n == 1:
            return b / a
        if not (b.varies if not a.varies else columns > n or core.size < a.size):
            return None
        if a.varies and core.size == a.size and _is_blocked(a):
            return None  # lowering does that, and this gradient is the cheaper one
        identity = a.graph.pattern(torch.eye(n)).broadcast(*core.shape)
        return core.apply(Op.TRIANGULAR_SOLVE, identity, attributes=attributes).broadcast(*a.shape) @ b

    def torch_form(self, a: Tensor, b: Tensor, lower: int) -> Tensor:
        return torch.linalg.solve_triangular(a, b, upper=not lower)

    def gradient(self, g: Node, x: Node, a: Node, b: Node) -> Parts:
        (lower,) = x.attributes
        back = a.transposed().apply(Op.TRIANGULAR_SOLVE, g, attributes=[1 - lower])
        return [in_triangle(-(back @ x.transposed()), lower), back]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (a, b), (lower,), batch = lowering.scalars, node.inputs, node.attributes, at[:-2]
        if self.is_stored(lowering, node):
            if _solves_by_inverse(node):
                product = _inverse_of(a, lower) @ b
                return (yield product if lowering.is_in_memory(product) else stored(product), at)
            if node not in lowering.results:
                lowering.results[node] = yield from self._solved(lowering, a, b, lower)
            return lowering.load(lowering.results[node], scalars.flatten(at, node.shape))
        if not (place := _unrolled_place(at)):
            return (yield from lowering.from_memory(node, at))
        row, column = place
        rest = yield b, at
        for k in range(row) if lower else range(row + 1, a.shape[-1]):
            rest = _minus(scalars, rest, (yield a, (*batch, row, k)), (yield node, (*batch, k, column)))
        return scalars.mul(rest, scalars.apply(Op.RECIPROCAL, (yield a, (*batch, row, row))))

    def _solved(self, lowering: Lowering, a: Node, b: Node, lower: int) -> Requests[Expr]:
        """A transposed matrix, or a stored Cholesky factor, is used where it lies."""
        source, by_columns = a.untransposed()
        if source.op is Op.CHOLESKY and source.varies and self.is_stored(lowering, source):
            matrices, by_columns = (yield from _stored_factor(lowering, source)), not by_columns
        else:
            matrices = yield from lowering.buffer(source)
        region, (order, columns) = Region(b.size), b.shape[-2:]
        sizes = a.size // order**2, order, columns, lower, by_columns
        cost = _cost(order, b.size * (order / 2 + 2))
        routine = Routine("triangular_solve", sizes, (region, matrices.region), cost, _BY_COLUMNS)
        return lowering.call(routine, (yield from lowering.filled(b, region)), matrices)


def plain_solve(a: Node, b: Node, lower: bool) -> Node:
    """With no simplification."""
    return a.graph.node(Op.TRIANGULAR_SOLVE, (a, b), (int(lower),), b.shape)


def _solves_by_inverse(solve: Node) -> bool:
    """Inverting takes no longer than a factorisation, or than solving for many columns."""
    a, b = solve.inputs
    factored = any(x.op is Op.CHOLESKY for x in ancestors([a]))
    return a.varies and _is_blocked(a) and (factored or 4 * b.shape[-1] >= a.shape[-1])


def _inverse_of(a: Node, lower: int) -> Node:
    source, transposed = a.untransposed()
    triangle = source.transposed() if transposed == bool(lower) else source
    inverse = a.graph.node(Op.TRIANGULAR_INVERSE, (triangle,), (), a.shape)
    return inverse if lower else inverse.transposed()


def inverted_triangle(lowering: Lowering, a: Node) -> Requests[Expr]:
    """The inverse of its lower triangle, in column-major order."""
    if (node := _inverse_of(a, lower=True)) not in lowering.results:
        triangle, after = yield from operand(lowering, a)
        out, order = Region(a.size), a.shape[-1]
        arguments = out, triangle, a.size // order**2, order
        routine = Routine("invert_triangles", (), arguments, _blocked_cost(a, 1 / 6), BLOCKED)
        lowering.results[node] = lowering.scalars.make(Kind.ROUTINE, after, routine, region=out)
    return lowering.results[node]


class TriangularInverse(Factoring, op=Op.TRIANGULAR_INVERSE):
    """Of the lower triangle. Only lowering makes it, so it needs no other rules."""

    internal = True

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        inverse = yield from inverted_triangle(lowering, node.inputs[0])
        return lowering.load(inverse, lowering.scalars.flatten((*at[:-2], at[-1], at[-2]), node.shape))


class Inverse(Factoring, op=Op.INVERSE):
    def torch_form(self, a: Tensor) -> Tensor:
        return torch.linalg.inv_ex(a).inverse

    def gradient(self, g: Node, inverse: Node, a: Node) -> Parts:
        return [-(inverse.transposed() @ g @ inverse.transposed())]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        done = yield from _elimination(lowering, node.inputs[0])
        return lowering.load(done, lowering.scalars.flatten(at, node.shape))


def _elimination(lowering: Lowering, a: Node) -> Requests[Expr]:
    """Serves the inverse and the determinant alike. Its second region has order + 3 notes for each matrix."""
    inverse = a.apply(Op.INVERSE)
    if inverse not in lowering.results:
        region, order, count = Region(a.size), a.shape[-1], math.prod(a.shape[:-2])
        notes = Region(count * (order + 3))
        if _is_blocked(a):
            arguments = region, notes, Region(32 * order), count, order
            routine = Routine("blocked_invert", (), arguments, _blocked_cost(a, 2), BLOCKED)
        else:
            cost = _cost(3 * order + order**2 // 16, a.size * (order + 4))
            routine = Routine("invert", (count, order), (region, notes), cost, _BY_COLUMNS)
        lowering.results[inverse] = lowering.call(routine, (yield from lowering.filled(a, region)))
    return lowering.results[inverse]


class _Determinant(Factoring):
    note: int  # its place among the notes of an elimination

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return super().shape(shapes, attributes)[:-2]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (a,) = lowering.scalars, node.inputs
        done = yield from _elimination(lowering, a)
        _, notes, *_ = done.detail.arguments
        address = scalars.affine([(scalars.flatten(at, node.shape), a.shape[-1] + 3)], self.note)
        return scalars.load(notes, address, done)


class LogAbsDet(_Determinant, op=Op.LOG_ABS_DET):
    note = 0

    def torch_form(self, a: Tensor) -> Tensor:
        return torch.linalg.slogdet(a).logabsdet

    def gradient(self, g: Node, out: Node, a: Node) -> Parts:
        return [g.reshape(*g.shape, 1, 1) * a.apply(Op.INVERSE).transposed()]


class DetSign(_Determinant, op=Op.DET_SIGN):
    note = 1

    def torch_form(self, a: Tensor) -> Tensor:
        return torch.linalg.slogdet(a).sign

    def gradient(self, g: Node, out: Node, a: Node) -> Parts:
        return [None]


def _is_blocked(a: Node) -> bool:
    """Many matrices of a middling order are better shared out among the members."""
    order = a.shape[-1]
    return order > _ALWAYS_BLOCKED or (order > SMALL_ORDER and 16 * a.size <= order**3)


def _blocked_cost(a: Node, cubes: float) -> Callable[[int], float]:
    """Of a routine that makes `cubes` times the order's cube of multiplications for each matrix."""
    n, count = a.shape[-1], math.prod(a.shape[:-2])
    return lambda team: count * n / 32 * (_BLOCK_INSTRUCTIONS + tiled_cost(team, 1, cubes * n, 32, n))


def _unrepeated(a: Node) -> Node:
    """The matrices before a broadcast that only repeats them."""
    return a.core if a.core.shape[-2:] == a.shape[-2:] else a


def in_triangle(a: Node, lower: int) -> Node:
    mask = torch.ones(a.shape[-2:], dtype=torch.bool)
    return a.graph.pattern(mask.tril() if lower else mask.triu()).apply(Op.SELECT, a, 0.0)


def _halved_diagonal(a: Node) -> Node:
    """The lower triangle, with half of the diagonal."""
    return in_triangle(a, 1) * a.graph.pattern(1 - torch.eye(a.shape[-1]) / 2)


def _unrolled_place(at: Element) -> tuple[int, int] | None:
    """The row and column, if the element can be computed where it is wanted."""
    row, column = at[-2:]
    here = elements.is_fixed(at[:-2]) or elements.in_shared_loop(at)
    return (row, column) if here and isinstance(row, int) and isinstance(column, int) else None


def _minus(scalars: Scalars, value: Expr, x: Expr, y: Expr) -> Expr:
    """value - x * y."""
    return scalars.add(value, scalars.mul(scalars.literal(-1.0), scalars.mul(x, y)))


def _cost(columns: int, updates: float) -> Callable[[int], float]:
    return lambda team: columns * _COLUMN_INSTRUCTIONS + 6 * updates / team
