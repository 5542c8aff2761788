"""Joining tensors, reading by an index, and summing by one."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mixwell_kernels.compiler.graph.nodes import Attributes, Node, Parts, Shape, replaced
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.lowering import elements
from mixwell_kernels.compiler.lowering.elements import AlongAxis, Element, Lowering, Requests, require
from mixwell_kernels.compiler.lowering.scalars import Expr, Grouping, Index, Kind, Region

_ROWS_FOR_EACH_KEPT = 16  # at least


class Concat(AlongAxis, op=Op.CONCAT):
    arity = None

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        (axis,) = self.checked(attributes, 1, shapes[0])
        fits = len({(len(shape), replaced(shape, axis, 0)) for shape in shapes}) == 1
        require(fits, f"the shapes differ other than on axis {axis}")
        return replaced(shapes[0], axis, sum(shape[axis] for shape in shapes))

    def simplified(self, inputs: list[Node], attributes: Attributes, shape: Shape) -> Node | None:
        filled = [piece for piece in inputs if piece.size]
        if len(filled) == 1:
            return filled[0]
        return filled[0].graph.apply(Op.CONCAT, filled, attributes) if len(filled) < len(inputs) else None

    def torch_form(self, *arguments: Any) -> Tensor:
        *pieces, axis = arguments
        points = max(map(len, pieces))
        return torch.cat([piece.expand(points, *piece.shape[1:]) for piece in pieces], axis + 1)

    def gradient(self, g: Node, out: Node, *pieces: Node) -> Parts:
        ends = itertools.accumulate((piece.shape[out.axis] for piece in pieces), initial=0)
        return [g.slice(out.axis, start, stop) for start, stop in itertools.pairwise(ends)]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        axis, position = node.axis, at[node.axis]
        if not isinstance(position, int):
            return (yield from lowering.from_memory(node, at))
        for piece in node.inputs:
            if position < piece.shape[axis]:
                break
            position -= piece.shape[axis]
        return (yield piece, replaced(at, axis, position))

    def step_work(self, node: Node) -> float:
        return 0


class _Indexed(AlongAxis):
    """Its inputs are values and a vector of indices."""

    arity = 2

    def over_steps(self, node: Node, changing: list[Any], steps: int) -> Node:
        """With an index for each step, it is one operation along a joint axis of steps and positions."""
        (source, index), (sources, places), axis = node.inputs, changing, node.axis
        if not places:
            index.broadcast(steps, index.size)
            return sources.apply(node.op, index, attributes=self.step_attributes(node.attributes, steps))
        outer, inner, scatters = node.shape[:axis], node.shape[axis + 1 :], node.op is Op.SCATTER
        if scatters or sources:
            size = (node if scatters else source).shape[axis]
            places = places + node.graph.arange(steps).reshape(steps, 1) * float(size)
            sources = sources or source.broadcast(steps, *source.shape)
            moved = sources.transpose(*range(1, axis + 1), 0, *range(axis + 1, len(node.shape) + 1))
            source = moved.reshape(*outer, steps * source.shape[axis], *inner)
        attributes = (axis, steps * node.shape[axis]) if scatters else (axis,)
        joint = source.apply(node.op, places.reshape(places.size), attributes=attributes)
        apart = joint.reshape(*outer, steps, node.shape[axis], *inner)
        return apart.transpose(axis, *range(axis), *range(axis + 1, len(apart.shape)))

    def step_work(self, node: Node) -> float:
        return node.size * node.inputs[0].shape[node.axis]

    def by_comparison(self, node: Node) -> Node:
        """The same values, by comparing the index with every position. That needs no address."""
        (source, index), axis = node.inputs, node.axis
        outer, inner = node.shape[:axis], node.shape[axis + 1 :]
        positions = node.graph.arange((source if node.op is Op.GATHER else node).shape[axis])
        columns, rows = (positions, index) if node.op is Op.GATHER else (index, positions)
        hits = rows.reshape(rows.size, 1).apply(Op.EQUAL, columns)
        chosen = hits.reshape(*hits.shape, *[1] * len(inner))
        return chosen.where(source.reshape(*outer, 1, columns.size, *inner), 0.0).sum(axis + 1)


def _points(index: Tensor) -> Tensor:
    """Beside an index that differs between points, as it does between data sets."""
    return torch.arange(len(index), device=index.device)[:, None]


class Gather(_Indexed, op=Op.GATHER):
    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        (axis,) = self.checked(attributes, 1, shapes[0])
        require(len(shapes[1]) == 1, "the index must have one axis")
        return replaced(shapes[0], axis, shapes[1][0])

    def index_limit(self, inputs: list[Node], attributes: Attributes) -> int:
        (axis,) = attributes
        return inputs[0].shape[axis]

    def torch_form(self, x: Tensor, index: Tensor, axis: int) -> Tensor:
        if len(index) == 1:
            return x.index_select(axis + 1, index[0].long())
        rows = x.movedim(axis + 1, 1).expand(len(index), *[-1] * (x.ndim - 1))
        return rows[_points(index), index.long()].movedim(1, axis + 1)

    def gradient(self, g: Node, out: Node, x: Node, index: Node) -> Parts:
        return [g.apply(Op.SCATTER, index, attributes=(out.axis, x.shape[out.axis])), None]

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        (source, index), axis = node.inputs, node.axis
        size, flat = source.shape[axis], at[axis]
        if size == 1:
            return (yield from lowering.repeated(source, replaced(at, axis, 0)))
        if lowering.is_private(source):
            return (yield self.by_comparison(node), at)
        if index.varies:  # with a scan's step
            entry = yield index, (flat,)
            if entry.op is not Kind.DATUM:
                return (yield self.by_comparison(node), at)
            index, flat = entry.detail
        chosen = lowering.scalars.table_entry(Kind.LOOKUP, index, flat, size)
        if node in lowering.state(_Unmasked).gathers:
            return (yield source, replaced(at, axis, chosen))
        return (yield from lowering.repeated(source, replaced(at, axis, chosen)))


class _Flattened(dict[Node, Node]):
    """For each wide scatter, the same sums along one axis, with an index for every element."""

    def __missing__(self, node: Node) -> Node:
        source, index = node.inputs
        places = node.graph.add_data(torch.arange(node.size).reshape(node.shape))
        flat = places.apply(Op.GATHER, index, attributes=[node.axis]).reshape(source.size)
        summed = source.reshape(source.size).apply(Op.SCATTER, flat, attributes=(0, node.size))
        return self.setdefault(node, summed.reshape(*node.shape))


class _Unmasked:
    """For a scatter whose rows a mask of data mostly drops, the same sums over the other rows alone.

    Such is the gradient of a diagonal matrix that was made from a vector.
    """

    def __init__(self) -> None:
        self.gathers: set[Node] = set()  # they pick so few elements that those are computed in place
        self._scatters: dict[Node, Node | None] = {}

    def of(self, lowering: Lowering, node: Node) -> Node | None:
        if node not in self._scatters:
            self._scatters[node] = self._shortened(lowering, node)
        return self._scatters[node]

    def _shortened(self, lowering: Lowering, node: Node) -> Node | None:
        source, index = node.inputs
        masked = source.inputs[0] if source.op is Op.RESHAPE else source
        if (
            masked.op is not Op.WHERE
            or len(node.shape) > 1
            or masked.inputs[0].varies
            or masked.inputs[0].per_set
            or masked.inputs[2].literal != 0
        ):
            return None
        mask, values, _ = masked.inputs
        kept = lowering.fold(mask).flatten().nonzero()[:, 0]
        if not 1 < len(kept) <= index.size / _ROWS_FOR_EACH_KEPT:
            return None
        places = node.graph.add_data(kept)
        values, index = (x.reshape(x.size).apply(Op.GATHER, places, attributes=[0]) for x in (values, index))
        self.gathers.add(values)
        return values.apply(Op.SCATTER, index, attributes=node.attributes)


class Scatter(_Indexed, op=Op.SCATTER):
    """Sums by group. Rows are sorted by group at load, and each member takes one run of them."""

    def shape(self, shapes: list[Shape], attributes: Attributes) -> Shape:
        axis, groups = self.checked(attributes, 2, shapes[0])
        fits = shapes[1] == (shapes[0][axis],) and groups >= 0
        require(fits, "it needs one index for each entry of the axis")
        return replaced(shapes[0], axis, groups)

    def index_limit(self, inputs: list[Node], attributes: Attributes) -> int:
        _, groups = attributes
        return groups

    def torch_form(self, x: Tensor, index: Tensor, axis: int, groups: int) -> Tensor:
        if len(index) > 1:
            rows = x.movedim(axis + 1, 1).expand(len(index), *[-1] * (x.ndim - 1))
            sums = rows.new_zeros(len(index), groups, *rows.shape[2:])
            return sums.index_put_((_points(index), index.long()), rows, accumulate=True).movedim(1, axis + 1)
        rows = x.movedim(axis + 1, 0)
        # index_put_ sums in a fixed order on CUDA, where index_add_ does not.
        sums = rows.new_zeros(groups, *rows.shape[1:]).index_put_((index[0].long(),), rows, accumulate=True)
        return sums.movedim(0, axis + 1)

    def gradient(self, g: Node, out: Node, x: Node, index: Node) -> Parts:
        return [g.apply(Op.GATHER, index, attributes=[out.axis]), None]

    def _compares(self, lowering: Lowering, node: Node) -> bool:
        return node.inputs[1].varies or lowering.is_private(node)

    def is_stored(self, lowering: Lowering, node: Node) -> bool:
        columns = node.size // node.shape[node.axis]
        return columns <= elements.MAX_UNROLLED // 2 and not self._compares(lowering, node)

    def element(self, lowering: Lowering, node: Node, at: Element) -> Requests[Expr]:
        scalars, (source, index), (axis, groups) = lowering.scalars, node.inputs, node.attributes
        if self._compares(lowering, node):
            return (yield self.by_comparison(node), at)
        if not self.is_stored(lowering, node):
            return (yield lowering.state(_Flattened)[node], at)
        if shorter := lowering.state(_Unmasked).of(lowering, node):
            return (yield shorter, at)
        if node not in lowering.results:
            ranges: list[Sequence[Index]] = [range(length) for length in node.shape]
            variable = scalars.variable(index.size, 0)
            ranges[axis] = [variable if index.size > 1 else 0]
            values = []
            for element in itertools.product(*ranges):
                values.append((yield source, element))
            grouping, region = Grouping(index, groups), Region(node.size)
            lowering.results[node] = scalars.make(Kind.GROUP_SUMS, values, grouping, variable, region)
        column = scalars.flatten(replaced(at, axis, 0), replaced(node.shape, axis, 1))
        return lowering.load(lowering.results[node], scalars.affine([(column, groups), (at[axis], 1)]))
