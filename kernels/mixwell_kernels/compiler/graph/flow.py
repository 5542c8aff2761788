"""Turns a differential equation over tensors into systems of scalars, which fit a thread's registers.

The flow is unrolled element by element. States that never meet, as those of different subjects, and whose
equations have one form, become separate systems: each takes its own steps, and all share one piece of code.
Whatever the flow reads besides the time and the state is an input of a system. An input is *free* if a
parameter reaches it, and the solver then carries the states' slopes in it. Any other is *fixed*.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.compiler import limits
from mixwell_kernels.compiler.graph.nodes import OPERATIONS, Fold, Node
from mixwell_kernels.compiler.graph.op import VIEWS, Op
from mixwell_kernels.compiler.graph.recurrence import dependents
from mixwell_kernels.compiler.graph.system import Program, Solver, System, build_system
from mixwell_kernels.errors import InputError, LimitError

# The scalars that a tensor's elements are. A number from 0 up names an operation. A negative one, ~k, names
# the k-th element of the leaves: first the state, then the time since the start, then the inputs.
Scalars = NDArray[np.int64]
_MAX_FOLLOWED_DEPTH = 12
_MAX_FOLLOWED_ELEMENTS = 1 << 17


@dataclass(frozen=True)
class Equation:
    """The leading axes of the state are those of the time. Along them, systems have times of their own."""

    state: Node  # an argument
    time: Node  # likewise
    rates: Node
    first_state: Node
    first_time: Node
    times: Node  # with one more axis than the time


class Solution(NamedTuple):
    values: Node  # with the axis of times after those of the time
    ordered: Node  # whether the times are
    solved: Node
    size: int  # of the values and their slopes


class _Form(NamedTuple):
    """Some states' equations, apart from which states and inputs they are."""

    program: Program
    inputs: list[int]


