"""A call that kills the server is given up, and one whose server is killed from outside is not."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import mixwell as mx
from mixwell.wire import retries
from mixwell_kernels.mixture import fitting
from mixwell_server.calls.core import STOPPING
from tests.server.restarts import restartable
from tests.server.workloads import table

FATAL_ROWS = 77


class Lost(grpc.RpcError):
    def __init__(self, details="Socket closed"):
        self.code, self.details = lambda: grpc.StatusCode.UNAVAILABLE, lambda: details


class World:
    """A clock, one connection, and a server that restarts at once."""

    def __init__(self):
        self.now, self.started, self.kills, self.restarts = 1000.0, 0.0, [], retries.Restarts()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        while self.kills and self.kills[0] <= self.now:
            self.started = self.kills.pop(0)

    def call(self, **options):
        def uptime(timeout):
            return self.now - self.started

        return retries.Retries("here", uptime, None, 30, None, self.restarts, self.now, **options)

    def lose(self, call, after=1.0, details="Socket closed", received=0):
        """The server ends under the call. Returns when the call is repeated."""
        self.sleep(after)
        self.started = self.now
        call.wait(Lost(details), received)

    def deaths_until_refusal(self, call, after=1.0, progress=0):
        for deaths in range(1, 101):
            try:
                self.lose(call, after, received=progress * deaths)
            except mx.MixwellError as error:
                assert error.code == "ABORTED"
                return deaths


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr(retries, "time", made := World())
    return made


@pytest.mark.parametrize("progress", [0, 1], ids=["silent", "reporting progress"])
def test_a_fatal_call_fails_at_its_second_loss_each_time_that_it_is_made(world, progress):
    assert [world.deaths_until_refusal(world.call(), progress=progress) for _ in range(2)] == [2, 2]


def test_a_fatal_call_that_follows_another_death_is_given_up_too(world):
    world.lose(world.call())
    assert world.deaths_until_refusal(world.call()) == 4


def test_a_long_call_outlives_kills_that_are_far_apart_but_not_for_ever(world):
    assert world.deaths_until_refusal(world.call(), after=3600, progress=1) == 10


def test_a_call_is_repeated_if_the_server_also_dies_without_it(world):
    call = world.call()
    world.lose(call)
    for outside in 1, 2, 4:
        world.kills = [world.now + 5 * (1 + kill) for kill in range(outside)]
        world.lose(call)
        assert not world.kills and world.now - world.started < 1


@pytest.mark.parametrize("details", [STOPPING, "Cancelling all calls", "failed to connect to all addresses"])
def test_orderly_stops_and_attempts_that_reached_no_server_are_not_losses(world, details):
    call = world.call()
    for _ in range(20):
        world.lose(call, after=100, details=details)
        assert world.now - world.started < 1


def test_broken_connections_are_not_losses(world):
    call = world.call()
    for _ in range(20):
        call.wait(Lost(), 0)


def test_a_call_that_only_waits_for_a_job_is_never_blamed(world):
    assert world.deaths_until_refusal(world.call(blameless=True)) is None


def mock_a_fatal_fit():
    def fit(rows, *arguments, sound=fitting.fit):
        if len(rows) == FATAL_ROWS:
            time.sleep(0.3)  # so that the server has said where it listens
            os.kill(os.getpid(), signal.SIGKILL)
        return sound(rows, *arguments)

    fitting.fit = fit


@pytest.mark.long
def test_a_real_server_dies_twice_and_the_error_says_why(monkeypatch):
    monkeypatch.setattr(retries, "_STEADY_SECONDS", 0.5)
    ended, deaths = threading.Event(), 0
    with (
        restartable(prepare=mock_a_fatal_fit) as server,
        ThreadPoolExecutor(1) as thread,
        server.start().connect() as mw,
    ):
        kept = mw.upload([1.0])
        call = thread.submit(mw.fit_gmm, table(0, FATAL_ROWS), 2)
        call.add_done_callback(lambda _: ended.set())
        while not ended.wait(0.05) and deaths < 5:
            if not server.is_running():
                deaths += 1
                server.start()
        assert deaths == 2
        with pytest.raises(mx.MixwellError, match=r"died 2 times while it ran this call.*smaller size"):
            call.result()
        assert kept.download() == [1.0]
