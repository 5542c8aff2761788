"""A variable's part in a scan: the few elements that one step hands to later ones become a carry.

A first run of the body shows which elements each step reads that an earlier step wrote. They are covered by a
*window* of slots. At step t, a slot holds the current value of the element at `offset + stride * t`. With a
stride of 0 that is a fixed state. With another, it is the last few entries of a series, whatever its length.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.frontends.stan.lanes import MAX_LANES, Frame, Ints, NotVectorizable
from mixwell.frontends.stan.memory import KNOWN, Cells, Pool, Variable
from mixwell.frontends.stan.versions import NONE, Read, View, latest
from mixwell.modeling.graph import Value
from mixwell.modeling.tensors import Tensor, reshape

_SPAN = 1 << 36  # above twice any offset, so that a group and an offset make one key


@dataclass(frozen=True)
class Layout:
    stride: int
    slots: Ints  # the sorted keys of their groups and offsets
    unwritten: Ints  # the sorted keys of the elements that a step reads before the loop has written them

    def matches(self, other: "Layout | None") -> bool:
        if other is None:
            return not len(self.slots) and not len(self.unwritten)
        same_slots = self.stride == other.stride and np.array_equal(self.slots, other.slots)
        return same_slots and np.array_equal(self.unwritten, other.unwritten)


def _keys(groups: Ints, offsets: Ints) -> Ints:
    return groups * _SPAN + offsets + _SPAN // 2


def _find(sorted_keys: Ints, keys: Ints) -> Ints:
    """The place of each key, or NONE."""
    at = np.searchsorted(sorted_keys, keys)
    return np.where(np.append(sorted_keys, -1)[at] == keys, at, NONE)


class Window(View):
    """With no `layout` yet, what a step has not written itself is a placeholder."""

    def __init__(
        self,
        parent: Variable,
        frame: Frame,
        base: Frame,
        reads: list[Read],
        pool: Pool,
        layout: Layout | None,
    ) -> None:
        super().__init__(parent, frame, base, reads)
        assert frame.scan
        self._pool, self._scan, self._steps, self.layout = pool, frame.scan, frame.scan.steps, layout
        self._slot_ids = np.zeros(0, np.int64)

    def is_known(self) -> bool:
        return False

    def start(self) -> Tensor:
        """The carry's first value. Without slots, that of the placeholder."""
        if not self.layout or not len(self.layout.slots):
            return np.zeros(1)
        codes, inside = self._slot_codes(np.zeros((1, 1), np.int64), 0)
        values, ids = np.zeros(codes.shape, self.dtype), np.full(codes.shape, KNOWN)
        needed = inside & self._is_read_unwritten(codes)
        values[needed], ids[needed] = self.read_outside(codes[needed])
        return self._pool.tensor(Cells(values[0], ids[0]), 0, None, None)

    def enter(self, carry: Value) -> None:
        ids = self._pool.cells(carry, self._scan).ids
        assert ids is not None
        self._slot_ids = ids

    def following(self) -> Tensor:
        """The carry's next value, once the body has run."""
        if not self.layout or not len(self.layout.slots):
            return np.zeros(1)
        steps = np.arange(self._steps)[:, None]
        codes, wanted = self._slot_codes(steps, 1)
        wanted &= steps < self._steps - 1
        values, ids = np.zeros(codes.shape, self.dtype), np.full(codes.shape, KNOWN)
        own = codes[wanted]
        found = latest(self.writes, len(self.writes), own, own, self.dtype)
        earlier = found.numbers == NONE
        needed = ~earlier | (self._slots_of(own) != NONE) | self._is_read_unwritten(own)
        found.values[earlier & needed], found.ids[earlier & needed] = self._at_step_start(
            own[earlier & needed]
        )
        values[wanted], ids[wanted] = found.values, found.ids
        wanted[wanted.copy()] = needed
        return reshape(
            self._scan.lifted(self._pool.tensor(Cells(values, ids), 1, self._scan, wanted)), [codes.shape[1]]
        )

    def _slot_codes(self, steps: Ints, ahead: int) -> tuple[Ints, Any]:
        """At these steps, of the elements that the slots hold `ahead` steps later; and which exist."""
        assert self.layout
        groups, offsets = np.divmod(self.layout.slots, _SPAN)
        places = offsets - _SPAN // 2 + self.layout.stride * (steps + ahead)
        inside = (places >= 0) & (places < self.size)
        return np.where(inside, places, 0) * self.frame.size + groups * self._steps + steps, inside

    def _slots_of(self, codes: Ints) -> Ints:
        assert self.layout
        groups, places = self.decode(codes)
        return _find(self.layout.slots, _keys(groups, places - self.layout.stride * (codes % self._steps)))

    def _is_read_unwritten(self, codes: Ints) -> Any:
        assert self.layout
        return _find(self.layout.unwritten, _keys(*self.decode(codes))) != NONE

    def _at_step_start(self, codes: Ints) -> tuple[Any, Ints]:
        values = np.zeros(len(codes), self.dtype)
        if not self.layout:
            return values, np.full(len(codes), self._slot_ids[0])
        slots = self._slots_of(codes)
        ids, outside = self._slot_ids[slots], slots == NONE
        if outside.any():
            values[outside], ids[outside] = self.read_outside(codes[outside])
        return values, ids

    def _look_up(self, codes: Ints) -> tuple[Any, Ints]:
        found = latest(self.writes, len(self.writes), codes, codes, self.dtype)
        self._note(codes, found)
        earlier = found.numbers == NONE
        found.values[earlier], found.ids[earlier] = self._at_step_start(codes[earlier])
        return found.values, found.ids

    def needed_layout(self) -> Layout:
        """The smallest that serves the reads of this run."""
        codes = np.unique(np.concatenate([np.zeros(0, np.int64), *(x.codes for x in self.own_reads())]))
        found = latest(self.writes, 0, codes, self.floors(codes), self.dtype)
        written = found.numbers != NONE
        unwritten = np.unique(_keys(*self.decode(codes[~written])))
        (groups, places), steps = self.decode(codes[written]), codes[written] % self._steps
        stride, slots = 0, np.unique(_keys(groups, places))
        if moving := _usual_stride(groups, places, steps):
            keys, which = np.unique(_keys(groups, places - moving * steps), return_inverse=True)
            ages = np.zeros(len(keys), np.int64)  # for how many steps an element waits until it is read
            np.maximum.at(ages, which, codes[written] - found.codes[written])
            if ages.sum() <= MAX_LANES:
                waits = np.arange(ages.sum()) - np.repeat(np.cumsum(ages) - ages, ages)
                if len(window := np.unique(np.repeat(keys, ages) + moving * waits)) < len(slots):
                    stride, slots = moving, window
        if len(slots) * self._steps > MAX_LANES:
            raise NotVectorizable(f"each step hands {len(slots):,} elements to later ones")
        return Layout(stride, slots, unwritten)


def _usual_stride(groups: Ints, places: Ints, steps: Ints) -> int:
    """By how much the places that are read most often move from one step to the next."""
    if not len(groups):
        return 0
    own = groups == np.bincount(groups).argmax()
    last = np.full(steps.max() + 1, -1)
    np.maximum.at(last, steps[own], places[own])
    moves, counts = np.unique(np.diff(last)[(last[1:] >= 0) & (last[:-1] >= 0)], return_counts=True)
    stride = int(moves[counts.argmax()]) if len(moves) else 0
    return stride if abs(stride) * len(last) < _SPAN // 8 else 0
