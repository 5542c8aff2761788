"""Whose long work gets the device next. This is the policy alone: it reads no clock, and takes no lock."""

from collections import Counter
from typing import NamedTuple

# A holder that overstays is compiling, or waiting for something, and loses its slot.
OVERDUE_SECONDS = 0.5
# But it may be in one long launch, so for this long its owner gets no slot in its place ahead of others.
_LONGEST_LAUNCH_SECONDS = 10.0


class _Slot(NamedTuple):
    owner: str
    since: float


class FairQueue:
    """A free slot goes to the owner who has had the least time, and to their work that has waited longest."""

    def __init__(self, slots: int, shared_slots: int | None = None) -> None:
        """`shared_slots` of them are used while several owners have work."""
        self._slots, self._shared_slots = slots, shared_slots or slots
        self.holders: dict[object, _Slot] = {}
        self._overdue: dict[object, _Slot] = {}
        self._waiting: dict[object, str] = {}  # with their owners, oldest first
        self._used: dict[str, float] = {}  # seconds, by owner
        self._least_used = 0.0  # among the owners who have work; it never falls

    def __contains__(self, work: object) -> bool:
        return work in self._waiting or work in self.holders or work in self._overdue

    def request(self, work: object, owner: str, now: float) -> None:
        """Give up any slot, and queue for one."""
        self.leave(work, now)
        # Absence earns no credit, and running while others could not leaves no lasting debt.
        used = max(self._used.get(owner, 0.0), self._least_used)
        self._used[owner] = min(used, self._least_used + OVERDUE_SECONDS)
        self._waiting[work] = owner

    def leave(self, work: object, now: float) -> None:
        self._waiting.pop(work, None)
        self._overdue.pop(work, None)
        if slot := self.holders.pop(work, None):
            self._used[slot.owner] += min(now - slot.since, OVERDUE_SECONDS)

    def grant(self, now: float) -> list[object]:
        """Fill the free slots. Returns their new holders."""
        for work, slot in [*self.holders.items(), *self._overdue.items()]:
            if now - slot.since >= OVERDUE_SECONDS:
                self.leave(work, now)
                if now - slot.since < _LONGEST_LAUNCH_SECONDS:
                    self._overdue[work] = slot
        granted = []
        while len(self.holders) < self._slots and (work := self._next()) is not None:
            self.holders[work] = _Slot(self._waiting.pop(work), now)
            granted.append(work)
        return granted

    def _next(self) -> object | None:
        if not self._waiting:
            return None
        held = Counter(slot.owner for slot in (*self.holders.values(), *self._overdue.values()))
        wanted = held + Counter(self._waiting.values())
        if len(wanted) > 1 and len(self.holders) >= self._shared_slots:
            return None
        self._least_used = max(self._least_used, min(self._used[owner] for owner in wanted))
        # Holders share the device evenly, so nobody gets more slots than every other owner could fill.
        most = min(wanted.values())
        allowed = (work for work, owner in self._waiting.items() if held[owner] < most)
        return min(allowed, key=lambda work: self._used[self._waiting[work]], default=None)
