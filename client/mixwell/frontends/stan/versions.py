"""What a loop's body sees in place of the outer variables that it assigns, while all iterations run at once.

A view keeps every write with its iteration, and answers a read with the last write that Stan would have
made before it. A write that comes later in the body and earlier in time is not there yet. So at the end each
read is looked up again, and the run counts only if all agree. Until then the variable itself is untouched.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mixwell.frontends.stan.lanes import MAX_LANES, Frame, Ints, Mask, NotVectorizable
from mixwell.frontends.stan.memory import KNOWN, Cells, Variable
from mixwell.modeling.tensors import Tensor

NONE = -1  # the number of the write, where there is none


class NeedsCarry(Exception):
    """In a scan, an integer that was taken to be known has been given a graph value."""


class Write(NamedTuple):
    """Sorted by `codes`, which order the elements by place and then by time."""

    codes: Ints
    values: Any  # of a sum, the running totals, from 0
    ids: Ints
    is_sum: bool = False


class Found(NamedTuple):
    """For each element that is read, the last write before it."""

    codes: Ints
    numbers: Ints  # of the write, among the view's
    values: Any
    ids: Ints
    added: Any  # by the sums since


@dataclass
class Read:
    """Elements that no earlier statement of their own iteration had written."""

    view: "View"
    codes: Ints
    count: int  # of the writes so far
    found: Found


def latest(writes: list[Write], count: int, codes: Ints, floors: Ints, dtype: Any) -> Found:
    """Among writes with codes from `floors` on. At an element's own code, only the first `count` count."""
    found = Found(
        floors - 1,
        np.full(len(codes), NONE),
        np.zeros(len(codes), dtype),
        np.full(len(codes), KNOWN),
        np.zeros(len(codes), dtype),
    )
    lowest, highest = floors.min(initial=np.iinfo(np.int64).max), codes.max(initial=-1)
    near = [
        (n, x)
        for n, x in enumerate(writes)
        if len(x.codes) and x.codes[0] <= highest and x.codes[-1] >= lowest
    ]
    for number, write in reversed([pair for pair in near if not pair[1].is_sum]):
        at = np.searchsorted(write.codes, codes, "right" if number < count else "left") - 1
        at = at[hit := np.flatnonzero((at >= 0) & (write.codes[at] > found.codes))]
        found.codes[hit], found.numbers[hit] = write.codes[at], number
        found.values[hit], found.ids[hit] = write.values[at], write.ids[at]
        if (found.codes == codes).all():
            break
    for number, write in (pair for pair in near if pair[1].is_sum):
        stop = np.searchsorted(write.codes, codes, "right" if number < count else "left")
        start = np.searchsorted(
            write.codes, found.codes + ((found.numbers == NONE) | (found.numbers > number))
        )
        found.added[:] += write.values[stop] - write.values[np.minimum(start, stop)]
    return found


class View(Variable):
    """Of `parent`, in the frame of a loop that runs in the frame `base`."""

    def __init__(self, parent: Variable, frame: Frame, base: Frame, reads: list[Read]) -> None:
        super().__init__(frame, parent.shape, parent.is_int, parent.guard, parent.lengths)
        self.lengths_frame, self.parent = parent.lengths_frame, parent
        self.writes: list[Write] = []
        self._reads = reads  # of all views, so that those of a run that is given up can be dropped together
        self.is_scan = frame.scan is not None and base.scan is None
        # A lane's *time* is its place in Stan's order of execution. Its *group* is its lane of `base`.
        lanes = np.arange(frame.size)
        self.times = lanes % base.size * frame.shape[0] + lanes // base.size if self.is_scan else lanes
        self.groups = np.sort(np.broadcast_to(frame.ids(base), frame.shape), None)  # by time
        self._ends = np.searchsorted(self.groups, np.arange(base.size + 1))
        self.outer_lanes = np.broadcast_to(base.ids(parent.frame), base.shape).ravel()  # by group

    def encode(self, lanes: Ints, places: Ints) -> Ints:
        return places * self.frame.size + self.times[lanes]

    def decode(self, codes: Ints) -> tuple[Ints, Ints]:
        """The groups and the places."""
        return self.groups[codes % self.frame.size], codes // self.frame.size

    def floors(self, codes: Ints) -> Ints:
        """The codes of the same places in the first iteration."""
        groups, places = self.decode(codes)
        return places * self.frame.size + self._ends[groups]

    def own_reads(self) -> list[Read]:
        return [read for read in self._reads if read.view is self]

    def read(self, lanes: Ints, places: Ints, wanted: Mask | None) -> Cells:
        lanes, places, wanted = np.broadcast_arrays(lanes, places, True if wanted is None else wanted)
        if lanes.size > MAX_LANES:
            raise NotVectorizable("its iterations read too many elements that it assigns")
        cells = Cells(np.zeros(lanes.shape, self.dtype), ids := np.full(lanes.shape, KNOWN))
        cells.values[wanted], ids[wanted] = self._look_up(self.encode(lanes[wanted], places[wanted]))
        return cells

    def _look_up(self, codes: Ints) -> tuple[Any, Ints]:
        raise NotImplementedError

    def _note(self, codes: Ints, found: Found) -> None:
        if (earlier := found.codes != codes).any():
            self._reads.append(
                Read(self, codes[earlier], len(self.writes), Found(*(x[earlier] for x in found)))
            )

    def read_outside(self, codes: Ints) -> tuple[Any, Ints]:
        groups, places = self.decode(codes)
        values, ids = self.parent.read(self.outer_lanes[groups], places, None)
        return values, np.full(len(codes), KNOWN) if ids is None else ids

    def write(self, lanes: Ints, places: Ints, cells: Cells) -> None:
        order = np.argsort(codes := self.encode(lanes, places), kind="stable")
        ids = np.full(len(codes), KNOWN) if cells.ids is None else cells.ids[order]
        self.writes.append(Write(codes[order], cells.values[order].astype(self.dtype, copy=False), ids))

    def last_writes(self) -> tuple[Ints, Found]:
        """The code of each element that the loop assigns, and what the loop leaves there."""
        groups, places = self.decode(np.concatenate([np.zeros(0, np.int64), *(x.codes for x in self.writes)]))
        codes = np.sort(places * self.frame.size + self._ends[groups + 1] - 1, kind="stable")
        codes = codes[np.diff(codes, prepend=-1) > 0]
        found = latest(self.writes, len(self.writes), codes, self.floors(codes), self.dtype)
        _require_known_where_added(found.ids, found.added)
        return codes, found

    def commit(self, codes: Ints, found: Found) -> None:
        (groups, places), is_set = self.decode(codes), found.numbers != NONE
        lanes, values = self.outer_lanes[groups], found.values + found.added
        if is_set.any():
            self.parent.write(lanes[is_set], places[is_set], Cells(values[is_set], found.ids[is_set]))
        if not is_set.all():
            self.parent.add(lanes[~is_set], places[~is_set], values[~is_set])


