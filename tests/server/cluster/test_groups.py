"""Groups of chains on a GPU, where they can disagree about the precision."""

import pytest
import torch

from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import backend_for
from mixwell_server.cluster import pool
from mixwell_server.cluster.chains import GroupedChains
from mixwell_server.resources.chains import ChainSet
from tests.server.saving import through_json


class TwoWorkers(pool.LocalPool):
    def workers(self):
        return 2


def draws_of(held, count):
    return torch.cat([trace.draws for trace in held.advance(count, 1) if trace.draws is not None], 1)


@pytest.mark.parametrize(("far", "precision"), [(40.0, torch.float32), (1e9, torch.float64)])
def test_one_group_that_needs_float64_gives_it_to_all(device, far, precision):
    backend = backend_for(device)
    workers = TwoWorkers(backend)
    means = torch.tensor([[0.0], [far]], dtype=torch.float64)
    spec = TargetSpec.of_mixture(Mixture.of(torch.full((2,), 0.5), means, torch.ones(2, 1), "diag"))
    init = means.repeat_interleave(2, 0)
    whole = Chains.create(spec.build(), backend, 4, Nuts(), 0, init)
    held = ChainSet(spec, GroupedChains.split(spec, whole, workers, lambda: None))
    list(held.warm_up(100))
    restored = through_json(held, device, workers)
    draws = draws_of(held, 200)
    dtypes = {draws.dtype, *(group.positions.dtype for group in held.chains.state.groups)}
    assert dtypes == {precision if backend.gpu else torch.float64}
    assert torch.equal(draws, draws_of(restored, 200)) and not held.chains.precision_warnings()
    squares = (draws.cpu().double() - init[:, None]).square().reshape(2, -1)
    assert (squares.mean(1) - 1).abs().max() < 4.5 * (2 / 100) ** 0.5  # at least 100 effective draws
