"""What a variable needs to draw a latent that the density has summed out. Only the interpreter runs these.

The random numbers are a hash of the position. So a draw is the same whenever and wherever it is computed, it
agrees with every value derived from it, and nothing but positions has to be kept.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering.elements import TensorOperation, require
from mixwell_kernels.compiler.ops.indexing import Gather

# Of SplitMix64 (Steele, Lea and Flood 2014), as signed integers, whose products wrap around.
_GAMMA, *_MULTIPLIERS = (x - (1 << 64) for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def _shifted(x: Tensor, places: int) -> Tensor:
    """To the right, with zeros in place of the sign."""
    return (x >> places).bitwise_and_((1 << 64 - places) - 1)


def _mixed(x: Tensor) -> Tensor:
    for places, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        x = _shifted(x, places).bitwise_xor_(x).mul_(multiplier)
    return _shifted(x, 31).bitwise_xor_(x)


class Uniform(TensorOperation, op=Op.UNIFORM):
    """Strictly inside (0, 1). Its inputs are parameters, and its attributes a stream and the shape."""

    arity = None
    reported_only = True

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        require(bool(attributes) and min(attributes) >= 0, "it takes a stream and a shape, none negative")
        return attributes[1:]

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> None:
        require(all(x.op is Op.PARAMETER for x in inputs), "its inputs must be parameters")

    def torch_form(self, *arguments: Any) -> Tensor:
        stream, *shape = (x for x in arguments if not isinstance(x, Tensor))
        parameters = [x.reshape(len(x), math.prod(x.shape[1:])) for x in arguments if isinstance(x, Tensor)]
        bits = torch.cat(parameters, 1).view(torch.int64)

        def counters(count: int) -> Tensor:
            return torch.arange(1, count + 1, device=bits.device) * _GAMMA

        key = _mixed(_mixed(bits + counters(bits.shape[1])).sum(1, keepdim=True) + stream)
        whole = _shifted(_mixed(key + counters(math.prod(shape))), 12)
        return whole.double().add_(0.5).mul_(2.0**-52).reshape(len(bits), *shape)

    def gradient(self, g: Node, out: Node, *inputs: Node) -> Parts:
        return [None] * len(inputs)


class Pick(Gather, op=Op.PICK):
    """A gather whose index may depend on a parameter. It cannot be checked, so it is moved into range."""

    reported_only = True

    def index_limit(self, inputs: list[Node], attributes: Attributes) -> Any:
        return None

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node:
        (source, index), (axis,) = inputs, attributes
        capped = index.apply(Op.FLOOR).apply(Op.MINIMUM, source.shape[axis] - 1.0)
        inside = index.graph.apply(Op.LESS, [0.0, index]).apply(Op.SELECT, capped, 0.0)  # NaN becomes 0 too
        return source.apply(Op.GATHER, inside.apply(Op.STOP_GRADIENT), attributes=attributes)
