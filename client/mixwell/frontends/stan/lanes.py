"""Lanes: the iterations of loops, or the draws, that run at once.

A tensor in a frame has the frame's axes first, each of the frame's length or of length 1, and then the axes
of its Stan type. Frames nest as loops and branches do, and lanes keep the order in which Stan would run them.

In a scan the first axis is of steps. A known array has all the steps, so that indices and conditions on data
can be looked at. A graph value is that of the current step, and has length 1 there.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.frontends.stan.library.algebra import group_sums
from mixwell.frontends.stan.library.arrays import expanded, leaves
from mixwell.modeling.graph import Graph
from mixwell.modeling.positions import Shape
from mixwell.modeling.tensors import Tensor, broadcast, known, lift, reshape, shrunk, where

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
MAX_LANES = 1 << 25
_MOST_AXES = 3  # further loops share the last, so that values keep within the graph's limit on axes


class NotVectorizable(Exception):
    """A loop's iterations cannot run in the way that is being tried. The message says why."""


class Irregular(Exception):
    """A size differs between lanes, where it must not. Lanes with equal `sizes` can run together."""

    def __init__(self, frame: "Frame", sizes: Ints) -> None:
        self.frame, self.sizes = frame, sizes


@dataclass(eq=False)
class Scan:
    graph: Graph
    steps: int
    number: int = -1  # in the graph
    is_open: bool = True  # once it has ended, its steps are an axis like any other

    def entry(self, x: Tensor) -> Tensor:
        """A known array that changes with the step becomes the current step's value."""
        if not known(x) or not np.ndim(x) or x.shape[0] == 1:
            return x
        if (core := shrunk(x)).shape[0] == 1 or not x.size:
            return x[:1]
        return broadcast(self.current(self.graph.value(core)), (1, *x.shape[1:]))

    def current(self, sequence: Tensor) -> Tensor:
        shape = tuple(n for n in sequence.shape[1:] if n != 1)
        step = self.graph.node("step", [sequence.reshape((self.steps, *shape))], [self.number], shape)
        return step.reshape((1, *sequence.shape[1:]))

    def lifted(self, x: Tensor) -> Tensor:
        return lift(self.graph, self.entry(x))


