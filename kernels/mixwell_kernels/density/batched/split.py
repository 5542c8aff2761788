"""Splits a log density into long sums over rows, and the rest.

    log p(q) = rest(q) + sum over rows of f(data, inputs(q))

The inputs are coefficients, group effects and shared scalars, and may be any functions of q. What cannot be
split stays in the rest, so every model runs on the batched path.
"""

import functools
import math
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mixwell_kernels.compiler import ELEMENTWISE, VIEWS, Model, Node, Op, ancestors, gradients
from mixwell_kernels.compiler.rewrites import rewritten
from mixwell_kernels.density.batched import row_function
from mixwell_kernels.density.batched.row_function import Column, Effect, Predictor, RowFunction, Shared

MIN_ROWS = 256
_MAX_INPUTS = 96  # of one row
_MAX_LIKELIHOODS = 8
_MAX_PARTS = 4096
_MIN_ROW_SHARE = 1 / 256  # of the longest term's rows; a shorter term is not worth a launch

T = TypeVar("T")


@dataclass(frozen=True)
class _Part:
    """The sum of a node's elements, times a scalar."""

    node: Node
    factor: Node
    counts_violations: bool  # otherwise it adds to the log density

    @property
    def total(self) -> Node:
        return self.node.total() * self.factor

    @property
    def rows(self) -> int:
        """The longest axis if the others can be unrolled, and else every element."""
        longest = max(self.node.shape)
        return longest if self.node.size <= row_function.SHORT_AXIS * longest else self.node.size


class Likelihood:
    """All the terms that run over one number of rows."""

    def __init__(self, function: RowFunction, value: Node, violations: Node, model: Model) -> None:
        self.rows, self.value, self.violations = function.rows, value, violations
        self.leaves = inputs_of(function, value, violations)
        self.predictors, self.effects = self._of_kind(Predictor), self._of_kind(Effect)
        self.shared, self.columns = self._of_kind(Shared), self._of_kind(Column)
        self.settings = self._of_kind(row_function.Setting)
        self.varying: list[Predictor | Shared | Effect] = [*self.predictors, *self.shared, *self.effects]
        self.coefficients = sum(predictor.node.size for predictor in self.predictors)
        self.slopes = gradients(value, [self.leaves[source] for source in self.varying], model.host)
        self.matrices = list(dict.fromkeys(predictor.matrix for predictor in self.predictors))
        self.groupings: list[row_function.Picks] = list(dict.fromkeys(x.groups for x in self.effects))
        nodes = ancestors([value, violations, *self.slopes])
        self.instructions = sum(ELEMENTWISE[node.op].cost for node in nodes if node.inputs)
        self.branches = any(node.op is Op.WHERE for node in nodes)

    def _of_kind(self, kind: type[T]) -> list[T]:
        return [source for source in self.leaves if isinstance(source, kind)]

    @property
    def passes(self) -> int:
        """Each does all the rows' arithmetic, on its own copy of the data."""
        return max(1, len(self.groupings))

    @property
    def reals(self) -> int:
        """Of data, in one pass."""
        return self.rows * (sum(map(self.width, self.matrices)) + len(self.columns) + len(self.groupings))

    def width(self, matrix: Column) -> int:
        return matrix.node.shape[matrix.at.index(None)]


@dataclass(frozen=True)
class Split:
    model: Model
    likelihoods: list[Likelihood]
    rest: Node
    violations: Node  # of the rest

    @property
    def inputs(self) -> int:
        return sum(source.node.size for each in self.likelihoods for source in each.varying)

    def first_input(self, likelihood: Likelihood) -> int:
        earlier = self.likelihoods[: self.likelihoods.index(likelihood)]
        return sum(source.node.size for each in earlier for source in each.varying)

    def places(self, likelihood: Likelihood) -> list[int]:
        """Where each of its varying inputs begins, among those of all likelihoods."""
        first = self.first_input(likelihood)
        return np.cumsum([first, *(source.node.size for source in likelihood.varying)]).tolist()[:-1]


def split_model(model: Model) -> Split:
    parts, rest = _long_parts(model)
    by_rows = defaultdict(list)
    for part in parts:
        by_rows[part.rows].append(part)
    likelihoods: list[Likelihood] = []
    for rows in sorted(by_rows, reverse=True):
        too_short = likelihoods and rows < _MIN_ROW_SHARE * likelihoods[0].rows
        if too_short or len(likelihoods) == _MAX_LIKELIHOODS:
            rest += by_rows[rows]
            continue
        function = RowFunction(rows, model.host)
        sums = dict.fromkeys((False, True), function.graph.constant(0.0))
        for part in by_rows[rows]:
            term = _row_term(function, part)
            if term is None or len(inputs_of(function, term, *sums.values())) > _MAX_INPUTS:
                rest.append(part)
            else:
                sums[part.counts_violations] += term
        if any(total.literal != 0 for total in sums.values()):
            likelihoods.append(Likelihood(function, sums[False], sums[True], model))
    zero = model.graph.constant(0.0)
    value = sum((part.total for part in rest if not part.counts_violations), zero)
    violations = sum((part.total for part in rest if part.counts_violations), zero)
    return Split(model, likelihoods, value, violations)


