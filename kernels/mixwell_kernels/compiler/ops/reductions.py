"""Sums and maxima along axes. Their attributes are the axes to remove."""

import functools
import math
from collections import Counter

from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape, replaced
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import Element, Lowering, Requests, TensorOperation, require
from mixwell_kernels.compiler.lowering.scalars import Expr, Kind, free

MAX_TOTALS = 64  # a reduction with more outputs than this does not keep them in registers
MAX_UNROLLED_TERMS = 256  # of one reduction, over all its outputs


class _UnrolledTerms(Counter[Node]):
    """How many each reduction has so far."""


def _most_unrolled(lowering: Lowering, node: Node) -> int:
    """Terms or outputs."""
    return elements.FEW_TERMS if lowering.is_of_states(node) and not lowering.is_private(node) else MAX_TOTALS


class _Reduction(TensorOperation):
    combine = Op.MAXIMUM

    def shape(self, shapes: list[Shape], axes: Attributes) -> Shape:
        (shape,) = shapes
        fits = list(axes) == sorted(set(axes) & set(range(len(shape))))
        require(fits, f"{axes} are not increasing axes of shape {shape}")
        require(self.combine is Op.ADD or all(shape[axis] for axis in axes), "it cannot reduce an empty axis")
        return tuple(n for axis, n in enumerate(shape) if axis not in axes)

    def simplified(self, inputs: list[Node], axes: Attributes, shape: Shape) -> Node | None:
        return inputs[0].reshape(*shape) if math.prod(shape) == inputs[0].size else None

    def step_attributes(self, axes: Attributes, steps: int) -> Attributes:
        return tuple(axis + 1 for axis in axes)

    def is_total(self, lowering: Lowering, node: Node) -> bool:
        if not node.varies or node.size > _most_unrolled(lowering, node) or lowering.is_private(node):
            return False
        return max(node.inputs[0].shape[axis] for axis in node.attributes) > max(node.shape, default=0)

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (source,), axes = lowering.scalars, node.inputs, list(node.attributes)
        shared, fixed = self.is_total(lowering, node), elements.is_fixed(at)
        long = [axis for axis in axes if source.shape[axis] > elements.FEW_TERMS]
        if len(long) > 1 and not shared and _most_unrolled(lowering, node) == elements.FEW_TERMS:
            # The first axis apart, so that many members take part and neighbours read neighbours.
            later = [axis - (axis > long[0]) for axis in axes if axis != long[0]]
            return (yield source.apply(self.op, attributes=long[:1]).apply(self.op, attributes=later), at)
        tiny = fixed and source.size <= 2 * elements.TINY
        in_place = (
            fixed if shared else elements.in_shared_loop(at) and not lowering.is_worth_storing(node, at)
        )
        if not ((fixed and lowering.is_small(node)) or tiny or in_place):
            return (yield from lowering.from_memory(node, at))
        positions = iter(at)
        start: Element = tuple(0 if axis in axes else next(positions) for axis in range(len(source.shape)))
        if tiny or not shared:
            return (yield from self._in_one_member(lowering, node, start, axes))
        axes.remove(longest := max(axes, key=source.shape.__getitem__))
        length, others = source.shape[longest], math.prod(source.shape[axis] for axis in axes)
        if others > max(elements.FEW_TERMS, length // 4):  # like a matrix, and not like rows of data
            axes, variable = sorted([longest, *axes]), scalars.variable(length * others, 0)
            for axis, position in zip(
                axes, scalars.unflatten(variable, [source.shape[x] for x in axes]), strict=True
            ):
                start = replaced(start, axis, position)
            body = yield source, start
        else:
            variable = scalars.variable(length, 0)
            body = yield from self._in_one_member(lowering, node, replaced(start, longest, variable), axes)
        if self.combine is Op.ADD:
            return scalars.total(variable, body)
        return scalars.make(Kind.TOTAL, [body], self.combine, variable)

    def _in_one_member(self, lowering: Lowering, node: Node, at: Element, axes: list[int]) -> Requests[Expr]:
        scalars, (source,) = lowering.scalars, node.inputs
        if not axes:
            return (yield source, at)
        axis = max(axes, key=source.shape.__getitem__)
        length, others = source.shape[axis], [other for other in axes if other != axis]
        terms, unrolled = math.prod(source.shape[each] for each in axes), lowering.state(_UnrolledTerms)
        few = terms <= _most_unrolled(lowering, node) and unrolled[node] + terms <= MAX_UNROLLED_TERMS
        # Shapes alone decide: sums that recompute a comparison must round alike, to take one branch.
        like_a_matrix = elements.FEW_TERMS < length >= max(node.shape, default=0) / 2
        if length == 1 or (few and (lowering.is_private(node) or not like_a_matrix)):
            unrolled[node] += 0 if others else length
            parts = []
            for k in range(length):
                parts.append((yield from self._in_one_member(lowering, node, replaced(at, axis, k), others)))
            return functools.reduce(functools.partial(scalars.apply, self.combine), parts)
        variable = scalars.variable(length, 1 + max([0, *(outer.depth for outer in free(*at))]))
        body = yield from self._in_one_member(lowering, node, replaced(at, axis, variable), others)
        return scalars.make(Kind.REDUCE, [body], self.combine, variable)


class Sum(_Reduction, op=Op.SUM):
    combine = Op.ADD

    def torch_form(self, x: Tensor, *axes: int) -> Tensor:
        return x.sum([axis + 1 for axis in axes])

    def gradient(self, g: Node, out: Node, x: Node) -> Parts:
        return [g.spread(out.attributes, x.shape)]


class ReduceMax(_Reduction, op=Op.REDUCE_MAX):
    def torch_form(self, x: Tensor, *axes: int) -> Tensor:
        return x.amax([axis + 1 for axis in axes])

    def gradient(self, g: Node, out: Node, x: Node) -> Parts:
        """Ties share the gradient.

        Generated code may compute `x` again in another loop, whose rounding differs in the last digits. So
        whatever is within a tolerance of the maximum ties with it, or else nothing might.
        """
        axes, tolerance = out.attributes, out.apply(Op.ABS).apply(Op.MINIMUM, 1e38) * 2.0**-36
        chosen = (out - tolerance).spread(axes, x.shape).apply(Op.LESS_EQUAL, x)
        ties = chosen.sum(*axes).apply(Op.MAXIMUM, 1.0)  # the tolerance is too fine for float32
        return [chosen.where((g / ties).spread(axes, x.shape), 0.0)]


class LogSumExp(_Reduction, op=Op.LOGSUMEXP):
    def simplified(self, inputs: list[Node], axes: Attributes, shape: Shape) -> Node:
        if single_term := super().simplified(inputs, axes, shape):
            return single_term
        (x,) = inputs
        peak = x.apply(Op.REDUCE_MAX, attributes=axes)
        shift = peak.is_finite().apply(Op.SELECT, peak, 0.0).apply(Op.STOP_GRADIENT)
        return (x - shift.spread(axes, x.shape)).apply(Op.EXP).sum(*axes).apply(Op.LOG) + shift
