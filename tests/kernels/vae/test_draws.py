import math

import pytest
import torch
from scipy import stats
from torch.distributions import Normal

from mixwell_kernels import InputError, LimitError, reparameterize
from tests import philox

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
LONG = pytest.mark.long


def problem(rows, count, dim, dtype, device):
    """Components that overlap, so that every one matters to log q and to the gradients."""
    generator = torch.Generator().manual_seed(rows + dim)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    mu = 3 * normal(rows, 1, dim) + normal(rows, count, dim) / dim**0.5
    log_var = normal(rows, 1, dim) + normal(rows, count, dim) / dim**0.5
    floats = [tensor.to(device, dtype) for tensor in (mu, log_var, normal(count), normal(rows, dim))]
    return *floats, torch.randint(count, (rows,), generator=generator).to(device)


def reference(mu, log_var, logits, noise, components):
    mu, log_var, logits, noise = (tensor.double() for tensor in (mu, log_var, logits, noise))
    rows, scale = torch.arange(len(mu), device=mu.device), (log_var / 2).exp()
    z = mu[rows, components] + scale[rows, components] * noise
    return z, (Normal(mu, scale).log_prob(z[:, None]).sum(2) + logits.log_softmax(-1)).logsumexp(1)


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.double().cpu(), expected.cpu(), rtol=tolerance, atol=tolerance)


