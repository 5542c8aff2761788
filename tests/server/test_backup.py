"""The commands of docs/operating.md, as they stand there, back up and restore a server."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mixwell as mx
from tests.server.restarts import restartable
from tests.server.workloads import SCRIPTS, Client, job_results, positions, table

PAGE = (Path(__file__).parents[2] / "docs/operating.md").read_text()


def follow(heading, state, backup):
    commands = re.search(rf"## {heading}\n.*?```sh\n(.*?)```", PAGE, re.DOTALL)[1]
    variables = {"STATE": str(state), "BACKUP": str(backup)}
    return subprocess.run(["sh", "-ec", commands], env=os.environ | variables, timeout=120).returncode


@pytest.mark.long
def test_a_restored_server_has_what_it_had_at_the_backup(tmp_path, servers):
    backup, tables = tmp_path / "backup.tar", [table(seed) for seed in range(60)]
    with restartable() as server, server.start().connect() as mw:
        client = Client(mw)
        for script in SCRIPTS:
            next(script(client))
        assert follow("Backing up", server.state, backup) and not backup.exists(), "the server is running"
        job = mw.submit_gmm_batch(tables, 2, seed=0)
        assert server.stop(signal.SIGTERM) == 0
        assert follow("Backing up", server.state, backup) == 0

        server.start()
        chains = mw.chains(next(iter(client.kept)))
        chains.step(5)
        moved, later = positions(mw, chains.id), mw.upload([1.0])
        assert follow("Restoring", server.state, backup) and later.download() == [1.0], "it is running"
        server.stop()
        shutil.rmtree(server.state / "resources")
        assert follow("Restoring", server.state, backup) == 0

        server.start()
        assert {resource.id for resource in mw.resources()} == {*client.kept, job.id}
        for id, (read, acknowledged) in client.kept.items():
            np.testing.assert_equal(read(mw, id), acknowledged, err_msg=id)
        chains.step(5)
        np.testing.assert_equal(positions(mw, chains.id), moved)
        with mx.connect(servers("cpu").address) as steady:
            expected = job_results(steady, steady.submit_gmm_batch(tables, 2, seed=0).id)
        np.testing.assert_equal(job_results(mw, job.id), expected)
        assert not server.log()
