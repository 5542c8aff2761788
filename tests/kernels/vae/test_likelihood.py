import math

import pytest
import torch
from torch.distributions import Normal

from mixwell_kernels import InputError, LimitError
from mixwell_kernels.vae import coding
from mixwell_kernels.vae.likelihood import log_likelihood
from tests import philox
from tests.kernels.vae.networks import Reference, problem


@pytest.fixture
def small_batches(monkeypatch):
    """Of 16 rows."""
    monkeypatch.setattr(coding, "GPU_BATCH_BYTES", 1)
    monkeypatch.setattr(coding, "CPU_BATCH_BYTES", 1)


@pytest.mark.parametrize(("n", "batches"), [(1, 1), (5, 3), (37, 21)])
def test_weights_match_float64_torch_however_they_are_batched(device, dtype, small_batches, n, batches):
    weights, x, _ = problem(7, (13, 9, 11), dtype, device, gain=2)
    pauses, network = [], Reference(weights)
    result = log_likelihood(weights, x, n, seed=3, check_cancelled=lambda: pauses.append(1))

    noise = torch.stack([philox.normals(3, philox.LATENT_NOISE, 7, 11, draw) for draw in range(n)])
    posterior = network.posterior(x)
    z = posterior.loc + posterior.scale * noise.to(device)
    prior_ratio = Normal(0.0, 1.0).log_prob(z) - posterior.log_prob(z)
    log_weights = network.likelihood(z).log_prob(x.double()).sum(2) + prior_ratio.sum(2)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(result.values, log_weights.logsumexp(0) - math.log(n), rtol=0, atol=tolerance)
    torch.testing.assert_close(result.ess, 1 / log_weights.softmax(0).square().sum(0), rtol=tolerance, atol=0)
    assert len(pauses) == batches - 1


def test_many_draws_reach_the_integral(real_device):
    weights, x, _ = problem(5, (13, 9, 1), torch.float32, real_device, gain=2)
    weights.heads.weight[1], weights.heads.bias[1] = 0, 0.5  # wider than the prior, so weights are bounded
    grid = torch.linspace(-10, 10, 20_001, dtype=torch.float64, device=real_device)[:, None, None]
    joint = Reference(weights).likelihood(grid).log_prob(x.double()).sum(2) + Normal(0, 1).log_prob(
        grid[:, 0]
    )
    n = 100_000
    result = log_likelihood(weights, x, n, seed=0)
    error = (1 / result.ess - 1 / n).sqrt()
    assert error.max() < 0.02
    assert ((result.values - joint.logsumexp(0) - math.log(1e-3)).abs() < 4 * error).all()


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_draws():
    weights, x, _ = problem(3, (784, 256, 32), torch.float32, torch.device("cuda", 0), gain=1)
    peaks = []
    for n in 300_000, 3_000_000:
        torch.cuda.reset_peak_memory_stats()
        log_likelihood(weights, x, n)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 1.05 * peaks[0]


def test_encoding_decoding_and_samples_match_float64_torch(real_device, dtype, small_batches):
    weights, x, z = problem(37, (13, 9, 11), dtype, real_device)
    network, tolerance = Reference(weights), 1e-4 if dtype == torch.float32 else 1e-10
    prior = philox.normals(3, philox.LATENT_NOISE, 37, 11).to(real_device)
    mean, log_var = coding.encode(weights, x)
    for actual, expected in [
        (mean, network.posterior(x).mean),
        (log_var, network.posterior(x).variance.log()),
        (coding.decode(weights, z), network.likelihood(z).probs),
        (coding.sample(weights, 37, 3), network.likelihood(prior).probs),
    ]:
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def test_bad_arguments_and_overflow_are_errors():
    weights, x, z = problem(3, (13, 9, 11), torch.float32, "cpu")
    with pytest.raises(LimitError, match="n is"):
        log_likelihood(weights, x, 2**32 + 1)
    with pytest.raises(InputError, match="scale x"):
        log_likelihood(weights, 2 * x, 1)
    with pytest.raises(InputError, match="decoder's output overflows"):
        coding.decode(weights, torch.full_like(z, 3e38))
    weights.state_dict()["fc_logvar.bias"][3] = 500
    with pytest.raises(InputError, match="log-likelihood overflows"):
        log_likelihood(weights, x, 2)
