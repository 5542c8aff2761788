"""Rough estimates of the batched path's time and memory, and the team that they favour."""

from mixwell_kernels.density.batched import tiling
from mixwell_kernels.density.batched.chain_code import ChainCode, chain_code
from mixwell_kernels.density.batched.split import Split, split_model
from mixwell_kernels.density.batched.tiling import MAX_BLOCK, capacity_for, has_clusters
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend

CYCLE_SECONDS = 1 / 1.7e9  # on a GPU
_LAUNCH_SECONDS = 4e-6
_STEP_SECONDS = 5e-6  # a chain's waits for memory in a round
_DIRECTION_SECONDS = 2e-7  # and those that each direction of the metric adds
_CPU_INSTRUCTION_SECONDS = 1e-10
_CACHE_BYTES_PER_CYCLE = 40  # to one multiprocessor
_MEMORY_BYTES_PER_CYCLE = 12
_FEATURE_INSTRUCTIONS = 1.9  # for both of its products, in one row of one chain
_VECTOR_PASSES = 40  # in a step of NUTS
_MEMORY_SHARE = 0.8


def batched_team(target: Target, chains: int, backend: Backend) -> int:
    """The threads that do a chain's own share of the work."""
    if not backend.gpu:
        return 1
    code = chain_code(target.analysed(split_model), 32, True)
    useful, most = max(target.dim / 2, code.instructions / 6), MAX_BLOCK
    # A cluster's barriers are slow, and a scan or a factorisation has one at every step.
    if has_clusters(backend) and target.dim >= 4 * MAX_BLOCK and not code.stepwise:
        largest_cluster = tiling.MAX_CLUSTER * tiling.CLUSTER_BLOCK
        most = min(largest_cluster, max(most, backend.processors * MAX_BLOCK // chains))
    team = 32
    while team < useful and 2 * team <= most:
        team *= 2
    return team


def round_seconds(split: Split, chains: int, backend: Backend, code: ChainCode) -> float:
    """For one gradient and one step of every chain."""
    dim, columns = split.model.graph.dim, capacity_for(chains, True) if backend.gpu else chains
    seconds = 0.0
    for each in split.likelihoods:
        per_row = each.instructions + 6 * len(each.varying) + each.coefficients * _FEATURE_INSTRUCTIONS
        instructions = each.rows * each.passes * columns * per_row
        if not backend.gpu:
            seconds += instructions * _CPU_INSTRUCTION_SECONDS
            continue
        cycles = max(instructions / 128, 4 * each.passes * each.reals / _MEMORY_BYTES_PER_CYCLE)
        seconds += each.passes * _LAUNCH_SECONDS + cycles / backend.processors * CYCLE_SECONDS
    if not backend.gpu:
        return 1e-4 + seconds + chains * (code.instructions + _VECTOR_PASSES * dim) * _CPU_INSTRUCTION_SECONDS
    memory = 4 * _VECTOR_PASSES * dim / _CACHE_BYTES_PER_CYCLE / max(1, code.team / MAX_BLOCK)
    waves = max(1.0, chains * code.team / (MAX_BLOCK * backend.processors))
    chain_seconds = _STEP_SECONDS + (6 * code.instructions + memory) * CYCLE_SECONDS
    return seconds + 2 * _LAUNCH_SECONDS + chain_seconds * waves


def direction_seconds(dim: int, chains: int, backend: Backend) -> float:
    """What one direction of the metric adds to a round."""
    return _DIRECTION_SECONDS if backend.gpu else 8 * chains * dim * _CPU_INSTRUCTION_SECONDS


def fits_memory(split: Split, chains: int, backend: Backend, code: ChainCode) -> bool:
    """The fused path needs less: one copy of the data, and scratch memory for a few chains at a time.

    This goes by the device's whole memory, so that other users do not change a seed's draws.
    """
    data = sum(each.passes * each.reals for each in split.likelihoods)
    own = code.scratch + 2 * split.inputs + _VECTOR_PASSES * code.padded
    needed = (12 if backend.gpu else 8) * data + 8 * chains * own  # a GPU holds both precisions
    return needed < _MEMORY_SHARE * backend.memory()[1]
