"""Reverse-mode differentiation, from graph to graph."""

import functools
import operator
from collections import defaultdict

from mixwell_kernels.compiler.graph import Node, ancestors
from mixwell_kernels.compiler.interpret import Interpreter
from mixwell_kernels.compiler.operations import OPERATIONS

_NEVER_UNDEFINED = ("add", "where", "select")


def gradients(value: Node, parameters: list[Node], folder: Interpreter) -> list[Node]:
    """The gradient of a scalar with respect to each parameter."""
    graph = value.graph
    adjoints: dict[Node, list[Node]] = defaultdict(list, {value: [graph.constant(1.0)]})
    slices: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
    # Behind a `where`, an adjoint of zero marks the untaken branch, whose slope may be NaN or infinite.
    branched: set[Node] = set()
    found: dict[Node, Node] = {}
    for node in reversed(ancestors([value])):
        parts = adjoints.pop(node, []) + _padded(node, slices.pop(node, []))
        if not parts or not node.varies:
            continue
        adjoint = found[node] = functools.reduce(operator.add, parts)
        if node.op == "where" or node in branched:
            branched.update(node.inputs)
        if node.op == "slice":
            slices[node.inputs[0]].append((node, adjoint))
        elif node.inputs and (operation := OPERATIONS[node.op]).gradient:
            guard = node in branched and operation.elementwise and node.op not in _NEVER_UNDEFINED
            contributions = operation.gradient(adjoint, node, *node.inputs)
            if node in branched and node.op == "matmul" and not _has_finite_data(node, folder):
                contributions = _guarded_matmul(adjoint, *node.inputs)
            for source, part in zip(node.inputs, contributions, strict=True):
                if part is not None and source.varies:
                    adjoints[source].append(adjoint.where(part, 0.0) if guard else part)
    return [found.get(parameter) or graph.constant(0.0, parameter.shape) for parameter in parameters]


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
