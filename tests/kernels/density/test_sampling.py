"""Chains on the batched path."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch

from mixwell_kernels.density.base import TREE_COST
from mixwell_kernels.density.choice import choose_placement
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.diagnostics import COLUMNS, summarize
from mixwell_kernels.mcmc.drivers import batched as run
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.samplers.hmc import Hmc
from mixwell_kernels.mcmc.samplers.nuts import Nuts
from mixwell_kernels.runtime import backend_for
from tests.densities import random_points
from tests.kernels.density import models
from tests.kernels.density.programs import GPU

LONG = pytest.mark.long
NUTS, HMC = Nuts(4, step_size=0.02), Hmc(3, step_size=0.02)
crossed = functools.cache(models.crossed)


def started(device, sampler, path="batched", precision="float64", count=3, case=None, team=32):
    case, backend = case or crossed(), backend_for(device)
    init = random_points(count, case.dim) / 9
    return Chains.create(
        case.density, backend, count, sampler, 5, init, precision, team if backend.gpu else 1, path
    )


def joined(traces, part="draws"):
    return torch.cat([getattr(trace, part) for trace in traces if trace.draws is not None], 1)


@pytest.mark.parametrize("sampler", [NUTS, pytest.param(HMC, marks=LONG)], ids=["nuts", "hmc"])
def test_both_paths_make_the_same_transitions(device, sampler):
    results = []
    for path in "fused", "batched":
        chains = started(device, sampler, path)
        directions = torch.linalg.qr(random_points(chains.target.dim, 4))[0].T.contiguous()
        parts = (
            1 + random_points(1, chains.target.dim)[0] / 9,
            directions,
            torch.tensor([0.5, -0.3, 1, 0]).double(),
        )
        chains.state.metric = Metric(*(part.to(device) for part in parts))
        tuning = torch.tensor([[-4.0, -4, 0, -4, 0]] * chains.count, device=device)
        traces = list(chains.advance(6, 2, tuning))
        totals = [
            sum(getattr(t, name) for t in traces) for name in ("steps", "divergences", "max_depth_hits")
        ]
        kept = [joined(traces, part) for part in ("draws", "gradients", "statistics")]
        results.append([*kept, tuning, chains.state.positions, chains.accepted, torch.tensor(totals)])
    assert results[0][0].diff(dim=1).any()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)  # step sizes are tuned in float32


@LONG
@pytest.mark.parametrize("team", [1024, 4096], ids=["block", "cluster"])
def test_long_vectors_make_the_same_transitions(real_device, team):
    """With this many coordinates, every team draws the same momenta."""
    case, results = models.hierarchical(50_000, 16_382), []
    for path, members in ("fused", 512), ("batched", team):
        chains = started(real_device, Nuts(5, step_size=0.002), path, case=case, team=members)
        traces = list(chains.advance(6, 1))
        results.append([joined(traces), joined(traces, "statistics")])
    assert results[0][0].diff(dim=1).any(2).all()
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


def test_bits_do_not_depend_on_calls_or_on_the_ring(real_device, monkeypatch):
    precision = "float32" if real_device.type == "cuda" else "float64"
    whole, pieces = (started(real_device, NUTS, precision=precision) for _ in range(2))
    wanted = joined(list(whole.advance(40, 1)))
    monkeypatch.setattr(run, "_MAX_RING", 3)
    assert torch.equal(
        joined([trace for count in (1, 0, 22, 17) for trace in pieces.advance(count, 1)]), wanted
    )

    # A call that is dropped at any yield leaves the chains where it last reported them.
    monkeypatch.setattr(run, "TRACE_SECONDS", {True: 0, False: 0})
    dropped = started(real_device, NUTS, precision=precision)
    next(trace for trace in dropped.advance(40) if dropped.state.iteration >= 5)
    done = dropped.state.iteration
    assert torch.equal(dropped.state.positions, wanted[:, done - 1])
    assert torch.equal(joined(list(dropped.advance(40 - done, 1))), wanted[:, done:])


def test_no_chain_waits_for_the_tree_of_another(real_device, monkeypatch):
    chains, rounds = started(real_device, Nuts(7, step_size=0.04), count=8), []
    graph = chains.backend.graph
    monkeypatch.setattr(run, "_MAX_ROUNDS", 1)
    monkeypatch.setattr(chains.backend, "graph", lambda launches: lambda: rounds.append(graph(launches)()))
    steps = joined(list(chains.advance(60, 1)), "statistics")[..., 4]
    assert len(rounds) == steps.sum(1).max() + 2 < steps.amax(0).sum()


def test_a_long_transition_does_not_hold_the_caller(real_device):
    chains = started(real_device, NUTS)
    list(chains.advance(1))
    before = chains.state.positions.clone()
    chains.state.sampler = dataclasses.replace(NUTS, max_depth=15)
    chains.state.step_sizes.fill_(1e-9)
    assert next(chains.advance(1)).iterations == 0
    assert torch.equal(chains.state.positions, before)
    assert chains.state.iteration == 1


@LONG
def test_a_regression_with_groups_has_its_exact_posterior(real_device):
    gpu, random = real_device.type == "cuda", np.random.default_rng(0)
    rows, groups, width = (60_000, 700, 20) if gpu else (3000, 40, 5)
    x = random.normal(0.5, 1, (rows, width)) @ (np.eye(width) + 0.3)
    group = random.integers(groups, size=rows)
    y = x @ random.normal(size=width) + random.normal(size=groups)[group] + 2 * random.normal(size=rows)

    def log_prob(q, x, group, y):
        return -((y - x @ q[:width] - q[width:][group]) / 2).square().sum() / 2 - (q - 0.2).square().sum() / 2

    design = np.hstack([x, np.eye(groups)[group]])
    covariance = np.linalg.inv(design.T @ design / 4 + np.eye(width + groups))
    mean, sd = covariance @ (design.T @ y / 4 + 0.2), np.sqrt(covariance.diagonal())
    density = models.case(log_prob, width + groups, x=x, group=group, y=y).density
    chains = Chains.create(density, backend_for(real_device), 32 if gpu else 4, Nuts(), 1, path="batched")
    list(chains.warm_up(300))
    table = dict(
        zip(COLUMNS, summarize(joined(list(chains.advance(300 if gpu else 1000, 1)))).T.numpy(), strict=True)
    )
    assert np.abs((table["mean"] - mean) / table["mcse_mean"]).max() < 4.8
    assert np.abs((table["sd"] - sd) / table["mcse_sd"]).max() < 4.8
    assert table["ess_bulk"].min() > 400


def test_a_card_keeps_small_models_fused_and_batches_long_ones():
    small, long = models.logistic(3000, 5).density, models.logistic(60_000, 20).density
    assert {choose_placement(small, chains, GPU, TREE_COST).path for chains in (4, 64, 1024)} == {"fused"}
    assert {choose_placement(long, chains, GPU, TREE_COST).path for chains in (4, 64, 1024)} == {"batched"}


def test_many_chains_on_data_that_miss_the_near_cache_are_batched():
    density = models.hierarchical(20_000, 100).density
    assert [choose_placement(density, chains, GPU, TREE_COST).path for chains in (4, 1024)] == [
        "fused",
        "batched",
    ]


def test_copies_of_the_data_that_would_not_fit_keep_a_model_fused():
    density, small = models.many_groupings(500_000, 3).density, copy.copy(GPU)
    small.memory = lambda: (64 << 20, 64 << 20)  # four times the data, in float64
    assert [choose_placement(density, 4, card, TREE_COST).path for card in (GPU, small)] == [
        "batched",
        "fused",
    ]


def test_a_cpu_keeps_a_model_with_many_groupings_fused():
    cpu = backend_for(torch.device("cpu"))
    few, many = models.many_groupings(300_000, 2), models.many_groupings(100_000, 8)
    assert [choose_placement(case.density, 4, cpu, TREE_COST).path for case in (few, many)] == [
        "batched",
        "fused",
    ]
