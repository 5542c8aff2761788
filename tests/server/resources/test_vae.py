import torch

from mixwell_kernels import VaeWeights, elbo
from mixwell_server.resources.vae import Vae


def test_a_restored_vae_gives_the_same_bits(real_device, dtype):
    vae = Vae(VaeWeights.initial(13, 9, 11, seed=0, device=real_device, dtype=dtype))
    x = torch.rand(5, 13, device=real_device, dtype=dtype)
    expected, snapshot = elbo(vae.weights, x, seed=1).elbo, vae.snapshot()
    vae.weights.output.bias.zero_()
    assert torch.equal(elbo(Vae.restore(snapshot, real_device).weights, x, seed=1).elbo, expected)
