import numpy as np
import pytest
import torch
from scipy import special, stats

import mixwell as mx
from mixwell_kernels.density.base import TREE_COST
from mixwell_kernels.density.fused.density import FusedDensity, choose_team
from mixwell_kernels.mcmc.adaptation.windowed import schedule
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.hmc import Hmc
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import Program, backend_for, program
from mixwell_kernels.runtime.cpu import CpuBackend
from tests.densities import density_of
from tests.moments import Z_LIMIT, assert_moments, covariance, z_scores

SHAPES = np.array([0.7, 2.0, 9.0])
COARSE = Nuts(target_accept=0.5)  # large energy errors, so that the weights of the leaves matter


def log_gammas():
    """Skewed, so that a sampler which is only right for normals fails."""
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(3))
    graph.term("x", x * SHAPES - x.exp())
    return density_of(graph)


LOG_GAMMA_MOMENTS = special.digamma(SHAPES), np.sqrt(special.polygamma(1, SHAPES))


def make(density, device, count, sampler=None, team=None, **options):
    backend = backend_for(device)
    return Chains.create(
        density, backend, count, sampler or Nuts(), 7, team=team if backend.gpu else None, **options
    )


def draws_of(chains, count, thin=1):
    return torch.cat([t.draws for t in chains.advance(count * thin, thin) if t.draws is not None], 1).cpu()


def warmed(chains, iterations):
    assert sum(trace.iterations for trace in chains.warm_up(iterations)) == iterations
    return chains


@pytest.mark.parametrize("sampler", [Nuts(), COARSE, Hmc(5)], ids=["nuts", "coarse", "hmc"])
def test_samplers_are_right_on_a_skewed_target(real_device, sampler):
    chains = warmed(make(log_gammas(), real_device, 64, sampler), 200)
    assert_moments(draws_of(chains, 2000), *LOG_GAMMA_MOMENTS)


def test_the_moment_check_catches_a_sampler_that_ignores_its_weights(monkeypatch):
    right = program.read_source("mcmc/samplers/nuts_tree.cuh")
    wrong = right.replace("mw::fast_exp(weight - subtree_log_weight)", "real(0.5)").replace(
        "#pragma once", ""
    )
    original = FusedDensity.program

    def broken(self, kind):
        built = original(self, kind)
        sampler = program.read_source("mcmc/samplers/nuts.cuh").replace("#pragma once", "")
        sampler = sampler.replace('#include "mcmc/samplers/nuts_tree.cuh"', wrong)
        prelude = built.prelude.replace('#include "mcmc/samplers/nuts.cuh"', sampler)
        return Program(built.source, built.constants, prelude, built.loaded)

    monkeypatch.setattr(FusedDensity, "program", broken)
    chains = warmed(make(log_gammas(), torch.device("cpu"), 64, COARSE), 200)
    assert z_scores(draws_of(chains, 2000), *LOG_GAMMA_MOMENTS).max() > Z_LIMIT