def gradients(function, tensors):
    """Of a random linear function of both outputs."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    generator = torch.Generator().manual_seed(1)
    outputs = function(*leaves)
    cotangents = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    return torch.autograd.grad(outputs, leaves, cotangents)


def outputs(*arguments, **options):
    draws = reparameterize(*arguments, **options)
    return draws.z, draws.log_q


@pytest.mark.parametrize(
    "shape",
    [
        (37, 19, 13),  # more components than one sweep serves, or than a fixed array of 16 holds
        (21, 4, 64),
        pytest.param((3, 2, 4099), marks=LONG),
        pytest.param((130, 3, 1), marks=LONG),
        pytest.param((5, 1, 260), marks=LONG),
        pytest.param((2, 1024, 7), marks=LONG),
    ],
    ids=str,
)
def test_draws_and_gradients_match_float64_torch(device, dtype, shape):
    *parameters, noise, components = problem(*shape, dtype, device)

    def ours(*leaves):
        return outputs(*leaves, noise=noise, components=components)

    def theirs(*leaves):
        return reference(*leaves, noise, components)

    doubles = [tensor.double() for tensor in parameters]
    for actual, expected in zip(ours(*parameters), theirs(*doubles), strict=True):
        assert_close(actual, expected)
    for actual, expected in zip(gradients(ours, parameters), gradients(theirs, doubles), strict=True):
        assert_close(actual, expected)


def test_a_single_gaussian_with_its_own_noise_and_gradients(device):
    mu, log_var, *_ = problem(37, 1, 13, torch.float32, device)
    parameters, seed = [mu[:, 0], log_var[:, 0]], 2**63 + 11
    noise = philox.normals(seed, philox.LATENT_NOISE, 37, 13).to(device)

    def theirs(mu, log_var):
        z = mu + (log_var / 2).exp() * noise
        return z, Normal(mu, (log_var / 2).exp()).log_prob(z).sum(1)

    doubles = [tensor.double() for tensor in parameters]
    actual = *outputs(*parameters, seed=seed), *gradients(lambda *p: outputs(*p, seed=seed), parameters)
    for ours, expected in zip(actual, (*theirs(*doubles), *gradients(theirs, doubles)), strict=True):
        assert_close(ours, expected)


def test_a_seed_picks_components_by_each_rows_own_logits(device, dtype):
    mu, log_var, *_ = problem(50, 4, 64, dtype, device)
    logits = torch.randn(50, 4, generator=torch.Generator().manual_seed(2)).to(mu)
    logits[::2, 0] = logits[::3, 3] = -math.inf
    uniforms = philox.uniforms(5, philox.COMPONENT_CHOICE, 50).to(device)
    components = (logits.double().softmax(1).cumsum(1) < uniforms[:, None]).sum(1)
    noise = philox.normals(5, philox.LATENT_NOISE, 50, 64).to(device)

    draws = reparameterize(mu, log_var, logits, seed=5)
    assert draws.components.tolist() == components.tolist()
    assert_close(draws.log_q, reference(mu, log_var, logits, noise, components)[1])
    actual = gradients(lambda *p: outputs(*p, seed=5), [mu, log_var, logits])
    expected = gradients(
        lambda *p: reference(*p, noise, components), [t.double() for t in (mu, log_var, logits)]
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("output", [0, 1], ids=["z", "log_q"])
def test_a_loss_may_use_one_output_only(device, output):
    mu, log_var, logits, noise, components = problem(9, 4, 64, torch.float64, device)
    mu.requires_grad_()
    (actual,) = torch.autograd.grad(
        outputs(mu, log_var, logits, noise=noise, components=components)[output].sum(), mu
    )
    (expected,) = torch.autograd.grad(reference(mu, log_var, logits, noise, components)[output].sum(), mu)
    assert_close(actual, expected)


def test_draws_follow_the_mixture_and_repeat_with_their_seed(real_device):
    rows, weights = 40_000, torch.tensor([0.1, 0.2, 0.3, 0.4])
    means, scales = torch.tensor([-4.0, 0, 1, 5]), torch.tensor([0.5, 1, 2, 0.25])
    mu, log_var = (v.to(real_device)[None, :, None].expand(rows, 4, 64) for v in (means, 2 * scales.log()))
    logits = weights.log().to(real_device)
    draws = reparameterize(mu, log_var, logits, seed=3)

    def distribution(x):
        return stats.norm.cdf(x[:, None], means.numpy(), scales.numpy()) @ weights.numpy()

    for column in 0, 63:
        assert stats.kstest(draws.z[:, column].cpu(), distribution).pvalue > 1e-3
    fresh = reparameterize(mu, log_var, logits)
    assert not torch.equal(fresh.z, draws.z)
    assert torch.equal(reparameterize(mu[:77], log_var[:77], logits, seed=fresh.seed).log_q, fresh.log_q[:77])


def test_large_offsets_and_tiny_variances_keep_log_q(device):
    mu, log_var, logits, noise, components = problem(21, 4, 64, torch.float32, device)
    mu[:10] += 1e6  # z is then rounded to a sixteenth
    log_var[10:] -= 30  # z then equals mu
    draws = reparameterize(mu, log_var, logits, noise=noise, components=components)
    assert_close(draws.log_q, reference(mu, log_var, logits, noise, components)[1])


def test_views_that_are_strided_or_unaligned_give_the_same_bits(device):
    mu, log_var, *_ = problem(21, 4, 64, torch.float32, device)
    unaligned = torch.cat([mu.new_zeros(1), mu.flatten()])[1:].view_as(mu)
    strided = log_var.mT.contiguous().mT
    assert torch.equal(reparameterize(unaligned, strided, seed=1).z, reparameterize(mu, log_var, seed=1).z)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("mu", (20, 3, 63), math.nan, r"mu\[20, 3, 63\] is NaN"),
        ("mu", (2, 1, 0), math.inf, r"mu\[2, 1, 0\] is inf"),
        ("log_var", (2, 1, 5), math.inf, r"log_var\[2, 1, 5\] is inf"),
        ("log_var", (2, 0, 5), -math.inf, r"log_var\[2, 0, 5\] is -inf"),
        ("log_var", (7, 0, 5), 400, "row 7 overflows"),
        ("logits", 2, math.nan, r"logits\[2\] is NaN"),
        ("logits", 2, math.inf, r"logits\[2\] is inf"),
        ("logits", ..., -math.inf, "all -inf"),
        ("noise", (4, 4), math.inf, r"noise\[4, 4\] is inf"),
        ("components", 6, 4, r"components\[6\] is 4"),
    ],
)
def test_bad_values_are_named_even_in_components_not_drawn(device, name, index, value, message):
    names = "mu", "log_var", "logits", "noise", "components"
    good = dict(zip(names, problem(21, 4, 64, torch.float32, device), strict=True))
    good["components"].zero_()
    bad = good | {name: good[name].clone()}
    bad[name][index] = value
    with pytest.raises(InputError, match=message):
        reparameterize(**bad)
    assert not reparameterize(**bad, validate=False).log_q.isfinite().all()
    assert reparameterize(**good).log_q.isfinite().all()


def test_bad_shapes_and_sizes_are_refused():
    x = torch.zeros(5, 3, 2)
    for arguments, error, message in [
        ((x[0, 0], x[0, 0]), InputError, "mu has shape"),
        ((x[:0], x[:0]), InputError, "no empty axis"),
        ((x, x[:4]), InputError, "log_var has shape"),
        ((x, x.double()), InputError, "log_var is torch.float64"),
        ((x.half(), x.half()), InputError, "float32 or float64"),
        ((x, x, torch.zeros(4)), InputError, "logits has shape"),
        ((x[0], x[0], torch.zeros(3)), InputError, "logits is for a mixture"),
        ((torch.zeros(1, 1025, 1),) * 2, LimitError, "limit of 1,024"),
    ]:
        with pytest.raises(error, match=message):
            reparameterize(*arguments)
