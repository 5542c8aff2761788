"""Chooses between the fused path and the batched one, by rough estimates of a gradient's time."""

from mixwell_kernels.batched.chain_code import chain_code
from mixwell_kernels.batched.split import Split
from mixwell_kernels.batched.tiling import capacity_for
from mixwell_kernels.compiler.graph import VIEWS, ancestors
from mixwell_kernels.mcmc.density import Density
from mixwell_kernels.mcmc.teams import choose_team, step_cycles
from mixwell_kernels.runtime import Backend

MAX_FUSED_DIM = 16_384
_MIN_ELEMENTS = 1 << 14  # in the largest value or matrix of the model
_ADVANTAGE = 1.5  # a slow chain holds up the end of a batched run more than that of a fused one
_TEAMS = 32, 64, 128, 256, 512, 1024
_PROVEN_ON_GPU = False

_CYCLE = 1 / 1.7e9  # seconds, on a GPU
_LAUNCH = 3e-6
_STEP = 5e-6  # a chain's waits for memory in a round
_DIRECTION = 2e-7  # and those that each direction of the metric adds
_CACHE_BYTES_PER_CYCLE = 40  # to one multiprocessor
_MEMORY_BYTES_PER_CYCLE = 12
_VECTOR_PASSES = 40  # in a step of NUTS

_CPU_INSTRUCTION = 1e-10
_CPU_CACHE_BYTES = 32 << 20


def batched_team(density: Density, backend: Backend) -> int:
    """The threads that do a chain's own share of the work."""
    if not backend.gpu:
        return 1
    work = max(density.dim / 2, chain_code(density.split, 1, True).instructions / 200)
    return next((team for team in _TEAMS if team >= work), _TEAMS[-1])


def round_seconds(split: Split, chains: int, backend: Backend, own_instructions: float) -> float:
    """For one gradient and one step of every chain. `own_instructions` are of one member of a team."""
    dim, columns = split.model.graph.dim, capacity_for(chains, True) if backend.gpu else chains
    seconds = 0.0
    for each in split.likelihoods:
        features, passes = sum(x.node.size for x in each.predictors), max(1, len(each.groupings))
        instructions = each.rows * passes * columns * (each.instructions + 6 * len(each.varying) + features)
        if not backend.gpu:
            seconds += instructions * _CPU_INSTRUCTION
            continue
        read = 4 * each.rows * passes * (sum(map(each.width, each.matrices)) + len(each.columns) + passes)
        cycles = max(instructions / 128, read / _MEMORY_BYTES_PER_CYCLE) / backend.processors
        seconds += passes * _LAUNCH + cycles * _CYCLE
    if not backend.gpu:
        return 1e-4 + seconds + chains * (own_instructions + _VECTOR_PASSES * dim) * _CPU_INSTRUCTION
    cycles = 6 * own_instructions + 4 * _VECTOR_PASSES * dim / _CACHE_BYTES_PER_CYCLE
    crowding = max(1.0, chains * min(max(dim, 64), 2048) / (2048 * backend.processors))
    return seconds + 2 * _LAUNCH + (_STEP + cycles * _CYCLE) * crowding


def direction_cost(split: Split, chains: int, backend: Backend, own_instructions: float) -> float:
    """The share of a round that one direction of the metric takes."""
    seconds = _DIRECTION if backend.gpu else 8 * chains * split.model.graph.dim * _CPU_INSTRUCTION
    return seconds / round_seconds(split, chains, backend, own_instructions)


def choose_path(density: Density, chains: int, backend: Backend, nuts: bool) -> tuple[str, int]:
    """The path, and the team for it."""
    if density.dim > MAX_FUSED_DIM:
        return "batched", batched_team(density, backend)
    nodes = [
        x for x in ancestors(term.node for term in density.model.terms) if x.varies and x.op not in VIEWS
    ]
    largest = max((x.core.size for node in nodes for x in (node, *node.inputs)), default=0)
    if largest >= _MIN_ELEMENTS and (split := density.split).likelihoods:
        team = batched_team(density, backend)
        own = chain_code(split, team, backend.gpu).instructions
        if _is_quicker(density, split, chains, backend, own):
            return "batched", team
    return "fused", choose_team(density, chains, backend, nuts)


def _is_quicker(density: Density, split: Split, chains: int, backend: Backend, own: float) -> bool:
    reals = sum(
        x.rows * (sum(map(x.width, x.matrices)) + len(x.columns) + len(x.groupings))
        for x in split.likelihoods
    )
    if not backend.gpu:
        # Both paths do the same arithmetic, so only data that miss the cache make a difference.
        return 8 * reals > _CPU_CACHE_BYTES and 10 * own < reals
    team = choose_team(density, chains, backend, nuts=True)
    reading = 4 * reals / _CACHE_BYTES_PER_CYCLE * max(1.0, chains / backend.processors / 4)
    fused = max(step_cycles(density, chains, backend, True, team), reading) * _CYCLE
    return _PROVEN_ON_GPU and _ADVANTAGE * round_seconds(split, chains, backend, own) < fused
