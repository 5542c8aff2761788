"""Calls to the routines of collective.cuh and matrices.cuh, and what each costs."""

from collections.abc import Callable
from dataclasses import dataclass

from mixwell_kernels.compiler.scalars import Region

_STEP = 40  # instructions to start one column or row of a factorisation, and to sync after it


@dataclass(frozen=True, eq=False)
class Routine:
    """The whole team calls it. It works in place on its first region."""

    name: str
    sizes: tuple[int, ...]  # template arguments
    regions: tuple[Region, ...]
    instructions: Callable[[int], float]  # of one member, in a team of this size
    spare: int = 0  # reals for each member, in one more region


def running_sums(values: Region, length: int) -> Routine:
    def cost(team: int) -> float:
        return 8 * values.size / team + min(team, length)

    return Routine("running_sums", (values.size // length, length), (values,), cost, spare=1)


def linear_recurrence(values: Region, factors: Region, length: int) -> Routine:
    rows = values.size // length

    def cost(team: int) -> float:
        if rows * 4 >= team or length < 32:
            return 5 * length * -(-rows // team)
        share = max(length / team, (length / 3) ** 0.5)
        return rows * (12 * share + 6 * length / share)

    return Routine(
        "linear_recurrence", (rows, length, factors.size == rows), (values, factors), cost, spare=2
    )


def _in_steps(order: int, updates: float) -> Callable[[int], float]:
    return lambda team: order * _STEP + 6 * updates / team


def cholesky(matrices: Region, order: int) -> Routine:
    cost = _in_steps(order, matrices.size * (order / 6 + 1))
    return Routine("cholesky", (matrices.size // order**2, order), (matrices,), cost)


def triangular_solve(
    solutions: Region, matrices: Region, order: int, lower: int, by_columns: bool
) -> Routine:
    batch = matrices.size // order**2
    sizes = batch, order, solutions.size // (batch * order), lower, by_columns
    cost = _in_steps(order, solutions.size * (order / 2 + 2))
    return Routine("triangular_solve", sizes, (solutions, matrices), cost)


def invert(matrices: Region, order: int) -> Routine:
    batch = matrices.size // order**2
    cost = _in_steps(3 * order + order**2 // 16, matrices.size * (order + 4))
    return Routine("invert", (batch, order), (matrices, Region(batch * (order + 3))), cost)