def solve(equation: Equation, solver: Solver, fold: Fold, is_of_data: Callable[[Node], bool]) -> Solution:
    unrolled = _Unrolled(equation, fold, is_of_data, _MAX_FOLLOWED_DEPTH)
    if not (members := unrolled.systems()):
        # Inputs that were followed to their sources may coincide in some systems, and not in others.
        unrolled = _Unrolled(equation, fold, is_of_data, 0)
        members = unrolled.systems() or unrolled.by_time()
    system, free, fixed = unrolled.build(members, solver)
    graph, length, count = equation.state.graph, equation.times.shape[-1], len(members)

    series = equation.time.size
    elapsed = (equation.times - equation.first_time.reshape(*equation.time.shape, 1)).reshape(series, length)
    before = graph.apply(Op.CONCAT, [graph.constant(0.0, (series, 1)), elapsed], [1]).slice(1, 0, length)
    ordered = before.apply(Op.LESS_EQUAL, elapsed).apply(Op.LOGICAL_AND, elapsed.is_finite())
    if series == 1:
        elapsed = elapsed.broadcast(count, length)
    elif series < count:
        elapsed = _gathered(elapsed, np.array(members)[:, 0] // (equation.state.size // series))

    values = graph.apply(Op.ODE, [elapsed, free, fixed], [system])  # type: ignore[list-item]
    solved = values.slice(1, length - 1, length).is_finite()
    size = values.size * (1 + system.columns)
    return Solution(_in_place(values, np.array(members), equation), ordered, solved, size)


def _in_place(values: Node, members: NDArray[np.int64], equation: Equation) -> Node:
    """From (systems, times, states) to the user's layout."""
    length, batch = values.shape[1], equation.time.shape
    in_order = np.arange(members.size)
    if (members.T.ravel() == in_order).all():
        flat = values.transpose(1, 2, 0).reshape(length, members.size)
    else:
        flat = values.transpose(1, 0, 2).reshape(length, members.size)
        if (members.ravel() != in_order).any():
            flat = _gathered(flat, np.argsort(members.ravel()), axis=1)
    rank, whole = len(batch), flat.reshape(length, *equation.state.shape)
    return whole.transpose(*range(1, rank + 1), 0, *range(rank + 1, len(whole.shape)))


def _gathered(node: Node, index: NDArray[np.int64], axis: int = 0) -> Node:
    return node.apply(Op.GATHER, node.graph.add_data(torch.from_numpy(index.ravel())), attributes=[axis])


class _Unrolled:
    """An equation, element by element.

    Inputs are followed back through up to `depth` operations that only move or scale elements. That parts
    data from parameters that were stacked with them, and gives `rate` and `-rate` one slope between them.
    """

    def __init__(
        self, equation: Equation, fold: Fold, is_of_data: Callable[[Node], bool], depth: int
    ) -> None:
        self._equation, self._fold, self._is_of_data, self._depth = equation, fold, is_of_data, depth
        self._operations: list[tuple[Any, ...]] = []  # each an Op, then its arguments
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._leaves: list[Node] = []
        self._offsets = [0]  # of each leaf's elements, and then their count
        self._elements: dict[Node, Scalars] = {}
        state, time = equation.state, equation.time
        self._elements[state], elapsed = self._leaf(state), self._leaf(time)
        self._elements[time] = self._apply(Op.ADD, self._outside(equation.first_time, depth), elapsed)
        for node in dependents([equation.rates], [state, time]):
            self._elements[node] = self._computed(node, [self._outside(x, depth) for x in node.inputs])
        self._starts: list[int] = self._outside(equation.first_state, depth).ravel().tolist()
        self._rates: list[int] = self._outside(equation.rates, depth).ravel().tolist()
        self._per_time = state.size // time.size

    def by_time(self) -> list[list[int]]:
        """One system for each series of times."""
        return np.arange(self._equation.state.size).reshape(-1, self._per_time).tolist()

    def systems(self) -> list[list[int]] | None:
        """The states of each of the smallest systems that have one form, if there are such."""
        parts_by_form = defaultdict(list)
        for part in self._coupled():
            if part[0] // self._per_time != part[-1] // self._per_time:
                raise InputError(
                    "its flow couples systems that have times of their own; give all the same times"
                )
            parts_by_form[self._form(part).program].append(part)
        if len(parts_by_form) == 1:
            return next(iter(parts_by_form.values()))
        if len(set(map(len, parts_by_form.values()))) > 1:
            return None
        members = [sorted(itertools.chain(*parts)) for parts in zip(*parts_by_form.values(), strict=True)]
        apart = all(states[0] // self._per_time == states[-1] // self._per_time for states in members)
        return members if apart and len({self._form(states).program for states in members}) == 1 else None

    def build(self, members: list[list[int]], solver: Solver) -> tuple[System, Node, Node]:
        """The system, and its free and fixed inputs. Each of those is (systems, at least 1)."""
        forms = [self._form(states) for states in members]
        if len({form.program for form in forms}) > 1:
            raise InputError("its systems have different equations; solve each kind in a call of its own")
        free: list[NDArray[np.int64]] = []
        fixed: list[NDArray[np.int64]] = []
        kinds: list[float | bool] = []
        for column in ~np.array([form.inputs for form in forms], np.int64).T:
            sources = self._sources(column)
            if len(sources) == 1 and sources[0].literal is not None:
                kinds.append(sources[0].literal)
            else:
                kinds.append(is_free := not all(map(self._is_of_data, sources)))
                (free if is_free else fixed).append(column)
        equation = self._equation
        moving_times = not (self._is_of_data(equation.times) and self._is_of_data(equation.first_time))
        system = build_system(forms[0].program, kinds, solver, moving_times)
        graph, count = equation.state.graph, len(members)
        nothing = graph.constant(0.0, (count, 1))
        return (
            system,
            graph.apply(Op.CONCAT, [self._column(x) for x in free], [1]) if free else nothing,
            self._picked(np.stack(fixed, 1)) if fixed else nothing,
        )

    def _sources(self, places: NDArray[np.int64]) -> list[Node]:
        return [self._leaves[k] for k in np.unique(np.searchsorted(self._offsets, places, "right") - 1)]

    def _picked(self, places: NDArray[np.int64]) -> Node:
        """These elements of the leaves."""
        owners = np.searchsorted(self._offsets, places, "right") - 1
        used, sources = np.unique(owners), self._sources(places)
        firsts = np.cumsum([0, *(x.size for x in sources)])
        index = firsts[np.searchsorted(used, owners)] + places - np.array(self._offsets)[owners]
        joined = sources[0].graph.apply(Op.CONCAT, [x.reshape(x.size) for x in sources], [0])
        return _gathered(joined, index).reshape(*places.shape)

    def _column(self, places: NDArray[np.int64]) -> Node:
        """As a view where that can be, since the gradient of a gather needs a pass of its own."""
        sources, count = self._sources(places), len(places)
        source, strides = sources[0], set(np.diff(places).tolist()) or {0}
        first = int(places[0]) - self._offsets[bisect.bisect_right(self._offsets, places[0]) - 1]
        if len(sources) == len(strides) == 1:
            (stride,) = strides
            if stride == 0:
                return source.reshape(source.size, 1).slice(0, first, first + 1).broadcast(count, 1)
            if stride > 0 and source.size % stride == 0:
                row, column = divmod(first, stride)
                table = source.reshape(source.size // stride, stride)
                return table.slice(1, column, column + 1).slice(0, row, row + count)
        return self._picked(places[:, None])

    def _coupled(self) -> list[list[int]]:
        """Groups of states, such that the rate of each reads only its own group."""
        count = self._equation.state.size
        parents = list(range(count))

        def root(state: int) -> int:
            while parents[state] != state:
                parents[state] = parents[parents[state]]
                state = parents[state]
            return state

        def joined(states: Sequence[int | None]) -> int | None:
            roots = sorted(root(x) for x in states if x is not None)
            for other in roots[1:]:
                parents[other] = roots[0]
            return roots[0] if roots else None

        read: dict[int, int | None] = {~state: state for state in range(count)}  # a state that each one reads
        for scalar in self._needed(self._rates):
            if scalar >= 0:
                read[scalar] = joined([read.get(x) for x in self._operations[scalar][1:]])
        for state, rate in enumerate(self._rates):
            joined([state, read.get(rate)])
        groups = defaultdict(list)
        for state in range(count):
            groups[root(state)].append(state)
        return list(groups.values())

    def _needed(self, roots: Sequence[int]) -> list[int]:
        """Arguments first, in an order that follows from the form of the roots alone."""
        done: dict[int, None] = {}
        pending = list(reversed(roots))
        while pending:
            scalar = pending[-1]
            missing = [x for x in self._operations[scalar][1:] if x not in done] if scalar >= 0 else []
            if missing:
                pending += reversed(missing)
            else:
                done.setdefault(pending.pop())
        return list(done)

    def _form(self, states: list[int]) -> _Form:
        elapsed = ~(self._equation.state.size + states[0] // self._per_time)
        places = {scalar: place for place, scalar in enumerate([*(~x for x in states), elapsed])}
        starts, rates = [self._starts[x] for x in states], [self._rates[x] for x in states]
        steps: list[tuple[Any, ...]] = []
        inputs = []
        for scalar in self._needed(rates + starts):
            if scalar in places:
                continue
            places[scalar] = len(places)
            if scalar >= 0:
                op, *arguments = self._operations[scalar]
                steps.append((op, *(places[x] for x in arguments)))
            elif ~scalar < self._offsets[2]:
                raise InputError("the flow of one system reads the time of another; give all the same times")
            else:
                steps.append(())
                inputs.append(scalar)
        results = (tuple(places[x] for x in part) for part in (starts, rates))
        return _Form(Program(tuple(steps), *results), inputs)

    def _leaf(self, node: Node) -> Scalars:
        self._leaves.append(node)
        self._offsets.append(self._offsets[-1] + self._checked(node.size))
        return ~np.arange(*self._offsets[-2:]).reshape(node.shape)

    def _outside(self, node: Node, depth: int) -> Scalars:
        """Of a node that is unrolled already, or that depends on neither the time nor the state."""
        if node not in self._elements:
            if node.op is Op.BROADCAST:
                self._elements[node] = np.broadcast_to(self._outside(node.core, depth), node.shape)
            elif depth and self._is_followed(node):
                self._elements[node] = self._computed(
                    node, [self._outside(x, depth - 1) for x in node.inputs]
                )
            else:
                self._elements[node] = self._leaf(node)
        return self._elements[node]

    def _is_followed(self, node: Node) -> bool:
        if self._is_of_data(node) or any(x.size > _MAX_FOLLOWED_ELEMENTS for x in (node, *node.inputs)):
            return False
        if node.op in (Op.ADD, Op.MUL):
            return any(map(self._is_of_data, node.inputs))
        if node.op in (Op.GATHER, Op.WHERE):
            return _is_known(node.inputs[node.op is Op.GATHER])
        return node.op in VIEWS or node.op is Op.CONCAT

    def _computed(self, node: Node, inputs: list[Scalars]) -> Scalars:
        x, attributes = inputs[0], node.attributes
        self._checked(node.size)
        if node.op is Op.WHERE and _is_known(node.inputs[0]) and self._depth:
            return np.where(self._fold(node.inputs[0]).numpy() != 0, *inputs[1:])
        if OPERATIONS[node.op].elementwise:
            return self._apply(node.op, *inputs)
        match node.op:
            case Op.BROADCAST:
                return np.broadcast_to(x, node.shape)
            case Op.RESHAPE:
                return x.reshape(node.shape)
            case Op.TRANSPOSE:
                return x.transpose(attributes)
            case Op.SLICE:
                return x.take(range(*attributes[1:]), node.axis)
            case Op.CONCAT:
                return np.concatenate(inputs, node.axis)
            case Op.GATHER | Op.SCATTER:
                return np.moveaxis(self._indexed(node, np.moveaxis(x, node.axis, 0), inputs[1]), 0, node.axis)
            case Op.SUM | Op.REDUCE_MAX:
                terms = np.moveaxis(x, attributes, range(len(attributes))).reshape(-1, *node.shape)
                return self._combined(Op.ADD if node.op is Op.SUM else Op.MAXIMUM, terms)
            case Op.MATMUL:
                products = self._apply(Op.MUL, x[..., None], inputs[1][..., None, :, :])
                return self._combined(Op.ADD, np.moveaxis(products, -2, 0))
            case Op.CUMSUM:
                order = slice(None, None, -1 if attributes[1] else 1)
                rows = np.moveaxis(x, node.axis, 0)[order]
                sums = itertools.accumulate(rows, lambda a, b: self._apply(Op.ADD, a, b))
                return np.moveaxis(np.stack(list(sums))[order], 0, node.axis)
        what = {Op.RECURRENCE: "a scan", Op.LINEAR_RECURRENCE: "a scan", Op.ODE: "another equation"}
        raise InputError(
            f"its flow applies {what.get(node.op, node.op)} to the time or the state; write that step with "
            "elementwise operations, indexing, sums and matrix products"
        )

    def _indexed(self, node: Node, rows: Scalars, index: Scalars) -> Scalars:
        """A gather or a scatter along the first axis."""
        count, zero = node.shape[node.axis], self._constant(0.0)
        if _is_known(node.inputs[1]):
            known = self._fold(node.inputs[1]).long().numpy()
            if node.op is Op.GATHER:
                return rows[known]
            empty = np.broadcast_to(zero, rows.shape[1:])
            groups = (rows[known == group] for group in range(count))
            return np.stack([self._combined(Op.ADD, terms) if len(terms) else empty for terms in groups])
        positions = np.array([self._constant(k) for k in range(len(rows) if node.op is Op.GATHER else count)])
        hits = self._apply(Op.EQUAL, index[:, None], positions)
        hits = hits.T if node.op is Op.GATHER else hits
        chosen = self._apply(Op.WHERE, hits.reshape(*hits.shape, *[1] * (rows.ndim - 1)), rows[:, None], zero)
        return self._combined(Op.ADD, chosen)

    def _constant(self, value: float) -> Scalars:
        return self._outside(self._equation.state.graph.constant(value), 0)

    def _combined(self, op: Op, terms: Scalars) -> Scalars:
        """Along the first axis, in pairs, so that few operations wait for each other."""
        while len(terms) > 1:
            half = len(terms) // 2
            terms = np.concatenate([self._apply(op, terms[:half], terms[half : 2 * half]), terms[2 * half :]])
        return terms[0, ...]

    def _apply(self, op: Op, *operands: Scalars) -> Scalars:
        shape, results = np.broadcast_shapes(*map(np.shape, operands)), []
        self._checked(len(self._operations) + math.prod(shape))
        for arguments in zip(*(np.broadcast_to(x, shape).ravel().tolist() for x in operands), strict=True):
            if (operation := (op, *arguments)) not in self._numbers:
                self._numbers[operation] = len(self._operations)
                self._operations.append(operation)
            results.append(self._numbers[operation])
        return np.array(results, np.int64).reshape(shape)

    @staticmethod
    def _checked(count: int) -> int:
        if count > limits.MAX_ODE_UNROLLED:
            raise LimitError(
                f"its flow unrolls to more than the limit of {limits.MAX_ODE_UNROLLED:,} scalar operations; "
                "write it for one subject, inside a scan over the subjects"
            )
        return count


def _is_known(node: Node) -> bool:
    """Whether its values may shape the code."""
    return not node.varies and not node.per_set