def _require_known_where_added(ids: Ints, added: Any) -> None:
    if added[ids != KNOWN].any():
        raise NotVectorizable("a counter depends on a parameter")


class Versioned(View):
    """`expected` are the writes of an earlier run, which stand in for those still to come.

    That settles a counter, such as the position of a ragged array's next segment, in the second run.
    """

    def __init__(
        self, parent: Variable, frame: Frame, base: Frame, reads: list[Read], expected: list[Write]
    ) -> None:
        super().__init__(parent, frame, base, reads)
        self._expected, self._is_known = expected, parent.is_known()

    def is_known(self) -> bool:
        return self._is_known

    def _look_up(self, codes: Ints) -> tuple[Any, Ints]:
        count = len(self.writes)
        found = latest(self.writes + self._expected[count:], count, codes, self.floors(codes), self.dtype)
        self._note(codes, found)
        values, ids = found.values, found.ids
        if (outside := found.numbers == NONE).any():
            values[outside], ids[outside] = self.read_outside(codes[outside])
        _require_known_where_added(ids, found.added)
        return values + found.added, ids

    def write(self, lanes: Ints, places: Ints, cells: Cells) -> None:
        if cells.ids is not None and (cells.ids != KNOWN).any():
            if self.is_scan:
                raise NeedsCarry(self)
            self._is_known = False
        super().write(lanes, places, cells)

    def add(self, lanes: Ints, places: Ints, amounts: Ints) -> None:
        order = np.argsort(codes := self.encode(lanes, places), kind="stable")
        self.writes.append(Write(codes[order], np.append(0, np.cumsum(amounts[order])), order, is_sum=True))

    def expectations(self) -> list[Write]:
        """The writes of known numbers, for another run."""
        return [x if x.is_sum else Write(*(each[x.ids == KNOWN] for each in x[:3])) for x in self.writes]

    def wrong_reads(self) -> tuple[int, int]:
        """How many should have given another known number, and how many another graph value."""
        numbers = values = 0
        for read in self.own_reads():
            given = read.found
            right = latest(self.writes, read.count, read.codes, self.floors(read.codes), self.dtype)
            same = ((given.numbers == NONE) == (right.numbers == NONE)) & (given.ids == right.ids)
            same &= (given.values == right.values) | (np.isnan(given.values) & np.isnan(right.values))
            wrong = ~same | (given.added != right.added)
            numbers += int(np.count_nonzero(wrong & (right.ids == KNOWN)))
            values += int(np.count_nonzero(wrong & (right.ids != KNOWN)))
        return numbers, values


@dataclass
class Addition:
    frame: Frame
    places: Ints
    amount: Tensor  # zero in lanes that do not run


class Accumulator(Variable):
    """For a variable that a loop only adds to, so that the order of the iterations does not matter."""

    def __init__(self, parent: Variable) -> None:
        super().__init__(parent.frame, parent.shape, parent.is_int, parent.guard, parent.lengths)
        self.lengths_frame, self.parent = parent.lengths_frame, parent
        self.additions: list[Addition] = []

    def read(self, lanes: Ints, places: Ints, wanted: Mask | None) -> Cells:
        raise NotImplementedError

    def write(self, lanes: Ints, places: Ints, cells: Cells) -> None:
        raise NotImplementedError

    def is_known(self) -> bool:
        return False
