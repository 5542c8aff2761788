import math

import pytest
import torch

from mixwell_kernels import InputError, LimitError, Mixture, em_step
from mixwell_kernels.mixture import rows as rows_module
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.mixture.scoring import score
from mixwell_kernels.mixture.step import Stepper
from mixwell_kernels.runtime import cxx, devices
from mixwell_kernels.runtime.cpu import CpuBackend
from tests.mixtures import (
    TYPES,
    assert_same_mixture,
    full_covariances,
    log_terms,
    random_mixture,
    reference_step,
    rows_from,
)

F32, F64 = torch.float32, torch.float64
TOLERANCE = {F32: 1e-4, F64: 1e-10}


def update(mixture, rows, device, *settings, **named):
    return Stepper(rows, device).update(mixture, *settings, **named)


def tensors_of(mixture, x):
    return [tensor.to(x) for tensor in (mixture.means, mixture.covariances, mixture.weights.log())]


def check_em_step(mixture, x):
    means, covariances, log_weights = tensors_of(mixture, x)
    found = em_step(x, means, covariances, log_weights + 3)
    expected, log_likelihood = reference_step(Mixture.of(log_weights.exp(), means, covariances), x, 1e-4)
    assert all(tensor.dtype == x.dtype and tensor.device == x.device for tensor in found)
    result = Mixture.of(found.log_weights.exp(), found.means, found.covariances)
    assert_same_mixture(result, expected, TOLERANCE[x.dtype])
    assert found.log_likelihood.item() == pytest.approx(log_likelihood, rel=TOLERANCE[x.dtype] / 10)


def check_update(device, rows, dim, components, kind, dtype):
    mixture = random_mixture(components, dim, kind)
    x = rows_from(mixture, rows).to(device, dtype)
    found = update(mixture, Rows.of(x), device, 1e-2)
    expected, log_likelihood = reference_step(mixture, x, 1e-2)
    assert found.precision == dtype
    assert_same_mixture(found.mixture, expected, TOLERANCE[dtype])
    assert found.log_likelihood == pytest.approx(log_likelihood, rel=TOLERANCE[dtype] / 10)


@pytest.mark.parametrize("kind", TYPES)
def test_each_covariance_type_matches_the_reference(device, dtype, kind):
    check_update(device, 1031, 3, 3, kind, dtype)


@pytest.mark.parametrize(
    ("rows", "dim", "components", "kind", "dtype"),
    [
        (1501, 21, 3, "full", F32),  # several panels, and patches shared by slices
        pytest.param(2003, 35, 19, "full", F32, marks=pytest.mark.long),  # more patches than threads
        (803, 13, 7, "tied", F64),
        (1301, 37, 11, "diag", F32),
        (2500, 2, 300, "diag", F32),  # a tile too short to give each lane a full run
    ],
)
def test_awkward_shapes_match_the_reference(device, rows, dim, components, kind, dtype):
    check_update(device, rows, dim, components, kind, dtype)


@pytest.mark.long
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(("dim", "kind"), [(2, "full"), (11, "full"), (7, "diag")])
def test_every_width_of_cpu_vectors_matches_the_reference(monkeypatch, vector_bytes, dim, kind, dtype):
    backend, flags = CpuBackend(), [*cxx.FLAGS, f"-DMW_VECTOR_BYTES={vector_bytes}"]
    backend.compile = lambda program: cxx.compile_library(program, flags)
    monkeypatch.setitem(devices.backends, backend.device, backend)
    check_update(backend.device, 1031, dim, 3, kind, dtype)


@pytest.mark.long
@pytest.mark.parametrize(
    ("rows", "dim", "components", "kind"),
    [
        (777, 1, 1, "full"),
        (300_007, 16, 32, "full"),
        (40_001, 64, 16, "full"),
        (40_001, 64, 64, "diag"),
        (5003, 256, 2, "full"),
        (20_011, 2, 1024, "full"),
        (3001, 1024, 5, "diag"),
        (1001, 600, 936, "spherical"),
    ],
)
def test_large_shapes_and_the_limits_match_the_reference(real_device, dtype, rows, dim, components, kind):
    check_update(real_device, rows, dim, components, kind, dtype)


def test_em_step_matches_the_reference(device, dtype):
    mixture = random_mixture(3, 3)
    check_em_step(mixture, rows_from(mixture, 700).to(device, dtype))


def test_the_log_determinant_counts_in_full(device):
    covariances = 4 * torch.eye(3, device=device)[None]
    zeros = torch.zeros(1, 3, device=device)
    found = em_step(zeros.repeat(10, 1), zeros, covariances, zeros[0, :1])
    assert found.log_likelihood.item() == pytest.approx(-15 * math.log(8 * math.pi), rel=1e-6)


