"""Evaluates a few rows of a likelihood term at many positions, without computing its other rows.

The range of rows is followed back through the graph, for as long as each row of a node needs only the same
row of an input. Where that ends, as at a recurrence, the node is computed whole and then cut.
"""

import math
from collections import Counter

import torch

from mixwell_kernels.compiler import OPERATIONS, VIEWS, Interpreter, Node, Op, ancestors
from mixwell_kernels.compiler.graph.nodes import replaced

Part = tuple[Node, int | None]  # a node, and its axis of rows; None if all of it is needed


class TermRows:
    """A term's rows lie along its longest axis, and each has `row_size` elements."""

    def __init__(self, term: Node, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self.axis = max(range(len(term.shape)), key=term.shape.__getitem__, default=None)
        self.count = 1 if self.axis is None else term.shape[self.axis]
        self.row_size = term.size // max(self.count, 1)
        self._root: Part = term, self.axis
        self._inputs: dict[Part, list[Part]] = {}  # of the parts that are computed from some rows alone
        self._sources: list[Part] = []  # the parts that are cut from whole values
        pending, seen = [self._root], {self._root}
        while pending:
            node, axis = part = pending.pop()
            axes = _input_axes(node, axis) if node.varies and axis is not None else None
            if axes is None:
                self._sources.append(part)
                continue
            self._inputs[part] = list(zip(node.inputs, axes, strict=True))
            for source in self._inputs[part]:
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
        self._order = sorted(self._inputs, key=lambda part: part[0].number)
        self._uses = Counter(source for inputs in self._inputs.values() for source in inputs)
        self._whole = list(dict.fromkeys(node for node, _ in self._sources if node.varies))
        # For one position: the elements computed whichever rows are asked for, and those for each row.
        self.fixed_elements = self._fixed_elements()
        self.row_elements = self._row_elements()

    def evaluate(self, positions: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """From float64 positions (points, dim): (elements, points), with each row's elements together."""
        whole = dict(zip(self._whole, self._interpreter.evaluate(self._whole, positions), strict=True))
        values: dict[Part, torch.Tensor] = {}
        for node, axis in self._sources:
            value = whole[node] if node.varies else self._interpreter.fold(node)[None]
            values[node, axis] = value if axis is None else value.narrow(axis + 1, start, stop - start)
        uses = self._uses.copy()
        for part in self._order:
            values[part] = _compute(part, [values[source] for source in self._inputs[part]], stop - start)
            for source in self._inputs[part]:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
        result = values[self._root]
        result = result if self.axis is None else result.movedim(self.axis + 1, 1)
        return result.reshape(len(result), -1).expand(len(positions), -1).T

    def _fixed_elements(self) -> int:
        """The whole values, and the most that the interpreter holds on its way to them."""
        nodes = [node for node in ancestors(self._whole) if node.varies]
        inputs: dict[Part, list[Part]] = {(node, None): [(x, None) for x in node.inputs] for node in nodes}
        sizes: dict[Part, int] = {(node, None): node.size for node in nodes}
        return sum(node.size for node in self._whole) + _peak(inputs, sizes)

    def _row_elements(self) -> int:
        sizes = {part: part[0].size // self.count for part in self._order}
        return self.row_size + _peak({part: self._inputs[part] for part in self._order}, sizes)


def _peak(inputs: dict[Part, list[Part]], sizes: dict[Part, int]) -> int:
    """The most elements alive at once, if values are made in this order and freed after their last use."""
    sizes = {part: size for part, size in sizes.items() if part[0].op is not Op.BROADCAST}
    uses = Counter(source for sources in inputs.values() for source in sources)
    alive = peak = 0
    for part, sources in inputs.items():
        alive += sizes.get(part, 0)
        # An operation may need a temporary as large as its result.
        peak = max(peak, alive + (0 if part[0].op in VIEWS else sizes.get(part, 0)))
        for source in sources:
            uses[source] -= 1
            alive -= 0 if uses[source] else sizes.get(source, 0)
    return peak


def _input_axes(node: Node, axis: int) -> list[int | None] | None:
    """The axis of rows in each input, or None if a row of `node` needs other rows of an input."""
    rank = len(node.shape)
    if not node.inputs:
        return None
    if OPERATIONS[node.op].elementwise or node.op is Op.BROADCAST:
        places = [(x, axis - rank + len(x.shape)) for x in node.inputs]
        return [at if at >= 0 and x.shape[at] == node.shape[axis] else None for x, at in places]
    shape = node.inputs[0].shape
    match node.op:
        case Op.RESHAPE:
            for at, length in enumerate(shape):
                if length == node.shape[axis] and math.prod(shape[:at]) == math.prod(node.shape[:axis]):
                    return [at]
        case Op.TRANSPOSE:
            return [node.attributes[axis]]
        case Op.SLICE | Op.CONCAT | Op.CUMSUM if axis != node.axis:
            return [axis] * len(node.inputs)
        case Op.GATHER:
            return [None, 0] if axis == node.axis else [axis, None]
        case Op.SUM | Op.REDUCE_MAX | Op.LOGSUMEXP:
            return [[at for at in range(len(shape)) if at not in node.attributes][axis]]
        case Op.MATMUL:
            return [None if axis == rank - 1 else axis, None if axis == rank - 2 else axis]
    return None


def _compute(part: Part, inputs: list[torch.Tensor], rows: int) -> torch.Tensor:
    node, axis = part
    assert axis is not None
    if node.op is Op.MATMUL:
        # With data as one factor this is one large product, where `@` would make one for each position.
        return torch.einsum("...mk,...kn->...mn", *inputs)
    shaped = node.op in (Op.BROADCAST, Op.RESHAPE)
    attributes = replaced(node.shape, axis, rows) if shaped else node.attributes
    return OPERATIONS[node.op].torch_form(*inputs, *attributes)
