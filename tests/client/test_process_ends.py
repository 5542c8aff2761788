"""Programs that fork, or that exit with their connection open."""

import subprocess
import sys
import time

import grpc
import pytest

from mixwell.wire.private_server import PrivateServer

FORKING = """
import multiprocessing, os, sys
import mixwell as mx

def sample():
    return mw.sample(mx.Gaussian([5.0]), draws=10, seed=0)

def work(close=False):
    global held, parents
    sample()
    held, parents = sample(), None
    sample().keep()
    if close:
        mw.close()

def fork_plainly():
    if not (pid := os.fork()):
        work()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0

def fork_a_process(*arguments):
    (child := multiprocessing.get_context("fork").Process(target=work, args=arguments)).start()
    child.join()
    assert child.exitcode == 0

mw = mx.connect(device="cpu")
parents = sample()
for fork in fork_plainly, fork_a_process, lambda: fork_a_process(True):
    fork()
    print(len(mw.resources("draws")))
print(parents.extend(5).num_draws)
"""


@pytest.fixture(scope="module")
def ended():
    command = [sys.executable, "-W", "ignore", "-c", FORKING]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def test_a_forked_child_frees_its_own_results_and_leaves_its_parents(ended):
    """Each child drops one result, holds one to its end, and keeps one."""
    assert ended.stdout.split() == ["2", "3", "4", "15"]


def test_a_program_that_exits_with_its_private_server_running_prints_no_goaway(ended):
    assert "goaway" not in ended.stderr.lower()


def test_a_private_server_that_ends_before_a_channel_has_closed_prints_no_goaway(capfd):
    server = PrivateServer("cpu")
    with grpc.insecure_channel(server.address) as channel:
        channel.unary_unary("/mixwell.v1.InfoService/GetInfo")(b"")
        server.stop()
        time.sleep(0.3)
    assert "goaway" not in capfd.readouterr().err.lower()
