import torch

from tests.kernels.mcmc.test_chains import draws_of, log_gammas, make


def test_a_braked_launch_is_undone_and_changes_no_later_bit(device):
    braked, twin = (make(log_gammas(), device, 5) for _ in range(2))
    before = braked.state.positions.clone()
    braked.brake.pull()
    assert next(braked.advance(3, 1)).iterations == 0 == braked.state.iteration
    assert torch.equal(braked.state.positions, before)
    braked.brake.pull()
    assert torch.equal(draws_of(braked, 3), draws_of(twin, 3))
