import json
import re

import numpy as np
import pytest
from typer.testing import CliRunner

import mixwell as mx
from mixwell.cli import app


@pytest.fixture
def run(server):
    def run(*arguments):
        arguments = [*arguments, "--address", server.address]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


def test_status_describes_the_server_and_counts_resources(run, mw):
    before = json.loads(run("status", "--json"))["resources"].get("data", 0)
    data = mw.upload([1.0])
    text = run("status")
    for expected in mw.info().device, mx.__version__, "anonymous", "in memory only", f"{before + 1:,} data":
        assert expected in text
    data.delete()


def test_jobs_lists_and_cancels(run, mw):
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    done = mw.submit_gmm_batch([rows, rows * np.nan], 2, n_init=1, max_iter=2)
    done.result()
    endless = mw.submit_gmm_batch([mw.upload(rows)] * 20_000, 2, n_init=8, tol=0)
    try:
        with pytest.raises(mx.NotFoundError):
            run("jobs", "--cancel", endless.id, "--cancel", "job-0")
        assert not endless.status().ended
        assert re.search(rf"{done.id} +done +2/2 +1 ", run("jobs"))
        last = json.loads(run("jobs", "--cancel", endless.id, "--json"))[-1]
        assert (last["id"], last["state"], last["total"]) == (endless.id, "cancelled", 20_000)
    finally:
        endless.delete()
        done.delete()
