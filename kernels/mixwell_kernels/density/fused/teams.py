"""Chooses how many threads work on one chain."""

from mixwell_kernels.density.target import Density
from mixwell_kernels.runtime import Backend

TEAMS = tuple(1 << power for power in range(10))
_SCHEDULERS = 4  # in a multiprocessor, each issuing one warp's instruction per cycle
_LONE_WARP_CYCLES = 3.0  # for each instruction, when no other warp hides its latency


def sampler_instructions(dim: int, team: int, nuts: bool) -> float:
    """What one member executes for each leapfrog step, besides the density."""
    owned = -(-dim // team)
    reduction = 4 * min(team.bit_length() - 1, 5) + (30 + team // 2 if team > 32 else 0)
    if not nuts:
        return 20 + 8 * owned + reduction / 2
    # Chains that share a warp are at different places in their trees, and take turns.
    return (150 + 40 * owned + 4 * reduction) * (1.0 if team >= 32 else 1.6)


def step_cycles(density: Density, chains: int, backend: Backend, nuts: bool, team: int) -> float:
    work = density.instructions(team) + sampler_instructions(density.dim, team, nuts)
    return work * max(_LONE_WARP_CYCLES, chains * team / 32 / (_SCHEDULERS * backend.processors))


def choose_team(density: Density, chains: int, backend: Backend, nuts: bool) -> int:
    """The team with the least estimated time for a step of all chains."""
    if not backend.gpu:
        return 1

    # Registers bound a thread's coordinates, and shared memory its part of the scratch.
    crowd = density.code(32, True).scratch / 96
    if crowd > 32 and 2 * density.instructions(TEAMS[-1]) > density.instructions(32):
        crowd = 32  # the work is mostly a scan's steps, which more warps would only watch
    least = min(max(density.dim / (6 if nuts else 8), crowd), TEAMS[-1])
    teams = (team for team in TEAMS if team >= least)
    return min(teams, key=lambda team: step_cycles(density, chains, backend, nuts, team))
