"""The test of ranks, against enumeration and simulation."""

import itertools

import numpy as np
import pytest
from scipy import stats

from mixwell.uniformity import RankTest


def test_p_values_are_those_of_counting_every_outcome():
    outcomes = np.array(list(itertools.product(range(4), repeat=6)))
    below, shares = (outcomes[..., None] <= np.arange(3)).sum(1), np.arange(1, 4) / 4
    tails = np.minimum(stats.binom.cdf(below, 6, shares), stats.binom.sf(below - 1, 6, shares)).min(1)
    test = RankTest(6, 3)
    for at in range(0, len(outcomes), 97):
        assert test.p_value(outcomes[at]) == pytest.approx(np.mean(tails <= tails[at] * (1 + 1e-9)))


def test_the_band_has_its_level_and_agrees_with_the_p_value():
    test, samples = RankTest(200, 99), np.random.default_rng(0).integers(100, size=(20_000, 200))
    low, high = test.band(0.02)
    below = np.array(list(map(test.below, samples)))
    leaves = ((below < low) | (below > high)).any(1)
    assert stats.binomtest(int(leaves.sum()), len(leaves), 0.02).pvalue > 1e-3
    assert [test.p_value(x) <= 0.02 for x in samples[:200]] == leaves[:200].tolist() and leaves[:200].any()


def test_ranks_that_are_all_alike_have_the_smallest_p_value():
    assert RankTest(5000, 99).p_value(np.zeros(5000, int)) == 1e-12
