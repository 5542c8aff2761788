import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mixwell_kernels import InputError, LimitError, VaeWeights, elbo
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.vae import coding, fused
from tests import philox
from tests.kernels.vae.networks import Reference, problem

TOLERANCE = {"tf32": 1e-3, "float32": 1e-4, "float64": 1e-10}
LONG = pytest.mark.long


@pytest.fixture(params=["fused", "batched"])
def path(request, device, monkeypatch):
    if request.param == "batched":
        monkeypatch.setattr(fused, "MAX_ROWS", 0)
    elif not backend_for(device).gpu:
        pytest.skip("the CPU has only the batched path")
    return request.param


def assert_matches(result, expected):
    for actual, wanted in zip((result.elbo, result.recon, result.kl), expected, strict=True):
        torch.testing.assert_close(actual.double(), wanted, rtol=TOLERANCE[result.precision], atol=0)


@pytest.mark.parametrize(
    "sizes",
    [
        (13, 9, 11),
        (60, 24, 64),  # a latent wider than a warp
        pytest.param((784, 256, 32), marks=LONG),
        pytest.param((1, 1, 1), marks=LONG),
        pytest.param((3001, 5, 301), marks=LONG),
    ],
    ids=str,
)
def test_terms_match_float64_torch(device, path, dtype, sizes):
    weights, x, noise = problem(37, sizes, dtype, device)
    result = elbo(weights, x, noise=noise)
    assert f"torch.{result.precision}" == str(dtype)
    assert result.path == path
    assert_matches(result, Reference(weights).terms(x, noise))


def test_a_network_too_wide_for_one_block_is_batched(device):
    weights, x, noise = problem(3, (9001, 9, 11), torch.float32, device)
    result = elbo(weights, x, noise=noise)
    assert result.path == "batched"
    assert_matches(result, Reference(weights).terms(x, noise))


def test_a_seed_gives_each_row_its_noise_however_rows_are_batched(device, path, monkeypatch):
    monkeypatch.setattr(coding, "GPU_BATCH_BYTES", 1)
    monkeypatch.setattr(coding, "CPU_BATCH_BYTES", 1)
    weights, x, _ = problem(37, (13, 9, 11), torch.float32, device)
    noise, pauses = philox.normals(7, philox.LATENT_NOISE, 37, 11), []
    expected = Reference(weights).terms(x, noise)
    assert_matches(elbo(weights, x, seed=7, between_batches=lambda: pauses.append(1)), expected)
    assert_matches(elbo(weights, x, noise=noise.to(x)), expected)
    assert len(pauses) == (2 if path == "batched" else 0)


def test_confident_outputs_and_a_collapsed_posterior_keep_their_digits(device):
    weights, x, noise = problem(2, (13, 9, 11), torch.float32, device, gain=0)
    state = weights.state_dict()
    state["decoder.2.bias"][:] = 20  # sigmoid rounds to 1 in float32
    state["fc_logvar.bias"][:] = 2**-7
    x[0], x[1] = 1, 0
    result = elbo(weights, x, noise=noise)
    assert result.recon.tolist() == pytest.approx([13 * math.exp(-20), 13 * 20], rel=1e-4, abs=0)
    assert result.kl.tolist() == pytest.approx([11 * (math.expm1(2**-7) - 2**-7) / 2] * 2, rel=1e-4, abs=0)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(784, 256, 32), (301, 77, 13)], ids=str)
def test_precision_is_per_call_whatever_torchs_flag_and_other_threads_say(monkeypatch, sizes):
    weights, x, noise = problem(3001, sizes, torch.float32, torch.device("cuda", 0), gain=1)
    alone = {tf32: elbo(weights, x, noise=noise, tf32=tf32) for tf32 in (False, True)}
    assert [result.precision for result in alone.values()] == ["float32", "tf32"]
    for result in alone.values():
        assert_matches(result, Reference(weights).terms(x, noise))
    assert not torch.equal(alone[False].kl, alone[True].kl)

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    choices = [False, True] * 20
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda tf32: elbo(weights, x, noise=noise, tf32=tf32), choices))
    assert all(torch.equal(result.kl, alone[tf32].kl) for tf32, result in zip(choices, results, strict=True))
    assert torch.backends.cuda.matmul.allow_tf32


def test_the_cpu_says_that_it_used_no_tf32():
    weights, x, _ = problem(3, (13, 9, 11), torch.float32, torch.device("cpu"))
    assert elbo(weights, x, tf32=True).precision == "float32"


@pytest.mark.parametrize(
    ("value", "message"),
    [(255, r"x\[36, 12\] is 255.*scale x"), (-1e-3, r"x\[36, 12\] is -0.001"), (math.nan, "is NaN")],
)
def test_values_outside_the_unit_interval_are_named(device, path, value, message):
    weights, x, _ = problem(37, (13, 9, 11), torch.float32, device)
    x[36, 12] = value
    with pytest.raises(InputError, match=message):
        elbo(weights, x)
    assert elbo(weights, x, validate=False).elbo.isnan().tolist() == [False] * 36 + [True]
    assert elbo(weights, x[:36]).elbo.isfinite().all()


def test_bad_noise_and_diverged_weights_are_errors(device, path):
    weights, x, noise = problem(3, (13, 9, 11), torch.float32, device)
    noise[1, 2] = math.nan
    with pytest.raises(InputError, match=r"noise\[1, 2\] is NaN"):
        elbo(weights, x, noise=noise)
    weights.state_dict()["fc_logvar.bias"][3] = 500
    with pytest.raises(InputError, match="overflows"):
        elbo(weights, x)


def test_a_state_dict_is_copied_and_comes_back():
    state = {key: value.clone() for key, value in VaeWeights.initial(13, 9, 11, seed=4).state_dict().items()}
    weights = VaeWeights.of(state)
    torch.testing.assert_close(weights.state_dict(), state, rtol=0, atol=0)
    state["encoder.0.bias"].zero_()
    assert weights.encoder.bias.all()
    assert 0.9 * 13**-0.5 < weights.encoder.weight.abs().max() <= 13**-0.5


def test_bad_weights_and_shapes_are_refused():
    weights = VaeWeights.initial(13, 9, 11, seed=4)
    state = weights.state_dict()
    for changed, message in [
        (state | {"extra": torch.zeros(1)}, r"unknown \['extra'\]"),
        ({key: value for key, value in state.items() if key != "fc_mu.bias"}, r"lacks \['fc_mu.bias'\]"),
        (state | {"decoder.2.weight": torch.zeros(9, 13)}, r"decoder.2.weight.*\(13, 9\)"),
        (state | {"fc_mu.bias": torch.full((11,), math.nan)}, "fc_mu.bias.*NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            VaeWeights.of(changed)
    with pytest.raises(InputError, match=r"x has shape \(2, 12\)"):
        elbo(weights, torch.zeros(2, 12))
    with pytest.raises(InputError, match=r"convert it to torch\.float32"):
        elbo(weights, torch.zeros(2, 13, dtype=torch.float64))
    with pytest.raises(LimitError, match="number of parameters"):
        VaeWeights.initial(2**20, 2**20, 2)
