import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from mixwell_kernels import InputError, LimitError, Mixture, importance
from mixwell_kernels.importance import estimate
from tests import philox

TOLERANCE = {"float32": 1e-4, "float64": 1e-9}
LONG = pytest.mark.long
CPU = torch.device("cpu")


def mixture(count, dim, kind, seed, offset=2.0):
    """Any two of one dimension overlap, so that many samples carry weight."""
    random = np.random.default_rng(seed)
    factors = np.eye(dim) + 0.4 * random.normal(size=(count, dim, dim)) / dim
    full = 2.5 * factors @ factors.transpose(0, 2, 1)
    diagonal = np.einsum("kii->ki", full).copy()
    covariances = {"full": full, "tied": full[0], "diag": diagonal, "spherical": diagonal.mean(1)}[kind]
    means = offset + random.normal(size=(count, dim)) / dim**0.5
    return Mixture.of(*map(torch.tensor, (random.dirichlet([3] * count), means, covariances)), kind)


def matrices(density):
    covariances = density.covariances.numpy()
    if density.diagonal:
        covariances = covariances.reshape(density.components, -1, 1) * np.eye(density.dim)
    return np.broadcast_to(covariances, (density.components, density.dim, density.dim))


def draws(proposal, n, seed):
    """What the kernel should draw from this seed."""
    chosen = torch.searchsorted(proposal.weights.cumsum(0), philox.uniforms(seed, philox.PROPOSAL_DRAW, n, 1))
    noise = philox.normals(seed, philox.PROPOSAL_DRAW, n, proposal.dim)
    x = torch.empty_like(noise)
    for k, factor in enumerate(torch.from_numpy(np.linalg.cholesky(matrices(proposal)))):
        x[chosen == k] = proposal.means[k] + noise[chosen == k] @ factor.T
    return x


def log_density(density, x):
    factors = map(stats.Covariance.from_cholesky, np.linalg.cholesky(matrices(density)))
    terms = [
        stats.multivariate_normal(*pair).logpdf(x)
        for pair in zip(density.means.numpy(), factors, strict=True)
    ]
    return special.logsumexp(np.reshape(terms, (-1, len(x))), axis=0, b=density.weights.numpy()[:, None])


def assert_matches(result, target, proposal, samples, tolerance=None):
    x, tolerance = samples.double().cpu().numpy(), tolerance or TOLERANCE[result.precision]
    log_weights = log_density(target, x) - log_density(proposal, x)
    weights = special.softmax(log_weights)
    assert result.n == len(x)
    assert result.mean.cpu().numpy() == pytest.approx(weights @ (x - x[0]) + x[0], rel=0, abs=tolerance)
    assert result.ess == pytest.approx(1 / (weights @ weights), rel=tolerance)
    assert result.log_evidence == pytest.approx(
        special.logsumexp(log_weights) - math.log(len(x)), abs=tolerance
    )


CASES = [
    (16, "diag", "spherical", torch.float32),
    (5, "full", "tied", torch.float32),
    (37, "full", "diag", torch.float64),
    *(
        pytest.param(*case, marks=LONG)
        for case in [
            (1, "spherical", "full", torch.float32),
            (2, "diag", "diag", torch.float64),
            (16, "full", "full", torch.float32),
            (23, "diag", "full", torch.float32),
            (100, "tied", "full", torch.float32),
            (255, "diag", "diag", torch.float32),
            (1024, "diag", "diag", torch.float32),
            (530, "full", "full", torch.float64),
        ]
    ),
]


@pytest.mark.parametrize("drawn", [False, True], ids=["given", "drawn"])
@pytest.mark.parametrize(("dim", "target_kind", "proposal_kind", "dtype"), CASES, ids=str)
def test_estimates_match_scipy(device, dim, target_kind, proposal_kind, dtype, drawn):
    target, proposal = mixture(3, dim, target_kind, 0), mixture(2, dim, proposal_kind, 1)
    # Weights from many warps and blocks must be normalised together.
    n = 3001 if dim < 20 else 301 if dim < 200 else 41
    samples = draws(proposal, n, 2**63 + 9)
    if drawn:
        asked = dtype if dtype == torch.float64 else None
        result = importance(target, proposal, n=n, seed=2**63 + 9, device=device, dtype=asked)
    else:
        samples = samples.to(device, dtype)
        result = importance(target, proposal, samples)
    assert result.precision == ("float32" if dtype == torch.float32 and dim <= 256 else "float64")
    assert result.ess > n / 20
    assert_matches(result, target, proposal, samples)


