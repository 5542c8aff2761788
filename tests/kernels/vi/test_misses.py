import numpy as np
from torch.distributions import Normal

import mixwell as mx
from mixwell_kernels.vi.assessment import assess
from tests.kernels.vi.test_fit import compiled_of, fitted, two_modes


def test_a_small_funnel_is_flagged_where_k_hat_falls_short(real_device):
    def funnel(v, x):
        return Normal(0.0, 3.0).log_prob(v) + Normal(0.0, (v / 2).exp()).log_prob(x)

    compiled = compiled_of(mx.Model(funnel, {"v": mx.real(), "x": mx.real()}), real_device)
    assessments = [assess(fitted(compiled, seed=seed)) for seed in range(6, 11)]
    assert min(assessment.pareto_k for assessment in assessments) < 0.7
    assert all(assessment.warnings for assessment in assessments)


def test_missed_modes_that_leave_the_mean_alone_are_reported(real_device):
    target = mx.Mixture([0.25, 0.5, 0.25], [[-20.0, 0], [0, 0], [20, 0]], [1, 1, 1], "spherical")
    compiled = compiled_of(target, real_device)
    for seed in range(4):
        assert "misses a mode" in assess(fitted(compiled, seed=seed)).warnings[0]


def test_a_narrow_mode_beside_a_wide_one_is_found_in_ten_dimensions(real_device):
    gap = np.resize([4, -4], 10) / 10**0.5
    data = {"first": 5 + gap, "second": 5 - gap, "width": np.array(0.5)}
    compiled = compiled_of(mx.Model(two_modes, {"x": mx.real(10)}, data), real_device)
    for seed in range(2):
        assert abs(assess(fitted(compiled, "mixture", 2, seed=seed)).elbo) < 0.01
