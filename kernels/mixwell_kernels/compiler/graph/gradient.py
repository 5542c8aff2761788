"""Reverse-mode differentiation, from graph to graph."""

import functools
import heapq
import operator
from collections import defaultdict
from dataclasses import dataclass, field

from mixwell_kernels.compiler.graph.deadline import with_deadline
from mixwell_kernels.compiler.graph.interpret import Interpreter
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Node, Parts, replaced
from mixwell_kernels.compiler.graph.op import Op


@with_deadline
def gradients(value: Node, parameters: list[Node], interpreter: Interpreter) -> list[Node]:
    """The gradient of a scalar with respect to each parameter."""
    sweep = Sweep(interpreter)
    sweep.add(value, value.graph.constant(1.0), False)
    sweep.run()
    return [sweep.adjoint(parameter) for parameter in parameters]


class Sweep:
    """Passes adjoints back, always from the latest node that has one."""

    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.adjoints: dict[Node, Node] = {}
        self.branched: set[Node] = set()  # behind a `where`; see `Operation.masked`
        self.slices: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)  # of a node, with their adjoints
        self._parts: dict[Node, list[Node]] = defaultdict(list)
        self._pending: dict[int, Node] = {}
        self._order: list[int] = []  # a heap of the pending nodes' numbers, negated

    def adjoint(self, node: Node) -> Node:
        return self.adjoints.get(node) or node.graph.constant(0.0, node.shape)

    def add(self, node: Node, part: Node, branched: bool) -> None:
        if node.varies:
            self._parts[node].append(part)
            self.enqueue(node, branched)

    def enqueue(self, node: Node, branched: bool) -> None:
        if branched:
            self.branched.add(node)
        if node.number not in self._pending:
            self._pending[node.number] = node
            heapq.heappush(self._order, -node.number)

    def run(self, since: int = 0, frozen: Node | None = None) -> None:
        """Stops before number `since`. The results of the node `frozen` count as constants."""
        while self._order and -self._order[0] >= since:
            node = self._pending.pop(-heapq.heappop(self._order))
            parts = self._parts.pop(node, []) + _padded(node, self.slices.pop(node, []))
            if frozen in node.inputs:
                continue
            if parts:  # a node with several results has no adjoint of its own
                self.adjoints[node] = functools.reduce(operator.add, parts)
            operation, branched = OPERATIONS[node.op], node in self.branched
            if isinstance(operation, Propagating):
                operation.propagate(self, node, branched)
            elif node.inputs:
                g = self.adjoints[node]
                found = zip(node.inputs, operation.gradient(g, node, *node.inputs), strict=True)
                wanted: Parts = [part if source.varies else None for source, part in found]
                if branched and any(wanted):
                    wanted = operation.masked(wanted, g, node, self.interpreter.fold)
                for source, part in zip(node.inputs, wanted, strict=True):
                    if part:
                        self.add(source, part, branched or node.op is Op.WHERE)


class Propagating:
    """For an operation whose gradient needs the sweep itself. `propagate` takes the place of `gradient`."""

    def propagate(self, sweep: Sweep, node: Node, branched: bool) -> None:
        raise NotImplementedError


@dataclass
class _DisjointSlices:
    axis: int
    end: int = 0
    pieces: list[Node] = field(default_factory=list)  # their adjoints, and the zeros between them


def _padded(whole: Node, slices: list[tuple[Node, Node]]) -> list[Node]:
    """Slices' adjoints at the shape of their input. Disjoint ones share one concatenation.

    Otherwise a model that reads n elements one by one would have a gradient of n * n additions.
    """

    def zeros(group: _DisjointSlices, until: int) -> Node:
        return whole.graph.constant(0.0, replaced(whole.shape, group.axis, until - group.end))

    groups: list[_DisjointSlices] = []
    for node, adjoint in sorted(slices, key=lambda pair: pair[0].attributes):
        axis, start, stop = node.attributes
        group = next((each for each in groups if each.axis == axis and each.end <= start), None)
        if not group:
            groups.append(group := _DisjointSlices(axis))
        group.pieces += [zeros(group, start), adjoint]
        group.end = stop
    apply = whole.graph.apply
    return [apply(Op.CONCAT, [*x.pieces, zeros(x, whole.shape[x.axis])], [x.axis]) for x in groups]
