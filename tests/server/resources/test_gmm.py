import numpy as np
import torch

from mixwell_kernels.mixture.engine import unwatched
from mixwell_kernels.mixture.fitting import fit
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_server.resources.gmm import Gmm, GmmState
from tests.server.saving import through_json


def test_a_saved_mixture_holds_its_early_rows_and_goes_on_alike(real_device):
    random, options = np.random.default_rng(0), FitOptions((3,))
    x = torch.tensor(random.normal(size=(1500, 2)) + np.array([[0, 0], [9, 0], [9, 9]])[np.arange(1500) % 3])
    first = fit(Rows.of(x[x[:, 1] < 5][:150]), options, real_device)
    original, pieces = Gmm(GmmState.fitted(first, options, "error")), list(map(Rows.of, x.split(100)))
    original.partial_fit(pieces[0], 0.6, real_device, unwatched)
    twin, warnings = through_json(original, real_device), []
    for piece in pieces[1:]:
        for gmm in original, twin:
            gmm.partial_fit(piece, 0.6, real_device, unwatched)
        warnings += twin.state.warnings
    assert torch.equal(original.state.mixture.means, twin.state.mixture.means)
    assert any("better optimum" in warning for warning in warnings)
