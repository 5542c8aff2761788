import torch

from tests.kernels.mcmc.test_chains import draws_of, log_gammas, make


def test_a_cancelled_launch_is_undone_and_changes_no_later_bit(device):
    cancelled, twin = (make(log_gammas(), device, 5) for _ in range(2))
    before = cancelled.state.positions.clone()
    cancelled.cancel_flag.set()
    assert next(cancelled.advance(3, 1)).iterations == 0 == cancelled.state.iteration
    assert torch.equal(cancelled.state.positions, before)
    cancelled.cancel_flag.set()
    assert torch.equal(draws_of(cancelled, 3), draws_of(twin, 3))
