"""Owners get equal shares of the device, of job threads and of places. Time here is simulated."""

import contextlib
import threading
from collections import Counter
from dataclasses import dataclass

import pytest

import mixwell as mx
from mixwell_kernels.runtime import backend_for
from mixwell_server.base.fair_queue import OVERDUE_SECONDS, FairQueue
from mixwell_server.base.limits import LIMITS
from mixwell_server.base.memory import HOST
from mixwell_server.calls.core import Core
from mixwell_server.calls.transaction import Transaction
from mixwell_server.jobs import runner
from mixwell_server.jobs.job import Entry, Job, State
from mixwell_server.jobs.work import Work
from mixwell_server.resources.retention import Retention
from tests.serving import eventually


def simulate(slots, calls, seconds=60.0):
    """A call is (owner, number, arrival, seconds of a slice). Holders share the device evenly.

    Returns each call's seconds of the device since the last arrival.
    """
    queue, got, now = FairQueue(slots), Counter(), 0.0
    due = {call: call[2] for call in calls}  # when each asks for a slot next
    while now < seconds:
        call = min(due, key=due.get)
        for holder in queue.holders if now >= max(each[2] for each in calls) else ():
            got[holder] += (due[call] - now) / len(queue.holders)
        now = due.pop(call)
        queue.request(call, call[0], now)
        due |= {granted: now + granted[3] for granted in queue.grant(now)}
    return got


def share(got, owner):
    return sum(seconds for call, seconds in got.items() if call[0] == owner) / got.total()


@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("flood_slice", [0.1, 0.4])
@pytest.mark.parametrize("arrival", [0.0, 30.0])
def test_one_call_gets_half_of_the_device_beside_twenty_of_another_owner(slots, flood_slice, arrival):
    flood = [("ada", number, 0.0, flood_slice) for number in range(20)]
    got = simulate(slots, [*flood, ("bo", 0, arrival, 0.1)])
    assert share(got, "bo") == pytest.approx(0.5, abs=0.03)
    assert max(got[call] for call in flood) - min(got[call] for call in flood) < 1.1 * flood_slice


@pytest.mark.parametrize("slots", [1, 2])
def test_more_owners_than_slots_get_equal_shares(slots):
    owners = {"ada": 9, "bo": 1, "cy": 3, "di": 1}
    got = simulate(slots, [(owner, n, 0.0, 0.1) for owner, count in owners.items() for n in range(count)])
    assert [share(got, owner) for owner in owners] == pytest.approx([0.25] * 4, abs=0.02)


def test_a_lone_owner_fills_every_slot_and_a_stalled_holder_loses_its_own():
    queue = FairQueue(3)
    for work in "abcd":
        queue.request(work, "ada", 0.0)
    assert queue.grant(0.0) == ["a", "b", "c"] and not queue.grant(0.9 * OVERDUE_SECONDS)
    assert queue.grant(OVERDUE_SECONDS) == ["d"]


def test_fewer_slots_are_used_while_owners_compete():
    queue = FairQueue(2, shared_slots=1)
    for work in "ab":
        queue.request(work, "ada", 0.0)
    assert queue.grant(0.0) == ["a", "b"]
    queue.request("x", "bo", 0.1)
    queue.request("a", "ada", 0.1)
    assert not queue.grant(0.1)
    queue.request("b", "ada", 0.1)
    assert queue.grant(0.1) == ["x"]


def test_launches_that_outlast_their_slots_do_not_pile_up_beside_another_owner():
    queue = FairQueue(2)
    for work, owner in ("a", "ada"), ("b", "ada"), ("x", "bo"):
        queue.request(work, owner, 0.0)
    assert queue.grant(0.0) == ["a", "x"]
    queue.request("x", "bo", 1.0)
    assert queue.grant(1.0) == ["x"]
    queue.request("x", "bo", 60.0)
    assert set(queue.grant(60.0)) == {"b", "x"}


@dataclass(frozen=True)
class Gated(Work, kind="gated"):
    """Its one fit lasts until the gate opens."""

    gate: threading.Event
    seed: int = 0

    def prepare(self, tensors):
        return None

    def nbytes(self, prepared):
        return 0

    def compute(self, inputs, backend, check_cancelled):
        while not self.gate.wait(0.005):
            check_cancelled()
        return [0] * len(inputs)


@pytest.fixture
def core():
    core = Core(backend_for(HOST), Retention())
    yield core
    core.runner.stop()


def submit(core, owner, endless):
    call, job = Transaction(core, owner), Job(Gated(threading.Event()), [Entry(())], [])
    if not endless:
        job.work.gate.set()
    core.runner.submit(job, call.find(Job, call.add(job).id))
    return job


def test_endless_fits_of_one_owner_take_no_thread_from_another(core, monkeypatch):
    monkeypatch.setattr(runner, "_OVERRUN_SECONDS", 1e9)
    flood, small = [submit(core, "ada", endless=True) for _ in range(20)], submit(core, "bo", endless=False)
    eventually(lambda: small.state == State.DONE)
    eventually(lambda: Counter(job.state for job in flood) == {State.RUNNING: 3, State.QUEUED: 17})


def test_a_fit_that_outlasts_its_turn_gives_its_place_to_the_next_job(core, monkeypatch):
    monkeypatch.setattr(runner, "_OVERRUN_SECONDS", 0.0)
    long, small = [submit(core, "ada", endless=True) for _ in range(3)], submit(core, "ada", endless=False)
    eventually(lambda: small.state == State.DONE)
    long += [submit(core, "ada", endless=True) for _ in range(9)]
    eventually(lambda: sum(run.overran for run in core.runner._running.copy()) == 8)
    eventually(lambda: Counter(job.state for job in long) == {State.RUNNING: 8, State.QUEUED: 4})
    for job in long:
        job.work.gate.set()
    eventually(lambda: all(job.state == State.DONE for job in long))


def test_each_owner_has_waiting_places_of_their_own(core):
    with contextlib.ExitStack() as places:
        for _ in range(LIMITS["waiting_calls"]):
            places.enter_context(core.admission.waiting_place("ada", "chains-1"))
        with pytest.raises(mx.LimitError, match="chains-1 is busy, and 128 of your calls"):
            places.enter_context(core.admission.waiting_place("ada", "chains-1"))
        places.enter_context(core.admission.waiting_place("bo", "chains-2"))
    with core.admission.waiting_place("ada", "chains-1"):
        pass


def test_owners_with_many_calls_leave_places_for_one_with_few(core):
    for owner in "ada", "bo":
        with pytest.raises(mx.LimitError, match="calls open"):
            while True:
                core.admission.admit(object(), owner)
    assert len(core.admission.calls) == 448
    for _ in range(8):
        core.admission.admit(object(), "cy")
    core.admission.admit(object(), "bo", frees=True)
