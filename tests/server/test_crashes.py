"""Kills the server under mixed load, and compares everything with an undisturbed run."""

import contextlib
import gc
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mixwell as mx
from mixwell.wire.retries import Retries
from tests.server.restarts import restartable
from tests.server.workloads import SCRIPTS, Client, regressions, sample_results
from tests.serving import eventually


@pytest.fixture
def no_call_is_given_up(monkeypatch):
    """A call that was open at the last two kills looks like their cause, and its client would give it up.

    Whether there is such a call is chance. Here it is held back as usual, and then sent again.
    test_fatal_calls.py tests the giving up.
    """

    def watch(self, watch_and_judge=Retries._watch_without_the_call):
        try:
            return watch_and_judge(self)
        except mx.MixwellError as error:
            assert error.code == "ABORTED"
            return True

    monkeypatch.setattr(Retries, "_watch_without_the_call", watch)


@pytest.mark.usefixtures("no_call_is_given_up")
@pytest.mark.parametrize("kills", [3, pytest.param(200, marks=[pytest.mark.long, pytest.mark.timeout(3600)])])
def test_kills_lose_nothing_and_change_no_bit(real_device, kills):
    moments, stop = random.Random(kills), threading.Event()
    answers, interrupted = {script: [] for script in SCRIPTS}, 0

    def run(script, client):
        for answer in script(client):
            answers[script].append(answer)
            if stop.is_set():
                return

    with restartable(device=real_device) as server, contextlib.ExitStack() as stack:
        server.start()
        clients = [Client(stack.enter_context(server.connect())) for _ in SCRIPTS]
        threads = stack.enter_context(ThreadPoolExecutor(len(SCRIPTS)))
        stack.callback(stop.set)
        runs = [threads.submit(run, *pair) for pair in zip(SCRIPTS, clients, strict=True)]

        def failed():
            return any(run.done() for run in runs)

        def await_load():
            """Briefly: clients hold back calls that were lost twice."""
            end = time.monotonic() + 1
            while server.metric("mixwell_open_calls") < len(SCRIPTS) / 2 and time.monotonic() < end:
                time.sleep(0.05)

        eventually(lambda: all(answers.values()) or failed(), 300)  # every kernel is compiled
        for kill in range(kills):
            if failed():
                break
            await_load()
            time.sleep(moments.uniform(0, 1))
            interrupted += server.metric("mixwell_open_calls")
            server.restart()
            if kill % 10 == 9:  # an orderly stop must do no worse
                await_load()
                server.restart(signal.SIGTERM)
        stop.set()
        for finished in runs:
            finished.result()
        assert interrupted >= kills, "the kills met no load"

        server.restart()
        mw = stack.enter_context(server.connect())
        kept = {id: reading for client in clients for id, reading in client.kept.items()}
        gc.collect()  # the errors of lost attempts hold handles, which are then freed in the background
        eventually(lambda: {resource.id for resource in mw.resources()} <= set(kept))
        assert {resource.id for resource in mw.resources()} == set(kept)
        for id, (read, acknowledged) in kept.items():
            np.testing.assert_equal(read(mw, id), acknowledged, err_msg=id)
        assert not server.log()

    with restartable(device=real_device, durable=False) as server, server.start().connect() as mw:
        for script, disturbed in answers.items():
            undisturbed = list(itertools.islice(script(Client(mw)), len(disturbed)))
            np.testing.assert_equal(disturbed, undisturbed, err_msg=script.__name__)
    print(
        interrupted,
        "calls were interrupted:",
        {script.__name__: len(calls) for script, calls in answers.items()},
    )


@pytest.mark.long
def test_a_sampling_job_that_is_killed_three_times_changes_no_bit(real_device):
    def submit(mw):
        return mw.submit_sample_batch(targets, draws=20, warmup=4000, seed=1)

    targets = regressions(0, 20_000 if real_device.type == "cuda" else 600)
    with restartable(device=real_device) as server, server.start().connect() as mw:
        job, done = submit(mw), 0
        for _ in range(3):
            done = next(status.done for status in job.watch() if status.done > done)
            server.restart()
            done = job.status().done
            assert done < len(targets), "the kill came too late"
        disturbed = sample_results(mw, job.id)
        np.testing.assert_equal(disturbed, sample_results(mw, submit(mw).id))
        assert not any(isinstance(result, str) for result in disturbed) and not server.log()
