"""A fit from the sums of its parts is the fit of the whole."""

import pytest
import torch

from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture import fitting
from mixwell_kernels.mixture.options import FitOptions
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.mixture.split import Part, cut
from tests.mixtures import TYPES, random_mixture, rows_from


def both_fits(rows, options, device, count=3, kept=True):
    pieces = list(cut(rows, count))
    parts = [Part(piece, device) for piece in pieces]

    def sweep_parts(position):
        return [part.sweep(position) for part in (parts if kept else (Part(p, device) for p in pieces))]

    split = fitting.fit(rows, options, device, sweep_parts=sweep_parts)
    assert split.path.endswith("+split")
    return fitting.fit(rows, options, device), split


def assert_agree(whole, split, tolerance):
    assert (whole.iterations, whole.precision) == (split.iterations, split.precision)
    assert split.log_likelihood == pytest.approx(whole.log_likelihood, rel=tolerance)
    for name in "weights", "means", "covariances":
        exact = getattr(whole.mixture, name)
        assert (getattr(split.mixture, name) - exact).abs().max() <= tolerance * exact.abs().max(), name


def from_init(mixture, iterations=5):
    kinds = (mixture.covariance_type,)
    return FitOptions((mixture.components,), kinds, max_iter=iterations, tol=0, init=mixture)


@pytest.mark.parametrize(
    "kind", ["full", *(pytest.param(kind, marks=pytest.mark.long) for kind in TYPES[1:])]
)
def test_weighted_parts_give_the_whole_fit(real_device, dtype, kind):
    x = rows_from(random_mixture(2, 3, kind, spread=4), 5003).to(dtype)
    weights = torch.arange(len(x)).double() % 7
    whole, split = both_fits(Rows.of(x, weights), from_init(random_mixture(2, 3, kind, seed=1)), real_device)
    assert_agree(whole, split, 1e-6 if dtype == torch.float32 else 1e-12)


@pytest.mark.long
@pytest.mark.parametrize("incomplete", [1, 40, 301])
def test_parts_with_any_share_of_incomplete_rows(device, incomplete):
    mixture = random_mixture(2, 3, spread=4)
    x = rows_from(mixture, 301)
    x[range(incomplete), [row % 3 for row in range(incomplete)]] = torch.nan
    assert_agree(*both_fits(Rows.of(x, None, "marginalize"), from_init(mixture), device), 1e-12)


@pytest.mark.parametrize("thickness", [1.0, 1e-4], ids=["recentred", "widened"])
def test_parts_follow_a_fit_that_moves_its_centres_or_its_precision_and_need_no_memory(
    real_device, thickness
):
    x = rows_from(random_mixture(2, 3, spread=4), 2001)
    x[:, 2] = x[:, 0] + thickness * x[:, 2]
    far = Mixture.gaussian(torch.full((3,), 1e4), 1e8 * torch.eye(3))
    rows, options = Rows.of(x.float()), from_init(far, 3)
    whole, split = both_fits(rows, options, real_device)
    assert whole.precision == (torch.float32 if thickness == 1 else torch.float64)
    assert_agree(whole, split, 1e-6)
    assert_agree(split, both_fits(rows, options, real_device, kept=False)[1], 0)
