"""Kills the server under mixed load, and compares everything with an undisturbed run."""

import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.server.restarts import restartable
from tests.server.workloads import SCRIPTS, Client
from tests.serving import eventually


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.long)])
def test_kills_lose_nothing_and_change_no_bit(real_device, kills):
    moments, stop = random.Random(kills), threading.Event()
    answers = {script: [] for script in SCRIPTS}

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

        eventually(lambda: all(answers.values()) or failed(), 300)  # every kernel is compiled
        for kill in range(kills):
            eventually(lambda: server.metric("mixwell_open_calls") >= len(SCRIPTS) / 2 or failed())
            time.sleep(moments.uniform(0, 1))
            server.restart()
            if kill % 10 == 9:  # an orderly stop must do no worse
                eventually(lambda: server.metric("mixwell_open_calls") >= len(SCRIPTS) / 2 or failed())
                server.restart(signal.SIGTERM)
        stop.set()
        for finished in runs:
            finished.result()

        server.restart()
        mw = stack.enter_context(server.connect())
        kept = {id: reading for client in clients for id, reading in client.kept.items()}
        assert {resource.id for resource in mw.resources()} == set(kept)
        for id, (read, acknowledged) in kept.items():
            np.testing.assert_equal(read(mw, id), acknowledged, err_msg=id)
        assert not server.log()

    with restartable(device=real_device, durable=False) as server, server.start().connect() as mw:
        for script, disturbed in answers.items():
            undisturbed = list(itertools.islice(script(Client(mw)), len(disturbed)))
            np.testing.assert_equal(disturbed, undisturbed, err_msg=script.__name__)
    print({script.__name__: len(calls) for script, calls in answers.items()})