@pytest.mark.parametrize("rows", [4096, 100_003])
def test_more_rows_than_shared_memory_holds(real_device, rows):
    mixture = random_mixture(5, 8)
    check_em_step(mixture, rows_from(mixture, rows).to(real_device, F32))


def test_a_mean_far_from_its_rows_loses_no_digits(device):
    """Moments around the old mean would cancel to nothing in float32."""
    x = (rows_from(random_mixture(1, 3), 500) + 3e4).to(device, F32)
    found = update(random_mixture(1, 3), Rows.of(x), device)
    assert found.precision == F32
    torch.testing.assert_close(
        found.mixture.covariances[0], x.double().cpu().T.cov(correction=0), rtol=0, atol=1e-5
    )


def test_nearly_dependent_columns_go_on_in_float64(device):
    x = rows_from(random_mixture(1, 3), 500)
    x[:, 2] = x[:, 0] + 1e-4 * x[:, 2]
    x = x.to(device, F32)
    found = update(random_mixture(1, 3), Rows.of(x), device)
    expected = x.double().cpu().T.cov(correction=0)
    assert found.precision == F64
    assert found.mixture.covariances[0].logdet().item() == pytest.approx(expected.logdet().item(), abs=1e-5)


def test_a_component_without_rows_is_emptied_and_stays_so(device):
    mixture = random_mixture(3, 3)
    x = rows_from(mixture, 200).to(device)
    means, covariances, log_weights = tensors_of(mixture, x)
    means[1] = 1e4
    found = em_step(x, *em_step(x, means, covariances, log_weights)[:3])
    assert found.log_weights[1] == -math.inf
    assert found.log_weights.exp().sum().item() == pytest.approx(1)
    assert torch.equal(found.means[1], means[1])


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_integer_weights_equal_repeated_rows(device, kind):
    mixture = random_mixture(3, 3, kind)
    x, counts = rows_from(mixture, 300).to(device), torch.arange(300) % 4
    weighted = update(mixture, Rows.of(x, counts), device)
    expected, log_likelihood = reference_step(mixture, x.cpu().repeat_interleave(counts, 0), 0)
    assert_same_mixture(weighted.mixture, expected, 1e-12)
    assert weighted.log_likelihood == pytest.approx(log_likelihood, rel=1e-12)


def conditioned_step(mixture, x):
    """EM with missing cells from the textbook's conditional normals, row by row."""
    count, dim = mixture.means.shape
    terms, filled, spreads = (
        x.new_zeros(len(x), count),
        x.new_zeros(len(x), count, dim),
        x.new_zeros(len(x), count, dim, dim),
    )
    for n, row in enumerate(x):
        seen = ~row.isnan()
        for k, (mean, cov) in enumerate(zip(mixture.means, full_covariances(mixture), strict=True)):
            gain = cov[:, seen] @ cov[seen][:, seen].inverse()
            filled[n, k], spreads[n, k] = mean + gain @ (row - mean)[seen], cov - gain @ cov[seen]
            if seen.any():
                terms[n, k] = torch.distributions.MultivariateNormal(mean[seen], cov[seen][:, seen]).log_prob(
                    row[seen]
                )
    terms += mixture.weights.log()
    shares = terms.softmax(1) / terms.softmax(1).sum(0)
    means = torch.einsum("nk,nki->ki", shares, filled)
    offsets = filled - means
    full = torch.einsum("nk,nkij->kij", shares, offsets[..., None] * offsets[..., None, :] + spreads)
    covariances = full.diagonal(dim1=1, dim2=2) if mixture.diagonal else full
    return Mixture(terms.softmax(1).mean(0), means, covariances), terms.logsumexp(1)


@pytest.mark.parametrize("kind", ["full", pytest.param("diag", marks=pytest.mark.long)])
def test_missing_cells_are_marginalised(device, kind):
    mixture = random_mixture(2, 5, kind)
    x = rows_from(mixture, 90)
    x[torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.3] = math.nan
    x[4] = math.nan
    rows = Rows.of(x.to(device), missing="marginalize")
    expected, log_densities = conditioned_step(mixture, x)
    found = update(mixture, rows, device)
    assert_same_mixture(found.mixture, expected, 1e-10)
    assert found.log_likelihood == pytest.approx(log_densities.sum().item(), rel=1e-12)
    assert found.path == "fused+marginalized"
    torch.testing.assert_close(score(mixture, rows, device).log_densities.cpu(), log_densities)


