import functools
import math

import numpy as np
import pytest
import torch
from scipy import optimize, special
from torch.distributions import Bernoulli, MixtureSameFamily, MultivariateNormal, Normal
from torch.distributions.categorical import Categorical

import mixwell as mx
from mixwell_kernels.density.choice import Placement, compile_for_points
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.vi import objective
from mixwell_kernels.vi.assessment import assess
from mixwell_kernels.vi.evaluator import Evaluator
from mixwell_kernels.vi.family import Approximation
from mixwell_kernels.vi.fit import Fit
from mixwell_kernels.vi.options import DEFAULT_STEPS, Options
from tests.densities import density_of

LONG = pytest.mark.long


def compiled_of(target, device):
    return compile_for_points(density_of(target), backend_for(device))


def fitted(compiled, *options, seed=0):
    fit = Fit.create(compiled, Options(*options), seed)
    while fit.state.status == "running" and fit.state.steps < DEFAULT_STEPS:
        fit.step()
    return fit


def two_modes(x, first, second, width):
    parts = Normal(first, width).log_prob(x).sum(-1), Normal(second, 1.0).log_prob(x).sum(-1)
    return torch.logaddexp(math.log(0.3) + parts[0], math.log(0.7) + parts[1])


def two_mode_model(first, second, width):
    data = {"first": np.array(first, float), "second": np.array(second, float), "width": np.array(width)}
    return mx.Model(two_modes, {"x": mx.real(2)}, data)


