import math

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

from mixwell_kernels import InputError
from mixwell_kernels.mixture import engine
from mixwell_kernels.mixture import rows as rows_module
from mixwell_kernels.mixture.fitting import fit, fit_batch
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.runtime.cpu_loop import CpuLoop
from tests.mixtures import TYPES, assert_same_mixture, log_terms, random_mixture, rows_from


def fitted(x, components, device, kind="full", weights=None, missing="error", **options):
    counts = (components,) if isinstance(components, int) else tuple(components)
    kinds = (kind,) if isinstance(kind, str) else kind
    return fit(Rows.of(x, weights, missing), FitOptions(counts, kinds, **options), device)


def blobs(gap=9.0, rows=150):
    """Two unit-variance clusters in three columns; the first `rows` rows are the first."""
    x = torch.randn(2 * rows, 3, generator=torch.Generator().manual_seed(5), dtype=torch.float64)
    x[rows:] += gap
    return x


def variances(mixture):
    return mixture.covariances if mixture.diagonal else mixture.covariances.diagonal(dim1=-2, dim2=-1)


def finds_the_blobs(result, x):
    return log_terms(result.mixture, x).argmax(1).tolist() == [0] * (len(x) // 2) + [1] * (len(x) // 2)


def same_bits(first, second):
    names = "weights", "means", "covariances"
    same = all(torch.equal(getattr(first.mixture, name), getattr(second.mixture, name)) for name in names)
    return same and first.log_likelihood == second.log_likelihood


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("max_iter", "tol"), [(1, 0), (25, 0), (500, 1e-4)])
@pytest.mark.parametrize("kind", TYPES)
def test_iterates_follow_scikit_learn(real_device, kind, max_iter, tol):
    x, start = rows_from(random_mixture(3, 3, spread=4), 600), random_mixture(3, 3, kind, seed=7)
    precisions = 1 / start.covariances if start.diagonal else start.covariances.inverse()
    peer = GaussianMixture(3, covariance_type=kind, max_iter=max_iter, tol=tol, reg_covar=1e-3)
    peer.set_params(
        weights_init=start.weights.numpy(), means_init=start.means.numpy(), precisions_init=precisions.numpy()
    )
    peer.fit(x.numpy())
    found = fitted(x, 3, real_device, kind, init=start, max_iter=max_iter, tol=tol, reg_covar=1e-3)
    for name in "weights", "means", "covariances":
        np.testing.assert_allclose(getattr(found.mixture, name), getattr(peer, name + "_"), rtol=0, atol=1e-9)
    assert (found.iterations, found.converged) == (peer.n_iter_, peer.converged_)
    assert found.log_likelihood == pytest.approx(600 * peer.score(x.numpy()), rel=1e-10)
    assert found.bic == pytest.approx(peer.bic(x.numpy()), rel=1e-10)
    assert bool(found.warnings) != found.converged


def test_starts_and_convergence_run_on_every_back_end(device, dtype):
    x = blobs().to(dtype)
    found = fitted(x, 2, device, n_init=3)
    assert found.converged and not found.warnings and found.precision == dtype
    torch.testing.assert_close(found.mixture.means, x.double().view(2, -1, 3).mean(1), rtol=0, atol=1e-5)


def test_iris_gets_its_known_fit_and_not_a_collapsed_one(real_device):
    x = torch.from_numpy(load_iris().data)
    for seed in range(3):
        found = fitted(x, 3, real_device, seed=seed, n_init=200)
        assert found.log_likelihood == pytest.approx(-180.186, abs=0.01)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("scale", "offset", "gap"), [(1, 2e5, 9), (1e-6, 0, 9), (1e12, 0, 9), (1, 0, 3e4)])
def test_units_offsets_and_distance_do_not_matter(real_device, dtype, kind, scale, offset, gap):
    x = (blobs(gap) * scale + offset).to(dtype)
    found = fitted(x, 2, real_device, kind)
    assert finds_the_blobs(found, x) and not found.warnings
    assert (variances(found.mixture) / scale**2 - 1).abs().max() < 0.3


@pytest.mark.parametrize("kind", ["full", "tied", "diag"])
def test_rescaling_columns_rescales_the_fit(real_device, kind):
    x, scales = (
        rows_from(random_mixture(3, 3, spread=5), 400),
        torch.tensor([1e-7, 1, 1e5], dtype=torch.float64),
    )
    plain, scaled = fitted(x, 3, real_device, kind), fitted(x * scales, 3, real_device, kind)
    torch.testing.assert_close(scaled.mixture.means / scales, plain.mixture.means, rtol=0, atol=1e-6)
    assert scaled.log_likelihood + 400 * scales.log().sum().item() == pytest.approx(
        plain.log_likelihood, abs=1e-6
    )


