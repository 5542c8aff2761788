"""Running sums and linear recurrences along an axis. Their attributes are the axis, and 1 to run backwards.

Short ones are unrolled. Others are routines of the team, in collective.cuh.
"""

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape, replaced, row_major_strides
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.elements import TINY, AlongAxis, Element, Lowering, Requests, require
from mixwell_kernels.compiler.lowering.scalars import Expr, Region, Routine, Spare

_HEADER = "compiler/ops/collective.cuh"


def _layout(node: Node, axis: int, reverse: int) -> tuple[int, list[int]]:
    """An offset and strides that put `axis` last in memory, and backwards if the sum runs so."""
    length = node.shape[axis]
    strides = [length * stride for stride in row_major_strides(replaced(node.shape, axis, 1))]
    strides[axis] = -1 if reverse else 1
    return (length - 1) * reverse, strides


class _Running(AlongAxis):
    """Its last input has the terms. One before that has the factors."""

    def routine(self, length: int, *regions: Region) -> Routine:
        """Its regions hold the terms, which become the result, and any factors."""
        raise NotImplementedError

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        return node.shape[node.axis] > 2 * TINY

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (*factors, terms), (axis, reverse) = lowering.scalars, node.inputs, node.attributes
        length, position = node.shape[axis], at[axis]
        if isinstance(position, int) and (length <= 2 * TINY or lowering.is_private(node)):
            term = yield terms, at
            if not 0 <= (earlier := position + (1 if reverse else -1)) < length:
                return term
            state = yield node, replaced(at, axis, earlier)
            if factors:
                state = scalars.mul(state, (yield factors[0], replaced(at, axis, min(position, earlier))))
            return scalars.add(state, term)
        offset, strides = _layout(node, axis, reverse)
        if node not in lowering.results:
            filled = [(yield from lowering.filled(terms, Region(node.size), offset, strides))]
            for factor in factors:
                padded = (1,) * (len(factor.shape) - len(factor.core.shape)) + factor.core.shape
                if padded[axis] == 1:  # the same at every step, so it is stored once
                    factor = factor.core.reshape(*padded).broadcast(*replaced(factor.shape, axis, 1))
                region = Region(factor.size)
                filled.append((yield from lowering.filled(factor, region, *_layout(factor, axis, reverse))))
            lowering.results[node] = lowering.call(self.routine(length, *(x.region for x in filled)), *filled)
        address = scalars.affine(list(zip(at, strides, strict=True)), offset)
        return lowering.load(lowering.results[node], address)


class Cumsum(_Running, op=Op.CUMSUM):
    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        _, reverse = self.checked(attributes, 2, shapes[0])
        require(reverse in (0, 1), "its second attribute, reverse, is 0 or 1")
        return shapes[0]

    def torch_form(self, x: Tensor, axis: int, reverse: int) -> Tensor:
        return x.flip(axis + 1).cumsum(axis + 1).flip(axis + 1) if reverse else x.cumsum(axis + 1)

    def gradient(self, g: Node, out: Node, x: Node) -> Parts:
        axis, reverse = out.attributes
        return [g.apply(Op.CUMSUM, attributes=(axis, 1 - reverse))]

    def routine(self, length: int, *regions: Region) -> Routine:
        (values,) = regions

        def cost(team: int) -> float:
            return 8 * values.size / team + min(team, length)

        return Routine(
            "running_sums", (), (values, Spare(per_member=1), values.size // length, length), cost, _HEADER
        )


class LinearRecurrence(_Running, op=Op.LINEAR_RECURRENCE):
    """y[0] = b[0] and y[t + 1] = a[t] * y[t] + b[t + 1], or the same from the other end."""

    arity = 2
    internal = True

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        return shapes[1]

    def torch_form(self, a: Tensor, b: Tensor, axis: int, reverse: int) -> Tensor:
        factors, terms = (x.unbind(axis + 1)[:: -1 if reverse else 1] for x in (a, b))
        states = [terms[0].expand(max(len(a), len(b)), *terms[0].shape[1:])]
        for factor, term in zip(factors, terms[1:], strict=True):
            states.append(torch.addcmul(term, factor, states[-1]))
        return torch.stack(states[:: -1 if reverse else 1], axis + 1)

    def gradient(self, g: Node, y: Node, a: Node, b: Node) -> Parts:
        """Steps whose states are not finite can only be ones that the density drops, and add nothing."""
        (axis, reverse), steps = y.attributes, a.shape[y.axis]
        back = a.is_finite().where(a, 0.0).apply(Op.LINEAR_RECURRENCE, g, attributes=(axis, 1 - reverse))
        before = y.slice(axis, reverse, reverse + steps)
        after = back.slice(axis, 1 - reverse, 1 - reverse + steps)
        return [after * before.is_finite().where(before, 0.0), back]

    def routine(self, length: int, *regions: Region) -> Routine:
        values, factors = regions
        rows = values.size // length

        def cost(team: int) -> float:
            if rows * 4 >= team or length < 32:
                return 5 * length * -(-rows // team)
            share = max(length / team, (length / 3) ** 0.5)
            return rows * (12 * share + 6 * length / share)

        arguments = values, factors, Spare(per_member=2), rows, length
        return Routine("linear_recurrence", [factors.size == rows], arguments, cost, _HEADER)
