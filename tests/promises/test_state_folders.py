"""A state folder that a release left opens whole, and its work goes on."""

import numpy as np
import pytest

from tests.promises import RELEASES
from tests.promises.state_folder import READERS, UNFINISHED
from tests.server.folders import reopened


@pytest.mark.parametrize("folder", sorted(RELEASES.glob("*/state")), ids=lambda folder: folder.parent.name)
def test_a_state_folder_opens_and_its_work_goes_on(folder):
    with reopened(folder, READERS, rtol=1e-9) as (mw, ids, expected):
        for name in "chains with changed variables", "particles":
            assert not np.array_equal(mw.chains(ids[name]).step(5).positions, expected[name])
        assert mw.chains(ids["chains with changed variables"]).reparameterized == ["theta"]
        for post, target in zip(mw.job(ids["unfinished job"]).result(), UNFINISHED["targets"], strict=True):
            design = np.vander(target.data["x"], 2, increasing=True)
            mean = np.linalg.solve(design.T @ design + np.eye(2) / 100, design.T @ target.data["y"])
            summary = post.summary()
            assert (abs(summary["mean"] - mean) < 5 * summary["mcse_mean"]).all()
