"""Finds the times at which a flow jumps or bends, while its graph of scalars is built.

Such a time is a *break*, as at the end of an infusion. The solver stops at each, so that it neither steps
over a short dose nor creeps up on a jump. Between two breaks lies a *piece*.

A *line* is a value that is linear in time within each piece. A *switch* is a comparison or the floor of a
line. It is constant within a piece, so it reads the middle of the piece, which rounding cannot put on the
wrong side. A line's slope and offset may depend on earlier switches, as those of `t % 24` do.
"""

import math
from typing import NamedTuple

from mixwell_kernels.compiler.graph.nodes import Node, ancestors
from mixwell_kernels.compiler.graph.op import Op


class _Line(NamedTuple):
    slope: Node
    offset: Node


class Breaks:
    def __init__(self, states: list[Node], elapsed: Node, piece: Node) -> None:
        graph = self._graph = elapsed.graph
        self._elapsed, self._piece, self._zero = elapsed, piece, graph.constant(0.0)
        self._changing = {*states, elapsed}  # within a piece
        self._lines = {elapsed: _Line(graph.constant(1.0), self._zero)}
        self._ahead = {piece: elapsed}  # see `_in_next_piece`
        self._found: set[Node] = set()
        self.next = graph.constant(math.inf)  # the first break after `elapsed`

    def apply(self, op: Op, arguments: list[Node]) -> Node:
        """The node to use in the flow for this operation."""
        node = self._graph.apply(op, arguments)
        if self._changing.isdisjoint(arguments) or not node.varies or node in arguments:
            return node
        if all(x in self._lines or x not in self._changing for x in arguments):
            lines = [self._lines.get(x, _Line(self._zero, x)) for x in arguments]
            if (switched := self._switched(op, arguments, lines)) is not None:
                return switched
            if line := self._combined(op, lines):
                self._lines[node] = line
        self._changing.add(node)
        return node

    def _combined(self, op: Op, lines: list[_Line]) -> _Line | None:
        """None if the result is not a line."""
        match op, lines:
            case Op.ADD, [(a, b), (c, d)]:
                return _Line(a + c, b + d)
            case Op.MUL, [(a, b), (c, d)] if self._zero in (a, c):
                return _Line(c * b if a is self._zero else a * d, b * d)
            case Op.WHERE | Op.SELECT, [(self._zero, condition), (a, b), (c, d)]:
                return _Line(condition.where(a, c), condition.where(b, d))
            case Op.STOP_GRADIENT, [(a, b)]:
                return _Line(a.apply(op), b.apply(op))
        return None

    def _switched(self, op: Op, arguments: list[Node], lines: list[_Line]) -> Node | None:
        """None unless the operation is a switch, or can be written with one."""
        match op, lines:
            case Op.LESS | Op.LESS_EQUAL, [(a, b), (c, d)]:
                return self._comparison(op, a - c, d - b)
            case Op.FLOOR, [line]:
                return self._floor(line)
            case Op.EQUAL, [(a, b), (c, d)]:  # an instant has no weight in an integral
                return a.apply(op, c).apply(Op.LOGICAL_AND, b.apply(op, d))
            case Op.MAXIMUM, _:
                return self.apply(Op.SELECT, [self.apply(Op.LESS, arguments), *arguments[::-1]])
            case Op.ABS, _:
                negated = self.apply(Op.MUL, [*arguments, self._graph.constant(-1.0)])
                return self.apply(Op.MAXIMUM, [*arguments, negated])
        return None

    def _comparison(self, op: Op, slope: Node, level: Node) -> Node:
        """Of `slope * time` with `level`."""
        next_slope, next_level = self._in_next_piece(slope), self._in_next_piece(level)
        self._add(time := next_level / next_slope)
        switch = (slope * self._piece).apply(op, level)
        is_passed = time.apply(Op.LESS_EQUAL, self._elapsed)
        if_sloping = is_passed.where(next_slope, -next_slope).apply(Op.LESS, 0.0)
        self._ahead[switch] = next_slope.where(if_sloping, self._zero.apply(op, next_level))
        return switch

    def _floor(self, line: _Line) -> Node:
        slope, offset = map(self._in_next_piece, line)

        def end_of(whole: Node) -> Node:
            return (whole + self._zero.apply(Op.LESS, slope) - offset) / slope

        # At its own break, rounding may give the value on either side.
        whole = (slope * self._elapsed + offset).apply(Op.FLOOR)
        whole += end_of(whole).apply(Op.LESS_EQUAL, self._elapsed) * slope.apply(Op.SIGN)
        self._add(end_of(whole))
        switch = (line.slope * self._piece + line.offset).apply(Op.FLOOR)
        self._ahead[switch] = whole
        return switch

    def _in_next_piece(self, root: Node) -> Node:
        """A value that is constant within a piece, for the piece that begins at `elapsed`.

        The middle of that piece is not known until its end has been found.
        """
        ahead = self._ahead
        for node in ancestors([root], ahead):
            if node not in ahead:
                inputs = tuple(ahead[x] for x in node.inputs)
                ahead[node] = node if inputs == node.inputs else self._graph.apply(node.op, inputs)
        return ahead[root]

    def _add(self, time: Node) -> None:
        if time not in self._found:
            self._found.add(time)
            sooner = self._elapsed.apply(Op.LESS, time).apply(Op.LOGICAL_AND, time.apply(Op.LESS, self.next))
            self.next = sooner.where(time, self.next)
