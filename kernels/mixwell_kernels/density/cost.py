"""What the kernel around a density costs. The best path and team depend on both."""

from typing import NamedTuple


class StepCost(NamedTuple):
    """The instructions that one member of a team executes for each gradient, besides the density's."""

    fixed: float
    per_coordinate: float  # that the member owns
    reductions: float  # sums over the team
    branching: float  # the slowdown when teams share a warp and take different branches
    max_coordinates: int  # that one member's registers hold

    def instructions(self, dim: int, team: int) -> float:
        owned = -(-dim // team)
        reduction = 4 * min(team.bit_length() - 1, 5) + (30 + team // 2 if team > 32 else 0)
        alone = self.fixed + self.per_coordinate * owned + self.reductions * reduction
        return alone if team >= 32 else alone * self.branching


LEAPFROG_COST = StepCost(fixed=20, per_coordinate=8, reductions=0.5, branching=1, max_coordinates=8)
TREE_COST = StepCost(fixed=150, per_coordinate=40, reductions=4, branching=1.6, max_coordinates=6)