@pytest.mark.parametrize("team", [1, 4, pytest.param(32, marks=pytest.mark.long), 64])
def test_every_team_follows_the_cpu_to_rounding(device, team):
    """With at most one coordinate to a thread, or one thread, the random numbers are laid out alike."""
    backend = backend_for(device)
    if not backend.gpu:
        pytest.skip("the CPU has one team")
    graph, y = mx.Graph(), np.random.default_rng(0).poisson(3, 150)
    x = graph.parameter("x", mx.real())
    graph.term("y", x * y - (x + np.linspace(-1, 1, 150)).exp())
    paths = []
    for each, size in (backend, team), (CpuBackend(), 1):
        chains = Chains.create(
            density_of(graph), each, 5, Nuts(step_size=0.02), 3, torch.ones(1), "float64", size
        )
        paths.append(draws_of(chains, 12))
    assert len(paths[0].unique()) > 40
    torch.testing.assert_close(*paths, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("team", [pytest.param(2, marks=pytest.mark.long), 8])
def test_a_team_of_several_threads_samples_correlated_coordinates(device, team):
    mean, cov = np.linspace(-3, 9, 11), covariance(11, 0, 1e3)
    chains = warmed(make(density_of(mx.Gaussian(mean, cov)), device, 8, team=team, precision="float32"), 120)
    assert len(chains.state.metric.stretches) >= 8
    assert_moments(draws_of(chains, 120), mean, np.sqrt(np.diag(cov)))


def test_draws_do_not_depend_on_how_iterations_are_split(real_device):
    whole, parts = (warmed(make(log_gammas(), real_device, 64), 100) for _ in range(2))
    wanted = draws_of(whole, 1000)
    assert torch.equal(draws_of(parts, 137), wanted[:, :137])
    list(parts.advance(263))
    assert torch.equal(draws_of(parts, 200, thin=3), wanted[:, 402::3])


@pytest.mark.parametrize("step_size", [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5])
def test_tree_depth_has_no_spike_at_any_step_size(real_device, step_size):
    start = torch.randn(8, 200, generator=torch.Generator().manual_seed(0))
    density = density_of(mx.Gaussian(np.zeros(200)))
    chains = make(density, real_device, 8, Nuts(step_size=step_size), init=start)
    steps = torch.cat([trace.statistics[..., 4] for trace in chains.advance(100, 1)], 1)
    # A turn comes after half a period, pi / step_size steps; doubling can overshoot that twice over.
    assert steps.max() <= 4 * np.pi / step_size + 1 and steps.mean() >= 0.9 * np.pi / step_size


def test_warm_up_finds_the_covariance_of_an_ill_conditioned_normal(real_device):
    scales = np.geomspace(1e-3, 1e3, 12)
    cov = covariance(12, 1, 1e5) * scales * scales[:, None]
    chains = warmed(make(density_of(mx.Gaussian(20 * scales, cov)), real_device, 8), 400)
    identity = torch.eye(12, dtype=torch.float64, device=real_device)
    factor = chains.state.metric.displace(identity[None])[0].T.cpu().numpy()
    remaining = np.linalg.eigvalsh(np.linalg.solve(factor, np.linalg.solve(factor, cov).T))
    assert remaining.max() / remaining.min() < 4
    statistics = torch.cat([trace.statistics for trace in chains.advance(200, 1)], 1)
    assert 0.75 < statistics[..., 2].mean() < 0.96 and statistics[..., 4].mean() < 10


def test_independent_coordinates_keep_a_diagonal_metric(real_device):
    target = mx.Gaussian(np.zeros(200), np.geomspace(1e-4, 1e4, 200))
    metric = warmed(make(density_of(target), real_device, 8), 300).state.metric
    assert len(metric.stretches) == 0
    np.testing.assert_allclose(metric.scales.cpu() ** 2, target.cov, rtol=1e-2)


def test_auto_precision_keeps_float32_only_where_it_is_enough(device):
    near, far = (
        make(density_of(mx.Gaussian([offset], [1.0])), device, 4, init=torch.tensor([offset]))
        for offset in (3.0, 3e6)
    )
    assert near.dtype == (torch.float32 if near.backend.gpu else torch.float64)
    assert far.dtype == torch.float64 and not near.precision_warnings()
    forced = make(far.target, device, 4, init=torch.tensor([3e6]), precision="float32")
    assert "float32 misjudges" in forced.precision_warnings()[0]


def false_peak(depth):
    """A standard normal, and a mode at 50 that is `depth` nats lower, though float32 sees it as level."""
    graph = mx.Graph()
    x = graph.parameter("x", mx.real())
    lost_in_rounding = ((x * 1e-3).apply("maximum", 0.04) + 1e10).apply("abs") - 1e10
    graph.term("x", (-0.5 * x * x).apply("logaddexp", -0.5 * (x - 50) * (x - 50)))
    graph.term("depth", -depth * (100 * lost_in_rounding).apply("maximum", 4.0).apply("minimum", 4.5) * 2)
    return density_of(graph)


def test_one_chain_on_a_peak_that_rounding_made_is_noticed(device):
    init = torch.zeros(100, 1).index_fill(0, torch.tensor([90]), 50.0)
    forced = make(false_peak(300), device, 100, init=init, precision="float32")
    draws_of(forced, 1)
    assert "misjudges the log density by 3e+02" in forced.precision_warnings()[0]
    assert warmed(make(forced.target, device, 100, init=init), 2).dtype == torch.float64


def test_warm_up_restarts_a_chain_on_a_peak_that_rounding_made(real_device):
    init = torch.zeros(100, 1).index_fill(0, torch.tensor([90]), 50.0)
    chains = make(false_peak(300), real_device, 100, init=init, precision="float32")
    chains.state.chosen_start = False
    assert warmed(chains, 200).state.positions.max() < 6
    assert "restarted 1 of 100" in chains.state.warnings[0] and not chains.precision_warnings()


def test_warm_up_restarts_chains_in_a_negligible_mode_but_not_in_a_wide_one(real_device):
    def warm(log_weight, width):
        graph = mx.Graph()
        x = graph.parameter("x", mx.real())
        minor = ((x + 1 + 5 * width) / width) ** 2 * -0.5 - np.log(width) + graph.data("w", log_weight)
        graph.term("x", (((x - 0.5) / 0.01) ** 2 * -0.5 - np.log(0.01)).apply("logaddexp", minor))
        chains = make(density_of(graph), real_device, 32, precision="float64")
        chains.state.positions[:], chains.state.positions[:8] = 0.5, -1 - 5 * width
        return warmed(chains, 300).state

    for negligible in warm(-200.0, 0.011), warm(-18.0, 0.011):
        assert (negligible.positions > 0).all() and "restarted 8 of 32" in negligible.warnings[0]
    small, wide = warm(-6.0, 0.011), warm(0.0, 1e15)
    assert (small.positions[:8] < -1).all() and (wide.positions[:8] < -1e10).all() and not wide.warnings


@pytest.mark.parametrize("iterations", [*range(70), 99, 150, 500, 1000, 12345])
def test_the_schedule_uses_every_iteration_and_ends_on_the_step_size(iterations):
    windows = schedule(iterations)
    assert sum(window.length for window in windows) == iterations
    assert all(window.length >= min(10, iterations) for window in windows)
    assert [window.learns for window in windows[-2:]] in ([], ["step"], ["pooled", "step"])


def test_teams_grow_with_the_data_and_shrink_with_the_chains():
    card = type("Card", (), {"gpu": True, "processors": 132})
    tiny = density_of(mx.Gaussian(np.zeros(2)))
    rows = stats.norm.rvs(size=(20_000, 4), random_state=0)
    large = density_of(mx.Regression(rows, rows[:, 0] > 0))
    assert choose_team(tiny, 1_000_000, card, step=TREE_COST) == 1
    assert choose_team(large, 4, card, step=TREE_COST) > 128 >= choose_team(large, 8192, card, step=TREE_COST)


def test_a_round_mode_is_not_given_up_for_a_correlated_one_of_equal_mass(real_device):
    dim = 50
    correlated = 1e-4 * np.eye(dim) + 1
    means = np.outer([-1, 1], np.full(dim, 30.0))
    target = mx.Mixture([0.5, 0.5], means, [np.eye(dim), correlated])
    state = warmed(make(density_of(target), real_device, 4, precision="float64"), 400).state
    assert (state.positions.sum(1) > 0).sum() == 2 and not state.warnings
