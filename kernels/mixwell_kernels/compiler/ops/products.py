"""Matrix products.

One with a short side is a sum like any other, and fuses with the loops around it. The rest are routines of
the team, which read their operands from memory and leave the result there; see products.cuh.
"""

import math
from enum import IntEnum
from typing import cast

from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Fold, Node, Parts, Shape, ancestors
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import TINY, Element, Lowering, Requests, TensorOperation
from mixwell_kernels.compiler.lowering.operands import Located, copied, operand, stored
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind, Region, Routine, Spare
from mixwell_kernels.compiler.ops.reductions import MAX_TOTALS, MAX_UNROLLED_TERMS

HEADER = "compiler/ops/products.cuh"
SMALL_ORDER = 32  # up to this, a routine's sizes are part of its code
_SHORT_SIDE = 64  # a longer side or stack may be rows of data
_MAX_STORED_ROWS = 1 << 14  # of a matrix that a vector multiplies
_MAX_STORED_ELEMENTS = 1 << 22  # of a product with rows of data, which could do without memory
_SPARSE_SHARE = 1 / 3
_MAX_UNROLLED_ORDER = 16  # of a sparse matrix, whose zeros may let one member run a scan
_TILE = 32  # as in products_gpu.cuh


class Zeros(IntEnum):
    """Where an operand is known to be zero, as in products.cuh."""

    NOWHERE = 0
    ABOVE_DIAGONAL = 1
    BELOW_DIAGONAL = 2
    MOSTLY = 3