class Frame:
    """A child has its parent's lanes with one more axis, or a choice among them, or a mask on them.

    Only in a scan are there masks, since a choice there could differ from step to step.
    """

    def __init__(
        self,
        shape: Shape = (),
        parent: "Frame | None" = None,
        chosen: Ints | None = None,
        valid: Mask | None = None,
        scan: Scan | None = None,
    ) -> None:
        self.shape, self.rank, self.size = shape, len(shape), math.prod(shape)
        self.parent = parent
        self.chosen = chosen  # for each lane, the number of the parent's
        self.valid = valid  # what lanes outside it compute is ignored
        self._starts_scan = scan is not None
        self._scan: Scan | None = scan or (parent._scan if parent else None)
        self._ids: dict[Frame, Ints] = {}

    @property
    def scan(self) -> Scan | None:
        return self._scan if self._scan and self._scan.is_open else None

    def constant(self, value: Any) -> Tensor:
        return np.array(value).reshape((1,) * self.rank + np.shape(value))

    def inherit(self, x: Tensor, source: "Frame") -> Tensor:
        """A tensor of an ancestor, in this frame."""
        if self is source:
            return x
        assert self.parent
        x, rank = self.parent.inherit(x, source), self.parent.rank
        lanes, own = x.shape[:rank], x.shape[rank:]
        if self._starts_scan:
            return reshape(x, (1, *x.shape))
        if self.chosen is None:
            return reshape(x, (*lanes, *[1] * (self.rank - rank), *own))
        rows, index = reshape(x, (math.prod(lanes), *own)), self.chosen
        if rows.shape[0] == 1:
            return rows
        if lanes != self.parent.shape:
            index = np.broadcast_to(np.arange(rows.shape[0]).reshape(lanes), self.parent.shape).ravel()[index]
        return rows.take(index, 0)

    def ids(self, ancestor: "Frame") -> Ints:
        """For each lane, the number of the ancestor's lane that it belongs to."""
        if ancestor not in self._ids:
            self._ids[ancestor] = self.inherit(np.arange(ancestor.size).reshape(ancestor.shape), ancestor)
        return self._ids[ancestor]

    def flat(self, x: Any) -> Any:
        """A known array's entry in each valid lane."""
        x = x if np.shape(x) == self.shape and self.rank else np.broadcast_to(x, self.shape)
        return x.ravel() if self.valid is None else x[np.broadcast_to(self.valid, self.shape)]

    def uniform(self, x: Ints) -> int | None:
        """The value of all lanes, if they have one."""
        if x.size == 1:
            return int(x.item())
        values = x.ravel() if self.valid is None else self.flat(x)
        return int(values[0]) if (values == values[0]).all() else None

    def size_from(self, x: Ints) -> int:
        if (size := self.uniform(x)) is None:
            raise Irregular(self, x)
        return size

    def reached(self, ancestor: "Frame") -> Mask:
        """Which of an ancestor's lanes have a lane here."""
        found = np.zeros(ancestor.size, bool)
        found[self.flat(self.ids(ancestor))] = True
        return found.reshape(ancestor.shape)

    def where(self, condition: Mask) -> "Frame | None":
        """The lanes in which a known condition holds. None if there are none."""
        if condition.size == 1:
            return self if condition.item() else None
        held = self.flat(condition)
        if held.all() or not held.any():
            return self if held[0] else None
        if self.scan or self.valid is not None:
            return Frame(self.shape, self, valid=condition if self.valid is None else condition & self.valid)
        return self.choose(np.flatnonzero(held))

    def choose(self, lanes: Ints) -> "Frame":
        return Frame((len(lanes),), self, lanes)

    def repeat(self, counts: Ints) -> tuple["Frame", Ints]:
        """Each lane as often as its count says, and the number of each repetition, from 0."""
        if (count := self.uniform(counts)) is not None and (self.rank < _MOST_AXES or self.scan):
            valid = None if self.valid is None else expanded(self.valid)
        elif self.scan:
            count = int(self.flat(counts).max())
            valid = np.arange(_few(count * self.size) // self.size) < expanded(counts)
            valid = valid if self.valid is None else valid & expanded(self.valid)
        else:
            counts = self.flat(counts)
            turns = np.arange(_few(int(counts.sum()))) - np.repeat(np.cumsum(counts) - counts, counts)
            return self.choose(np.repeat(np.arange(self.size), counts)), turns
        _few(count * self.size)
        return Frame((*self.shape, count), self, valid=valid), self.constant(np.arange(count))

    def over_steps(self, scan: Scan, counts: Ints) -> tuple["Frame", Ints]:
        """As `repeat`, with the repetitions as the steps of a scan."""
        _few(scan.steps * self.size)
        turns = expanded(np.arange(scan.steps), self.rank)
        valid = None if self.uniform(counts) is not None else turns < counts
        return Frame((scan.steps, *self.shape), self, valid=valid, scan=scan), turns

    def unmasked(self) -> "Frame":
        return self if self.valid is None else Frame(self.shape, self)

    def mixed(self, *tensors: Tensor) -> list[Tensor]:
        """Ready to meet in one operation. Some may be tuples of tensors."""
        if not (scan := self.scan) or known(*leaves(tensors)):
            return list(tensors)

        def entry(x: Any) -> Any:
            return tuple(map(entry, x)) if isinstance(x, tuple) else scan.entry(x)

        return list(map(entry, tensors))

    def select(self, condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        """By a condition for each lane."""
        return where(*self.mixed(expanded(condition, chosen.ndim - condition.ndim), chosen, otherwise))

    def zeroed(self, x: Tensor) -> Tensor:
        """With 0 outside the mask, which also keeps a NaN there out of the gradient."""
        return x if self.valid is None else self.select(self.valid, x, 0)

    def filled(self, x: Tensor) -> Tensor:
        """With an entry for every lane."""
        lanes = (1, *self.shape[1:]) if self.scan and not known(x) else self.shape
        return broadcast(x, (*lanes, *x.shape[self.rank :]))

    def total(self, x: Tensor, ancestor: "Frame") -> Tensor:
        """The sum over the lanes that belong to each of an ancestor's. `x` is zero outside the mask."""
        if self is ancestor:
            return x
        assert self.parent
        x = self.filled(x)
        if self.chosen is not None:
            sums = x.sum(0) if self.parent.size == 1 else group_sums(x, self.chosen, self.parent.size, 0)
            x = reshape(sums, (*self.parent.shape, *x.shape[1:]))
        elif self.rank > self.parent.rank:
            x = x.sum(0 if self._starts_scan else self.parent.rank)
        return self.parent.total(x, ancestor)


def _few(lanes: int) -> int:
    if lanes > MAX_LANES:
        raise NotVectorizable(f"it has more than {MAX_LANES:,} iterations in all")
    return lanes


@dataclass(frozen=True)
class Ragged:
    """A container whose length differs between lanes. Each element, or row, has a lane of its own."""

    lengths: Ints  # in the parent of `frame`
    frame: Frame
    turns: Ints  # each element's place in its container, from 0
    elements: Tensor

    @property
    def irregular(self) -> Irregular:
        assert self.frame.parent
        return Irregular(self.frame.parent, self.lengths)

    def has_lengths(self, lengths: Ints) -> bool:
        assert self.frame.parent
        return bool(self.frame.parent.flat(self.lengths == lengths).all())
