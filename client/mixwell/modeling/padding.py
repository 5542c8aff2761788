"""Builds a template's graph at a capacity, so that it gives each shorter data set's own density.

On an axis of rows the true entries come first. The padding after them repeats the last true entry, so it is
finite, and valid as an index, wherever that entry is. Operations that treat each row alone keep this so.
Those that combine rows get a mask. After a slice or a running sum the padding is something else, and a
gather restores it before any other operation reads it.
"""

# ruff: noqa: SIM905 (lists of names read better as words)

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.row_laws import Length, NotPaddable, PerSet, Rows, true_places
from mixwell.modeling.templates import Output, Template, TemplateNode
from mixwell.v1 import graph_pb2

# With one axis of rows, these treat each row alone. A square matrix cannot have just one.
_ROW_WISE = frozenset(
    """neg reciprocal sqrt exp log log1p expm1 sin cos atan tanh abs sign floor sigmoid softplus lgamma
    digamma erf erfc erfcx log_ndtr logical_not add sub mul div pow xlogy logaddexp maximum minimum less
    less_equal equal logical_and logical_or erfinv ndtri i0e i1e stop_gradient gammainc gammaincc betainc
    where broadcast transpose cholesky inverse log_abs_det det_sign triangular_solve carry step
    eigenvalues eigenvectors matrix_exp discrete_lyapunov""".split()
)
_NEUTRAL = {"sum": 0.0, "reduce_max": -math.inf, "logsumexp": -math.inf}


