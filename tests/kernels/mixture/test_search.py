"""How many starts a fit takes, and what momentum does to EM."""

import numpy as np
import torch

from mixwell_kernels.mixture.engine import Engine, Rule
from mixwell_kernels.mixture.layout import Control, Records
from mixwell_kernels.mixture.rows import Rows
from tests.kernels.mixture.test_fitting import fitted
from tests.mixtures import assert_same_mixture, random_mixture, rows_from


def clusters(count, rows, dim, spread):
    generator = torch.Generator().manual_seed(1)
    centres = spread * torch.randn(count, dim, generator=generator, dtype=torch.float64)
    return centres[torch.arange(rows) % count] + torch.randn(rows, dim, generator=generator), centres


def test_starts_stop_once_they_agree_unless_their_number_was_asked_for(real_device):
    x, _ = clusters(2, 8000, 3, 9)
    assert fitted(x, 2, real_device).starts == 4
    assert fitted(x, 2, real_device, n_init=40).starts == 40


def test_many_poor_optima_get_more_starts(real_device):
    x, centres = clusters(14, 3000, 3, 9)
    fits = [fitted(x, 14, real_device, seed=seed) for seed in range(8)]
    assert [float(torch.cdist(centres, x.mixture.means).amin(1).max()) < 0.5 for x in fits] == [True] * 8
    assert np.median([x.starts for x in fits]) > 8


def test_momentum_reaches_the_same_optimum_sooner_and_never_falls(device):
    start = random_mixture(2, 3, spread=0.7)
    rows = Rows.of(rows_from(start, 300))

    def run(accelerated):
        engine = Engine.single(Records.of(start, 1, device), rows, Rule(5000, 1e-10, accelerated=accelerated))
        heights = []
        while engine.progress[0, Control.CONVERGED] == 0 and len(heights) < 5000:
            engine.accumulate(), engine.update(), engine.read_progress()
            heights.append(engine.progress[0, Control.LOG_LIKELIHOOD])
        return engine.records.mixtures()[0], np.array(heights)

    (plain, slow), (pushed, quick) = run(False), run(True)
    assert len(quick) < 0.6 * len(slow) and np.diff(quick).min() > -1e-12
    assert_same_mixture(pushed, plain, 1e-3)