@pytest.mark.parametrize("where", ["host", "device"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("shape", ["dense", "diagonal", "diagonal without curvature"])
def test_the_elbo_and_its_gradient_match_autograd(real_device, monkeypatch, count, shape, where):
    monkeypatch.setattr(objective, "MAX_CURVATURE_DIM", 0 if "without" in shape else 2)
    monkeypatch.setattr(objective, "_HOST_PRODUCT", 0 if where == "device" else 1000)
    model, random, dense = two_mode_model([-1, 2], [1, 0.5], 0.7), np.random.default_rng(0), shape == "dense"
    scales = random.uniform(0.5, 1.5, (count, 2))
    if dense:
        scales = scales[:, None] * np.eye(2) + np.tril(random.normal(size=(count, 2, 2)), -1)
    q = Approximation(random.normal(size=(count, 2)), scales, -np.arange(count) / 2)
    noise = objective.matched_noise(random, 16, 2)
    got = objective.Objective(Evaluator(compiled_of(model, real_device)), noise, dense)(q)

    move = torch.zeros(q.size, dtype=torch.float64, requires_grad=True)
    means, changes, logits = q.split(move)
    factors, identity = torch.tensor(scales), torch.eye(2, dtype=torch.float64)
    factors = factors @ (identity + changes.tril()) if dense else torch.diag_embed(factors * (1 + changes))
    means, choice = means + torch.tensor(q.means), Categorical(logits=logits + torch.tensor(q.logits))
    x = means[:, None] + torch.tensor(np.concatenate([noise, -noise])) @ factors.mT
    log_q = MixtureSameFamily(choice, MultivariateNormal(means, scale_tril=factors)).log_prob(x)
    value = choice.probs @ (two_modes(x, *map(torch.tensor, model.data.values())) - log_q).mean(1)
    assert got.value == pytest.approx(value.item(), rel=1e-10)
    assert got.gradient == pytest.approx(torch.autograd.grad(value, move)[0].numpy(), abs=1e-9)


@pytest.mark.parametrize("dim", [7, pytest.param(150, marks=LONG)])
def test_a_badly_scaled_gaussian_gives_both_closed_forms(real_device, dim):
    random = np.random.default_rng(1)
    root, units = random.normal(size=(dim, dim + 3)), 10 ** random.uniform(-4, 4, dim)
    mean, cov = 50 * units * random.normal(size=dim), root @ root.T
    compiled = compiled_of(mx.Gaussian(mean, cov * units * units[:, None]), real_device)
    full, diagonal = fitted(compiled, "fullrank"), fitted(compiled, "meanfield")
    for fit in full, diagonal:
        assert fit.state.status == "converged"
        assert (fit.state.approximation.means[0] - mean) / units == pytest.approx(0, abs=1e-3)
    factor, precisions = full.state.approximation.scales[0] / units[:, None], np.linalg.inv(cov).diagonal()
    assert factor @ factor.T == pytest.approx(cov, rel=1e-3, abs=1e-3)
    assert (diagonal.state.approximation.scales[0] / units) ** 2 == pytest.approx(1 / precisions, rel=1e-3)
    exact, rough = assess(full), assess(diagonal)
    assert (exact.elbo, exact.warnings) == (pytest.approx(0, abs=1e-5), [])
    divergence = (np.log(precisions).sum() + np.linalg.slogdet(cov)[1]) / 2
    assert abs(rough.elbo + divergence) < 4 * rough.elbo_error
    assert "k-hat" in rough.warnings[0]


@pytest.mark.parametrize("dim", [19, pytest.param(260, marks=LONG)])
def test_the_first_step_brings_many_coordinates_close_on_the_device_alone(device, dim):
    random = np.random.default_rng(3)
    units, lags = 10 ** random.uniform(-2, 2, dim), np.abs(np.subtract.outer(range(dim), range(dim)))
    mean, cov = 20 * units * random.normal(size=dim), 0.3**lags * units * units[:, None]
    fit = Fit.create(compiled_of(mx.Gaussian(mean, cov), device), Options("meanfield"), 0)
    fit.step()
    q, deviations = fit.state.approximation, np.linalg.inv(cov).diagonal() ** -0.5
    assert (q.means[0] - mean) / units == pytest.approx(0, abs=0.2)
    # Its 32 pairs of draws leave each precision an error of 0.39 / sqrt(32), and a deviation half of that.
    assert q.scales[0] == pytest.approx(deviations, rel=0.15)


def test_a_skewed_target_reaches_the_optimum_that_quadrature_finds(real_device):
    """One success in 9 trials with a wide prior: neither its mode nor its moments are the answer."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)

    def loss(point):
        x = point[0] + np.exp(point[1]) * nodes
        return (
            -weights @ (special.log_expit(x) + 8 * special.log_expit(-x) - x**2 / 50) / weights.sum()
            - point[1]
        )

    mean, log_sd = optimize.minimize(loss, [0, 0]).x
    compiled = compiled_of(mx.Regression(np.ones((9, 1)), np.arange(9) < 1), real_device)
    for seed in range(3):
        q = fitted(compiled, "meanfield", seed=seed).state.approximation
        assert q.means.item() == pytest.approx(mean, abs=0.02 * np.exp(log_sd))
        assert q.scales.item() == pytest.approx(np.exp(log_sd), rel=0.02)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize(
    ("first", "second", "width"), [([-2, 0], [2, 0], 1.0), ([-5, -5], [5, 4], 0.5), ([20, 30], [28, 22], 0.5)]
)
def test_a_mixture_finds_both_modes_and_their_weights(real_device, first, second, width, covariance_type):
    compiled = compiled_of(two_mode_model(first, second, width), real_device)
    for seed in range(3):
        fit = fitted(compiled, "mixture", 2, covariance_type, seed=seed)
        q, order = fit.state.approximation, fit.state.approximation.weights.argsort()
        assert (fit.state.status, assess(fit).warnings) == ("converged", [])
        assert q.weights[order] == pytest.approx([0.3, 0.7], abs=0.01)
        assert q.means[order] == pytest.approx(np.array([first, second]), abs=0.05)
        assert q.deviations[order] == pytest.approx(np.array([[width] * 2, [1, 1]]), rel=0.04)


def test_modes_that_a_fit_leaves_out_are_reported(real_device):
    target = mx.Mixture([0.2, 0.3, 0.5], [[-20.0, 0], [0, 20], [20, 0]], [1, 1, 1], "spherical")
    compiled = compiled_of(target, real_device)
    assert "Raise n_components to 3" in assess(fitted(compiled, "mixture", 2)).warnings[0]
    assert "misses a mode" in assess(fitted(compiled, "fullrank")).warnings[0]


@pytest.mark.parametrize("likelihood", ["normal", "bernoulli", "poisson"])
def test_a_predictor_near_ten_thousand_gives_the_fit_of_the_centred_one(real_device, likelihood):
    random = np.random.default_rng(1)
    x = random.normal(size=200)
    y = {
        "normal": x / 2 + random.normal(size=200),
        "bernoulli": random.random(200) < special.expit(x / 2),
        "poisson": random.poisson(np.exp(x / 2)),
    }[likelihood]
    near, far = (
        compiled_of(
            mx.Regression(np.column_stack([np.ones(200), x + shift]), y, likelihood, 1e7), real_device
        )
        for shift in (0, 1e4)
    )
    centred = fitted(near, "fullrank").state.approximation
    for seed in range(3):
        full, diagonal = fitted(far, "fullrank", seed=seed), fitted(far, "meanfield", seed=seed)
        for fit in full, diagonal:
            assert fit.state.status == "converged"
            slope = fit.state.approximation.means[0, 1]
            assert slope == pytest.approx(centred.means[0, 1], abs=0.1 * centred.deviations[0, 1])
        assert full.state.approximation.deviations[0, 1] == pytest.approx(centred.deviations[0, 1], rel=0.02)


@pytest.mark.parametrize("groups", [pytest.param(60, marks=LONG), 700])
def test_mean_field_follows_a_narrow_ridge_among_many_coordinates(real_device, groups):
    def log_prob(intercept, slope, effects, group, x, y):
        likelihood = Normal(intercept + slope * x + effects[group], 1.0).log_prob(y)
        return likelihood.sum() + Normal(0.0, 1.0).log_prob(effects).sum()

    random, group = np.random.default_rng(2), np.arange(4 * groups) % groups
    x = random.normal(size=len(group))
    y = x / 2 + random.normal(size=groups)[group] + random.normal(size=len(group))
    params = {"intercept": mx.real(), "slope": mx.real(), "effects": mx.real(groups)}
    fit = fitted(compiled_of(mx.Model(log_prob, params, {"group": group, "x": x + 1e4, "y": y}), real_device))
    design = np.column_stack([np.ones(len(x)), x, np.eye(groups)[group]])
    precision = design.T @ design + np.diag([0, 0] + [1] * groups)
    q = fit.state.approximation
    assert fit.state.status == "converged"
    assert q.means[0, 1:] == pytest.approx(np.linalg.solve(precision, design.T @ y)[1:], abs=2e-3)
    assert q.scales[0, 2:] == pytest.approx(5**-0.5, rel=0.02)


@pytest.mark.long
def test_the_batched_path_gives_the_same_fit(real_device):
    random = np.random.default_rng(0)
    x = random.normal(size=(20_000, 4))
    density = density_of(mx.Regression(x, random.random(len(x)) < special.expit(x.sum(1))))
    fused, batched = (
        fitted(
            compile_for_points(density, backend_for(real_device), placement=Placement(path, 32)), "fullrank"
        )
        for path in ("fused", "batched")
    )
    assert (batched.state.status, batched.state.path) == ("converged", "batched")
    assert batched.state.approximation.scales == pytest.approx(fused.state.approximation.scales, abs=1e-7)
    assert assess(batched).elbo == pytest.approx(assess(fused).elbo, abs=1e-3)


def test_a_clamped_likelihood_does_not_strand_the_fit_on_its_plateau(real_device):
    def log_prob(beta, x, y):
        likelihood = Bernoulli(probs=torch.sigmoid(beta[0] + beta[1] * x)).log_prob(y)
        return likelihood.sum() + Normal(0.0, 1e3).log_prob(beta).sum()

    random = np.random.default_rng(0)
    x = random.normal(1e4, 100, 100)
    y = 1.0 * (random.random(100) < special.expit((x - 1e4) / 100))
    compiled = compiled_of(mx.Model(log_prob, {"beta": mx.real(2)}, {"x": x, "y": y}), real_device)
    for seed in range(10):
        q = fitted(compiled, "fullrank", seed=seed).state.approximation
        assert abs(q.means[0, 1] - 0.01) < 3 * q.deviations[0, 1] < 0.01


def test_a_full_rank_fit_leaves_the_saddle_between_mirrored_modes(real_device):
    def log_prob(u, v, y):
        return Normal(u[:, None] * v, 0.3).log_prob(y).sum() - (u @ u + v @ v) / 2

    random = np.random.default_rng(0)
    y = random.normal(np.outer(random.normal(size=20), random.normal(size=15)), 0.3)
    compiled = compiled_of(mx.Model(log_prob, {"u": mx.real(20), "v": mx.real(15)}, {"y": y}), real_device)
    least = fitted(compiled, "meanfield").state.trace[-1]
    assert all(fitted(compiled, "fullrank", seed=seed).state.trace[-1] > least for seed in range(6))


@pytest.mark.parametrize("family", ["meanfield", "fullrank"])
def test_a_wide_funnel_is_followed_to_its_closed_form_optimum(real_device, family):
    def funnel(v, x):
        return Normal(0.0, 3.0).log_prob(v) + Normal(0.0, (v / 2).exp()).log_prob(x).sum()

    compiled = compiled_of(mx.Model(funnel, {"v": mx.real(), "x": mx.real(49)}), real_device)
    deviation = (1 / 9 + 49 / 2) ** -0.5
    for seed in range(3):
        fit = fitted(compiled, family, seed=seed)
        assert fit.state.approximation.deviations[0, 0] == pytest.approx(deviation, rel=0.03)
        assert assess(fit).elbo == pytest.approx(math.log(deviation / 3), abs=0.12)


def test_a_jump_that_gradients_cannot_see_shows_in_the_weights(real_device):
    model = mx.Model(lambda a: torch.where(a > 0.3, -3.0, 0.0) - a * a / 2, {"a": mx.real()})
    (warning,) = assess(fitted(compiled_of(model, real_device))).warnings
    assert "move the mean of a by 0.5" in warning


def broken(x, y, edge, pull):
    """NaN below `edge`. With `pull` 0, it is flat in y."""
    return (x - edge).log() - (x * x + pull * y * y) / 2


@pytest.mark.parametrize("options", [("meanfield",), ("fullrank",), ("mixture", 2)], ids=str)
@pytest.mark.parametrize(
    ("edge", "pull", "status", "message"),
    [(-1.0, 1.0, "not_finite", "last finite fit"), (-50.0, 0.0, "unbounded", "y runs away")],
)
def test_a_broken_model_ends_with_a_finite_fit_and_the_reason(
    real_device, options, edge, pull, status, message
):
    model = mx.Model(
        broken, {"x": mx.real(), "y": mx.real()}, {"edge": np.array(edge), "pull": np.array(pull)}
    )
    fit = fitted(compiled_of(model, real_device), *options)
    assessment, q = assess(fit), fit.state.approximation
    assert fit.state.status == status
    assert np.isfinite([*q.means.flat, *q.scales.flat, *fit.state.trace, assessment.elbo]).all()
    assert any(message in warning for warning in assessment.warnings)


def test_a_step_that_is_stopped_changes_nothing(real_device):
    compiled = compiled_of(two_mode_model([-2, 0], [2, 0], 1.0), real_device)
    whole, fit = fitted(compiled, "mixture", 2), Fit.create(compiled, Options("mixture", 2), 0)
    for launches in range(1, 1000):
        allowed = iter(range(launches % 5))
        try:
            fit.step(functools.partial(next, allowed))
        except StopIteration:
            continue
    assert (fit.state.status, fit.state.trace) == ("converged", whole.state.trace)
