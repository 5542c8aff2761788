import pytest
import torch
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from mixwell_kernels import InputError, LimitError, Mixture, hmc_step
from tests.moments import assert_moments, covariance


def reference(log_prob, q, momenta, uniforms, step_size, num_steps, inverse_mass):
    """Textbook HMC in float64. Also returns how close each chain came to the other decision."""

    def gradient(x):
        return torch.autograd.grad(log_prob(x := x.detach().requires_grad_()).sum(), x)[0]

    margin = torch.ones(len(q), dtype=torch.float64)
    for noise, uniform in zip(momenta, uniforms, strict=True):
        x, p = q, noise / inverse_mass.sqrt()
        before = 0.5 * (p * p * inverse_mass).sum(1) - log_prob(x)
        for _ in range(num_steps):
            p = p + step_size / 2 * gradient(x)
            x = x + step_size * inverse_mass * p
            p = p + step_size / 2 * gradient(x)
        gap = before - 0.5 * (p * p * inverse_mass).sum(1) + log_prob(x) - uniform.log()
        q, margin = torch.where(gap[:, None] > 0, x, q), margin.minimum(gap.abs())
    return q, gap > 0, margin


def target_of(kind, dim):
    generator = torch.Generator().manual_seed(dim)
    count = 3 if kind == "mixture" else 1
    means = 2 + torch.randn(count, dim, generator=generator, dtype=torch.float64)
    full = torch.stack([torch.tensor(covariance(dim, seed, 5.0)) for seed in range(count)])
    if kind == "diagonal":
        variances = full[0].diagonal()
        return Mixture.gaussian(means[0], variances), MultivariateNormal(means[0], variances.diag())
    weights = torch.arange(1.0, count + 1, dtype=torch.float64) / (count * (count + 1) / 2)
    return Mixture.of(weights, means, full), MixtureSameFamily(
        Categorical(weights), MultivariateNormal(means, full)
    )


LONG = pytest.mark.long


@pytest.mark.parametrize(
    ("kind", "chains", "dim"),
    [
        ("diagonal", 131, 37),
        ("mixture", 67, 7),
        pytest.param("diagonal", 301, 1, marks=LONG),
        pytest.param("diagonal", 41, 1031, marks=LONG),
        pytest.param("dense", 53, 70, marks=LONG),
    ],
)
def test_transitions_match_a_float64_reference(device, dtype, kind, chains, dim):
    target, distribution = target_of(kind, dim)
    torch.manual_seed(0)
    q, momenta = distribution.sample((chains,)).to(dtype), torch.randn(2, chains, dim, dtype=dtype)
    uniforms, inverse_mass = torch.rand(2, chains, dtype=dtype), torch.rand(dim, dtype=dtype) + 0.5
    step_size = 1.7 * dim**-0.25
    wanted, accepted, margin = reference(
        distribution.log_prob,
        q.double(),
        momenta.double(),
        uniforms.double(),
        step_size,
        7,
        inverse_mass.double(),
    )
    q, momenta, uniforms, inverse_mass = (x.to(device) for x in (q, momenta, uniforms, inverse_mass))
    got = hmc_step(
        q, step_size, 7, target, n=2, inverse_mass=inverse_mass, momentum=momenta, uniform=uniforms
    )
    clear = margin > 1e-3
    assert clear.sum() > 0.9 * chains and 0 < accepted.sum() < chains
    assert torch.equal(got.accepted.cpu()[clear], accepted[clear])
    tolerance = 1e-4 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(
        got.positions.cpu().double()[clear], wanted[clear], rtol=tolerance, atol=tolerance
    )


def test_its_own_noise_samples_a_shifted_and_scaled_target(real_device, dtype):
    target, distribution = target_of("diagonal", 37)
    q, draws = torch.zeros(500, 37, dtype=dtype, device=real_device), []
    for iteration in range(0, 600, 10):
        q = hmc_step(q, 0.35, 7, target, n=10, seed=3, iteration=iteration).positions
        draws.append(q.cpu())
    assert_moments(torch.stack(draws[10:], 1), distribution.mean.numpy(), distribution.stddev.numpy())


def test_one_launch_gives_the_bits_of_many(device):
    target, _ = target_of("diagonal", 37)
    start = q = torch.zeros(131, 37, device=device)
    for iteration in range(3):
        q = hmc_step(q, 0.3, 4, target, seed=5, iteration=iteration).positions
    assert torch.equal(q, hmc_step(start, 0.3, 4, target, n=3, seed=5).positions)
    assert not torch.equal(q, hmc_step(start, 0.3, 4, target, n=3, seed=6).positions)
    assert not start.any()


def test_a_trajectory_that_overflows_is_rejected(device):
    q = torch.ones(131, 37, device=device)
    result = hmc_step(q, 50.0, 40, target_of("diagonal", 37)[0], seed=0)
    assert torch.equal(result.positions, q) and not result.accepted.any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"positions": torch.zeros(4)}, InputError, "positions has shape"),
        ({"positions": torch.zeros(4, 2, dtype=torch.int64)}, InputError, "dtype"),
        ({"positions": torch.zeros(1, 100_001)}, LimitError, "limit of 100,000"),
        ({"step_size": float("nan")}, InputError, "step_size"),
        ({"num_steps": 0}, InputError, "num_steps"),
        ({"num_steps": 2.5}, InputError, "integer"),
        ({"seed": 1.5}, InputError, "seed"),
        ({"positions": [[0.0]]}, InputError, "torch.as_tensor"),
        ({"target": print}, InputError, "pass a Mixture"),
        ({"target": Mixture.gaussian(torch.zeros(3))}, InputError, "2 columns"),
        ({"momentum": torch.zeros(4, 3)}, InputError, "momentum has shape"),
        ({"inverse_mass": torch.tensor([1.0, 0.0])}, InputError, "inverse_mass"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        hmc_step(**{"positions": torch.zeros(4, 2)} | arguments)
