"""The second estimate of SMC's evidence, and the choice between the two."""

import numpy as np
import torch
from scipy import stats

from mixwell_kernels.mcmc.smc.bridge import FittedNormals, bridged_evidences
from mixwell_kernels.mcmc.smc.evidence import better_evidences, pooled_evidence


def test_a_skewed_mode_and_one_that_gets_no_normal_are_both_counted():
    random, parts = np.random.default_rng(0), [stats.gamma(3, 5, 2), stats.norm(-40, 0.1)]
    modes = random.random((33, 2000)) < 0.2
    points = torch.tensor(np.where(modes, *(x.rvs(modes.shape, random) for x in parts[::-1])))[..., None]

    def log_posterior(x):
        return 7 + torch.tensor(0.8 * parts[0].pdf(x[:, 0]) + 0.2 * parts[1].pdf(x[:, 0])).log()

    pilot = points[0][torch.from_numpy(~modes[0])]
    normals = FittedNormals(pilot, torch.zeros(len(pilot)))
    groups = bridged_evidences(log_posterior, points[1:], normals, 6.5, torch.Generator().manual_seed(0))
    estimate, error = pooled_evidence(groups)
    assert abs(estimate - 7) < 4 * error < 0.02


def test_the_bridge_is_taken_only_where_the_tempering_bears_it_out():
    noise = np.random.default_rng(1).normal(size=16)
    tempered, bridged = list(0.1 * noise), list(0.001 * noise)
    assert better_evidences(tempered, bridged) == bridged
    for poor in 0.001 * noise + 0.5, 0.08 * noise, np.r_[bridged[1:], np.nan]:
        assert better_evidences(tempered, list(poor)) == tempered
    assert better_evidences(list(3 * noise), bridged) == list(3 * noise)
