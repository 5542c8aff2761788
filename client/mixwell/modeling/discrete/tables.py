"""Computes nodes at many settings of the latents at once. lookups.py says what a table is."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mixwell.modeling.discrete.lookups import (
    Lookup,
    Table,
    apply_once_each,
    as_lookup,
    as_tensor,
    reduce_once_each,
    repeats,
)
from mixwell.modeling.discrete.walk import (
    ELEMENTWISE,
    IN_NUMPY,
    LOOPS,
    OF_MATRICES,
    REDUCTIONS,
    VIEWS,
    Loop,
    Results,
    Walk,
    in_numpy,
    no_rule,
    viewed,
    with_rank,
)
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.pruning import ancestors, value_at
from mixwell.modeling.refusals import FROM_ZERO, Unsupported
from mixwell.modeling.tensors import broadcast, concat, known, lift, literal, move_axis, reads, shrunk, varies
from mixwell.v1 import graph_pb2


class Tables(Walk):
    def __init__(
        self, graph: Graph, count: int, given: Mapping[int, Table], entered: Iterable[int] = ()
    ) -> None:
        """`given` has the tables of some leaves, at `count` settings."""
        super().__init__(graph, given, entered)
        self.count = count
        self._unchanged: dict[int, Table] = {}

    def of(self, x: Value) -> Table:
        table = self._result(x)
        return self._same_everywhere(x.node) if table is None else table

    def value_of(self, x: Value) -> Value:
        """Of shape (count, *x.shape)."""
        return self._whole(self.of(x), (self.count, *x.shape))

    def _whole(self, table: Table, shape: Iterable[int]) -> Value:
        return lift(self.graph, as_tensor(table)).broadcast(shape)

    def _operand(self, number: int, results: Results) -> Table:
        return self._same_everywhere(number) if results[number] is None else results[number]

    def _same_everywhere(self, number: int) -> Table:
        if number not in self._unchanged:
            node = self.nodes[number]
            table: Any = self.constant(number)
            if table is None and node.op in ("broadcast", "reshape"):
                table = self._view(node, self._same_everywhere(node.inputs[0]))
            elif table is None:
                table = value_at(self.graph, number).reshape((1, *node.shape))
            self._unchanged[number] = table
        return self._unchanged[number]

    def _empty(self, node: graph_pb2.Node) -> Table:
        return np.zeros((1, *node.shape))

    def _apply(self, node: graph_pb2.Node, results: Results) -> Table:
        operands = [self._operand(x, results) for x in node.inputs]
        outer, self.graph.source = self.graph.source, node.source
        try:
            if node.op in ELEMENTWISE:
                return self._elementwise(node.op, operands)
            if node.op in VIEWS:
                return self._view(node, *operands)
            if node.op in REDUCTIONS:
                return self._reduce(node, *operands)
            if node.op in OF_MATRICES:
                return self._of_matrices(node, operands)
            if node.op == "gather":
                return self._gather(node, *operands)
            if node.op == "concat":
                return self._concat(node, operands)
            if node.op == "cumsum" or (node.op == "scatter" and operands[1].shape[0] == 1):
                return self._along_axis(node, *operands)
            raise no_rule(node)
        finally:
            self.graph.source = outer

    def _elementwise(self, op: str, operands: list[Table]) -> Table:
        rank = max(len(x.shape) for x in operands) - 1
        operands = [_with_rank(x, rank) for x in operands]
        if op in IN_NUMPY and all(isinstance(x, np.ndarray) for x in operands):
            return in_numpy(op, operands)
        if (
            op == "where"
            and isinstance(operands[0], np.ndarray)
            and (choice := literal(operands[0])) is not None
        ):
            return operands[1 if choice else 2]
        if lookup := apply_once_each(self.graph, op, operands):
            return lookup
        return self.graph.apply(op, *(lift(self.graph, as_tensor(x)) for x in operands))

    def _view(self, node: graph_pb2.Node, table: Table) -> Table:
        shape = self.shape_of(node.inputs[0])
        if not isinstance(table, Lookup) and (view := viewed(table, shape, node)) is not None:
            return view
        lookup = as_lookup(table)
        return Lookup(lookup.source, np.asarray(viewed(lookup.index, shape, node)))

    def _reduce(self, node: graph_pb2.Node, table: Table) -> Table:
        axes = [axis + 1 for axis in node.attributes]
        if not axes:
            return table
        shape = self._written_out(table, node.inputs[0], axes)
        if isinstance(table, np.ndarray) and node.op != "logsumexp":
            return shrunk(
                (np.sum if node.op == "sum" else np.max)(np.broadcast_to(table, shape), tuple(axes))
            )
        if isinstance(table, Lookup) and repeats(table):
            index = np.moveaxis(np.broadcast_to(table.index, shape), axes, range(-len(axes), 0))
            return reduce_once_each(node.op, table.source, index.reshape(*index.shape[: -len(axes)], -1))
        return self._whole(table, shape).reduce(node.op, axes)

    def _written_out(self, table: Table, number: int, axes: Iterable[int]) -> tuple[int, ...]:
        """A table's shape, with the full length of its node on these axes."""
        full, axes = (1, *self.shape_of(number)), set(axes)
        return tuple(full[axis] if axis in axes else n for axis, n in enumerate(table.shape))

    def _of_matrices(self, node: graph_pb2.Node, operands: list[Table]) -> Table:
        batch = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
        shapes = [(*batch, *self.shape_of(x)[-2:]) for x in node.inputs]
        if node.op == "matmul" and all(isinstance(x, np.ndarray) for x in operands):
            return shrunk(np.matmul(*map(np.broadcast_to, operands, shapes)))
        inputs = list(map(self._whole, operands, shapes))
        return self.graph.node(node.op, inputs, node.attributes, (*batch, *node.shape[len(batch) - 1 :]))

    def _concat(self, node: graph_pb2.Node, pieces: list[Table]) -> Table:
        axis = node.attributes[0] + 1
        common = np.broadcast_shapes(*((*x.shape[:axis], 1, *x.shape[axis + 1 :]) for x in pieces))
        shapes = [(*common[:axis], self.shape_of(x)[axis - 1], *common[axis + 1 :]) for x in node.inputs]
        joined = concat(list(map(broadcast, map(as_tensor, pieces), shapes)), axis)
        return shrunk(joined) if known(joined) else joined

    def _along_axis(self, node: graph_pb2.Node, table: Table, index: Table = None) -> Table:
        axis, other = node.attributes[0] + 1, node.attributes[1]
        shape = self._written_out(table, node.inputs[0], [axis])
        if node.op == "scatter":
            return self._whole(table, shape).group_sums(self._whole(index, (1, shape[axis]))[0], other, axis)
        if isinstance(table, np.ndarray) and not other:
            return np.broadcast_to(table, shape).cumsum(axis)
        return self.graph.node("cumsum", [self._whole(table, shape)], (axis, other), shape)

    def _gather(self, node: graph_pb2.Node, source: Table, index: Table) -> Table:
        axis = node.attributes[0] + 1
        length = self.shape_of(node.inputs[0])[axis - 1]
        if isinstance(index, np.ndarray):
            if (wrong := index[~((index >= 0) & (index < length))]).size:
                raise Unsupported(
                    f"a value of a discrete latent makes the index {wrong[0]:g}, which is out of range for "
                    f"size {length}. {FROM_ZERO}"
                )
            if isinstance(source, np.ndarray):
                return taken(source, index, axis)
            return Lookup((lookup := as_lookup(source)).source, taken(lookup.index, index, axis))
        source = self._whole(source, self._written_out(source, node.inputs[0], [axis]))
        index, (lead, *before), after = as_tensor(index), source.shape[:axis], source.shape[axis + 1 :]
        places = index + np.arange(lead)[:, None] * length if lead > 1 else index
        rows = move_axis(source, 0, axis - 1).reshape((*before, lead * length, *after))
        inputs, shape = [rows, places.reshape([places.size])], (*before, places.size, *after)
        picked = self.graph.node("pick" if varies(places) else "gather", inputs, [axis - 1], shape)
        return move_axis(picked.reshape((*before, *places.shape, *after)), axis - 1, 0)

    def _at_each_setting(self, number: int, results: Results) -> Value:
        return self._whole(self._operand(number, results), (self.count, *self.shape_of(number)))

    def _loop(self, loop: Loop, results: Results) -> list[Table]:
        def sequence(number: int) -> Value:
            table = self._operand(number, results)
            return move_axis(self._whole(table, (table.shape[0], *self.shape_of(number))), 1, 0)

        def step(state: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
            inner = results | dict(zip(loop.carries + loop.entries, state + entries, strict=True))
            self._walk(loop.node.inputs, inner, loop.entered)
            values = [self._at_each_setting(x, inner) for x in loop.node.inputs[len(state) :]]
            return values[: len(state)], values[len(state) :]

        _, steps, _, reverse = loop.node.attributes
        starts = [self._at_each_setting(self.nodes[x].inputs[0], results) for x in loop.carries]
        sequences = [sequence(self.nodes[x].inputs[0]) for x in loop.entries]
        last, stacked = self.graph.scan(step, starts, sequences, steps, bool(reverse))
        return last + [move_axis(x, 1, 0) for x in stacked]

    def _solve(self, loop: Loop, results: Results) -> Table:
        """Each setting has systems and times of its own, so all are solved side by side."""
        graph, (rates, times, *settings) = self.graph, loop.node.inputs[2:]
        starts = [self._at_each_setting(self.nodes[x].inputs[0], results) for x in loop.carries]
        outputs, number = self._at_each_setting(times, results), graph.new_scan_number()
        carries = [graph.node("carry", [x], (number, place), x.shape) for place, x in enumerate(starts)]
        inner = results | dict(zip(loop.carries, carries, strict=True))
        self._walk([rates], inner, loop.entered)
        inputs = [*carries, self._at_each_setting(rates, inner), outputs]
        inputs += [value_at(graph, x) for x in settings]
        outer, graph.source = graph.source, loop.node.source
        solution = graph.node(
            "ode", inputs, (number, *loop.node.attributes[1:]), (self.count, *loop.node.shape)
        )
        graph.source = outer
        return solution


def _with_rank(table: Table, rank: int) -> Table:
    if len(table.shape) > rank:
        return table
    return (
        Lookup(table.source, with_rank(table.index, rank))
        if isinstance(table, Lookup)
        else with_rank(table, rank)
    )


def taken(array: Any, index: Any, axis: int) -> Any:
    """A gather along an axis of a table, by a table of two axes."""
    if array.shape[axis] == 1:
        return array
    shape = [len(index), *[1] * (array.ndim - 1)]
    shape[axis] = index.shape[1]
    return shrunk(np.take_along_axis(array, index.astype(np.int64).reshape(shape), axis))


def without_loop(result: Value) -> Value:
    """A scan's output for all steps at once, if it reads discrete latents and no carry.

    Such is the density of a chain that a scan generates. Out of the loop, each step keeps its own latents.
    """
    graph, node = result.graph, result.graph.definition(result)
    if node.op != "result" or not reads(result, "latent"):
        return result
    loop = graph._message.nodes[node.inputs[0]]
    own, steps, carries, _ = loop.attributes
    output = value_at(graph, loop.inputs[carries + node.attributes[0]])
    nodes = {number: graph._message.nodes[number] for number in ancestors(graph, [output.node])}
    arguments = {at: x for at, x in nodes.items() if x.op in ("carry", "step") and x.attributes[0] == own}
    outer = {x.attributes[0] for x in nodes.values() if x.op in ("carry", "step")}
    outer -= {x.attributes[0] for x in nodes.values() if x.op in LOOPS}
    if (
        node.attributes[0] < carries
        or any(x.op == "carry" for x in arguments.values())
        or not math.prod(result.shape)
    ):
        return result
    given: dict[int, Table] = {}
    for number, entry in arguments.items():
        data = Tables(graph, 1, {}).constant(entry.inputs[0])
        given[number] = value_at(graph, entry.inputs[0]) if data is None else data[0]
    try:
        return Tables(graph, steps, given, outer).value_of(output)
    except Unsupported:
        return result