class MatMul(TensorOperation, op=Op.MATMUL):
    arity = 2

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        a, b = shapes
        fits = len(a) == len(b) >= 2 and a[:-2] == b[:-2] and a[-1] == b[-2] and not attributes
        elements.require(fits, "it needs shapes (..., m, k) and (..., k, n), and no attributes")
        return (*a[:-1], b[-1])

    def work(self, inputs: list[Node], out: Node, varies: bool) -> int:
        least, terms = super().work(inputs, out, varies), inputs[0].shape[-1]
        blocked = min(terms, *out.shape[-2:]) > SMALL_ORDER
        return max(least, varies * out.size * terms // (elements.BLOCKED_SPEED if blocked else 1))

    def torch_form(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def gradient(self, g: Node, out: Node, a: Node, b: Node) -> Parts:
        return [g @ b.transposed(), a.transposed() @ g]

    def masked(self, parts: Parts, g: Node, out: Node, fold: Fold) -> Parts:
        """Skips dropped entries, whose rows may hold NaN, unless one factor is finite data."""
        # A data set with NaN there then has no finite gradient, and is compiled by itself.
        if any(not x.varies and (x.per_set or fold(x).isfinite().all()) for x in out.inputs):
            return parts
        a, b = out.inputs
        *batch, m, k = a.shape
        n, axis = b.shape[-1], len(batch)
        if min(m, k, n) > SMALL_ORDER:  # term by term would be far too slow, so what is not finite is dropped
            a, b = (x.is_finite().where(x, 0.0) for x in (a, b))
            return self.gradient(g, out, a, b)
        g = g.reshape(*batch, m, 1, n)
        return [
            g.where(g * b.reshape(*batch, 1, k, n), 0.0).sum(axis + 2),
            g.where(g * a.reshape(*batch, m, k, 1), 0.0).sum(axis),
        ]

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        if not node.varies or lowering.is_private(node) or _picks_from_states(lowering, node):
            return False
        (a, b), count = node.inputs, math.prod(node.shape[:-2])
        least, middle, most = sorted([*a.shape[-2:], b.shape[-1]])
        if least == 1:
            return a.shape[-1] > 1 and middle > MAX_TOTALS and count * most <= _MAX_STORED_ROWS
        if least <= TINY:
            return False
        if least > _SHORT_SIDE or lowering.is_of_states(node):
            return True
        rows_of_data = (most > _SHORT_SIDE and least * middle <= MAX_TOTALS) or (
            count > _SHORT_SIDE and least * middle * most <= 16**3
        )
        return not rows_of_data and count * middle * most <= _MAX_STORED_ELEMENTS

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        if self.is_stored(lowering, node):
            if node not in lowering.results:
                lowering.results[node] = yield from _by_routine(lowering, *node.inputs)
            return lowering.load(lowering.results[node], lowering.scalars.flatten(at, node.shape))
        a, b = node.inputs
        if lowering.is_private(node) and elements.is_fixed(at) and any(map(_is_sparse, node.inputs)):
            return (yield from _without_zeros(lowering, node, at))
        if _picks_from_states(lowering, node):
            return (yield from _without_zeros(lowering, node, at))
        sides = *a.shape[-2:], b.shape[-1]
        small_stack = len(node.shape) > 2 and max(sides) <= _SHORT_SIDE
        if small_stack and math.prod(sides) > MAX_UNROLLED_TERMS and not lowering.is_private(node):
            # Its loops would compute an operand anew at each use, and a chain of products at every level.
            a = lowering.state(_StateProducts).stored(lowering, a) if b.shape[-1] > 1 else a
            b = lowering.state(_StateProducts).stored(lowering, b) if a.shape[-2] > 1 else b
        product = a.reshape(*a.shape, 1) * b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
        return (yield product.sum(len(a.shape) - 1), at)

    def step_work(self, node: Node) -> float:
        unrolled = (x for x in node.inputs if _is_sparse(x) and max(x.shape[-2:]) <= _MAX_UNROLLED_ORDER)
        sparse = [float(_entries(x).ne(0).double().mean()) for x in unrolled]
        return node.size * node.inputs[0].shape[-1] * min(sparse, default=1)


def _entries(data: Node) -> Tensor:
    return elements.unviewed(data).tensor


def _is_sparse(node: Node) -> bool:
    """A small matrix of data, such as a state-space model's, most of which is zero."""
    source = elements.unviewed(node)
    sides = node.shape[-2:]
    small = source.op is Op.DATA and TINY < source.size == math.prod(sides) and max(sides) <= _SHORT_SIDE
    return small and not source.per_set and bool(_entries(node).ne(0).double().mean() <= _SPARSE_SHARE)


def _picks_from_states(lowering: Lowering, node: Node) -> bool:
    """Whether it is a shared scan's states times a vector with a few nonzeros, such as a filter's design.

    The other factor's code is repeated for each nonzero, so that must be a read from memory, or another pick.
    """
    a, b = node.inputs
    vectors = [x for x, side in ((a, a.shape[-2]), (b, b.shape[-1])) if side == 1 and _is_sparse(x)]
    few = any(_entries(x).count_nonzero() <= TINY for x in vectors)
    if not (few and lowering.is_of_states(node)) or lowering.is_private(node):
        return False
    return all(
        lowering.is_in_memory(x) or (x.op is Op.MATMUL and _picks_from_states(lowering, x))
        for x in map(elements.unviewed, node.inputs)
    )


def _without_zeros(lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
    """The zeros and ones of a sparse factor become part of the code."""
    scalars, total = lowering.scalars, lowering.scalars.zero
    for k in range(node.inputs[0].shape[-1]):
        places = list(zip(node.inputs, [(*at[:-1], k), (*at[:-2], k, at[-1])], strict=True))
        values = [_sparse_entry(lowering, *place) for place in places]
        if 0 in values:
            continue
        term = scalars.one
        for value, place in zip(values, places, strict=True):
            term = scalars.mul(term, scalars.literal(value) if value in (1, -1) else (yield place))
        total = scalars.add(total, term)
    return total


def _sparse_entry(lowering: Lowering, node: Node, at: Element) -> float | None:
    """Its value, if the position decides it. Along an axis that repeats the entries, any position does."""
    if not _is_sparse(node):
        return None
    entries = lowering.fold(node)
    axes = zip(at, entries.shape, entries.stride(), strict=True)
    at = tuple(position if length > 1 and stride else 0 for position, length, stride in axes)
    return entries[cast(Shape, at)].item() if elements.is_fixed(at) else None


def _factor(lowering: Lowering, node: Node, other: Node) -> Requests[Located]:
    """A small constant that multiplies a scan's state at every step is read from a copy in quick memory."""
    small = len(node.shape) == 2 and max(node.shape) <= SMALL_ORDER
    if small and not node.varies and lowering.is_of_states(other):
        return (yield from copied(lowering, node))
    return (yield from operand(lowering, node))


def _by_routine(lowering: Lowering, a: Node, b: Node) -> Requests[Expr]:
    if a.shape[-2] == 1:
        a, b = b.transposed(), a.transposed()
    (*batch, m, k), n = a.shape, b.shape[-1]
    left, left_after = yield from _factor(lowering, a, b)
    right, right_after = yield from _factor(lowering, b, a)
    count, out = math.prod(batch), Region(math.prod(batch) * m * n)
    if n == 1:
        name, template = "times_vector", [int(left.column == 1)]
        arguments = out, left, right, Spare(per_member=4), count, m, k
        routine = Routine(name, template, arguments, lambda team: count * (60 + 3 * m * k / team), HEADER)
    elif max(m, k, n) <= SMALL_ORDER:
        template = [m, k, n, _zeros(a), _zeros(b)]
        tiles = count * -(-m // 16) * -(-n // 8)

        def cost(team: int) -> float:
            return 3 * out.size * k / team if team < 32 else -(-tiles * 32 // team) * (30 + 5 * k)

        routine = Routine("small_product", template, (out, left, right, count), cost, HEADER)
    else:
        template, sizes = [_zeros(a), _zeros(b)], (count, m, k, n)
        routine = Routine(
            "large_product",
            template,
            (out, left, right, *sizes),
            lambda team: tiled_cost(team, *sizes),
            HEADER,
        )
    return lowering.scalars.make(Kind.ROUTINE, [*left_after, *right_after], routine, region=out)


def tiled_cost(team: int, count: float, m: float, k: float, n: float) -> float:
    """The instructions of one member in `tiled_product`."""
    if team < 32:
        return 3 * count * m * k * n / team
    tiles = count * math.ceil(m / _TILE) * math.ceil(n / _TILE)
    return math.ceil(tiles * 32 / team) * (200 + 16 * k)


def _zeros(node: Node) -> Zeros:
    if not node.varies:
        return Zeros.MOSTLY if _is_sparse(node) else Zeros.NOWHERE
    source, transposed = node.untransposed()
    if source.op not in (Op.CHOLESKY, Op.TRIANGULAR_INVERSE):
        return Zeros.NOWHERE
    return Zeros.BELOW_DIAGONAL if transposed else Zeros.ABOVE_DIAGONAL


class _StateProducts:
    """Finds the operands that take a product of a scan's states. Storing them keeps a filter's work cubic.

    Those states fill memory for every step anyway. Any other stack may be rows of data, which must not.
    """

    def __init__(self) -> None:
        self._seen: set[Node] = set()
        self._products: set[Node] = set()  # computed in place from a product of states

    def stored(self, lowering: Lowering, node: Node) -> Node:
        """The same values, read from memory if they take such a product."""
        for each in ancestors([node], self._seen):
            if each not in self._seen:
                self._seen.add(each)
                in_place = each.op in VIEWS or not elements.RULES[each.op].is_stored(lowering, each)
                product = each.op is Op.MATMUL and lowering.is_of_states(each)
                of_product = product or not self._products.isdisjoint(each.inputs)
                if of_product and in_place and each.varies and each.size > TINY:
                    self._products.add(each)
        return stored(node) if elements.unviewed(node) in self._products else node


class Stored(TensorOperation, op=Op.STORED):
    """Its input, read from memory. Only lowering makes it, so it needs no other rules."""

    internal = True

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return True

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        return lowering.from_memory(node.inputs[0], at)
