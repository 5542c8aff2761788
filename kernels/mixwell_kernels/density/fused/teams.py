"""Chooses how many threads work on one chain."""

from mixwell_kernels.density.cost import StepCost
from mixwell_kernels.density.target import Target
from mixwell_kernels.runtime import Backend

TEAMS = tuple(1 << power for power in range(10))
_SCHEDULERS = 4  # in a multiprocessor, each issuing one warp's instruction per cycle
_LONE_WARP_CYCLES = 3.0  # for each instruction, when no other warp hides its latency
_SCRATCH_PER_THREAD = 96  # reals of shared memory


def step_cycles(target: Target, chains: int, backend: Backend, step: StepCost, team: int) -> float:
    instructions = target.instructions(team) + step.instructions(target.dim, team)
    return instructions * max(_LONE_WARP_CYCLES, chains * team / 32 / (_SCHEDULERS * backend.processors))


def choose_team(target: Target, chains: int, backend: Backend, step: StepCost) -> int:
    """The team with the least estimated time for a step of all chains."""
    if not backend.gpu:
        return 1
    for_scratch = target.code(32, True).scratch / _SCRATCH_PER_THREAD
    if for_scratch > 32 and 2 * target.instructions(TEAMS[-1]) > target.instructions(32):
        for_scratch = 32  # the work is mostly a scan's serial steps, during which more warps would idle
    least = min(max(target.dim / step.max_coordinates, for_scratch), TEAMS[-1])
    teams = (team for team in TEAMS if team >= least)
    return min(teams, key=lambda team: step_cycles(target, chains, backend, step, team))
