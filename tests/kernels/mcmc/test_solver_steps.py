"""Warm-up keeps chains out of regions where a differential equation is stiff."""

import pytest
import torch
from torch.distributions import Normal

import mixwell as mx
from mixwell_kernels.density.start import find_start
from mixwell_kernels.mcmc.adaptation.solver_steps import needed_steps, restart_costly_chains, step_limit
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.adaptive_nuts import AdaptiveNuts
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import backend_for
from tests.densities import density_of

TIMES = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
USUAL, STIFF = [-0.1, 0.0, 0.1, 0.05], 7.0  # log rates. An explicit step can be no longer than 3.3 / rate.


def log_prob(log_rate):
    level = mx.ode(lambda t, y: -log_rate.exp() * y, [1.0], TIMES)[:, 0]
    return Normal(level, 0.02).log_prob((-TIMES).exp()).sum() + Normal(0, 5).log_prob(log_rate)


@pytest.fixture(scope="module")
def target():
    return density_of(mx.Model(log_prob, {"log_rate": mx.real()}))


def chains_at(target, device, log_rates, chosen=False):
    init = torch.tensor(log_rates, dtype=torch.float64)[:, None]
    chains = Chains.create(target, backend_for(device), len(init), Nuts(), 1, init, "float64")
    chains.state.chosen_start = chosen
    return chains


def test_a_lower_limit_fails_only_costly_solves_and_ends_with_its_block(target, real_device):
    chains = chains_at(target, real_device, [*USUAL, STIFF])
    density, points = chains.density(torch.float64), chains.state.inner
    limit, free = step_limit(density, points[:-1]), density.evaluate(points)[0]
    assert limit < 100 and needed_steps(density, points) > 2 * torch.tensor(STIFF).exp() / 3.4
    with density.solver_limit(limit):
        assert density.evaluate(points)[0].tolist() == [*free[:-1].tolist(), -torch.inf]
    assert density.evaluate(points)[0].equal(free) and free.isfinite().all()


@pytest.mark.parametrize("chosen", [False, True])
def test_only_a_chain_that_is_both_low_and_costly_is_moved(target, real_device, chosen):
    places = [*USUAL, -6.0, STIFF]
    chains = chains_at(target, real_device, places, chosen)
    sources = restart_costly_chains(chains).tolist()
    assert sources == [0, 1, 2, 3, 4, 5 if chosen else 0]
    assert chains.state.positions[:, 0].tolist() == [places[k] for k in sources]


def test_a_warm_up_that_stops_early_leaves_the_models_own_limit(target, real_device):
    chains = chains_at(target, real_device, USUAL)
    next(warm_up := chains.warm_up(200))
    stiff, density = torch.tensor([[STIFF]]), chains.density(torch.float64)
    assert density.evaluate(stiff)[0] == -torch.inf
    warm_up.close()
    assert density.evaluate(stiff)[0].isfinite()


def test_starts_are_the_best_of_several(target, real_device):
    """Half of the points of the box from -2 to 2 are beyond 1."""
    density = chains_at(target, real_device, USUAL).density(torch.float64)
    assert (find_start(density, 200, 1, None).positions.abs() > 1).double().mean() < 0.05


@pytest.mark.long
def test_the_search_finds_a_stiff_mode_that_the_chains_missed(real_device):
    """The two modes have equal mass, and a solve in the second takes about 450 steps."""

    def two_modes(x):
        level = mx.ode(lambda t, y: -(2.2 * x).exp() * y, [1.0], TIMES)[:, 0]
        return 1e-3 * level.sum() + Normal(-1, 0.15).log_prob(x).logaddexp(Normal(3, 0.15).log_prob(x))

    target, init = density_of(mx.Model(two_modes, {"x": mx.real()})), torch.tensor([-1.0]).double()
    chains = Chains.create(target, backend_for(real_device), 4, AdaptiveNuts(), 1, init, "float64")
    list(chains.warm_up(200))
    assert any("found another mode" in warning for warning in chains.state.warnings)
