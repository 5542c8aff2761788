"""Operations that only renumber the elements of one input, and so cost nothing in generated code."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from mixwell_kernels.compiler.graph.gradient import Propagating, Sweep
from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape, replaced
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import AlongAxis, Element, Lowering, Requests, require
from mixwell_kernels.compiler.lowering.scalars import Expr


def before_broadcast(at: tuple[Any, ...], original: Shape) -> tuple[Any, ...]:
    kept = zip(at[len(at) - len(original) :], original, strict=True)
    return tuple(0 if length == 1 else position for position, length in kept)


def before_transpose(at: tuple[Any, ...], order: Attributes) -> tuple[Any, ...]:
    return tuple(at[order.index(axis)] for axis in range(len(at)))


def before_squeeze(at: tuple[Any, ...], shape: Shape, original: Shape) -> tuple[Any, ...] | None:
    """None if the reshape does more than add and remove axes of length 1."""
    if elements.long_axes(shape) != elements.long_axes(original):
        return None
    positions = (position for position, n in zip(at, shape, strict=True) if n > 1)
    return tuple(next(positions) if n > 1 else 0 for n in original)


class _View(elements.TensorOperation):
    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        (x,) = inputs
        if shape == x.shape:
            return x
        if x.op is Op.BROADCAST and x.core.size == 1:
            return x.core.reshape().broadcast(*shape)
        if x.op is self.op and x.op in (Op.BROADCAST, Op.RESHAPE):
            return x.inputs[0].apply(x.op, attributes=attributes)
        return None

    def work(self, inputs: list[Node], out: Node, varies: bool) -> int:
        return 0

    def step_work(self, node: Node) -> float:
        return 0


class Broadcast(_View, op=Op.BROADCAST):
    def shape(self, shapes: list[Shape], shape: Attributes) -> Shape:
        if shapes[0] != shape and np.broadcast_shapes(shapes[0], shape) != shape:
            raise ValueError(f"{shapes[0]} does not broadcast to {shape}")
        return shape

    def torch_form(self, x: Tensor, *shape: int) -> Tensor:
        return x.reshape(len(x), *[1] * (len(shape) + 1 - x.ndim), *x.shape[1:]).expand(len(x), *shape)

    def gradient(self, g: Node, out: Node, x: Node) -> Parts:
        padded = (1,) * (len(out.shape) - len(x.shape)) + x.shape
        return [g.sum(*(axis for axis, n in enumerate(padded) if n != out.shape[axis])).reshape(*x.shape)]

    def over_steps(self, node: Node, changing: list[Node], steps: int) -> Node:
        (x,) = changing
        padding = [1] * (len(node.shape) + 1 - len(x.shape))
        return x.reshape(steps, *padding, *x.shape[1:]).broadcast(steps, *node.shape)

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        return lowering.repeated(node.core, before_broadcast(at, node.core.shape))


class Reshape(_View, op=Op.RESHAPE):
    def shape(self, shapes: list[Shape], shape: Attributes) -> Shape:
        fits = min(shape, default=0) >= 0 and math.prod(shape) == math.prod(shapes[0])
        require(fits, f"{shapes[0]} cannot be reshaped to {shape}")
        return shape

    def torch_form(self, x: Tensor, *shape: int) -> Tensor:
        return x.reshape(len(x), *shape)

    def gradient(self, g: Node, out: Node, x: Node) -> Parts:
        return [g.reshape(*x.shape)]

    def step_attributes(self, shape: Attributes, steps: int) -> Attributes:
        return (steps, *shape)

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (x,) = lowering.scalars, node.inputs
        if (same := before_squeeze(at, node.shape, x.shape)) is not None:
            return (yield x, same)
        return (yield x, scalars.unflatten(scalars.flatten(at, node.shape), x.shape))


class Transpose(_View, op=Op.TRANSPOSE):
    def shape(self, shapes: list[Shape], order: Attributes) -> Shape:
        (shape,) = shapes
        require(sorted(order) == list(range(len(shape))), f"{order} is not an order of the axes of {shape}")
        return tuple(shape[axis] for axis in order)

    def simplified(self, inputs: list[Node], order: Attributes, shape: Shape) -> Node | None:
        moves = list(order) != sorted(order) and inputs[0].core.size > 1
        return None if moves else super().simplified(inputs, order, shape)

    def torch_form(self, x: Tensor, *order: int) -> Tensor:
        return x.permute(0, *(axis + 1 for axis in order))

    def gradient(self, g: Node, out: Node, x: Node) -> Parts:
        return [g.transpose(*np.argsort(out.attributes).tolist())]

    def step_attributes(self, order: Attributes, steps: int) -> Attributes:
        return (0, *(axis + 1 for axis in order))

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        return (yield node.inputs[0], before_transpose(at, node.attributes))


class Slice(_View, AlongAxis, Propagating, op=Op.SLICE):
    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        axis, start, stop = self.checked(attributes, 3, shapes[0])
        length = shapes[0][axis]
        require(0 <= start <= stop <= length, f"{start}:{stop} is outside an axis of size {length}")
        return replaced(shapes[0], axis, stop - start)

    def torch_form(self, x: Tensor, axis: int, start: int, stop: int) -> Tensor:
        return x.narrow(axis + 1, start, stop - start)

    def propagate(self, sweep: Sweep, node: Node, branched: bool) -> None:
        """The sweep pads the adjoints of all the slices of one input together."""
        sweep.slices[node.inputs[0]].append((node, sweep.adjoints[node]))
        sweep.enqueue(node.inputs[0], branched)

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        axis, start, _ = node.attributes
        return (yield node.inputs[0], replaced(at, axis, lowering.scalars.affine([(at[axis], 1)], start)))
