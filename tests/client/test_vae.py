import numpy as np
import pytest
import torch
from torch import nn

import mixwell as mx
from tests import philox
from tests.kernels.vae.networks import network


@pytest.mark.parametrize("rows", [37, 5000])
def test_a_torch_modules_elbo_is_reproduced_and_counted(mw, server, dtype, rows):
    module, x = network(dtype), torch.rand(rows, 60, dtype=torch.float64)
    vae, before = mw.create_vae(60, 24, 64, module.state_dict()), server.metric("mixwell_elbo_rows_total")
    result = vae.elbo(x)

    hidden = module.double().encoder(x)
    mean, log_var = module.fc_mu(hidden), module.fc_logvar(hidden)
    z = mean + (log_var / 2).exp() * philox.normals(result.seed, philox.LATENT_NOISE, rows, 64)
    recon = nn.functional.binary_cross_entropy(module.decoder(z), x, reduction="none").sum(1).numpy()
    kl = (mean**2 + log_var.exp() - log_var - 1).sum(1).numpy() / 2
    for actual, expected in (result.recon, recon), (result.kl, kl), (result.elbo, -recon - kl):
        assert actual == pytest.approx(expected, rel=1e-4 if dtype == torch.float32 else 1e-10)
    assert (result.device, f"torch.{result.precision}") == (mw.info().device, str(dtype))
    assert server.metric("mixwell_elbo_rows_total") - before == rows
    vae.delete()


def test_tf32_is_reported_only_where_it_ran(mw):
    vae, x = mw.create_vae(60, 24, 64, seed=0), np.random.default_rng(0).random((5000, 60))
    quick = vae.elbo(x, seed=1, tf32=True)
    assert quick.precision == ("tf32" if mw.info().device.startswith("cuda") else "float32")
    assert quick.elbo == pytest.approx(vae.elbo(x, seed=1).elbo, rel=1e-3)
    vae.delete()


def test_a_vae_is_created_listed_fetched_copied_and_deleted(mw):
    vae = mw.create_vae(2000, 300, 5)  # too large for one message
    assert vae.id in [resource.id for resource in mw.resources("vae")]
    again = mw.vae(vae.id)
    assert (again.input_dim, again.hidden_dim, again.latent_dim, again.precision) == (2000, 300, 5, "float32")
    state = again.state_dict()
    for twin in mw.create_vae(2000, 300, 5, seed=vae.seed), mw.create_vae(2000, 300, 5, state):
        np.testing.assert_equal(twin.state_dict(), state)
        twin.delete()
    vae.delete()
    assert vae.id not in [resource.id for resource in mw.resources("vae")]
    with pytest.raises(mx.NotFoundError, match=vae.id):
        again.elbo(np.zeros((1, 2000)))


def test_bad_input_is_refused_and_leaves_nothing(mw):
    state, before = network(torch.float32).state_dict(), mw.resources("vae")
    for arguments, error, message in [
        ((60, 0, 64), mx.InvalidArgumentError, "hidden_dim is 0"),
        ((2**20, 2**20, 2), mx.LimitError, "number of parameters"),
        ((60, 24, 32, state), mx.InvalidArgumentError, r"fc_mu.weight.*\(32, 24\)"),
        ((60, 24, 64, {}), mx.InvalidArgumentError, "state_dict is empty"),
        ((60, 24, 64, network(torch.float32)), mx.InvalidArgumentError, "state_dict is a ModuleDict"),
        ((60, 24, 64, state | {"fc_mu.bias": [np.nan] * 64}), mx.InvalidArgumentError, "fc_mu.bias.*NaN"),
    ]:
        with pytest.raises(error, match=message):
            mw.create_vae(*arguments)
    assert mw.resources("vae") == before

    vae = mw.create_vae(60, 24, 64, state)
    for x, message in (np.full((2, 60), 255, "u1"), "dividing 8-bit pixels"), (np.zeros(60), "x has shape"):
        with pytest.raises(mx.InvalidArgumentError, match=message):
            vae.elbo(x)
    vae.delete()
