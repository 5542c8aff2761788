import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import mixwell as mx
from mixwell_kernels import InputError, Mixture, psis
from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.importance import tally
from mixwell_kernels.importance.proposal import Proposal
from mixwell_kernels.importance.smoothed import weigh_mixture, weigh_model
from mixwell_kernels.importance.tally import Wanted
from mixwell_kernels.runtime import backend_for
from tests.densities import density_of
from tests.kernels.importance.test_estimate import draws, log_density, mixture

RANDOM = np.random.default_rng(0)
LOG_WEIGHTS = {
    "light": RANDOM.normal(size=3000),
    "heavy": 1e4 + RANDOM.exponential(0.9, 3001),
    "bounded": -np.square(RANDOM.normal(size=2000)),
    "one dominates": np.append(RANDOM.normal(size=999), 60),
    "rising": np.sort(RANDOM.normal(size=1500)),
    "tied": RANDOM.normal(size=2000).round(1),
    "mostly zero": np.where(RANDOM.random(2000) < 0.03, RANDOM.normal(size=2000), -np.inf),
    "wide": RANDOM.normal(0, 1000, 2000),
    "few": RANDOM.normal(size=12),
}


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(tally, "_BATCH_BYTES", dict.fromkeys([False, True], 8000))


def assert_matches(estimates, x, log_weights, tolerance=1e-9):
    weights = special.softmax(log_weights)
    mean = weights @ (x - x[0]) + x[0]
    squares = (x - mean) ** 2
    variance = weights @ squares
    expected = {
        "mean": mean,
        "variance": variance,
        "mean_error": np.sqrt(weights**2 @ squares),
        "variance_error": np.sqrt(weights**2 @ (squares - variance) ** 2),
        "ess": 1 / (weights @ weights),
        "log_evidence": special.logsumexp(log_weights) - math.log(len(x)),
        "log_evidence_error": weights.std() * len(x) ** 0.5,
    }
    for name, value in expected.items():
        assert np.asarray(getattr(estimates, name)) == pytest.approx(value, rel=tolerance, abs=tolerance), (
            name
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", LOG_WEIGHTS)
def test_smoothed_weights_and_k_hat_match_arviz(real_device, small_batches, kind):
    arviz = pytest.importorskip("arviz")
    if not hasattr(arviz, "psislw"):
        pytest.skip("this ArviZ has no psislw")
    log_weights = LOG_WEIGHTS[kind]
    expected, k = arviz.psislw(log_weights)
    result = psis(torch.tensor(log_weights, device=real_device))
    assert result.pareto_k == pytest.approx(float(k), abs=1e-8)
    # Which of two equal weights is smoothed to the larger value is arbitrary.
    arrange = np.sort if kind == "tied" else np.asarray
    assert arrange(result.log_weights.cpu().numpy()) == pytest.approx(arrange(expected), abs=1e-8)
    assert any("k-hat" in warning for warning in result.warnings) == (k > 0.7)


@pytest.mark.parametrize("kind", ["heavy", "one dominates", "rising", "mostly zero"])
def test_estimates_follow_their_definitions_in_any_batches(device, small_batches, kind):
    log_weights = LOG_WEIGHTS[kind]
    x = np.random.default_rng(1).normal([1e6, 0, -3], [1, 50, 0.01], (len(log_weights), 3))
    result = psis(torch.tensor(log_weights, device=device), torch.tensor(x, device=device))
    if kind != "one dominates":  # whose raw errors are 0, up to the root of a rounding error
        assert_matches(result.raw, x, log_weights)
    smoothed = result.log_weights.cpu().numpy() + result.smoothed.log_evidence + math.log(len(x))
    assert_matches(result.smoothed, x, smoothed)
    assert smoothed[log_weights < np.quantile(log_weights, 0.9, method="lower")] == pytest.approx(
        log_weights[log_weights < np.quantile(log_weights, 0.9, method="lower")]
    )


@pytest.mark.parametrize("specks", [0, 1e-12, 1e-6])
def test_equal_weights_are_a_perfect_proposal(real_device, specks):
    log_weights = 5 + specks * np.random.default_rng(0).pareto(0.9, 1000).round()
    result = psis(torch.tensor(log_weights, device=real_device))
    assert (result.pareto_k, result.warnings, result.raw.ess) == (0, [], pytest.approx(1000, rel=1e-4))


@pytest.mark.parametrize("low", [-1, -math.inf])
def test_a_plateau_of_largest_weights_is_not_smoothed(real_device, low):
    for count in range(101, 190, 7):
        result = psis(torch.tensor([0.0] * count + [low] * (4000 - count), device=real_device))
        assert (result.pareto_k, result.warnings) == (0, [])
        assert result.smoothed.log_evidence == pytest.approx(result.raw.log_evidence)


def test_resampling_follows_the_smoothed_weights_in_any_part_of_the_result(real_device, small_batches):
    log_weights = torch.tensor(LOG_WEIGHTS["rising"], device=real_device)
    result = psis(log_weights, log_weights[:, None], resample=100_000, seed=3)
    rows, weights = result.resampled_rows.cpu().numpy(), result.log_weights.exp().cpu().numpy()
    assert torch.equal(result.resampled[:, 0], log_weights[result.resampled_rows])
    for part in rows, rows[:20_000]:
        expected = weights.reshape(-1, 30).sum(1) * len(part)
        assert stats.chisquare(np.bincount(part // 30, minlength=50), expected).pvalue > 1e-3
    assert torch.equal(psis(log_weights, resample=100_000, seed=3).resampled_rows, result.resampled_rows)


@pytest.mark.parametrize("drawn", [False, True], ids=["given", "drawn"])
@pytest.mark.parametrize(
    ("dim", "target_kind", "proposal_kind", "dtype"),
    [(16, "diag", "spherical", torch.float32), (37, "full", "diag", torch.float64)],
    ids=str,
)
def test_two_mixtures_match_scipy(device, small_batches, dim, target_kind, proposal_kind, dtype, drawn):
    target, proposal = (
        mixture(3, dim, target_kind, 0, offset=30),
        mixture(2, dim, proposal_kind, 1, offset=30),
    )
    n = 1001 if dim < 20 else 101
    x = draws(proposal, n, 7).to(device, torch.float64 if drawn else dtype)
    source = {"n": n} if drawn else {"samples": x}
    result = weigh_mixture(target, proposal, **source, wanted=Wanted(5, True, 7), device=device, dtype=dtype)
    x = x.double().cpu().numpy()
    log_weights, tolerance = log_density(target, x) - log_density(proposal, x), 1e-4 if dim < 20 else 1e-9
    assert_matches(result.raw, x, log_weights, tolerance)
    assert result.pareto_k == pytest.approx(psis(torch.tensor(log_weights, device=device)).pareto_k, abs=1e-3)
    assert result.resampled.cpu().numpy() == pytest.approx(x[result.resampled_rows.cpu()], abs=tolerance)


@pytest.mark.parametrize(("count", "kind"), [(1, "full"), (3, "diag"), (2, "tied")])
def test_a_proposal_draws_what_the_fused_kernel_does(device, count, kind):
    proposal = mixture(count, 7, kind, 0)
    x, log_q = Proposal(proposal, backend_for(device)).draw(2**63 + 1, 40, 260)
    assert x.cpu().numpy() == pytest.approx(draws(proposal, 300, 2**63 + 1)[40:].numpy(), abs=1e-9)
    assert log_q.cpu().numpy() == pytest.approx(log_density(proposal, x.cpu().numpy()), abs=1e-9)


def test_a_model_that_is_nan_in_places_gives_those_no_weight_and_says_so(real_device):
    model = mx.Model(lambda x: x.log() - x * x / 2, {"x": mx.real()})  # Rayleigh
    compiled = compile_for_points(density_of(model), backend_for(real_device))
    result = weigh_model(compiled, Mixture.gaussian(torch.ones(1), torch.full((1,), 2.0)), n=50_000)
    assert abs(result.raw.log_evidence) < 4 * result.raw.log_evidence_error
    assert abs(result.raw.mean - (math.pi / 2) ** 0.5) < 4 * result.raw.mean_error
    assert "got no weight" in result.warnings[0]
    with pytest.raises(InputError, match=r"every importance weight is zero: the term .* is nan"):
        weigh_model(compiled, Mixture.gaussian(torch.full((1,), -50.0)), n=1000)


def test_standard_errors_match_the_spread_over_seeds(real_device):
    target, proposal = mixture(3, 16, "diag", 0), mixture(2, 16, "spherical", 1)
    runs = [
        weigh_mixture(target, proposal, n=4000, wanted=Wanted(seed=s), device=real_device) for s in range(150)
    ]
    for name in "mean", "variance", "log_evidence":
        values, errors = (np.array([getattr(run.raw, n) for run in runs]) for n in (name, f"{name}_error"))
        assert np.mean(values.var(0) / np.mean(errors**2, 0)) == pytest.approx(1, abs=4 * (2 / 150) ** 0.5)


def test_errors_that_a_narrow_proposal_understates_come_with_a_warning(real_device):
    x, flagged = torch.tensor(np.random.default_rng(0).normal(0, 0.5, (60, 20_000, 1))), []
    for samples in x.to(real_device):
        result = psis(1.5 * samples[:, 0] ** 2, samples)  # to a standard normal
        if result.reliable and abs(result.raw.variance - 1) > 4 * result.raw.variance_error:
            flagged.append("standard errors may be several times too small" in "".join(result.warnings))
    assert len(flagged) >= 10
    assert np.mean(flagged) > 0.8  # k-hat has an error of its own


@pytest.mark.gpu
def test_a_billion_draws_take_no_more_memory_than_ten_million():
    target, proposal, peaks = mixture(3, 16, "diag", 0), mixture(2, 16, "spherical", 1), []
    for n in 10**7, 10**9:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = weigh_mixture(target, proposal, n=n, device="cuda")
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 1.5 * peaks[0] < 256 << 20
    assert abs(result.raw.log_evidence) < 4 * result.raw.log_evidence_error + 1e-6
    assert ((result.raw.mean - target.moments[0]).abs() < 4.5 * result.raw.mean_error).all()
