"""One graph for any number of rows, from symbolic traces at a few row counts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.row_laws import (
    Length,
    NotPaddable,
    Rows,
    all_equal,
    fit_constant,
    fit_length,
    fit_progression,
)
from mixwell.modeling.symbolic import SymbolicTrace
from mixwell.v1 import graph_pb2

Twins = tuple[int, ...]  # a node's number in each trace
_HAVE_LENGTHS = ("reshape", "broadcast", "slice", "scatter", "scan")  # among their attributes


@dataclass(frozen=True)
class TemplateNode:
    """Besides the graph's operations, `op` may be one of three kinds of data.

    An "input" is the user's, a "fixed" array is the same for all data sets, and a "computed" one follows
    from the number of rows.
    """

    op: str
    inputs: tuple[int, ...]
    attributes: tuple[Length, ...]
    shape: tuple[Length, ...]
    row_axis: int | None  # the one axis whose length follows the rows
    original: graph_pb2.Node  # in the first trace
    array: NDArray[Any] | None = None  # if fixed
    compute: Callable[[Rows, int], NDArray[Any]] | None = None  # from row counts and a capacity, if computed


class Output(NamedTuple):
    name: str
    node: int
    role: Any = None  # of a term


@dataclass(frozen=True)
class Template:
    nodes: list[TemplateNode]  # each after its inputs
    terms: list[Output]
    variables: list[Output]
    trace: SymbolicTrace  # the first


def fit_template(counts: Sequence[int], traces: Sequence[SymbolicTrace], inputs: Collection[str]) -> Template:
    """Raises NotPaddable unless the traces differ only as the laws of `row_laws` allow.

    Traces are matched from their outputs backwards, and not by number: a graph makes equal nodes once, and
    two nodes may be equal at one row count only.
    """
    graphs = [trace.message for trace in traces]
    _require_same([[(t.name, t.role) for t in graph.terms] for graph in graphs], "terms")
    _require_same([[v.name for v in graph.variables] for graph in graphs], "variables")
    parameters = [[at for at, node in enumerate(graph.nodes) if node.op == "parameter"] for graph in graphs]
    _require_same([len(numbers) for numbers in parameters], "parameters")
    terms = list(zip(*([t.node for t in graph.terms] for graph in graphs), strict=True))
    variables = list(zip(*([v.node for v in graph.variables] for graph in graphs), strict=True))
    sources = _matched(graphs, [*zip(*parameters, strict=True), *terms, *variables])
    numbers = {twins: number for number, twins in enumerate(sorted(sources))}
    nodes = [
        _fit_node(counts, traces, twins, tuple(numbers[x] for x in sources[twins]), inputs)
        for twins in numbers
    ]
    if not all(_fits_inputs(node, [nodes[x].shape for x in node.inputs]) for node in nodes):
        raise NotPaddable("an axis of rows meets one of a fixed length")
    return Template(
        nodes,
        [Output(t.name, numbers[twins], t.role) for t, twins in zip(graphs[0].terms, terms, strict=True)],
        [Output(v.name, numbers[twins]) for v, twins in zip(graphs[0].variables, variables, strict=True)],
        traces[0],
    )


def _require_same(found: Sequence[Any], what: str) -> None:
    if any(other != found[0] for other in found):
        raise NotPaddable(f"the traces differ in their {what}")


def _fits_inputs(node: TemplateNode, shapes: list[tuple[Length, ...]]) -> bool:
    """`Graph` leaves these checks to the server, so a trace may succeed at a row count that cannot be."""

    def following(shape: Sequence[Length], skipped: int = -1) -> set[tuple[int, Length]]:
        return {(len(shape) - axis, x) for axis, x in enumerate(shape) if x.per_row and axis != skipped}

    if node.op == "concat":
        axis = node.attributes[0].offset
        return all(following(shape, axis) == following(node.shape, axis) for shape in shapes)
    if node.op == "matmul":
        inner = shapes[0][-1], shapes[1][-2]
        return inner[0] == inner[1] or not any(x.per_row for x in inner)
    if node.op == "broadcast":
        pairs = zip(shapes[0][::-1], node.shape[::-1], strict=False)
        return all(x in (y, Length(0, 1)) or not (x.per_row or y.per_row) for x, y in pairs)
    return True


def _matched(graphs: Sequence[graph_pb2.Graph], outputs: list[Twins]) -> dict[Twins, list[Twins]]:
    """The inputs of every node that the outputs read."""
    sources: dict[Twins, list[Twins]] = {}
    pending = list(outputs)
    while pending:
        if (twins := pending.pop()) not in sources:
            inputs = [graph.nodes[number].inputs for graph, number in zip(graphs, twins, strict=True)]
            _require_same([len(numbers) for numbers in inputs], "operations")
            sources[twins] = list(zip(*inputs, strict=True))
            pending += sources[twins]
    return sources


def _fit_node(
    counts: Sequence[int],
    traces: Sequence[SymbolicTrace],
    twins: Twins,
    sources: tuple[int, ...],
    inputs: Collection[str],
) -> TemplateNode:
    nodes = [trace.message.nodes[number] for trace, number in zip(traces, twins, strict=True)]
    kinds = [_kind(node, inputs) for node in nodes]
    _require_same(kinds, "operations")
    op = kinds[0][0]
    shape = tuple(fit_length(counts, lengths) for lengths in zip(*(x.shape for x in nodes), strict=True))
    attributes = tuple(fit_length(counts, each) for each in zip(*(x.attributes for x in nodes), strict=True))
    if op not in _HAVE_LENGTHS and any(attribute.per_row for attribute in attributes):
        raise NotPaddable(f"the axes of {op} follow the rows")
    axes = [axis for axis, length in enumerate(shape) if length.per_row]
    if len(axes) > 1 or (axes and (op == "parameter" or any(0 in node.shape for node in nodes))):
        raise NotPaddable("a parameter has an axis of rows, or a value has two, or an empty one")
    row_axis = axes[0] if axes else None
    if op != "fixed":
        return TemplateNode(op, sources, attributes, shape, row_axis, nodes[0])
    arrays = [
        np.array(node.value) if node.op == "constant" else trace.arrays[node.name]
        for trace, node in zip(traces, nodes, strict=True)
    ]
    if row_axis is not None:
        compute = fit_progression(counts, arrays, row_axis, shape[row_axis])
    elif all_equal(arrays):
        return TemplateNode("fixed", (), (), shape, None, nodes[0], array=arrays[0])
    else:
        law = fit_constant(counts, arrays)
        compute = lambda rows, _: law(rows)  # noqa: E731
    if all(array.dtype.kind != "f" for array in arrays):
        compute = _rounded(compute)
    return TemplateNode("computed", (), (), shape, row_axis, nodes[0], compute=compute)


def _kind(node: graph_pb2.Node, inputs: Collection[str]) -> tuple[str, str, int, int]:
    """A number is a constant or unnamed data, according to its value."""
    op, name = node.op, node.name
    if op == "data" and name in inputs:
        op = "input"
    elif op in ("data", "constant"):
        op, name = "fixed", ""
    return op, name, len(node.shape), len(node.attributes)


def _rounded(compute: Callable[[Rows, int], NDArray[Any]]) -> Callable[[Rows, int], NDArray[Any]]:
    return lambda rows, capacity: np.rint(compute(rows, capacity)).astype(np.int64)