@pytest.mark.parametrize("kind", TYPES)
def test_a_partial_step_blends_sufficient_statistics(device, kind):
    """With a step equal to the new rows' share, it pools them with the old: exactly so for one component."""
    start = random_mixture(1, 3, kind)
    old, new = rows_from(start, 300), 2 * rows_from(start, 100, seed=2)
    first = update(start, Rows.of(old), device, 1e-3).mixture
    found = update(first, Rows.of(new), device, 1e-3, step_size=0.25).mixture
    assert_same_mixture(found, reference_step(start, torch.cat([old, new]), 1e-3)[0], 1e-12)


def test_rows_that_stay_on_the_host_give_the_same_step(device, monkeypatch):
    mixture = random_mixture(3, 3)
    x, weights = rows_from(mixture, 1000), torch.linspace(0.5, 2, 1000)
    whole = update(mixture, Rows.of(x, weights), device)
    monkeypatch.setattr(rows_module, "fits_on", lambda device, size: False)
    monkeypatch.setattr(rows_module, "SEGMENT_BYTES", 7000)
    streamed = update(mixture, Rows.of(x, weights), device)
    assert (whole.path, streamed.path) == ("fused", "fused+streamed")
    assert_same_mixture(streamed.mixture, whole.mixture, 1e-12)
    scores = score(mixture, Rows.of(x), device, labels=True)
    assert torch.equal(scores.labels, log_terms(mixture, x).argmax(1))


@pytest.mark.gpu
def test_no_rows_by_components_array_is_allocated():
    mixture = random_mixture(32, 16)
    x = torch.randn(4_000_000, 16, device="cuda") + 3
    tensors = tensors_of(mixture, x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    em_step(x, *tensors)
    assert torch.cuda.max_memory_allocated() - before < len(x) * 32 * 4 / 10


def spoil(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, spoil((7, 1), math.nan), r"x\[7, 1\] is NaN"),
        (0, spoil((7, 1), math.inf), r"x\[7, 1\] is inf"),
        (0, lambda x: x[:0], "x has shape"),
        (0, lambda x: x.long(), "x has dtype"),
        (1, spoil((2, 0), math.nan), r"means\[2, 0\] is NaN"),
        (1, lambda means: means.double(), "means is torch.float64"),
        (2, spoil((1, 0, 0), -1), r"covariances\[1\] is not positive definite"),
        (2, spoil((1, 0, 2), 5), r"covariances\[1\] is not symmetric"),
        (2, lambda covariances: covariances[:2], "covariances has shape"),
        (3, spoil(0, math.nan), r"log_weights\[0\] is NaN"),
        (4, lambda _: -1.0, "reg_covar is -1"),
    ],
)
def test_bad_input_is_named(real_device, position, change, message):
    mixture = random_mixture(3, 3)
    x = rows_from(mixture, 50).to(real_device, F32)
    arguments = [x, *tensors_of(mixture, x), 1e-4]
    arguments[position] = change(arguments[position])
    with pytest.raises(InputError, match=message):
        em_step(*arguments)


def test_a_singular_result_is_refused(real_device):
    mixture = random_mixture(1, 3)
    x = torch.ones(20, 3, dtype=F64, device=real_device)
    with pytest.raises(InputError, match="Raise reg_covar"):
        em_step(x, *tensors_of(mixture, x), reg_covar=0)


@pytest.mark.parametrize(("components", "dim"), [(1025, 2), (1, 257), (65, 256)])
def test_sizes_past_the_limits_are_refused(components, dim):
    with pytest.raises(LimitError, match="past the limit"):
        em_step(torch.zeros(2, dim), torch.zeros(components, dim), torch.zeros(1), torch.zeros(1))


def test_a_stepper_gives_the_bits_of_separate_updates(device):
    mixture = random_mixture(3, 3)
    rows = Rows.of(rows_from(mixture, 1031).to(device, F32))
    stepper, floors = Stepper(rows, device), torch.full((3,), 4.0, dtype=F64)
    narrow = Mixture.of(mixture.weights, mixture.means, 1 + 1e-6 * torch.eye(3, dtype=F64).repeat(3, 1, 1))
    plain, precisions = {"reg_covar": 1e-2}, []
    for start, options in (
        *[(None, plain)] * 3,
        (narrow, plain),
        (mixture, plain),
        (None, {"reg_covar": 0.5}),
        *[(None, {"floors": floors})] * 2,
        (None, {"floors": 2 * floors}),
        (random_mixture(2, 3), plain),
        (random_mixture(2, 3, "diag"), plain),
    ):
        expected = update(mixture := start or mixture, rows, device, **options)
        found = stepper.update(mixture, **options)
        assert (found.log_likelihood, found.precision) == (expected.log_likelihood, expected.precision)
        mixture = found.mixture
        assert torch.equal(mixture.covariances, expected.mixture.covariances)
        assert (found.floored == expected.floored).all()
        precisions.append(found.precision)
    assert precisions[2:5] == [F32, F64, F32]
