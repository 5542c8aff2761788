"""Climbs one fixed-draw ELBO: a direction, a line search and the L-BFGS history."""

import math
from dataclasses import dataclass

import numpy as np

from mixwell_kernels.vi.direction import Pair, direction
from mixwell_kernels.vi.family import Array
from mixwell_kernels.vi.objective import Evaluation, Objective

_HISTORY, _HISTORY_ELEMENTS = 24, 1 << 23
_TRIALS = 30
_SUFFICIENT = 1e-4  # of the rise that the slope promises
_STILL_STEEP = 0.3  # of the first slope; an exponential keeps 1/e of it after a Newton step
_LARGE_RESCALING = 0.5
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Climb:
    """A step's outcome. If it found nothing higher, `at` is where it began."""

    at: Evaluation
    history: list[Pair]
    promised: float  # the rise that a quadratic model expected
    rise: float
    met_wall: bool  # the ELBO was not finite somewhere on the way


def climb(objective: Objective, at: Evaluation, history: list[Pair], tolerance: float) -> Climb:
    """A history that promises too little, or misleads, is dropped for a second try."""
    step = _search(objective, at, history, tolerance)
    if history and not step.rise > 0.01 * tolerance:
        return _search(objective, at, [], tolerance)
    return step


def _search(objective: Objective, at: Evaluation, history: list[Pair], tolerance: float) -> Climb:
    q, move = at.approximation, direction(at, history)
    slope = float(at.gradient @ move)
    length, met_wall, noise = 1.0, False, _ROUNDING * abs(at.value)
    if history:
        length = 0.5 / max(0.5, -q.diagonals(q.split(move).scales).min())  # scales stay positive
    for _ in range(_TRIALS):
        if not length * slope > max(0.01 * tolerance, noise):
            break
        trial = objective(q.moved(length * move))
        rise = trial.value - at.value
        if rise >= _SUFFICIENT * length * slope:
            move = length * move
            if length == 1:
                trial, move = _extended(objective, at, trial, move, 0.9 if history else _STILL_STEEP)
            history = _remembered(history, at, trial, move)
            return Climb(trial, history, slope / 2, trial.value - at.value, met_wall)
        met_wall = math.isinf(rise)
        length *= min(max(0.5 * length * slope / (length * slope - rise), 0.1), 0.5)
    return Climb(at, [], slope / 2, 0.0, met_wall)


def _extended(
    objective: Objective, at: Evaluation, best: Evaluation, move: Array, steep: float
) -> tuple[Evaluation, Array]:
    """Doubles the means' move for as long as the ELBO goes on rising steeply."""
    q = at.approximation
    means = slice(q.means.size)
    along = move[means]
    slope = at.gradient[means] @ along
    if slope < 0.5 * (at.gradient @ move) or best.gradient[means] @ along < steep * slope:
        return best, move
    for _ in range(_TRIALS):
        further = move.copy()
        further[means] *= 2
        trial = objective(q.moved(further))
        if not trial.value > best.value:
            break
        best, move = trial, further
        if best.gradient[means] @ along <= 0:
            break
    return best, move


def _remembered(history: list[Pair], before: Evaluation, after: Evaluation, move: Array) -> list[Pair]:
    """Once the scales have changed much, what was learnt of the curvature is out of date."""
    q = before.approximation
    rescaling = np.abs(np.log1p(q.diagonals(q.split(move).scales)))
    largest = rescaling.max(1) if before.curvature is not None else np.sqrt(np.square(rescaling).mean(1))
    if q.weights @ largest > _LARGE_RESCALING:
        return []
    fall = before.gradient - after.gradient
    if not move @ fall > 1e-6 * (move @ before.gradient):
        return history
    return [*history, (move, fall)][-max(3, min(_HISTORY, _HISTORY_ELEMENTS // len(move))) :]
