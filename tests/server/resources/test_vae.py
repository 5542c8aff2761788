import json

import pytest
import torch

from mixwell_kernels import VaeWeights, elbo
from mixwell_kernels.vae.step import TrainingState
from mixwell_kernels.vae.training import Trainer
from mixwell_server.resources.vae import Vae
from mixwell_server.store.snapshot import Snapshot
from tests.server.saving import on


def train(vae, x, validation):
    trainer = Trainer(vae.state, x, validation=validation, batch_size=4, seed=2)
    list(trainer.run(1))
    vae.record(trainer.state, *trainer.history)


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_restored_vae_trains_on_with_the_same_bits(real_device, dtype, epochs):
    vae = Vae(TrainingState(VaeWeights.initial(13, 9, 11, seed=0, device=real_device, dtype=dtype)))
    x = torch.rand(10, 13, device=real_device, dtype=dtype)
    for validation in (x, None)[:epochs]:
        train(vae, x, validation)
    snapshot, before = vae.snapshot(), vae.weights
    train(vae, x, x)
    before.output.bias.zero_()

    restored = Vae.restore(
        Snapshot(json.loads(json.dumps(snapshot.fields)), snapshot.tensors), on(real_device)
    )
    train(restored, x, x)
    torch.testing.assert_close(restored.weights.state_dict(), vae.weights.state_dict(), rtol=0, atol=0)
    assert restored.history == vae.history
    assert restored.state.epochs == epochs + 1


def test_a_snapshot_of_weights_alone_is_an_untrained_vae():
    weights, x = VaeWeights.initial(13, 9, 11, seed=0), torch.rand(5, 13)
    restored = Vae.restore(Snapshot({}, weights.state_dict()), on(torch.device("cpu")))
    assert torch.equal(elbo(restored.weights, x, seed=1).elbo, elbo(weights, x, seed=1).elbo)
    assert restored.state.epochs == 0
