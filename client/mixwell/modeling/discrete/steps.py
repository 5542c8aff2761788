"""The two kinds of step that sum elements out. Each leaves a factor over the elements that they were tied to."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixwell.modeling.discrete.cliques import Cliques
from mixwell.modeling.discrete.enumeration import strides
from mixwell.modeling.discrete.factors import Factor, added
from mixwell.modeling.discrete.lookups import Ints
from mixwell.modeling.elementwise import whole_quotient
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.positions import Shape
from mixwell.modeling.tensors import concat, flatten, lift, move_axis

Uniform = Callable[[Shape], Value]  # gives new random numbers
Marginals = Iterator[tuple[int, Ints, Value]]  # as `Cliques.marginals` gives them


@dataclass(frozen=True)
class Drawn:
    elements: Ints
    indices: Value  # of each element's value, among those that it can take
    log_probability: Value


class Sum(ABC):
    """The nodes of a step, for one set of tables."""

    table: Value  # of the factor that it leaves

    @abstractmethod
    def draw(self, given: Value | None, uniform: Uniform) -> Drawn:
        """`given` is the combination that was drawn for each row of that factor, if it has any elements."""

    @abstractmethod
    def marginals(self, given: Value) -> Marginals:
        """Of the factors that the step used up. `given` has the log probabilities of the one that it leaves."""


@dataclass(frozen=True, eq=False)
class Leaves:
    """Elements that are not tied to each other. A clique has two blocks: an element's neighbours, and itself."""

    cliques: Cliques
    result: Factor

    def sum(self, graph: Graph, tables: Sequence[Value]) -> Sum:
        return _LeafSum(self.cliques, _total(graph, self.cliques.pieces(tables), (*self.cliques.shape, 1)))


class _LeafSum(Sum):
    def __init__(self, cliques: Cliques, joint: Value) -> None:
        self._cliques, self._joint = cliques, joint
        self.table = joint.reduce("logsumexp", 1)

    def draw(self, given: Value | None, uniform: Uniform) -> Drawn:
        weights = _chosen(self._joint.broadcast((*self._cliques.shape, self._cliques.count)), given)
        indices = _drawn(weights, uniform((self._cliques.count,)))
        return Drawn(self._cliques.elements[:, -1], indices, _log_probability(weights, indices))

    def marginals(self, given: Value) -> Marginals:
        return self._cliques.marginals(self._joint + _new_axis(given - self.table, 1))


@dataclass(frozen=True, eq=False)
class Chains:
    """Sequences of *levels*, side by side. A level's elements are tied only to the next level and to *hubs*.

    The blocks of `first` are the hubs and the first level. Those of `later` are the hubs, a level and the next, for
    each step and then each chain. A level has the same places in all chains, so some are vacant.
    """

    first: Cliques
    later: Cliques
    levels: Ints  # (levels, chains, places)
    sizes: tuple[int, ...]  # of a level's places
    result: Factor

    def sum(self, graph: Graph, tables: Sequence[Value]) -> Sum:
        return _ChainSum(self, graph, tables)


