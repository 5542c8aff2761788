"""The default sampler leaves the posterior invariant: from exact draws, it makes exact draws."""

import numpy as np
import pytest
import torch
from scipy import stats

from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.density.standardization import UserCoordinates
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.adaptive_nuts import AdaptiveNuts
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.mcmc.trace import COLUMN
from mixwell_kernels.runtime import Program, backend_for, program
from tests import geometries
from tests.densities import density_of, random_points

HALVING = AdaptiveNuts(max_depth=4, max_halvings=5, step_size=1.3)
LEAST_P = 1e-4


def on_the_funnel(device, count, sampler=HALVING, tuned=None, **options):
    target, backend = density_of(geometries.funnel(2, 2)), backend_for(device)
    start = geometries.funnel_draws(count, 2, 2)
    chains = Chains.create(target, backend, count, sampler, 3, start, "float64", **options)
    if tuned is not None:
        change, state = chains.standardization, chains.state
        state.tuned = torch.tensor(tuned, dtype=torch.float64, device=device)
        state.inner_positions = change.to_inner(state.positions, change.effects(state.positions), state.tuned)
    return chains


def run(chains, iterations):
    traces = [trace for trace in chains.advance(iterations, 1) if trace.draws is not None]
    return (torch.cat([getattr(x, part) for x in traces], 1).cpu() for part in ("draws", "statistics"))


def least_p(points):
    """Chains are independent, so these tests have their exact level."""
    v, scores = (points[:, 0] + 1) / 2, (points[:, 1:] - 2) / (points[:, :1] / 2).exp()
    tests = [stats.kstest(x, "norm") for x in (v, *scores.T)]
    tests.append(stats.kstest(v**2 + scores.square().sum(1), stats.chi2(3).cdf))
    return min(test.pvalue for test in tests)


@pytest.mark.parametrize("tuned", [None, [1, 0.3, 4, 1, -2]], ids=["as written", "badly standardized"])
def test_exact_draws_stay_exact(real_device, tuned):
    chains = on_the_funnel(real_device, 100_000, tuned=tuned)
    start = chains.state.positions.cpu().clone()
    draws, statistics = run(chains, 6)
    assert (statistics[..., -1] > 0).double().mean() > 0.2, "few steps were halved"
    assert (draws[:, -1] != start).all(1).double().mean() > 0.9
    assert least_p(draws[:, -1]) > LEAST_P
    assert torch.equal(draws[:, -1], chains.state.positions.cpu())


def test_that_check_catches_halving_that_is_not_reversible(monkeypatch):
    header, original = "mcmc/samplers/adaptive_nuts.cuh", FusedDensity.program
    right = program.read_source(header).replace("#pragma once", "")
    wrong = right.replace("if (!(arrived = halvings == 0))", "if (!(arrived = true))")
    assert wrong != right

    def broken(self, kind):
        built = original(self, kind)
        prelude = built.prelude.replace(f'#include "{header}"', wrong)
        return Program(built.source, built.constants, prelude, built.loaded)

    monkeypatch.setattr(FusedDensity, "program", broken)
    draws, _ = run(on_the_funnel(torch.device("cpu"), 100_000), 6)
    assert least_p(draws[:, -1]) < LEAST_P**2


def test_with_no_halvings_it_is_nuts(real_device):
    samplers = AdaptiveNuts(step_size=0.1), Nuts(step_size=0.1)
    ours, plain = (next(run(on_the_funnel(real_device, 16, sampler), 5)) for sampler in samplers)
    torch.testing.assert_close(ours, plain, rtol=1e-7, atol=1e-7)


def test_every_team_and_path_makes_the_same_transitions(device):
    team = 32 if backend_for(device).gpu else 1
    tuned = [1, 0.3, 4, 1, -2]
    fused, batched = (
        tuple(run(on_the_funnel(device, 4, tuned=tuned, team=team, path=path), 4))
        for path in ("fused", "batched")
    )
    assert fused[1][..., -1].max() > 0
    torch.testing.assert_close(fused, batched, rtol=1e-6, atol=1e-6)


def test_log_densities_are_reported_in_the_users_coordinates(real_device):
    chains = on_the_funnel(real_device, 8, tuned=[1, 0.3, 4, 1, -2])
    draws, statistics = run(chains, 3)
    v, x = draws[..., 0], draws[..., 1:]
    exact = stats.norm(-1, 2).logpdf(v) + stats.norm(2, np.exp(v[..., None] / 2)).logpdf(x).sum(-1)
    np.testing.assert_allclose(statistics[..., COLUMN["lp"]], exact, rtol=1e-9)


@pytest.mark.parametrize("centred", [True, False])
def test_the_change_of_variables_is_a_bijection_with_the_right_jacobian(device, centred):
    chains = Chains.create(density_of(geometries.groups(centred)), backend_for(device), 2, AdaptiveNuts(), 1)
    change, dim = chains.standardization, chains.target.dim
    tuned = random_points(1, change.size, 1)[0].square().index_fill(0, torch.tensor([0]), 1).to(device)
    inner = random_points(3, dim).to(device)
    points, log_jacobians = UserCoordinates(change, chains.backend)(inner, tuned)
    torch.testing.assert_close(change.to_inner(points, change.effects(points), tuned), inner)
    steps = 1e-6 * torch.eye(dim, dtype=torch.float64, device=device)
    up, down = (
        UserCoordinates(change, chains.backend)(inner[:, None] + sign * steps, tuned)[0] for sign in (1, -1)
    )
    torch.testing.assert_close(((up - down) / 2e-6).slogdet()[1], log_jacobians, rtol=1e-6, atol=1e-6)
    written = chains.user_density().evaluate(points)[0]
    chains.state.tuned = tuned
    torch.testing.assert_close(chains.density(torch.float64).evaluate(inner)[0], written + log_jacobians)


def test_saved_tuning_that_this_release_would_misread_is_dropped(real_device):
    chains = on_the_funnel(real_device, 4, tuned=[1, 0.3, 4, 1, -2])
    state, positions = chains.state, chains.state.positions.clone()
    chains.drop_stale_tuning(state)
    assert state.tuned is not None and not state.warnings
    state.tuned = state.tuned * torch.tensor([1, 2, 1, 1, 1], device=real_device)
    chains.drop_stale_tuning(state)
    assert (
        state.tuned is None
        and torch.equal(state.inner, positions)
        and "Warm them up again" in state.warnings[0]
    )
