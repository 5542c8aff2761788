"""HMC transitions as a plain function of tensors."""

import functools
from typing import NamedTuple

import torch

from mixwell_kernels.checks import check_float, check_range, check_shape, check_tensor, resolve_seed
from mixwell_kernels.density.base import KernelSpec
from mixwell_kernels.density.builtin import mixture_target
from mixwell_kernels.density.fused.density import FusedDensity, choose_team
from mixwell_kernels.density.target import Target
from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mcmc.chains import MAX_CHAINS, MAX_ITERATIONS
from mixwell_kernels.mcmc.samplers.hmc import Hmc
from mixwell_kernels.runtime import Backend, backend_for

KERNEL = KernelSpec("mcmc/hmc_step.cu", "hmc", in_step=True)


class HmcStep(NamedTuple):
    positions: torch.Tensor  # (chains, dim)
    accepted: torch.Tensor  # (chains), of the last transition


def hmc_step(
    positions: torch.Tensor,
    step_size: float = 0.1,
    num_steps: int = 10,
    target: Mixture | Target | None = None,
    *,
    n: int = 1,
    inverse_mass: torch.Tensor | None = None,
    seed: int | None = None,
    iteration: int = 0,
    momentum: torch.Tensor | None = None,
    uniform: torch.Tensor | None = None,
) -> HmcStep:
    """Make `n` transitions of each row of `positions` in one launch, in the positions' precision.

    `target` defaults to a standard normal, and `inverse_mass`, a diagonal, to ones. With a fixed
    `seed`, pass the number of transitions made so far as `iteration`. To check a result exactly, give
    the noise: `momentum`, standard normal (n, chains, dim), and `uniform`, (n, chains); the first axis
    may be left out when n is 1. Values are not inspected, so that the call need not wait for the
    device: a chain that starts at NaN stays there, never accepted.
    """
    check_tensor("positions", positions, "chains", "dim")
    chains, dim = positions.shape
    check_range("the number of chains", chains, 1, MAX_CHAINS)
    check_range("iteration", iteration, 0, MAX_ITERATIONS - 1)
    check_range("n", n, 1, MAX_ITERATIONS - iteration)
    sampler = Hmc(num_steps, step_size=step_size)
    if not isinstance(target, Mixture | Target | None):
        raise InputError(
            f"target is a {type(target).__name__}; pass a Mixture, such as Mixture.gaussian(mean)"
        )
    if target is not None and target.dim != dim:
        raise InputError(f"positions has {dim} columns; it needs {target.dim}, the target's dimension")
    backend = backend_for(positions.device)
    density, scales = _compiled(target or dim, backend, chains.bit_length(), positions.dtype)
    if inverse_mass is not None:
        check_tensor("inverse_mass", inverse_mass, dim, like=positions)
        if not ((inverse_mass > 0) & inverse_mass.isfinite()).all():
            raise InputError("inverse_mass has an entry that is not positive and finite; all must be")
        scales = inverse_mass.sqrt()
    start = positions.contiguous()
    result = HmcStep(torch.empty_like(start), start.new_empty(chains, dtype=torch.bool))
    density.launch(
        KERNEL,
        chains,
        chains=chains,
        start=start,
        end=result.positions,
        accepted=result.accepted,
        scales=scales,
        seed=resolve_seed(seed),
        first_iteration=iteration,
        iterations=n,
        num_steps=sampler.num_steps,
        step_size=step_size,
        momenta=_noise("momentum", momentum, positions, n, chains, dim),
        uniforms=_noise("uniform", uniform, positions, n, chains),
    )
    return result


def _noise(
    name: str, noise: torch.Tensor | None, like: torch.Tensor, n: int, *shape: int
) -> torch.Tensor | None:
    if noise is None:
        return None
    check_float(name, noise, like)
    check_shape(name, noise[None] if n == 1 and noise.ndim == len(shape) else noise, n, *shape)
    return noise.contiguous()


@functools.lru_cache(16)
def _compiled(
    target: Mixture | Target | int, backend: Backend, chain_bits: int, dtype: torch.dtype
) -> tuple[FusedDensity, torch.Tensor]:
    """The compiled target and unit scales. An integer stands for the standard normal of that dimension."""
    if isinstance(target, int):
        target = Mixture.gaussian(torch.zeros(target))
    if isinstance(target, Mixture):
        target = mixture_target(target)
    team = choose_team(target, 1 << chain_bits - 1, backend, Hmc.step_cost)
    ones = torch.ones(target.dim, dtype=dtype, device=backend.device)
    return FusedDensity(target, backend, team, dtype), ones