@pytest.mark.parametrize("kind", ["full", "tied"])
def test_lost_rank_is_named(real_device, dtype, kind):
    x = 50 * blobs()
    x[:, 2] = x[:, 0] - 2 * x[:, 1]
    found = fitted(x.to(dtype), 2, real_device, kind, column_names=("a", "b", "c"))
    assert finds_the_blobs(found, x) and found.precision == torch.float64
    assert len(found.warnings) == 1 and "lost rank in column 2 ('c')" in found.warnings[0]


@pytest.mark.parametrize("kind", TYPES)
def test_a_constant_column_is_named(real_device, dtype, kind):
    x = blobs()
    x[:, 1] = 77.7
    found = fitted(x.to(dtype), 2, real_device, kind)
    assert finds_the_blobs(found, x.to(dtype))
    assert len(found.warnings) == 1 and "constant column 1" in found.warnings[0]


def test_a_column_that_only_the_sample_finds_constant_is_not_named(real_device):
    x = blobs(rows=200_000)
    x[:, 1] = 0
    x[1234, 1] = 1
    assert not any("constant" in warning for warning in fitted(x, 1, real_device).warnings)


@pytest.mark.parametrize("kind", ["full", "diag", "spherical"])
def test_a_spike_is_found_and_named(real_device, dtype, kind):
    x = blobs()
    x[150:] = 12.3
    found = fitted(x.to(dtype), 2, real_device, kind)
    assert found.mixture.weights.tolist() == pytest.approx([0.5, 0.5])
    assert variances(found.mixture)[1].max() < 1e-4
    assert len(found.warnings) == 1 and "component 1 collapsed" in found.warnings[0]


def test_components_beyond_the_distinct_rows_are_empty(device):
    x = torch.tensor([[1.0, 2, 3], [4, 0, 1]]).repeat(20, 1)
    found = fitted(x, 3, device, n_init=2)
    assert found.mixture.weights.tolist() == [0.5, 0.5, 0]
    assert "empty component 2" in found.warnings[-1]


def test_a_reg_covar_that_swamps_the_data_is_named(real_device):
    assert "reg_covar=1e-06" in fitted(1e-5 * blobs(), 1, real_device, reg_covar=1e-6).warnings[0]


def test_integer_weights_equal_repeated_rows_from_the_default_starts(real_device):
    x, counts = rows_from(random_mixture(3, 3, spread=4), 900), torch.arange(900) % 4
    weighted = fitted(x, 3, real_device, weights=counts)
    repeated = fitted(x.repeat_interleave(counts, 0), 3, real_device)
    assert_same_mixture(weighted.mixture, repeated.mixture, 1e-9)
    assert weighted.bic == pytest.approx(repeated.bic, rel=1e-12)


