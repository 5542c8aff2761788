"""From tensors to loops: says what each element of the value and the gradient is, as a scalar expression.

Every shared loop runs over one axis, the longest; short axes are unrolled. An element is computed
where it is used, so a likelihood and its gradient become one pass that stores nothing per row. A
tensor goes to scratch memory only where using it in place would compute it many times over.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from mixwell_kernels.compiler.gradient import gradients
from mixwell_kernels.compiler.graph import VIEWS, Node
from mixwell_kernels.compiler.model import Model
from mixwell_kernels.compiler.operations import OPERATIONS, Shape
from mixwell_kernels.compiler.scalars import Expr, Index, Region, Scalars, affine_parts, free

TINY = 4  # every member computes a tensor this small for itself
MAX_TOTALS = 64  # a reduction with more outputs than this does not keep them in registers
MAX_UNROLLED = 32  # copies of a loop's body
MAX_UNROLLED_TERMS = 256  # of one reduction, over all its outputs
_COMBINE = {"sum": "add", "reduce_max": "maximum"}

Element = tuple[Index, ...]
T = TypeVar("T")
# Graphs are deeper than Python's stack, so a step yields the elements that it needs.
Steps = Generator[tuple[Node, Element], Expr, T]


@dataclass(frozen=True)
class Lowered:
    value: Expr
    violations: Expr
    stored_gradient: Expr
    position: Region
    gradient: Region


def lower(model: Model) -> Lowered:
    return _Lowering(model).run()


def _longest(shape: Shape, axes: Sequence[int]) -> int:
    return max(axes, key=lambda axis: shape[axis])


def _replaced(element: Element, axis: int, position: Index) -> Element:
    return (*element[:axis], position, *element[axis + 1 :])


def _fixed(element: Element) -> bool:
    return all(isinstance(position, int) for position in element)


class _Lowering:
    def __init__(self, model: Model) -> None:
        self._model, self._scalars = model, Scalars()
        self._position = Region(model.graph.dim)
        self._elements: dict[tuple[Node, Element], Expr] = {}
        self._buffers: dict[Node, Expr] = {}
        self._rewritten: dict[Node, Node] = {}
        self._unrolled: Counter[Node] = Counter()

    def run(self) -> Lowered:
        stack: list[tuple[Any, Steps[Any]]] = [(None, self._outputs())]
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

    def _outputs(self) -> Steps[Lowered]:
        density, parameters = self._model.log_density(), list(self._model.parameters.values())
        value = yield density, ()
        violations = yield self._model.violations(), ()
        region, stores = Region(self._model.graph.dim), []
        for parameter, gradient in zip(
            parameters, gradients(density, parameters, self._model.host), strict=True
        ):
            stores += yield from self._stores(gradient, region, parameter.attributes[0])
        return Lowered(
            value, violations, self._scalars.make("buffer", stores, region), self._position, region
        )

    def _element(self, node: Node, at: Element) -> Steps[Expr]:
        scalars = self._scalars
        if node.literal is not None:
            return scalars.literal(node.literal)
        if node.op in VIEWS:
            return (yield from self._view(node, at))
        if not node.varies:
            return scalars.table_entry("constant", node, scalars.flatten(at, node.shape))
        if node.op == "parameter":
            address = scalars.affine([(scalars.flatten(at, node.shape), 1)], node.attributes[0])
            return scalars.addressed("load", [], self._position, address)
        if OPERATIONS[node.op].elementwise:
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
            return (yield source, _replaced(at, axis, scalars.affine([(at[axis], 1)], start)))
        kept = zip(at[len(at) - len(source.shape) :], source.shape, strict=True)
        return (yield from self._repeated(source, tuple(0 if n == 1 else position for position, n in kept)))

    def _reshaped(self, at: Element, shape: Shape, original: Shape) -> Element:
        if [n for n in shape if n > 1] == [n for n in original if n > 1]:
            positions = (position for position, n in zip(at, shape, strict=True) if n > 1)
            return tuple(next(positions) if n > 1 else 0 for n in original)
        return self._scalars.unflatten(self._scalars.flatten(at, shape), original)

    def _repeated(self, node: Node, at: Element) -> Steps[Expr]:
        """An element that a broadcast or a gather may ask for many times."""
        base = node
        while base.op in VIEWS:
            base = base.inputs[0]
        atoms = [atom for position in at for atom in affine_parts(position)[0]]
        once_per_row = any(atom.op == "variable" and atom.detail[1] == 0 for atom in atoms)
        few = not atoms and (node.size <= TINY or self._kept_in_totals(base))
        if once_per_row or few or not base.varies or base.op == "parameter":
            return (yield node, at)
        return (yield from self._from_memory(node, at))

    def _from_memory(self, node: Node, at: Element) -> Steps[Expr]:
        if node not in self._buffers:
            region = Region(node.size)
            stores = yield from self._stores(node, region, 0)
            self._buffers[node] = self._scalars.make("buffer", stores, region)
        return self._load(self._buffers[node], self._scalars.flatten(at, node.shape))

    def _load(self, buffer: Expr, address: Index) -> Expr:
        region = buffer.detail if buffer.op == "buffer" else buffer.detail[0]
        return self._scalars.addressed("load", [buffer], region, address)

    def _stores(
        self, node: Node, region: Region, offset: int, strides: Sequence[int] = ()
    ) -> Steps[list[Expr]]:
        """Write every element of `node`, in row-major order unless `strides` says otherwise."""
        scalars, stores = self._scalars, []
        strides = strides or [math.prod(node.shape[axis + 1 :]) for axis in range(len(node.shape))]
        if node.op == "concat" and node.varies:
            (axis,) = node.attributes
            for piece in node.inputs:
                stores += yield from self._stores(piece, region, offset, strides)
                offset += piece.shape[axis] * strides[axis]
            return stores
        variable, elements = self._iteration(node)
        for at in elements:
            value = yield node, at
            address = scalars.affine(list(zip(at, strides, strict=True)), offset)
            stores.append(scalars.addressed("store", [value], region, address, variable))
        return stores

    def _iteration(self, node: Node) -> tuple[Expr | None, list[Element]]:
        """A shared loop's variable, and the elements that one turn of it covers."""
        ranges: list[Sequence[Index]] = [range(length) for length in node.shape]
        if node.size <= TINY or self._kept_in_totals(node):
            return None, list(itertools.product(*ranges))
        axis = _longest(node.shape, range(len(ranges)))
        if node.size // node.shape[axis] > min(MAX_UNROLLED, node.shape[axis] // 4 + 1):
            variable = self._scalars.variable(node.size, 0)
            return variable, [self._scalars.unflatten(variable, node.shape)]
        ranges[axis] = [variable := self._scalars.variable(node.shape[axis], 0)]
        return variable, list(itertools.product(*ranges))

    def _kept_in_totals(self, node: Node) -> bool:
        """Whether the team shares out the terms of this reduction, and not its outputs."""
        if node.op not in _COMBINE or not node.varies or node.size > MAX_TOTALS:
            return False
        source = node.inputs[0]
        return max(source.shape[axis] for axis in node.attributes) > max(node.shape, default=0)

    def _reduction(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (source,), axes = self._scalars, node.inputs, list(node.attributes)
        shared = self._kept_in_totals(node)
        in_a_row = any(variable.detail[1] == 0 for variable in free(*at))
        tiny = _fixed(at) and source.size <= 2 * TINY
        if not ((_fixed(at) and node.size <= TINY) or tiny or (_fixed(at) if shared else in_a_row)):
            return (yield from self._from_memory(node, at))
        positions = iter(at)
        start = tuple(0 if axis in axes else next(positions) for axis in range(len(source.shape)))
        if tiny or not shared:
            return (yield from self._combined(node, start, axes))
        axis = _longest(source.shape, axes)
        axes.remove(axis)
        variable = scalars.variable(source.shape[axis], 0)
        body = yield from self._combined(node, _replaced(start, axis, variable), axes)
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
                parts.append((yield from self._combined(node, _replaced(start, axis, position), others)))
            return functools.reduce(functools.partial(scalars.apply, combine), parts)
        variable = scalars.variable(length, 1 + max((v.detail[1] for v in free(*start)), default=0))
        body = yield from self._combined(node, _replaced(start, axis, variable), others)
        return scalars.make("reduce", [body], combine, variable)

    def _matmul(self, node: Node, at: Element) -> Steps[Expr]:
        a, b = node.inputs
        product = a.reshape(*a.shape, 1) * b.reshape(*b.shape[:-2], 1, *b.shape[-2:])
        return (yield product.sum(len(a.shape) - 1), at)

    def _concat(self, node: Node, at: Element) -> Steps[Expr]:
        (axis,) = node.attributes
        position = at[axis]
        if not isinstance(position, int):
            return (yield from self._from_memory(node, at))
        for piece in node.inputs:
            if position < piece.shape[axis]:
                break
            position -= piece.shape[axis]
        return (yield piece, _replaced(at, axis, position))

    def _gather(self, node: Node, at: Element) -> Steps[Expr]:
        (source, index), (axis,) = node.inputs, node.attributes
        chosen = self._scalars.table_entry("lookup", index, at[axis], source.shape[axis])
        return (
            yield from self._repeated(source, _replaced(at, axis, chosen if source.shape[axis] > 1 else 0))
        )

    def _scatter(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (source, index), (axis, groups) = self._scalars, node.inputs, node.attributes
        if node.size // groups > MAX_UNROLLED // 2:
            return (yield self._flat_scatter(node), at)
        others = _replaced(node.shape, axis, 1)
        if node not in self._buffers:
            ranges: list[Sequence[Index]] = [range(length) for length in node.shape]
            variable = scalars.variable(index.size, 0)
            ranges[axis] = [variable if index.size > 1 else 0]
            values = []
            for element in itertools.product(*ranges):
                values.append((yield source, element))
            self._buffers[node] = scalars.make(
                "group_sums", values, (Region(node.size), index, groups), variable
            )
        column = scalars.flatten(_replaced(at, axis, 0), others)  # type: ignore[arg-type]
        return self._load(self._buffers[node], scalars.affine([(column, groups), (at[axis], 1)]))

    def _flat_scatter(self, node: Node) -> Node:
        """The same sums along one axis, with an index for every element."""
        if node not in self._rewritten:
            (source, index), (axis, _) = node.inputs, node.attributes
            places = node.graph.add_data(torch.arange(node.size).reshape(node.shape))
            flat = places.apply("gather", index, attributes=[axis]).reshape(source.size)
            summed = source.reshape(source.size).apply("scatter", flat, attributes=(0, node.size))
            self._rewritten[node] = summed.reshape(*node.shape)
        return self._rewritten[node]

    def _cumsum(self, node: Node, at: Element) -> Steps[Expr]:
        scalars, (source,), (axis, reverse) = self._scalars, node.inputs, node.attributes
        length, position = node.shape[axis], at[axis]
        if isinstance(position, int) and length <= 2 * TINY:
            term = yield source, at
            earlier = position + (1 if reverse else -1)
            return (
                scalars.add((yield node, _replaced(at, axis, earlier)), term)
                if 0 <= earlier < length
                else term
            )
        # The summed axis goes last in memory, and backwards if the sum does.
        others = [1 if each == axis else n for each, n in enumerate(node.shape)]
        strides = [length * math.prod(others[each + 1 :]) for each in range(len(others))]
        strides[axis], offset = (-1, length - 1) if reverse else (1, 0)
        if node not in self._buffers:
            region = Region(node.size)
            filled = scalars.make(
                "buffer", (yield from self._stores(source, region, offset, strides)), region
            )
            self._buffers[node] = scalars.make("running_sums", [filled], (region, length))
        return self._load(self._buffers[node], scalars.affine(list(zip(at, strides, strict=True)), offset))