class PaddedGraph:
    """The arrays of `graph` that differ between data sets are placeholders, until `fill` sets them."""

    def __init__(self, template: Template, capacity: int) -> None:
        self.graph = Graph()
        self.inputs: dict[str, int | None] = {}  # the user's arrays that it reads, and their axes of rows
        self.computed: dict[str, PerSet] = {}  # the data that follow from the number of rows
        self.row_axes: dict[str, int] = {}
        self._nodes, self._capacity = template.nodes, capacity
        self._values: list[Value] = []  # for each node of the template
        self._unrepeated: set[int] = set()  # nodes whose padding does not repeat their last true row
        self._open_scans: list[frozenset[int]] = []  # for each node, the scans in whose step it is
        self._names: dict[Any, Value] = {}  # masks and indices, each made once
        self._last_carries: dict[tuple[int, int], int] = {}  # by scan and carry, the result that holds it
        for node in template.nodes:
            self.graph.source = node.original.source
            self._open_scans.append(self._scans_around(node))
            self._values.append(self._build(node))
        self.graph.source = ""
        self._add_outputs(template)
        for warning in template.trace.message.warnings:
            self.graph.warn(warning)

    def fill(self, data: dict[str, NDArray[Any]]) -> None:
        self.graph._data.update(data)

    def _add_outputs(self, template: Template) -> None:
        for term in template.terms:
            value, node = self._repeated(term.node), self._nodes[term.node]
            if node.row_axis is not None and term.role != graph_pb2.TERM_ROLE_REQUIREMENT:
                value = value * self._mask(node)
            self.graph._message.terms.add(name=term.name, node=value.node, role=term.role)
        for variable in template.variables:
            self.graph.derived(variable.name, self._values[variable.node])
        likelihoods = [term for term in template.terms if term.role == graph_pb2.TERM_ROLE_LIKELIHOOD]
        self.row_axes = self._reported_axes([*likelihoods, *template.variables])

    def _reported_axes(self, outputs: list[Output]) -> dict[str, int]:
        axes: dict[str, int | None] = {}
        for output in outputs:
            node = self._nodes[output.node]
            ambiguous = axes.setdefault(output.name, node.row_axis) != node.row_axis
            if ambiguous or (node.row_axis is not None and _length(node).per_row != 1):
                raise NotPaddable(f"the padding of {output.name!r} could not be removed from the results")
        return {name: axis for name, axis in axes.items() if axis is not None}

    def _scans_around(self, node: TemplateNode) -> frozenset[int]:
        scans = frozenset[int]().union(*(self._open_scans[x] for x in node.inputs))
        if node.op in ("carry", "step"):
            return scans | {node.attributes[0].offset}
        return scans - {node.attributes[0].offset} if node.op in ("scan", "ode") else scans

    def _build(self, node: TemplateNode) -> Value:
        if not node.inputs:
            return self._leaf(node)
        sources = [self._nodes[x] for x in node.inputs]
        if node.op in ("scan", "result"):
            return self._scan(node) if node.op == "scan" else self._result(node, sources[0])
        follows = any(x.row_axis is not None for x in (node, *sources))
        if node.op in _ROW_WISE or not (follows or any(x.per_row for x in node.attributes)):
            return self._same(node)
        if node.op not in _RULES:
            raise NotPaddable(f"there is no rule to pad {node.op}")
        return _RULES[node.op](self, node, sources[0])

    def _leaf(self, node: TemplateNode) -> Value:
        original, shape, compute = node.original, self._shape(node), node.compute
        if node.op == "input":
            self.inputs[original.name] = node.row_axis
            return self.graph.data(original.name, np.zeros(shape))
        if compute is not None:
            return self._per_set(len(self._values), shape, lambda rows: compute(rows, self._capacity))
        if node.op == "parameter":
            return self.graph.node("parameter", [], (), shape, name=original.name)
        return self.graph.value(original.value if original.op == "constant" else node.array)

    def _shape(self, node: TemplateNode) -> tuple[int, ...]:
        return tuple(length.at(self._capacity) for length in node.shape)

    def _same(self, node: TemplateNode, inputs: list[Value] | None = None) -> Value:
        """The same operation, at the capacity."""
        inputs = [self._repeated(x) for x in node.inputs] if inputs is None else inputs
        attributes = [attribute.at(self._capacity) for attribute in node.attributes]
        return self.graph.node(node.op, inputs, attributes, self._shape(node))

    def _per_set(self, key: Any, shape: tuple[int, ...], compute: PerSet) -> Value:
        if key not in self._names:
            name = f"#rows{len(self.computed)}"
            self.computed[name] = compute
            self._names[key] = self.graph.data(name, np.zeros(shape))
        return self._names[key]

    def _flags(self, length: Length, true: Length) -> Value:
        """Along an axis of this length, 1 at the first `true` places and then 0."""
        places = np.arange(length.at(self._capacity))
        key = "flags", length, true
        return self._per_set(key, places.shape, lambda rows: (places < true.at(rows)[:, None]).astype(float))

    def _mask(self, node: TemplateNode) -> Value:
        assert node.row_axis is not None
        flags = self._flags(_length(node), _length(node))
        return flags.reshape((flags.size, *[1] * (len(node.shape) - node.row_axis - 1)))

    def _masked(self, number: int, neutral: float) -> Value:
        """A product would turn an infinite last row into NaN, though the model may yet discard it."""
        return self._mask(self._nodes[number]).where(self._values[number], neutral)

    def _places(self, start: Length, length: Length) -> Value:
        """Indices from `start`, which stop rising at the last true one."""

        def compute(rows: Rows) -> NDArray[Any]:
            return start.at(rows)[:, None] + true_places(length, rows, self._capacity)

        return self._per_set(("places", start, length), (length.at(self._capacity),), compute)

    def _repeated(self, number: int) -> Value:
        value, node = self._values[number], self._nodes[number]
        if number not in self._unrepeated:
            return value
        assert node.row_axis is not None
        return value.take(self._places(Length(0, 0), _length(node)), node.row_axis)

    def _with_other_padding(self, node: TemplateNode, inputs: list[Value]) -> Value:
        if node.row_axis is not None:
            self._unrepeated.add(len(self._values))
        return self._same(node, inputs)

    def _reduce(self, node: TemplateNode, source: TemplateNode) -> Value:
        if node.row_axis is not None:
            return self._same(node)
        return self._same(node, [self._masked(node.inputs[0], _NEUTRAL[node.op])])

    def _reshape(self, node: TemplateNode, source: TemplateNode) -> Value:
        if node.row_axis is None or source.row_axis is None:
            raise NotPaddable("an empty array is reshaped")
        before = [math.prod(self._shape(x)[: x.row_axis]) for x in (node, source)]
        if before[0] != before[1]:
            raise NotPaddable("a reshape would move padding among the true rows")
        if _length(node) == _length(source) and node.inputs[0] not in self._unrepeated:
            return self._same(node)
        return self._with_other_padding(node, [self._values[node.inputs[0]]])

    def _slice(self, node: TemplateNode, source: TemplateNode) -> Value:
        (axis, start, stop), value = node.attributes, self._values[node.inputs[0]]
        if axis.offset != source.row_axis:
            if start.per_row or stop.per_row:
                raise NotPaddable("a slice of a fixed axis follows the rows")
            return self._same(node)
        if start.per_row:
            return value.take(self._places(start, node.shape[axis.offset]), axis.offset)
        if stop == _length(source) and node.inputs[0] not in self._unrepeated:
            return self._same(node)
        return self._with_other_padding(node, [value])

    def _concat(self, node: TemplateNode, _: TemplateNode) -> Value:
        axis, joined = node.attributes[0].offset, self._same(node)
        lengths = [self._nodes[x].shape[axis] for x in node.inputs[:-1]]
        if not any(length.per_row for length in lengths):  # only the last piece can have padding
            return joined

        def without_inner_padding(rows: Rows) -> NDArray[Any]:
            places = true_places(node.shape[axis], rows, self._capacity)
            moved, end = places.copy(), np.zeros((len(rows), 1), int)
            for length in lengths:
                true = length.at(rows)[:, None]
                end = end + true
                moved += (places >= end) * (length.at(self._capacity) - true)
            return moved

        return joined.take(
            self._per_set(len(self._values), (joined.shape[axis],), without_inner_padding), axis
        )

    def _gather(self, node: TemplateNode, source: TemplateNode) -> Value:
        if node.attributes[0].offset != source.row_axis:
            return self._same(node)
        values, index = self._values[node.inputs[0]], self._repeated(node.inputs[1])
        if self._open_scans[node.inputs[1]]:
            raise NotPaddable("a scan's step picks rows by index")
        # The server's own check of the indices would let them reach into the padding.
        length = self._per_set(("length", _length(source)), (), _length(source).at)
        self.graph.require("the check that an index is below the number of rows", index < length)
        return self._same(node, [values, index])

    def _scatter(self, node: TemplateNode, source: TemplateNode) -> Value:
        axis, groups = node.attributes
        if groups.per_row:
            raise NotPaddable("the number of groups follows the rows")
        if axis.offset != source.row_axis:
            return self._same(node)
        return self._same(node, [self._masked(node.inputs[0], 0.0), self._repeated(node.inputs[1])])

    def _cumsum(self, node: TemplateNode, source: TemplateNode) -> Value:
        if node.attributes[0].offset != source.row_axis:
            return self._same(node)
        return self._with_other_padding(node, [self._masked(node.inputs[0], 0.0)])

    def _matmul(self, node: TemplateNode, left: TemplateNode) -> Value:
        if left.row_axis != len(left.shape) - 1:
            return self._same(node)
        return self._same(node, [self._masked(x, 0.0) for x in node.inputs])

    def _ode(self, node: TemplateNode, state: TemplateNode) -> Value:
        """Times that repeat the last give states that repeat the last."""
        if state.row_axis is not None or any(self._nodes[x].row_axis is not None for x in self._flow(node)):
            raise NotPaddable("the state or the flow of a differential equation has an axis of rows")
        return self._same(node)

    def _flow(self, node: TemplateNode) -> list[int]:
        number = node.attributes[0].offset
        return [at for at, scans in enumerate(self._open_scans) if number in scans]

    def _scan(self, node: TemplateNode) -> Value:
        """Over rows, the carries stop one step early, so each step in the padding repeats the last true one.

        What that step returns is the last carry, which is therefore read from a further output.
        """
        number, steps, count, reverse = node.attributes
        inputs, carries = [self._repeated(x) for x in node.inputs], count.offset
        if not steps.per_row or not carries:
            return self._same(node, inputs)
        if reverse.offset or any(self._nodes[x].row_axis is not None for x in node.inputs):
            raise NotPaddable("a scan runs backwards over the rows, or carries them")
        flags = self._flags(steps, Length(steps.per_row, steps.offset - 1))
        advances = self.graph.node("step", [flags], [number.offset], ())
        scan = len(self._values)
        read = {x.attributes[0].offset for x in self._nodes if x.op == "result" and x.inputs == (scan,)}
        for place in range(carries):
            following = inputs[carries + place]
            inputs[carries + place] = advances.where(following, inputs[place])
            if place in read:
                self._last_carries[scan, place] = len(inputs) - carries
                inputs.append(following)
        return self._same(node, inputs)

    def _result(self, node: TemplateNode, scan: TemplateNode) -> Value:
        place = self._last_carries.get((node.inputs[0], node.attributes[0].offset))
        if place is None:
            return self._same(node)
        shape = (scan.attributes[1].at(self._capacity), *self._shape(node))
        return self.graph.node("result", [self._values[node.inputs[0]]], [place], shape)[-1]


