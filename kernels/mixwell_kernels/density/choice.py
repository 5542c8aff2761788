"""Chooses between the fused path and the batched one, by rough estimates of a gradient's time."""

from mixwell_kernels.compiler import VIEWS, ancestors
from mixwell_kernels.density.batched.chain_code import ChainCode, chain_code
from mixwell_kernels.density.batched.split import Split
from mixwell_kernels.density.batched.tiling import (
    CLUSTER_BLOCK,
    MAX_BLOCK,
    MAX_CLUSTER,
    capacity_for,
    has_clusters,
)
from mixwell_kernels.density.fused.teams import choose_team, step_cycles
from mixwell_kernels.density.target import Density
from mixwell_kernels.runtime import Backend

MAX_FUSED_DIM = 16_384
_MIN_ELEMENTS = 1 << 14  # in the largest value or matrix of the model
_MEMORY_SHARE = 0.8

_CYCLE = 1 / 1.7e9  # seconds, on a GPU
_LAUNCH = 4e-6
_STEP = 5e-6  # a chain's waits for memory in a round
_DIRECTION = 2e-7  # and those that each direction of the metric adds
_CACHE_BYTES_PER_CYCLE = 40  # to one multiprocessor
_MEMORY_BYTES_PER_CYCLE = 12
_NEAR_CACHE_BYTES = 160 << 10  # of data that stay in a multiprocessor's own cache
_MISS_CYCLES = 80  # a fused thread's wait for each number of larger data, fitted to benchmarks/paths.py
_FEATURE = 1.9  # instructions for both of its products, in one row of one chain
_VECTOR_PASSES = 40  # in a step of NUTS

_CPU_INSTRUCTION = 1e-10
_CPU_CACHE_BYTES = 6 << 20
_CPU_PASSES = 3  # more repeat more arithmetic than the cache saves


def choose_path(density: Density, chains: int, backend: Backend, nuts: bool) -> tuple[str, int]:
    """The path, and the team for it."""
    if density.dim > MAX_FUSED_DIM:
        return "batched", batched_team(density, chains, backend)
    nodes = [
        x for x in ancestors(term.node for term in density.model.terms) if x.varies and x.op not in VIEWS
    ]
    largest = max((x.core.size for node in nodes for x in (node, *node.inputs)), default=0)
    if largest >= _MIN_ELEMENTS and density.split.likelihoods:
        team = batched_team(density, chains, backend)
        code = chain_code(density.split, team, backend.gpu)
        if _is_quicker(density, chains, backend, code) and _fits(density.split, chains, backend, code):
            return "batched", team
    return "fused", choose_team(density, chains, backend, nuts)


def batched_team(density: Density, chains: int, backend: Backend) -> int:
    """The threads that do a chain's own share of the work."""
    if not backend.gpu:
        return 1
    code = chain_code(density.split, 32, True)
    useful, most = max(density.dim / 2, code.instructions / 6), MAX_BLOCK
    # A cluster's barriers are slow, and a scan or a factorisation has one at every step.
    if has_clusters(backend) and density.dim >= 4 * MAX_BLOCK and not code.stepwise:
        most = min(MAX_CLUSTER * CLUSTER_BLOCK, max(most, backend.processors * MAX_BLOCK // chains))
    team = 32
    while team < useful and 2 * team <= most:
        team *= 2
    return team


def round_seconds(split: Split, chains: int, backend: Backend, code: ChainCode) -> float:
    """For one gradient and one step of every chain."""
    dim, columns = split.model.graph.dim, capacity_for(chains, True) if backend.gpu else chains
    seconds = 0.0
    for each in split.likelihoods:
        features, passes = each.coefficients, each.passes
        instructions = (
            each.rows * passes * columns * (each.instructions + 6 * len(each.varying) + features * _FEATURE)
        )
        if not backend.gpu:
            seconds += instructions * _CPU_INSTRUCTION
            continue
        cycles = max(instructions / 128, 4 * passes * each.reals / _MEMORY_BYTES_PER_CYCLE)
        seconds += passes * _LAUNCH + cycles / backend.processors * _CYCLE
    if not backend.gpu:
        return 1e-4 + seconds + chains * (code.instructions + _VECTOR_PASSES * dim) * _CPU_INSTRUCTION
    memory = 4 * _VECTOR_PASSES * dim / _CACHE_BYTES_PER_CYCLE / max(1, code.team / MAX_BLOCK)
    crowding = max(1.0, chains * code.team / (MAX_BLOCK * backend.processors))
    return seconds + 2 * _LAUNCH + (_STEP + (6 * code.instructions + memory) * _CYCLE) * crowding


def direction_cost(split: Split, chains: int, backend: Backend, code: ChainCode) -> float:
    """The share of a round that one direction of the metric takes."""
    seconds = _DIRECTION if backend.gpu else 8 * chains * split.model.graph.dim * _CPU_INSTRUCTION
    return seconds / round_seconds(split, chains, backend, code)


def _fits(split: Split, chains: int, backend: Backend, code: ChainCode) -> bool:
    """The fused path needs less: one copy of the data, and scratch memory for a few chains at a time.

    This goes by the device's whole memory, so that other users do not change a seed's draws.
    """
    data = sum(each.passes * each.reals for each in split.likelihoods)
    own = code.scratch + 2 * split.inputs + _VECTOR_PASSES * code.padded
    needed = (12 if backend.gpu else 8) * data + 8 * chains * own  # a GPU holds both precisions
    return needed < _MEMORY_SHARE * backend.memory()[1]


def _is_quicker(density: Density, chains: int, backend: Backend, code: ChainCode) -> bool:
    reals = sum(each.reals for each in density.split.likelihoods)
    if not backend.gpu:
        # Both paths do the same arithmetic, so only data that miss the cache make a difference.
        passes = sum(each.passes * each.reals for each in density.split.likelihoods) / max(1, reals)
        return 8 * reals > _CPU_CACHE_BYTES and 10 * code.instructions < reals and passes <= _CPU_PASSES
    team = choose_team(density, chains, backend, nuts=True)
    cycles = step_cycles(density, chains, backend, True, team)
    if 4 * reals > _NEAR_CACHE_BYTES:
        waves = max(1.0, chains * team / (MAX_BLOCK * backend.processors))
        cycles += _MISS_CYCLES * reals / team * waves
    return round_seconds(density.split, chains, backend, code) < cycles * _CYCLE
