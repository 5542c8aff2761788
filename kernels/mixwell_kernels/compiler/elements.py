"""From tensors to loops: says what each element of a node is, as a scalar expression.

Every shared loop runs over one axis, the longest; short axes are unrolled. An element is computed
where it is used, so a likelihood and its gradient become one pass that stores nothing per row. A
tensor goes to scratch memory only where using it in place would compute it many times over.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any, TypeVar

import torch

from mixwell_kernels.compiler.graph import VIEWS, Node, ancestors
from mixwell_kernels.compiler.operations import OPERATIONS, Shape
from mixwell_kernels.compiler.routines import Routine
from mixwell_kernels.compiler.scalars import Expr, Index, Region, Scalars, affine_parts, free

TINY = 4  # every member computes a tensor this small for itself
MAX_TOTALS = 64  # a reduction with more outputs than this does not keep them in registers
MAX_UNROLLED = 32  # copies of a loop's body
MAX_UNROLLED_TERMS = 256  # of one reduction, over all its outputs
_MAX_STORED_SIDE = 64  # a longer side of a product is taken for rows of data, for which nothing is stored
_COMBINE = {"sum": "add", "reduce_max": "maximum"}

Element = tuple[Index, ...]
T = TypeVar("T")
# Graphs are deeper than Python's stack, so a step yields the elements that it needs.
Steps = Generator[tuple[Node, Element], Expr, T]


def _longest(shape: Shape, axes: Sequence[int]) -> int:
    return max(axes, key=lambda axis: shape[axis])


def replaced(element: tuple[T, ...], axis: int, position: T) -> tuple[T, ...]:
    return (*element[:axis], position, *element[axis + 1 :])


def is_fixed(element: Element) -> bool:
    return all(isinstance(position, int) for position in element)


def in_a_row(element: Element) -> bool:
    """Whether the element is wanted inside a shared loop."""
    return any(variable.detail[1] == 0 for variable in free(*element))


def unviewed(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


class Elements:
    """An operation that is not elementwise has a method of its name, here or in a subclass."""

    def __init__(self, dim: int) -> None:
        self._scalars, self._position = Scalars(), Region(dim)
        self._elements: dict[tuple[Node, Element], Expr] = {}
        self._buffers: dict[Node, Expr] = {}  # copies, in row-major order
        self._results: dict[Node, Expr] = {}  # of operations that work in memory, each in an order of its own
        self._private: dict[Node, bool] = {}
        self._rewritten: dict[Node, Node] = {}
        self._of_states: dict[Node, bool] = {}
        self._products: set[Node] = set()  # computed in place from a product of states
        self._unrolled: Counter[Node] = Counter()

    def run(self, outputs: Steps[T]) -> T:
        stack: list[tuple[Any, Steps[Any]]] = [(None, outputs)]
        answer: Any = None
        while stack:
            key, steps = stack[-1]
            try:
                wanted = steps.send(answer)
            except StopIteration as finished:
                answer = self._elements[key] = finished.value
                stack.pop()
                continue
            answer = self._elements.get(wanted)
            if answer is None:
                stack.append((wanted, self._element(*wanted)))
        return answer

    def _is_private(self, node: Node) -> bool:
        """Whether it is in the step of a scan that one member runs alone."""
        if self._private and node not in self._private:
            for each in ancestors([node], self._private):
                self._private.setdefault(each, any(self._private.get(x) for x in each.inputs))
        return self._private.get(node, False)

    def _is_small(self, node: Node) -> bool:
        """Whether every member computes all of it for itself."""
        return node.size <= TINY or self._is_private(node)

    def _is_stored(self, node: Node) -> bool:
        """Whether its own operation leaves it in memory."""
        return node.op == "stored" or (
            node.op == "scatter"
            and node.size // node.attributes[1] <= MAX_UNROLLED // 2
            and not self._by_comparison(node)
        )

    def _element(self, node: Node, at: Element) -> Steps[Expr]:
        scalars = self._scalars
        if node.literal is not None:
            return scalars.literal(node.literal)
        if node.op in VIEWS:
            return (yield from self._view(node, at))
        if node.op == "data" and is_fixed(at) and node in node.graph.patterns.values():
            return scalars.literal(node.graph.data[node.attributes[0]][at].item())
        if not node.varies:
            return scalars.table_entry("constant", node, scalars.flatten(at, node.shape))
        if node.op == "parameter":
            address = scalars.affine([(scalars.flatten(at, node.shape), 1)], node.attributes[0])
            return scalars.addressed("load", [], self._position, address)
        if node.op in OPERATIONS and OPERATIONS[node.op].elementwise:
            args = []
            for source in node.inputs:
                args.append((yield source, at))
            return scalars.apply(node.op, *args)
        if node.op in _COMBINE:
            return (yield from self._reduction(node, at))
        return (yield from getattr(self, f"_{node.op}")(node, at))

    def _view(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (source,) = self._scalars, node.inputs
        if node.op == "reshape":
            return (yield source, self._reshaped(at, node.shape, source.shape))
        if node.op == "transpose":
            return (yield source, tuple(at[node.attributes.index(axis)] for axis in range(len(at))))
        if node.op == "slice":
            axis, start, _ = node.attributes
            return (yield source, replaced(at, axis, scalars.affine([(at[axis], 1)], start)))
        kept = zip(at[len(at) - len(source.shape) :], source.shape, strict=True)
        return (yield from self._repeated(source, tuple(0 if n == 1 else position for position, n in kept)))

    def _reshaped(self, at: Element, shape: Shape, original: Shape) -> Element:
        if [n for n in shape if n > 1] == [n for n in original if n > 1]:
            positions = (position for position, n in zip(at, shape, strict=True) if n > 1)
            return tuple(next(positions) if n > 1 else 0 for n in original)
        return self._scalars.unflatten(self._scalars.flatten(at, shape), original)

    def _repeated(self, node: Node, at: Element) -> Steps[Expr]:
        """An element that a broadcast or a gather may ask for many times."""
        base = unviewed(node)
        atoms = [atom for position in at for atom in affine_parts(position)[0]]
        once_per_row = any(atom.op == "variable" and atom.detail[1] == 0 for atom in atoms)
        few = not atoms and (self._is_small(node) or self._kept_in_totals(base))
        at_hand = not base.varies or base.op in ("parameter", "argument") or self._is_stored(base)
        if once_per_row or few or at_hand:
            return (yield node, at)
        return (yield from self._from_memory(node, at))

    def _from_memory(self, node: Node, at: Element) -> Steps[Expr]:
        return self._load((yield from self._buffer(node)), self._scalars.flatten(at, node.shape))

    def _buffer(self, node: Node) -> Steps[Expr]:
        if node not in self._buffers:
            self._buffers[node] = yield from self._filled(node, Region(node.size))
        return self._buffers[node]

    def _filled(
        self, node: Node, region: Region, offset: int = 0, strides: Sequence[int] = ()
    ) -> Steps[Expr]:
        return self._scalars.make("buffer", (yield from self._stores(node, region, offset, strides)), region)

    def _call(self, routine: Routine, overwritten: Expr, *read: Expr) -> Expr:
        """In a scan, what a routine overwrites is filled at every step, even with the same values."""
        for expr in (overwritten, *overwritten.args):
            expr.free |= free(overwritten, *read)
        return self._scalars.make("routine", [overwritten, *read], routine)

    @staticmethod
    def _region(stored: Expr) -> Region:
        if stored.op == "routine":
            return stored.detail.regions[0]
        return stored.detail if stored.op == "buffer" else stored.detail[0]

    def _load(self, stored: Expr, address: Index) -> Expr:
        return self._scalars.addressed("load", [stored], self._region(stored), address)

    def _stores(
        self, node: Node, region: Region, offset: Index, strides: Sequence[int] = ()
    ) -> Steps[list[Expr]]:
        """Write every element of `node`, in row-major order unless `strides` says otherwise."""
        scalars, stores = self._scalars, []
        strides = strides or [math.prod(node.shape[axis + 1 :]) for axis in range(len(node.shape))]
        if node.op == "concat" and node.varies:
            (axis,) = node.attributes
            for piece in node.inputs:
                stores += yield from self._stores(piece, region, offset, strides)
                offset = scalars.affine([(offset, 1)], piece.shape[axis] * strides[axis])
            return stores
        variable, elements = self._iteration(node)
        for at in elements:
            value = yield node, at
            address = scalars.affine([*zip(at, strides, strict=True), (offset, 1)])
            stores.append(scalars.addressed("store", [value], region, address, variable))
        return stores

    def _iteration(self, node: Node) -> tuple[Expr | None, list[Element]]:
        """A shared loop's variable, and the elements that one turn of it covers."""
        ranges: list[Sequence[Index]] = [range(length) for length in node.shape]
        if self._is_small(node) or self._kept_in_totals(node):
            return None, list(itertools.product(*ranges))
        axis = _longest(node.shape, range(len(ranges)))
        if node.size // node.shape[axis] > min(MAX_UNROLLED, node.shape[axis] // 4 + 1):
            variable = self._scalars.variable(node.size, 0)
            return variable, [self._scalars.unflatten(variable, node.shape)]
        ranges[axis] = [variable := self._scalars.variable(node.shape[axis], 0)]
        return variable, list(itertools.product(*ranges))

    def _kept_in_totals(self, node: Node) -> bool:
        """Whether the team shares out the terms of this reduction, and not its outputs."""
        if node.op not in _COMBINE or not node.varies or node.size > MAX_TOTALS or self._is_private(node):
            return False
        source = node.inputs[0]
        return max(source.shape[axis] for axis in node.attributes) > max(node.shape, default=0)

    def _reduction(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (source,), axes = self._scalars, node.inputs, list(node.attributes)
        shared = self._kept_in_totals(node)
        tiny = is_fixed(at) and source.size <= 2 * TINY
        if not (
            (is_fixed(at) and self._is_small(node)) or tiny or (is_fixed(at) if shared else in_a_row(at))
        ):
            return (yield from self._from_memory(node, at))
        positions = iter(at)
        start = tuple(0 if axis in axes else next(positions) for axis in range(len(source.shape)))
        if tiny or not shared:
            return (yield from self._combined(node, start, axes))
        axis = _longest(source.shape, axes)
        axes.remove(axis)
        variable = scalars.variable(source.shape[axis], 0)
        body = yield from self._combined(node, replaced(start, axis, variable), axes)
        return (
            scalars.total(variable, body)
            if node.op == "sum"
            else scalars.make("total", [body], "maximum", variable)
        )

    def _combined(self, node: Node, start: Element, axes: list[int]) -> Steps[Expr]:
        """Reduce along `axes` within one thread."""
        scalars, (source,), combine = self._scalars, node.inputs, _COMBINE[node.op]
        if not axes:
            return (yield source, start)
        axis = _longest(source.shape, axes)
        length, others = source.shape[axis], [other for other in axes if other != axis]
        terms = math.prod(source.shape[each] for each in axes)
        if length == 1 or (terms <= MAX_TOTALS and self._unrolled[node] + terms <= MAX_UNROLLED_TERMS):
            self._unrolled[node] += 0 if others else length
            parts = []
            for position in range(length):
                parts.append((yield from self._combined(node, replaced(start, axis, position), others)))
            return functools.reduce(functools.partial(scalars.apply, combine), parts)
        variable = scalars.variable(length, 1 + max([0, *(v.detail[1] for v in free(*start))]))
        body = yield from self._combined(node, replaced(start, axis, variable), others)
        return scalars.make("reduce", [body], combine, variable)

    def _matmul(self, node: Node, at: Element) -> Steps[Expr]:
        a, b = node.inputs
        sides = *a.shape[-2:], b.shape[-1]
        small_stack = len(node.shape) > 2 and max(sides) <= _MAX_STORED_SIDE
        if small_stack and math.prod(sides) > MAX_UNROLLED_TERMS and not self._is_private(node):
            # Its loops would compute an operand anew at each use, and a chain of products at every level.
            a = self._with_products_stored(a) if b.shape[-1] > 1 else a
            b = self._with_products_stored(b) if a.shape[-2] > 1 else b
        product = a.reshape(*a.shape, 1) * b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
        return (yield product.sum(len(a.shape) - 1), at)

    def _with_products_stored(self, node: Node) -> Node:
        """The same values, read from memory if they take a product of a scan's states. Views share one copy.

        Those states fill memory for every step anyway. Any other stack may be rows of data, which must not.
        """
        if node.op in VIEWS:
            return self._with_products_stored(node.inputs[0]).apply(node.op, attributes=node.attributes)
        for each in ancestors([node], self._of_states):
            if each not in self._of_states:
                self._of_states[each] = each.op == "history" or any(self._of_states[x] for x in each.inputs)
                in_place = each.varies and each.size > TINY and not self._is_stored(each)
                product = each.op == "matmul" and self._of_states[each]
                if in_place and (product or not self._products.isdisjoint(each.inputs)):
                    self._products.add(each)
        return node.graph.node("stored", (node,), (), node.shape) if node in self._products else node

    def _stored(self, node: Node, at: Element) -> Steps[Expr]:
        return (yield from self._from_memory(node.inputs[0], at))

    def _concat(self, node: Node, at: Element) -> Steps[Expr]:
        (axis,) = node.attributes
        position = at[axis]
        if not isinstance(position, int):
            return (yield from self._from_memory(node, at))
        for piece in node.inputs:
            if position < piece.shape[axis]:
                break
            position -= piece.shape[axis]
        return (yield piece, replaced(at, axis, position))

    def _gather(self, node: Node, at: Element) -> Steps[Expr]:
        (source, index), (axis,) = node.inputs, node.attributes
        size, flat = source.shape[axis], at[axis]
        if size == 1:
            return (yield from self._repeated(source, replaced(at, axis, 0)))
        if self._is_private(source):
            return (yield self._compared(node), at)
        if index.varies:  # with a scan's step
            entry = yield index, (flat,)
            if entry.op != "constant":
                return (yield self._compared(node), at)
            index, flat = entry.detail
        chosen = self._scalars.table_entry("lookup", index, flat, size)
        return (yield from self._repeated(source, replaced(at, axis, chosen)))

    def _by_comparison(self, scatter: Node) -> bool:
        return scatter.inputs[1].varies or self._is_private(scatter)

    def _compared(self, node: Node) -> Node:
        """A gather or a scatter that compares its index with every position, and needs no address."""
        (source, index), axis = node.inputs, node.attributes[0]
        outer, inner = node.shape[:axis], node.shape[axis + 1 :]
        positions = node.graph.counting((source if node.op == "gather" else node).shape[axis])
        columns, rows = (positions, index) if node.op == "gather" else (index, positions)
        hits = rows.reshape(rows.size, 1).apply("equal", columns)
        chosen = hits.reshape(*hits.shape, *[1] * len(inner))
        return chosen.where(source.reshape(*outer, 1, columns.size, *inner), 0.0).sum(axis + 1)

    def _scatter(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (source, index), (axis, groups) = self._scalars, node.inputs, node.attributes
        if self._by_comparison(node):
            return (yield self._compared(node), at)
        if not self._is_stored(node):
            return (yield self._flat_scatter(node), at)
        others = replaced(node.shape, axis, 1)
        if node not in self._results:
            ranges: list[Sequence[Index]] = [range(length) for length in node.shape]
            variable = scalars.variable(index.size, 0)
            ranges[axis] = [variable if index.size > 1 else 0]
            values = []
            for element in itertools.product(*ranges):
                values.append((yield source, element))
            self._results[node] = scalars.make(
                "group_sums", values, (Region(node.size), index, groups), variable
            )
        column = scalars.flatten(replaced(at, axis, 0), others)
        return self._load(self._results[node], scalars.affine([(column, groups), (at[axis], 1)]))

    def _flat_scatter(self, node: Node) -> Node:
        """The same sums along one axis, with an index for every element."""
        if node not in self._rewritten:
            (source, index), (axis, _) = node.inputs, node.attributes
            places = node.graph.add_data(torch.arange(node.size).reshape(node.shape))
            flat = places.apply("gather", index, attributes=[axis]).reshape(source.size)
            summed = source.reshape(source.size).apply("scatter", flat, attributes=(0, node.size))
            self._rewritten[node] = summed.reshape(*node.shape)
        return self._rewritten[node]
