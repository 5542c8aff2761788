"""State folders that are kept as fixtures. Each has an expected.json, with its resources' ids and values."""

import contextlib
import json
import shutil

import numpy as np

from tests.server.restarts import restartable


def copy_in_mid_job(server, job, folder, ids, expected):
    """Kills the server once part of the job is done."""
    status = next(status for status in job.watch() if status.done)
    server.stop()
    assert not status.ended
    shutil.copytree(server.state, folder, ignore=shutil.ignore_patterns("lock", "reserve", "*-journal"))
    (folder / "expected.json").write_text(json.dumps([ids, expected]) + "\n")


@contextlib.contextmanager
def reopened(folder, readers, rtol):
    """A connection to a server on a copy, which has given every expected value; and the ids and values."""
    ids, expected = json.loads((folder / "expected.json").read_text())
    with restartable() as server:
        shutil.copytree(folder, server.state)
        with server.start().connect() as mw:
            assert {resource.id for resource in mw.resources()} == set(ids.values())
            for name, values in expected.items():
                np.testing.assert_allclose(readers[name](mw, ids[name]), values, rtol=rtol, err_msg=name)
            yield mw, ids, expected