def inputs_of(function: RowFunction, *roots: Node) -> dict[row_function.Input, Node]:
    used = set(ancestors(roots))
    return {source: leaf for source, leaf in function.leaves.items() if leaf in used}


def _row_term(function: RowFunction, part: _Part) -> Node | None:
    """None where rows would share no data, as in a prior over many parameters."""
    shape, every = part.node.shape, function.picks(np.arange(function.rows))
    if function.rows == part.node.size:
        elements = [function.reshaped((every,), (function.rows,), shape)]
    else:
        axis = shape.index(function.rows)
        elements = [(*at[:axis], every, *at[axis:]) for at in np.ndindex(*shape[:axis], *shape[axis + 1 :])]
    checked = checked_by_row(part.node)
    try:
        term = functools.reduce(operator.add, (function.element(checked, at) for at in elements))
        term *= function.element(part.factor, ())
    except row_function.TooLongError:
        return None
    inputs = inputs_of(function, term)
    sizes = [source.node.size for source in inputs if isinstance(source, Effect)]
    multiplies = any(isinstance(source, Predictor) for source in inputs)
    return term if multiplies or not sizes or 1.25 * min(sizes) < function.rows else None


def _long_parts(model: Model) -> tuple[list[_Part], list[_Part]]:
    """Takes sums and scalar factors apart. Gives the parts with many elements, and the others."""
    one = model.graph.constant(1.0)
    density, required = rewritten(model)
    pending = [_Part(node, one, True) for node in failures(required)]
    pending.append(_Part(density, one, False))
    long: set[Node] = set()  # has many elements, or comes from a node that has
    for node in ancestors(part.node for part in pending):
        if node.varies and (_is_long(node) or not long.isdisjoint(node.inputs)):
            long.add(node)
    found: list[_Part] = []
    rest: list[_Part] = []
    while pending:
        part = pending.pop()
        if _is_long(part.node):
            found.append(part)
        elif part.node in long and len(found) + len(rest) < _MAX_PARTS and (pieces := _pieces(part, long)):
            pending += [_Part(node, factor, part.counts_violations) for node, factor in reversed(pieces)]
        else:
            rest.append(part)
    return found, rest


def _is_long(node: Node) -> bool:
    return node.varies and node.size >= MIN_ROWS and node.op not in (*VIEWS, Op.PARAMETER, Op.TUNED)


def _pieces(part: _Part, long: set[Node]) -> list[tuple[Node, Node]]:
    node, factor = part.node, part.factor
    if node.op in (Op.ADD, Op.CONCAT, Op.SUM, Op.RESHAPE, Op.TRANSPOSE):
        return [(source, factor) for source in node.inputs]
    if node.op is Op.BROADCAST:
        return [(node.core, factor * float(node.size // node.core.size))]
    if node.op is Op.MUL:
        for source, scalar in node.inputs, node.inputs[::-1]:
            if scalar.core.size == 1 and scalar not in long:
                return [(source, factor * scalar.core.reshape())]
    if node.op is Op.MATMUL and node.size == 1:
        a, b = (source.reshape(math.prod(source.shape)) for source in node.inputs)
        return [(a * b, factor)]
    return []


_ARRANGING = Op.RESHAPE, Op.TRANSPOSE, Op.BROADCAST, Op.CONCAT
_COUNTING = Op.SUM, Op.ADD
_PREDICATES = Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.LOGICAL_AND, Op.LOGICAL_OR
_MAX_NESTING = 4


def failures(conditions: list[Node]) -> list[Node]:
    """Counts that are all zero just when the conditions all hold, with every `all(...)` taken apart."""
    pending, counts = [(node, True) for node in conditions], []
    seen = set()
    while pending:
        node, holds = wanted = pending.pop()  # unless it must hold, it is a count that must be zero
        if wanted in seen:
            continue
        seen.add(wanted)
        negates = node.op is Op.EQUAL and node.inputs[1].literal == 0
        if node.op in (*_ARRANGING, *([Op.LOGICAL_AND] if holds else _COUNTING)):
            pending += [(source, holds) for source in node.inputs]
        elif negates and (not holds or _is_count(node.inputs[0])):
            pending.append((node.inputs[0], not holds))
        else:
            counts.append(node.apply(Op.LOGICAL_NOT) if holds else node)
    return counts


def _is_count(node: Node) -> bool:
    pending, seen = [node], {node}
    while pending:
        if (node := pending.pop()).op in (*_ARRANGING, *_COUNTING):
            pending += [source for source in node.inputs if source not in seen]
            seen.update(node.inputs)
        elif node.op not in _PREDICATES:
            return False
    return True


def checked_by_row(term: Node, nesting: int = 0) -> Node:
    """The same total, for a term like `where(all(valid), density, -inf)`, or a choice between such terms."""
    if term.op is not Op.WHERE or term.inputs[0].core.size > 1 or nesting > _MAX_NESTING:
        return term
    condition, *branches = term.inputs
    if branches[1].literal == -math.inf:
        failed = term.graph.constant(0.0)
        for count in failures([condition.core]):
            failed += count if count.shape == term.shape else count.total()
        condition = failed.apply(Op.EQUAL, 0.0)
    chosen = condition.where(*(checked_by_row(branch, nesting + 1) for branch in branches))
    return chosen.broadcast(*term.shape)
