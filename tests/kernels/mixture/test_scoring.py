import pytest
import torch

from mixwell_kernels import InputError
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.mixture.scoring import draw, score
from tests.mixtures import TYPES, full_covariances, log_terms, random_mixture, rows_from


@pytest.mark.parametrize("kind", TYPES)
def test_scores_match_the_reference(device, dtype, kind):
    mixture = random_mixture(3, 3, kind)
    x = rows_from(mixture, 777).to(device, dtype)
    found, terms = score(mixture, Rows.of(x), device, labels=True, probabilities=True), log_terms(mixture, x)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(found.log_densities.cpu(), terms.logsumexp(1), rtol=tolerance, atol=0)
    torch.testing.assert_close(found.probabilities.cpu().double(), terms.softmax(1), rtol=0, atol=tolerance)
    assert torch.equal(found.labels.cpu(), terms.argmax(1))


def test_a_row_whose_distance_overflows_float32_is_scored_in_float64(device):
    mixture = random_mixture(3, 3)
    x = torch.tensor([[1e25, 0, 0], [3, 3, 3]], device=device)
    found = score(mixture, Rows.of(x), device)
    assert found.precision == torch.float64
    torch.testing.assert_close(found.log_densities.cpu(), log_terms(mixture, x).logsumexp(1))
    with pytest.raises(InputError, match="overflow float64"):
        score(mixture, Rows.of(1e150 * x.double()), device)


@pytest.mark.parametrize("kind", ["full", "spherical"])
def test_draws_have_each_components_weight_mean_and_covariance(real_device, kind):
    mixture, n = random_mixture(3, 5, kind), 200_000
    draws, labels = (tensor.cpu() for tensor in draw(mixture, n, real_device, seed=0))
    for k, factor in enumerate(torch.linalg.cholesky(full_covariances(mixture))):
        white = torch.linalg.solve_triangular(factor, (draws[labels == k] - mixture.means[k]).T, upper=False)
        count = white.shape[1]
        assert abs(count - n * mixture.weights[k]) < 4.5 * count**0.5
        assert white.mean(1).abs().max() < 4.5 / count**0.5
        assert (white.cov() - torch.eye(5)).abs().max() < 4.5 * (2 / count) ** 0.5
    assert torch.equal(draw(mixture, 10, real_device, seed=0)[0].cpu(), draws[:10])
