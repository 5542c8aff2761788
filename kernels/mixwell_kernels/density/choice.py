"""Chooses between the fused path and the batched one, by rough estimates of a gradient's time."""

from typing import NamedTuple

import torch

from mixwell_kernels.compiler import VIEWS, ancestors
from mixwell_kernels.density.base import LEAPFROG_COST, TREE_COST, Density, StepCost, usual_points
from mixwell_kernels.density.batched.chain_code import ChainCode, chain_code
from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.batched.estimates import CYCLE_SECONDS, batched_team, fits_memory, round_seconds
from mixwell_kernels.density.batched.split import split_model
from mixwell_kernels.density.batched.tiling import MAX_BLOCK
from mixwell_kernels.density.fused.density import FusedDensity, choose_team, step_cycles
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend

MAX_FUSED_DIM = 16_384
_MIN_BATCHED_ELEMENTS = 1 << 14  # in the largest value or matrix of the model
_MIN_BATCHED_INSTRUCTIONS = 1 << 22  # of a gradient, where the density does not serve chains
_L1_CACHE_BYTES = 160 << 10  # of data that stay in a multiprocessor's own cache
_MISS_CYCLES = 80  # a fused thread's wait for each number of larger data, fitted to benchmarks/paths.py
_CPU_CACHE_BYTES = 6 << 20
_CPU_MAX_PASSES = 3  # more repeat more arithmetic than the cache saves


class Placement(NamedTuple):
    """How a density is laid out on a device. It decides the bits, so it is saved with chains and fits."""

    path: str
    team: int


def choose_placement(
    target: Target, chains: int, backend: Backend, step: StepCost, path: str | None = None
) -> Placement:
    """The quicker path, unless one is given, and the team for it."""
    if (path or _choose_path(target, chains, backend)) == "batched":
        return Placement("batched", batched_team(target, chains, backend))
    return Placement("fused", choose_team(target, chains, backend, step))


def compile_density(
    target: Target, backend: Backend, placement: Placement, chains: int, dtype: torch.dtype
) -> Density:
    """The placement may be one that was saved on another kind of device."""
    team = placement.team if backend.gpu else 1
    if placement.path != "batched":
        return FusedDensity(target, backend, team, dtype)
    if backend.gpu and team == 1:
        team = batched_team(target, chains, backend)
    return BatchedDensity(target, backend, team, dtype, chains)


def compile_for_points(
    target: Target, backend: Backend, dtype: torch.dtype = torch.float64, placement: Placement | None = None
) -> Density:
    """A density for any number of points, as variational fits and importance sampling need it."""
    points = usual_points(backend)
    if placement is None:
        # The batched path takes few points in a launch, so it pays only where each is much work.
        small = target.dim <= MAX_FUSED_DIM and target.instructions(1) < _MIN_BATCHED_INSTRUCTIONS
        placement = choose_placement(target, points, backend, LEAPFROG_COST, "fused" if small else None)
    return compile_density(target, backend, placement, points, dtype)


def _choose_path(target: Target, chains: int, backend: Backend) -> str:
    if target.dim > MAX_FUSED_DIM:
        return "batched"
    nodes = [x for x in ancestors(term.node for term in target.model.terms) if x.varies and x.op not in VIEWS]
    largest = max((x.core.size for node in nodes for x in (node, *node.inputs)), default=0)
    if largest < _MIN_BATCHED_ELEMENTS or not (split := target.analysed(split_model)).likelihoods:
        return "fused"
    code = chain_code(split, batched_team(target, chains, backend), backend.gpu)
    pays = _batched_is_quicker(target, chains, backend, code)
    return "batched" if pays and fits_memory(split, chains, backend, code) else "fused"


def _batched_is_quicker(target: Target, chains: int, backend: Backend, code: ChainCode) -> bool:
    split = target.analysed(split_model)
    reals = sum(each.reals for each in split.likelihoods)
    if not backend.gpu:
        # Both paths do the same arithmetic, so only data that miss the cache make a difference.
        passes = sum(each.passes * each.reals for each in split.likelihoods) / max(1, reals)
        return 8 * reals > _CPU_CACHE_BYTES and 10 * code.instructions < reals and passes <= _CPU_MAX_PASSES
    team = choose_team(target, chains, backend, TREE_COST)
    fused_cycles = step_cycles(target, chains, backend, TREE_COST, team)
    if 4 * reals > _L1_CACHE_BYTES:
        waves = max(1.0, chains * team / (MAX_BLOCK * backend.processors))
        fused_cycles += _MISS_CYCLES * reals / team * waves
    return round_seconds(split, chains, backend, code) < fused_cycles * CYCLE_SECONDS
