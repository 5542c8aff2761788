"""The page that the script wrote is complete, and a few of its rows still hold."""

import pytest
import torch

from tests.distributions import table


@pytest.mark.parametrize("library", table.LIBRARIES)
def test_the_page_counts_every_class_and_most_work(library):
    pytest.importorskip(library)
    rows = table.read_page()[library]
    assert sum(rows.values()) >= 0.85 * len(rows)
    if table.catalogue(library).VERSION in table.PAGE.read_text():
        assert list(rows) == table.exported(library)


@pytest.mark.long
@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(("torch", name) for name in ("VonMises", "LowRankMultivariateNormal")),
        *(("pymc", name) for name in ("Censored", "Interpolated", "Rice", "SkewNormal", "Truncated")),
        *(("numpyro", name) for name in ("GaussianCopulaBeta", "LKJ", "TwoSidedTruncatedGamma")),
    ],
)
def test_classes_with_needs_of_their_own(library, name):
    pytest.importorskip(library)
    assert table.problem(library, name, torch.device("cpu")) == ""