class _ChainSum(Sum):
    """The forward algorithm. A state is (hubs' combinations, a level's, chains)."""

    def __init__(self, chains: Chains, graph: Graph, tables: Sequence[Value]) -> None:
        self._chains, self._graph = chains, graph
        self._steps, count = len(chains.levels) - 1, chains.first.count
        self._shape = (*chains.first.shape, count)
        vacant = (chains.levels < 0) @ -np.log(chains.sizes)  # each takes any value, with equal probability
        first = [*chains.first.pieces(tables), lift(graph, vacant[0].reshape(1, 1, count))]
        self._first = self._last = _total(graph, first, self._shape)
        self.table = self._first.reduce("logsumexp", 1)
        if not self._steps:
            return
        pieces = chains.later.pieces(tables)
        pieces += [lift(graph, vacant[1:].reshape(1, 1, 1, -1))] if vacant[1:].any() else []
        # (steps, hubs, a level, the next, chains), or without the first axis if all steps are alike.
        self._fixed = [x for x in pieces if x.shape[-1] == 1]
        self._series = [
            move_axis(x.reshape((*x.shape[:-1], self._steps, count)), 3, 0) for x in pieces if x.shape[-1] > 1
        ]
        (self._last,), (peaks, self._earlier) = graph.scan(
            self._forward, [self._first], self._series, self._steps
        )
        self.table = self._last.reduce("logsumexp", 1) + peaks.sum([0, 2])

    def _forward(self, carries: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
        """Each state is shifted to a peak of 0, so that float32 keeps its digits in a long chain."""
        peak = carries[0].reduce("reduce_max", 1, keepdims=True).apply("stop_gradient")
        peak = (peak > -math.inf).where(peak, 0.0)
        state, pieces = carries[0] - peak, self._fixed + entries
        moved = added([_new_axis(state, 2), *(x for x in pieces if x.shape[1] > 1)])
        arrived = added(
            [moved.reduce("logsumexp", 1, keepdims=True), *(x for x in pieces if x.shape[1] == 1)]
        )
        return [arrived.reshape((self._shape[0], arrived.shape[2], self._shape[2]))], [peak, state]

    def _pairs(self) -> Value:
        """The log weights of a level and the next, from all that comes before: (steps, hubs, level, next, chains)."""
        hubs, states, count = self._shape
        return added([_new_axis(self._earlier, 3), *self._fixed, *self._series]).broadcast(
            (self._steps, hubs, states, states, count)
        )

    def draw(self, given: Value | None, uniform: Uniform) -> Drawn:
        """Backward sampling. A level is drawn for each value of the next, so that the loop only has to choose."""
        _, states, count = self._shape
        weights = _chosen(self._last, given)
        last = _drawn(weights, uniform((count,)))
        path, log_probability = last.reshape((1, count)), _log_probability(weights, last)
        if self._steps:
            weights = _chosen(self._pairs().transpose([1, 3, 2, 0, 4]), given)  # (next, level, steps, chains)
            choices = _drawn(move_axis(weights, 1, 0), uniform((self._steps, count)))

            def step(carries: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
                state = carries[0].apply("equal", np.arange(states)[:, None]).where(entries[0], 0.0).sum(0)
                return [state], [state]

            _, (earlier,) = self._graph.scan(step, [last], [move_axis(choices, 1, 0)], reverse=True)
            path = concat([earlier, path], 0)
            log_probability += _log_probability(_chosen(weights, path[1:]), earlier)
        sizes, indices = self._chains.sizes, _new_axis(path, 2)
        if len(sizes) > 1:
            indices = whole_quotient(indices, strides(sizes), floored=True)
            indices -= whole_quotient(indices, np.array(sizes), floored=True) * np.array(sizes)
        vacant = float(((self._chains.levels < 0) @ np.log(sizes)).sum())
        return Drawn(self._chains.levels.ravel(), flatten(indices), log_probability + vacant)

    def marginals(self, given: Value) -> Marginals:
        def backward(carries: list[Value], entries: list[Value]) -> tuple[list[Value], list[Value]]:
            ahead = added([_new_axis(carries[0], 1), *self._fixed, *entries])
            return [ahead.reduce("logsumexp", 2)], carries

        rest = lift(self._graph, np.zeros(self._shape))
        if self._steps:
            (rest,), (later,) = self._graph.scan(backward, [rest], self._series, self._steps, reverse=True)
            pairs = self._pairs() + _new_axis(later, 2)
            pairs += _new_axis(_new_axis(given - pairs.reduce("logsumexp", [2, 3]), 2), 2)
            cliques = self._chains.later
            yield from cliques.marginals(move_axis(pairs, 0, 3).reshape((*cliques.shape, cliques.count)))
        first = self._first + rest
        yield from self._chains.first.marginals(first + _new_axis(given - first.reduce("logsumexp", 1), 1))


def _total(graph: Graph, pieces: list[Value], shape: Shape) -> Value:
    total = added(pieces) if pieces else graph.value(0.0)
    return total.broadcast(np.broadcast_shapes(shape, total.shape))


def _new_axis(x: Value, axis: int) -> Value:
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


def _chosen(table: Value, indices: Value | None) -> Value:
    """For each element of the other axes, the entry along the first axis that `indices` names. They broadcast."""
    rest = table.shape[1:]
    if indices is None:
        return table.reshape(rest)
    size = math.prod(rest)
    places = flatten(indices * size + np.arange(size).reshape(rest))
    return table.graph.node("pick", [flatten(table), places], [0], (size,)).reshape(rest)


def _drawn(log_weights: Value, uniform: Value) -> Value:
    """An index along the first axis, by inverting the distribution function. None with no weight is drawn."""
    totals = (log_weights - log_weights.reduce("reduce_max", 0)).exp().cumsum(0)
    return (totals < totals[-1] * uniform).sum(0)


def _log_probability(log_weights: Value, indices: Value) -> Value:
    return (_chosen(log_weights, indices) - log_weights.reduce("logsumexp", 0)).sum()
