"""Takes out of a long sum over rows the terms that many rows repeat, and counts them instead.

Such a term depends only on shared scalars and on data with few distinct values, like lgamma(count + shape).
Computing it in every row is slow. Its rounding error is also the same in every row, and so adds up until
float32 is no longer good enough. Here it is computed once for each distinct value, in double precision.
"""

import numpy as np
import torch

from mixwell_kernels.compiler.graph.nodes import Fold, Node, ancestors
from mixwell_kernels.compiler.graph.op import Op
from mixwell_kernels.compiler.graph.recurrence import substituted
from mixwell_kernels.compiler.ops.elementwise import COSTS
from mixwell_kernels.runtime import host_memory

MIN_ROWS = 2048
_ROWS_FOR_EACH_VALUE = 8  # at least
_SORTING_COPIES = 8  # of a column, in np.unique and around it
_MIN_TABLE = 37  # a shorter one would have its length in the code
_SAMPLED_ROWS = 512  # in which continuous data show at once
_WORTH_A_TABLE = COSTS[Op.LGAMMA]


def with_repeats_counted(root: Node, fold: Fold) -> Node:
    """`root` is a sum of the totals of terms, which may have tuned weights."""
    replacements = {}
    for node in ancestors([root], known=_NotSums()):
        long = node.op is Op.SUM and node.varies and node.inputs[0].size >= MIN_ROWS
        if long and (total := _Rows(node.inputs[0], fold).total()):
            replacements[node] = total
    return substituted([root], replacements)[0] if replacements else root


class _Rows:
    """One term. A node is *repeating* if it follows element by element from scalars and few-valued data."""

    def __init__(self, term: Node, fold: Fold) -> None:
        self._term, self._fold, self._zero = term, fold, term.graph.constant(0.0, term.shape)
        self._leaves: dict[Node, frozenset[Node] | None] = {}  # of a repeating node: its columns of data
        self._costly: set[Node] = set()  # has a costly function of a parameter

    def total(self) -> Node | None:
        """None if nothing is worth taking out."""
        parts: dict[Node, tuple[Node, Node]] = {}  # each node as what stays in the rows, plus what repeats
        for node in self._elementwise([self._term]):
            parts[node] = self._split(node, parts)
        rest, repeating = parts[self._term]
        if repeating is self._zero or not (counted := self._counted(repeating)):
            return None
        return rest.total() + counted

    def _elementwise(self, roots: list[Node]) -> list[Node]:
        """What the roots are made of, back to the first nodes that are not computed row by row."""
        return ancestors(roots, known=_Boundary())

    def _split(self, node: Node, parts: dict[Node, tuple[Node, Node]]) -> tuple[Node, Node]:
        self._leaves[node] = self._columns(node)
        if self._leaves[node] is not None:
            return (self._zero, node) if node in self._costly else (node, self._zero)
        if node in _Boundary() or all(parts[x][1] is self._zero for x in node.inputs):
            return node, self._zero
        if node.op is Op.ADD:
            (a, a_repeating), (b, b_repeating) = (parts[x] for x in node.inputs)
            return a + b, a_repeating + b_repeating
        if node.op is Op.MUL:
            for factor, other in node.inputs, node.inputs[::-1]:
                if self._leaves[factor] is not None and parts[other][1] is not self._zero:
                    return factor * parts[other][0], factor * parts[other][1]
        if node.op is Op.WHERE and self._leaves[condition := node.inputs[0]] is not None:
            (a, a_repeating), (b, b_repeating) = (parts[x] for x in node.inputs[1:])
            if b.literal == -np.inf:  # a check, which the rows still make
                return condition.where(a, b), a_repeating
            return condition.where(a, b), condition.where(a_repeating, b_repeating)
        return node, self._zero

    def _columns(self, node: Node) -> frozenset[Node] | None:
        if node.core.size == 1:
            if node.varies and any(COSTS.get(x.op, 0) >= _WORTH_A_TABLE for x in _scalar_steps(node.core)):
                self._costly.add(node)
            return frozenset()
        if node.per_set and not node.varies:
            return None
        if not node.varies:
            sample = self._fold(node).flatten()[:: node.size // _SAMPLED_ROWS]
            return frozenset([node]) if 2 * len(sample.unique()) <= len(sample) else None
        found = [None] if node in _Boundary() else [self._leaves[x] for x in node.inputs]
        if None in found:
            return None
        if COSTS[node.op] >= _WORTH_A_TABLE or not self._costly.isdisjoint(node.inputs):
            self._costly.add(node)
        return frozenset().union(*(columns for columns in found if columns))

    def _counted(self, repeating: Node) -> Node | None:
        graph, nodes = repeating.graph, self._elementwise([repeating])
        columns = [x for x in nodes if x in _Boundary() and x.core.size > 1]
        if not columns:
            return (repeating.core * float(repeating.size)).apply(Op.PRECISE).total()
        sorting = 8 * repeating.size * (len(columns) + _SORTING_COPIES)
        host_memory.require(sorting, "counting the repeated values in the model's data", "use less data")
        values = [self._fold(x).flatten().numpy() for x in columns]
        labels = np.zeros(repeating.size, np.int64)
        for column in values:
            _, own = np.unique(column, return_inverse=True)
            _, first, labels = np.unique(
                labels * (own.max() + 1) + own, return_index=True, return_inverse=True
            )
        if _ROWS_FOR_EACH_VALUE * len(first) > repeating.size:
            return None
        # Entries that only fill the table share a value's count. A count of 0 would turn infinity into NaN.
        entries = np.resize(np.arange(len(first)), max(len(first), _MIN_TABLE))
        whole, copies = np.bincount(labels)[entries], np.bincount(entries)[entries]
        counts = np.where(np.arange(len(entries)) < len(first), whole - (copies - 1) / 64, 1 / 64)
        table = {
            x: graph.add_data(torch.from_numpy(v[first[entries]]))
            for x, v in zip(columns, values, strict=True)
        }
        for node in nodes:
            if node.core.size == 1:
                table[node] = node.core.reshape()
            elif node not in table:
                table[node] = graph.apply(node.op, [table[x] for x in node.inputs])
        return (table[repeating] * graph.add_data(torch.from_numpy(counts))).apply(Op.PRECISE).total()


class _NotSums:
    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return node.op is not Op.ADD and not any(x.op is Op.TUNED for x in node.inputs)


class _Boundary:
    """The nodes that are not an elementwise function of parameters at the size of the rows."""

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        return not node.varies or node.size == 1 or node.op not in COSTS


def _scalar_steps(scalar: Node) -> list[Node]:
    """The scalar operations that lead to it."""
    found, pending = {scalar}, [scalar]
    while pending:
        fresh = {x for x in pending.pop().inputs if x.size == 1 and x.varies} - found
        found |= fresh
        pending += fresh
    return list(found)
