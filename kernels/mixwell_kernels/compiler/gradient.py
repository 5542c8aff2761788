"""Reverse-mode differentiation, from graph to graph."""

import functools
import heapq
import operator
from collections import defaultdict

from mixwell_kernels.compiler.graph import Node
from mixwell_kernels.compiler.interpret import Interpreter
from mixwell_kernels.compiler.matrices import MATRIX_OPERATIONS
from mixwell_kernels.compiler.operations import OPERATIONS
from mixwell_kernels.compiler.recurrence import Recurrence, Steps, histories_of, scan

_NEVER_UNDEFINED = ("add", "where", "select")


def gradients(value: Node, parameters: list[Node], folder: Interpreter) -> list[Node]:
    """The gradient of a scalar with respect to each parameter."""
    sweep = _Sweep(folder)
    sweep.add(value, value.graph.constant(1.0), False)
    sweep.run()
    return [sweep.adjoint(parameter) for parameter in parameters]


class _Sweep:
    """Passes adjoints back, always from the latest node that has one."""

    def __init__(self, folder: Interpreter) -> None:
        self._folder = folder
        self._pending: dict[int, Node] = {}
        self._order: list[int] = []
        self._parts: dict[Node, list[Node]] = defaultdict(list)
        self._slices: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
        self._found: dict[Node, Node] = {}
        # Behind a `where`, an adjoint of zero marks the untaken branch, whose slope may be NaN or infinite.
        self._branched: set[Node] = set()

    def adjoint(self, node: Node) -> Node:
        return self._found.get(node) or node.graph.constant(0.0, node.shape)

    def add(self, node: Node, part: Node, branched: bool) -> None:
        if node.varies:
            self._parts[node].append(part)
            self._visit(node, branched)

    def run(self, since: int = 0, solved: Node | None = None) -> None:
        """Stops before number `since`. The histories of the recurrence `solved` count as constants."""
        while self._order and -self._order[0] >= since:
            node = self._pending.pop(-heapq.heappop(self._order))
            if node.op == "recurrence":
                self._through_recurrence(node)
                continue
            parts = self._parts.pop(node, []) + _padded(node, self._slices.pop(node, []))
            if node.op == "history" and node.inputs[0] is solved:
                continue
            adjoint = self._found[node] = functools.reduce(operator.add, parts)
            branched = node in self._branched
            if node.op == "slice":
                self._slices[node.inputs[0]].append((node, adjoint))
            if node.op in ("slice", "history"):
                self._visit(node.inputs[0], branched)
            elif node.inputs:
                for source, part in self._contributions(node, adjoint, branched):
                    self.add(source, part, branched or node.op == "where")

    def _visit(self, node: Node, branched: bool) -> None:
        if branched:
            self._branched.add(node)
        if node.number not in self._pending:
            self._pending[node.number] = node
            heapq.heappush(self._order, -node.number)

    def _contributions(self, node: Node, adjoint: Node, branched: bool) -> list[tuple[Node, Node]]:
        operation = OPERATIONS[node.op]
        if not operation.gradient:
            return []
        parts, guard = operation.gradient(adjoint, node, *node.inputs), None
        if branched and node.op == "matmul" and not _has_finite_data(node, self._folder):
            parts = _guarded_matmul(adjoint, *node.inputs)
        elif branched and node.op in MATRIX_OPERATIONS:
            batch = node.inputs[0].shape[:-2]
            guard = adjoint.apply("abs").sum(*range(len(batch), len(node.shape))).reshape(*batch, 1, 1)
        elif branched and operation.elementwise and node.op not in _NEVER_UNDEFINED:
            guard = adjoint
        return [
            (source, guard.where(part, 0.0) if guard else part)
            for source, part in zip(node.inputs, parts, strict=True)
            if part is not None and source.varies
        ]

    def _through_recurrence(self, node: Node) -> None:
        """The states' adjoints are a scan the other way. With them, all steps are differentiated at once."""
        loop: Recurrence = node.attributes[0]
        time, histories = loop.time, histories_of(node)
        branched = node in self._branched or any(each.op == "where" for each in loop.body)
        direct = [self.adjoint(history) for history in histories]
        for history in histories:
            self._found.pop(history, None)
        arguments = loop.sequences(node.inputs)
        arguments |= zip(loop.carries, map(time.before, histories), strict=True)

        later, own = ([node.graph.argument(*x.shape) for x in loop.carries] for _ in range(2))
        step = _Sweep(self._folder)
        for following, adjoint in zip(loop.following, later, strict=True):
            step.add(following, adjoint, branched)
        step.run(loop.carries[0].number)
        earlier = [step.adjoint(carry) + part for carry, part in zip(loop.carries, own, strict=True)]
        sequences = arguments | dict(zip(own, map(time.before, direct), strict=True))
        adjoints = scan(later, [time.last(x) for x in direct], earlier, sequences, time.backwards()).histories

        steps = Steps(time.steps, arguments)
        for start, following, adjoint in zip(loop.starts(node.inputs), loop.following, adjoints, strict=True):
            self.add(start, time.first(adjoint), branched)
            self.add(steps.all(following), time.after(adjoint), branched)
        self.run(node.number + 1, node)


def _has_finite_data(product: Node, folder: Interpreter) -> bool:
    return any(not factor.varies and folder.fold(factor).isfinite().all() for factor in product.inputs)


def _guarded_matmul(adjoint: Node, a: Node, b: Node) -> list[Node]:
    """A product's gradient that skips dropped entries, whose rows may hold NaN."""
    *batch, m, k = a.shape
    n, axis = b.shape[-1], len(batch)
    g = adjoint.reshape(*batch, m, 1, n)
    return [
        g.where(g * b.reshape(*batch, 1, k, n), 0.0).sum(axis + 2),
        g.where(g * a.reshape(*batch, m, k, 1), 0.0).sum(axis),
    ]


def _padded(whole: Node, slices: list[tuple[Node, Node]]) -> list[Node]:
    """Slices' adjoints at the shape of their input. Disjoint ones share one concatenation.

    Otherwise a model that reads n elements one by one would have a gradient of n * n additions.
    """

    def zeros(axis: int, length: int) -> Node:
        return whole.graph.constant(0.0, (*whole.shape[:axis], length, *whole.shape[axis + 1 :]))

    layers: list[tuple[int, list[Node]]] = []
    ends: list[int] = []
    for node, adjoint in sorted(slices, key=lambda pair: pair[0].attributes):
        axis, start, stop = node.attributes
        free = next((i for i, end in enumerate(ends) if layers[i][0] == axis and end <= start), len(layers))
        if free == len(layers):
            layers.append((axis, []))
            ends.append(0)
        layers[free][1].extend([zeros(axis, start - ends[free]), adjoint])
        ends[free] = stop
    return [
        whole.graph.apply("concat", [*pieces, zeros(axis, whole.shape[axis] - end)], [axis])
        for (axis, pieces), end in zip(layers, ends, strict=True)
    ]
