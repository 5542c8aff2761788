"""Products, factors, solves and determinants of the matrices in the last two axes.

Factors and solves up to order 4, or in a scan's small step, are unrolled. Others are routines of the team,
which work in scratch memory; see matrices.cuh.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Fold, Node, Parts, Shape, ancestors
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import TINY, Element, Lowering, Requests, TensorOperation
from mixwell_kernels.compiler.lowering.scalars import Expr, Region, Routine, Scalars
from mixwell_kernels.compiler.ops.reductions import MAX_UNROLLED_TERMS

_MAX_STORED_SIDE = 64  # a longer side of a product is taken for rows of data, for which nothing is stored
_FACTORING_SPEED = 64  # multiplications that a factorisation of data makes in the time of one element
_COLUMN_INSTRUCTIONS = 40  # to start one column or row of a factorisation, and to sync after it


class MatMul(TensorOperation, op=Op.MATMUL):
    arity = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        a, b = shapes
        fits = len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2] and not attributes
        elements.require(fits, "it needs shapes (..., m, k) and (..., k, n), and no attributes")
        return (*a[:-1], b[-1])

    def work(self, inputs: list[Node], out: Node, varies: bool) -> int:
        return out.size * inputs[0].shape[-1] if varies else super().work(inputs, out, varies)

    def torch_form(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def gradient(self, g: Node, out: Node, a: Node, b: Node) -> Parts:
        return [g @ b.transposed(), a.transposed() @ g]

    def masked(self, parts: Parts, g: Node, out: Node, fold: Fold) -> Parts:
        """Skips dropped entries, whose rows may hold NaN, unless one factor is finite data."""
        if any(not factor.varies and fold(factor).isfinite().all() for factor in out.inputs):
            return parts
        a, b = out.inputs
        *batch, m, k = a.shape
        n, axis = b.shape[-1], len(batch)
        g = g.reshape(*batch, m, 1, n)
        return [
            g.where(g * b.reshape(*batch, 1, k, n), 0.0).sum(axis + 2),
            g.where(g * a.reshape(*batch, m, k, 1), 0.0).sum(axis),
        ]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        a, b = node.inputs
        sides = *a.shape[-2:], b.shape[-1]
        small_stack = len(node.shape) > 2 and max(sides) <= _MAX_STORED_SIDE
        if small_stack and math.prod(sides) > MAX_UNROLLED_TERMS and not lowering.is_private(node):
            # Its loops would compute an operand anew at each use, and a chain of products at every level.
            a = lowering.state(_StateProducts).stored(lowering, a) if b.shape[-1] > 1 else a
            b = lowering.state(_StateProducts).stored(lowering, b) if a.shape[-2] > 1 else b
        product = a.reshape(*a.shape, 1) * b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
        return (yield product.sum(len(a.shape) - 1), at)

    def step_work(self, node: Node) -> float:
        return node.size * node.inputs[0].shape[-1]


class _StateProducts:
    """Finds the operands that take a product of a scan's states. Storing them keeps a filter's work cubic.

    Those states fill memory for every step anyway. Any other stack may be rows of data, which must not.
    """

    def __init__(self) -> None:
        self._of_states: dict[Node, bool] = {}
        self._products: set[Node] = set()  # computed in place from a product of states

    def stored(self, lowering: Lowering, node: Node) -> Node:
        """The same values, read from memory if they take such a product. Views share one copy."""
        if node.op in VIEWS:
            return self.stored(lowering, node.inputs[0]).apply(node.op, attributes=node.attributes)
        for each in ancestors([node], self._of_states):
            if each not in self._of_states:
                self._of_states[each] = each.op is Op.HISTORY or any(self._of_states[x] for x in each.inputs)
                in_place = (
                    each.varies and each.size > TINY and not elements.RULES[each.op].is_stored(lowering, each)
                )
                product = each.op is Op.MATMUL and self._of_states[each]
                if in_place and (product or not self._products.isdisjoint(each.inputs)):
                    self._products.add(each)
        return node.graph.node(Op.STORED, (node,), (), node.shape) if node in self._products else node


class Stored(TensorOperation, op=Op.STORED):
    """Its input, read from memory. Only lowering makes it, so it needs no other rules."""

    internal = True

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        return lowering.from_memory(node.inputs[0], at)


class _Factoring(TensorOperation):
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
        return max(inputs[-1].size * (order if varies else 1), inputs[0].size * order // _FACTORING_SPEED)

    def masked(self, parts: Parts, g: Node, out: Node, fold: Fold) -> Parts:
        batch = out.inputs[0].shape[:-2]
        used = g.apply(Op.ABS).sum(*range(len(batch), len(out.shape))).reshape(*batch, 1, 1)
        return [part and used.where(part, 0.0) for part in parts]

    def step_attributes(self, attributes: Attributes, steps: int) -> Attributes:
        return attributes

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True


class _Triangular(_Factoring):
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
        cost = _cost(order, node.size * (order / 6 + 1))
        routine = Routine("cholesky", (node.size // order**2, order), (region,), cost)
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
        identity = a.graph.pattern(torch.eye(n)).broadcast(*core.shape)
        return core.apply(Op.TRIANGULAR_SOLVE, identity, attributes=attributes).broadcast(*a.shape) @ b

    def torch_form(self, a: Tensor, b: Tensor, lower: int) -> Tensor:
        return torch.linalg.solve_triangular(a, b, upper=not lower)

    def gradient(self, g: Node, x: Node, a: Node, b: Node) -> Parts:
        (lower,) = x.attributes
        back = a.transposed().apply(Op.TRIANGULAR_SOLVE, g, attributes=[1 - lower])
        return [_triangle(-(back @ x.transposed()), lower), back]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (a, b), (lower,), batch = lowering.scalars, node.inputs, node.attributes, at[:-2]
        if self.is_stored(lowering, node):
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
        by_columns = a.op is Op.TRANSPOSE and a.inputs[0].transposed() is a
        source = a.inputs[0] if by_columns else a
        if source.op is Op.CHOLESKY and source.varies and self.is_stored(lowering, source):
            matrices, by_columns = (yield from _stored_factor(lowering, source)), not by_columns
        else:
            matrices = yield from lowering.buffer(source)
        region, (order, columns) = Region(b.size), b.shape[-2:]
        sizes = a.size // order**2, order, columns, lower, by_columns
        cost = _cost(order, b.size * (order / 2 + 2))
        routine = Routine("triangular_solve", sizes, (region, matrices.region), cost)
        return lowering.call(routine, (yield from lowering.filled(b, region)), matrices)


class Inverse(_Factoring, op=Op.INVERSE):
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
        cost = _cost(3 * order + order**2 // 16, a.size * (order + 4))
        routine = Routine("invert", (count, order), (region, Region(count * (order + 3))), cost)
        lowering.results[inverse] = lowering.call(routine, (yield from lowering.filled(a, region)))
    return lowering.results[inverse]


class _Determinant(_Factoring):
    note: int  # its place among the notes of an elimination

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return super().shape(shapes, attributes)[:-2]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (a,) = lowering.scalars, node.inputs
        done = yield from _elimination(lowering, a)
        _, notes = done.detail.regions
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


def _unrepeated(a: Node) -> Node:
    """The matrices before a broadcast that only repeats them."""
    return a.core if a.core.shape[-2:] == a.shape[-2:] else a


def _triangle(a: Node, lower: int) -> Node:
    mask = torch.ones(a.shape[-2:], dtype=torch.bool)
    return a.graph.pattern(mask.tril() if lower else mask.triu()).apply(Op.SELECT, a, 0.0)


def _halved_diagonal(a: Node) -> Node:
    """The lower triangle, with half of the diagonal."""
    return _triangle(a, 1) * a.graph.pattern(1 - torch.eye(a.shape[-1]) / 2)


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
