"""The weighing of modes beside draws that are not all from the heaviest."""

import numpy as np
import pytest
import torch

import mixwell as mx
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.density.modes.search import Known, finished, weigh_modes
from mixwell_kernels.density.spread import spread_of
from mixwell_kernels.runtime import backend_for
from tests.densities import density_of

CENTRES = torch.tensor([0.0, 20, -20], dtype=torch.float64)


@pytest.mark.parametrize(("log_weight", "share"), [(-8.0, None), (0.0, 0.5)])
def test_draws_in_a_negligible_mode_do_not_inflate_a_missed_one(log_weight, share):
    """A quarter of the draws are in the second mode, as before a restart, and none is in the third."""
    log_weights = torch.tensor([0, -18, log_weight], dtype=torch.float64)
    target = density_of(
        mx.Model(lambda x: (log_weights - 0.5 * (x - CENTRES) ** 2).logsumexp(0), {"x": mx.real()})
    )
    density = FusedDensity(target, backend_for(torch.device("cpu")), 1, torch.float64)
    draws = (np.random.default_rng(0).normal(size=1024) + np.resize([0, 0, 0, 20], 1024))[:, None]
    known = Known(draws, density.evaluate(torch.from_numpy(draws))[0].numpy(), np.ones(1))
    missed = finished(weigh_modes(density, spread_of(target), known, 0, 10_000), lambda: None).missed
    assert (missed and missed.share) == pytest.approx(share, abs=0.1)
