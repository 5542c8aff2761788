"""Finds where a stack of matrices lies in memory, so that a routine can read it there."""

import math
from typing import NamedTuple

from mixwell_kernels.compiler.graph.nodes import Node
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.lowering.elements import Lowering, Requests
from mixwell_kernels.compiler.lowering.scalars import Expr, Index, Kind, Operand, Scalars

_PROBE_DEPTH = 1000  # of variables that belong to no loop


class Located(NamedTuple):
    operand: Operand
    after: list[Expr]  # what a routine that reads it must wait for


def stored(node: Node) -> Node:
    """The same values, read from memory. All views of a tensor share one copy."""
    if node.op in VIEWS:
        return stored(node.inputs[0]).apply(node.op, attributes=node.attributes)
    return node.graph.node(Op.STORED, (node,), (), node.shape)


def operand(lowering: Lowering, node: Node) -> Requests[Located]:
    """With the strides that BLAS can take. If it does not lie so already, it is copied."""
    if found := (yield from _in_place(lowering, node if lowering.is_in_memory(node) else stored(node))):
        return found
    return (yield from copied(lowering, node))


def copied(lowering: Lowering, node: Node) -> Requests[Located]:
    """In scratch memory, in row-major order."""
    copy, (rows, columns) = (yield from lowering.buffer(node)), node.shape[-2:]
    return Located(Operand(copy.region, 0, rows * columns, columns, 1), [copy])


def _in_place(lowering: Lowering, node: Node) -> Requests[Located | None]:
    """Asks for an element at unknown positions, and reads the strides off its address."""
    scalars = lowering.scalars
    at = tuple(scalars.variable(n, _PROBE_DEPTH + axis) if n > 1 else 0 for axis, n in enumerate(node.shape))
    element = yield node, at
    address: Index
    if element.op is Kind.DATUM:
        (source, address), after = element.detail, []
    elif element.op is Kind.LOAD and element.detail is None:
        source, (*after, address) = element.region, element.args
    else:
        return None
    factors, start = Scalars.parts(address)
    *outer, row, column = (factors.pop(x, 0) if isinstance(x, Expr) else 0 for x in at)
    if any(variable.depth >= _PROBE_DEPTH for atom in factors for variable in atom.free):
        return None
    *batch, rows, columns = node.shape
    matrix = next((stride for stride, n in zip(outer[::-1], batch[::-1], strict=True) if n > 1), 0)
    if any(n > 1 and outer[axis] != matrix * math.prod(batch[axis + 1 :]) for axis, n in enumerate(batch)):
        return None
    by_rows, by_columns = column == 1 and row >= columns, row == 1 and (column >= rows or columns == 1)
    if not (by_rows or by_columns):
        return None
    offset = scalars.affine(list(factors.items()), start)
    after += [offset] if isinstance(offset, Expr) else []
    return Located(Operand(source, offset, matrix, row, column), after)