# For nodes that read or make an axis of rows. A rule takes the node and its first input.
_RULES: dict[str, Callable[[PaddedGraph, TemplateNode, TemplateNode], Value]] = {
    **dict.fromkeys(_NEUTRAL, PaddedGraph._reduce),
    "reshape": PaddedGraph._reshape,
    "slice": PaddedGraph._slice,
    "concat": PaddedGraph._concat,
    "gather": PaddedGraph._gather,
    "scatter": PaddedGraph._scatter,
    "cumsum": PaddedGraph._cumsum,
    "matmul": PaddedGraph._matmul,
    "ode": PaddedGraph._ode,
}


def _length(node: TemplateNode) -> Length:
    """Of its axis of rows."""
    assert node.row_axis is not None
    return node.shape[node.row_axis]


def stack_padded(arrays: list[NDArray[Any]], axis: int | None, capacity: int) -> NDArray[Any]:
    """The data sets' arrays, of one dtype, along a new first axis, each with its last row repeated."""
    if axis is None:
        return np.stack(arrays)
    shape = arrays[0].shape
    stacked = np.empty((len(arrays), *shape[:axis], capacity, *shape[axis + 1 :]), arrays[0].dtype)
    for padded, array in zip(stacked.swapaxes(1, axis + 1), arrays, strict=True):
        own = array.swapaxes(0, axis)
        padded[: len(own)], padded[len(own) :] = own, own[-1]
    return stacked
