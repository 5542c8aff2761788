"""Programs that cover both kernels, both samplers, every kind of team and each collective."""

from types import SimpleNamespace

import numpy as np
import torch

import mixwell as mx
from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.mcmc import hmc_step
from mixwell_kernels.mcmc.drivers.fused import FusedDriver
from mixwell_kernels.mcmc.samplers.adaptive_nuts import AdaptiveNuts
from mixwell_kernels.mcmc.samplers.hmc import Hmc
from tests.densities import density_of

GPU = SimpleNamespace(gpu=True, shared_limit=99 * 1024)


def walk_with_groups():
    graph = mx.Graph()
    levels = graph.parameter("steps", mx.real(70)).cumsum()
    rate = levels.take(np.arange(500) % 70).softplus() * graph.parameter("scale", mx.positive())
    graph.term("y", rate.apply("lgamma").reduce("logsumexp") - rate.sum())
    return density_of(graph)


def filtered_with_factors():
    graph = mx.Graph()
    x = graph.parameter("x", mx.real(6, 6))

    def step(carries, entries):
        return [(carries[0] * entries[0]).tanh(), carries[1] * x[1][0] + entries[0]], carries

    _, (rough, smooth) = graph.scan(step, [x[0][0], 0], [np.ones(50)])
    graph.term("series", (rough * smooth).apply("erfcx"))
    graph.term("matrices", x.cholesky().triangular_solve(x[0]) * x.slogdet()[1])
    return density_of(graph)


MCMC_PROGRAMS = [
    FusedDensity(filtered_with_factors(), GPU, 32, torch.float32).program(FusedDensity.evaluate_kernel),
    FusedDensity(density_of(mx.Gaussian(np.ones(37))), GPU, 8, torch.float32).program(
        FusedDriver.kernel(Hmc())
    ),
    FusedDensity(density_of(mx.Gaussian(np.ones(64))), GPU, 8, torch.float32).program(hmc_step.KERNEL),
    FusedDensity(walk_with_groups(), GPU, 32, torch.float32).program(FusedDriver.kernel(AdaptiveNuts())),
    FusedDensity(walk_with_groups(), GPU, 128, torch.float64).program(FusedDensity.evaluate_kernel),
]