def test_close_clusters_are_found_beside_far_ones(real_device):
    """Scaled by their whole spreads, the first column's near clusters would drown in the others' noise."""
    truth = torch.arange(600) % 4
    x = torch.randn(600, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x[:, 0] += torch.tensor([0, 12, 1e5, 1e5 + 12])[truth]
    labels = log_terms(fitted(x, 4, real_device, "diag").mixture, x).argmax(1)
    assert torch.equal(labels, truth)


def test_weights_that_would_mislead_bic_are_named(real_device):
    found = fitted(blobs(), (1, 2), real_device, weights=torch.full((300,), 1 / 300))
    assert "BIC counts weights as rows" in found.warnings[-1]


def test_bic_finds_the_model_that_made_the_data(real_device):
    x = rows_from(random_mixture(3, 3, "tied", spread=9), 900)
    found = fitted(x, range(1, 5), real_device, TYPES, n_init=8)
    assert (found.mixture.components, found.mixture.covariance_type) == (3, "tied")
    assert len(found.candidates) == 16 and found.bic == min(row.bic for row in found.candidates)


def test_marginalising_removes_the_bias_of_dropping_rows(real_device):
    truth = random_mixture(1, 3, seed=3)
    whole = rows_from(truth, 20_000)
    x = whole.clone()
    x[x[:, 0] > truth.means[0, 0], 1] = math.nan
    error = 4.5 * x[:, 1].nan_to_num(3).std() / 5000**0.5
    assert abs(x[:, 1].nanmean() - truth.means[0, 1]) > 2 * error
    found = fitted(x, 1, real_device, missing="marginalize")
    assert abs(found.mixture.means[0, 1] - truth.means[0, 1]) < error


def test_many_rows_compete_on_a_sample_and_finish_on_all(real_device, monkeypatch):
    truth = random_mixture(3, 3, spread=12)
    x = rows_from(truth, 50_000).float()
    found = fitted(x, 3, real_device, n_init=4)
    terms = log_terms(found.mixture, x)
    assert adjusted_rand_score(terms.argmax(1), log_terms(truth, x).argmax(1)) > 0.99
    assert found.log_likelihood == pytest.approx(terms.logsumexp(1).sum().item(), rel=1e-7)
    monkeypatch.setattr(rows_module, "fits_on", lambda device, size: False)
    monkeypatch.setattr(rows_module, "SEGMENT_BYTES", 100_000)
    streamed = fitted(x, 3, real_device, n_init=4)
    assert streamed.path == "fused+streamed"
    assert_same_mixture(streamed.mixture, found.mixture, 1e-4)


def test_a_fit_has_the_same_bits_in_any_batch(real_device):
    generator = torch.Generator().manual_seed(0)
    tables = [torch.rand(rows, 3, generator=generator) for rows in (301, 40_000, 57, 2, 1500, 400, 90)]
    tables[2][:, 2] = tables[2][:, 0]  # goes on in float64
    tables[5][::9, 1] = math.nan
    sets = [Rows.of(x, missing="marginalize") for x in tables]
    sets[4] = Rows.of(tables[4], torch.rand(1500, generator=generator))
    options = FitOptions((4,), n_init=4, max_iter=60, seed=3)
    together = fit_batch(sets, options, real_device)
    assert "fewer than n_components=4" in str(together.pop(3))
    del sets[3]
    for rows, found in zip(sets, together, strict=True):
        assert same_bits(found, fit(rows, options, real_device))
    assert not same_bits(
        together[0], fit(sets[0], FitOptions((4,), n_init=4, max_iter=60, seed=4), real_device)
    )


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_bursts_on_the_cpu_have_the_bits_of_single_launches(monkeypatch, kind):
    generator = torch.Generator().manual_seed(0)
    sets = [Rows.of(torch.rand(rows, 3, generator=generator)) for rows in (301, 25_000, 57, 24_000)]
    sets[2].values[:, 2] = sets[2].values[:, 0]  # a full covariance goes on in float64
    sets[0] = Rows.of(sets[0].values, torch.rand(301, generator=generator))
    options, bursts, call = FitOptions((4,), (kind,), n_init=4, max_iter=40), [], CpuLoop.__call__
    monkeypatch.setattr(CpuLoop, "__call__", lambda *given: (bursts.append(given[2]), call(*given)))
    looped = fit_batch(sets, options, torch.device("cpu"))
    assert max(bursts) > 4
    bursts.clear()
    monkeypatch.setattr(engine, "_LONGEST_BURST", 1)
    assert all(map(same_bits, looped, fit_batch(sets, options, torch.device("cpu"))))
    assert not bursts


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (
            blobs().index_put((torch.tensor(7), torch.tensor(1)), torch.tensor(math.nan).double()),
            {},
            "row 7, column 1",
        ),
        (blobs() / 0, {"missing": "marginalize"}, "inf at row 0, column 0"),
        (
            blobs().index_fill(1, torch.tensor(2), math.nan),
            {"missing": "marginalize"},
            "no values in column 2",
        ),
        (blobs()[:, 0], {}, r"reshape\(-1, 1\)"),
        (blobs() * 1e200, {}, "overflow float64"),
        (blobs(), {"weights": -torch.ones(300)}, r"sample_weight\[0\] is -1"),
        (blobs(), {"weights": torch.zeros(300)}, "all zero"),
        (blobs(), {"weights": torch.ones(3)}, "sample_weight has shape"),
        (blobs(), {"kind": "round"}, "covariance_type is 'round'"),
        (blobs(), {"tol": math.nan}, "tol is nan"),
        (blobs(), {"init": random_mixture(3, 3)}, "init has 3 components"),
        (blobs(), {"init": random_mixture(2, 4)}, "X has 3 columns"),
        (blobs().round()[:, :1].repeat(1, 3), {"reg_covar": 0.0}, "Raise reg_covar"),
    ],
)
def test_bad_input_is_named(real_device, x, options, message):
    with pytest.raises(InputError, match=message):
        fitted(x, 2, real_device, **options)
