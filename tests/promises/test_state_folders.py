"""A state folder that a release left opens whole, and its work goes on."""

import json
import shutil

import numpy as np
import pytest

from tests.promises import RELEASES
from tests.promises.state_folder import READERS, UNFINISHED
from tests.server.restarts import restartable


@pytest.mark.parametrize("folder", sorted(RELEASES.glob("*/state")), ids=lambda folder: folder.parent.name)
def test_a_state_folder_opens_and_its_work_goes_on(folder):
    ids, expected = json.loads((folder / "expected.json").read_text())
    with restartable() as server:
        shutil.copytree(folder, server.state)
        with server.start().connect() as mw:
            assert {resource.id for resource in mw.resources()} == set(ids.values())
            for name, values in expected.items():
                np.testing.assert_allclose(READERS[name](mw, ids[name]), values, rtol=1e-9, err_msg=name)
            for name in "chains with changed variables", "particles":
                assert not np.array_equal(mw.chains(ids[name]).step(5).positions, expected[name])
            assert mw.chains(ids["chains with changed variables"]).reparameterized == ["theta"]
            for post, target in zip(
                mw.job(ids["unfinished job"]).result(), UNFINISHED["targets"], strict=True
            ):
                design = np.vander(target.data["x"], 2, increasing=True)
                mean = np.linalg.solve(design.T @ design + np.eye(2) / 100, design.T @ target.data["y"])
                summary = post.summary()
                assert (abs(summary["mean"] - mean) < 5 * summary["mcse_mean"]).all()