@pytest.mark.parametrize("n", [1, 33, 4096])
def test_few_samples_and_very_uneven_weights(device, n):
    generator = torch.Generator().manual_seed(0)
    means = 2 * torch.randn(3, 16, generator=generator)
    target = Mixture.of(torch.tensor([0.5, 0.0, 0.5]), means, torch.ones(3), "spherical")
    proposal = Mixture.gaussian(torch.zeros(16), torch.full((16,), 9.0))
    samples = 3 * torch.randn(n, 16, generator=generator).to(device)
    assert_matches(importance(target, proposal, samples), target, proposal, samples)


def test_large_offsets_cost_no_accuracy_in_float32(device):
    target, proposal = mixture(3, 5, "full", 0, offset=1e6), mixture(2, 5, "full", 1, offset=1e6)
    exact = draws(proposal, 2000, 3)
    given = exact.to(device, torch.float32)
    for result, samples in [
        (importance(target, proposal, given), given),
        (importance(target, proposal, n=2000, seed=3, device=device), exact),
    ]:
        assert result.precision == "float32"
        assert_matches(result, target, proposal, samples)


def test_a_nearly_singular_covariance_gets_float64_terms(real_device):
    cov = torch.ones(5, 5, dtype=torch.float64) + 1e-8 * torch.eye(5)
    target, proposal = (
        Mixture.gaussian(torch.full((5,), 0.3), cov),
        Mixture.gaussian(torch.zeros(5), 1.5 * cov),
    )
    samples = draws(proposal, 2000, 3).to(real_device, torch.float32)
    result = importance(target, proposal, samples)
    assert result.precision == "float64"
    assert_matches(result, target, proposal, samples, tolerance=1e-6)


def test_a_long_run_is_split_into_launches_and_can_be_stopped(device, monkeypatch):
    monkeypatch.setattr(estimate, "GPU_LAUNCH_WORK", 1)
    monkeypatch.setattr(estimate, "CPU_LAUNCH_WORK", 1)
    target, proposal = mixture(3, 5, "full", 0), mixture(2, 5, "full", 1)
    n, pauses = 1_000_003 if device.type == "cuda" else 3001, []
    result = importance(
        target, proposal, n=n, seed=4, device=device, between_launches=lambda: pauses.append(1)
    )
    assert len(pauses) > 1
    assert_matches(result, target, proposal, draws(proposal, n, 4))

    def stop():
        raise TimeoutError

    with pytest.raises(TimeoutError):
        importance(target, proposal, n=10**12, device=device, between_launches=stop)


def test_many_draws_reach_the_closed_form_and_repeat_bit_for_bit(real_device):
    mean, n = torch.linspace(-0.3, 0.5, 16, dtype=torch.float64), 2_000_000
    target, proposal = Mixture.gaussian(mean), Mixture.gaussian(torch.zeros(16), torch.full((16,), 1.44))
    second_moment = float((1.44 / 1.88**0.5 * (mean**2 / 1.88).exp()).prod())  # of the weights
    result = importance(target, proposal, n=n, seed=0, device=real_device)
    error = (second_moment / n) ** 0.5
    assert abs(result.log_evidence) < 4 * error
    assert (result.mean.cpu() - mean).abs().max() < 4.5 * error
    assert result.ess == pytest.approx(n / second_moment, rel=0.02)
    again = importance(target, proposal, n=n, seed=0, device=real_device)
    assert torch.equal(again.mean, result.mean)
    assert (again.ess, again.log_evidence) == (result.ess, result.log_evidence)


@pytest.mark.parametrize(
    ("value", "message"),
    [(math.nan, r"samples\[700, 3\] is NaN"), (-math.inf, r"samples\[700, 3\] is -inf"), (1e30, "overflow")],
)
def test_one_bad_sample_is_an_error(device, value, message):
    target, proposal = mixture(3, 16, "diag", 0), mixture(1, 16, "diag", 1)
    samples = draws(proposal, 1000, 0).to(device, torch.float32)
    samples[700, 3] = value
    with pytest.raises(InputError, match=message):
        importance(target, proposal, samples)


def test_bad_arguments_are_refused():
    three, wide = Mixture.gaussian(torch.zeros(3)), Mixture.gaussian(torch.zeros(1025))
    for arguments, error, message in [
        ((three, three), InputError, "exactly one"),
        ((three, three, torch.zeros(4, 3), 4), InputError, "exactly one"),
        ((three, three, torch.zeros(4, 2)), InputError, "samples has shape"),
        ((three, three, torch.zeros(0, 3)), InputError, "no empty axis"),
        ((three, three, None, 0), InputError, "n is 0"),
        ((three, three, None, 10**12 + 1), LimitError, "past the limit"),
        ((three, Mixture.gaussian(torch.zeros(2)), None, 5), InputError, "must agree"),
        ((three, "normal", None, 5), InputError, "proposal is a str"),
        ((wide, wide, None, 5), LimitError, "dimension of target"),
    ]:
        with pytest.raises(error, match=message):
            importance(*arguments, device=CPU)
