"""A fit: its state, and the stages through which it decides that it has finished.

Each stage maximises the ELBO on fixed draws, four times as many as the stage before. What a stage
gains on its fresh draws measures the error that the last one's draws had left.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch

from mixwell_kernels.checks import check_finite
from mixwell_kernels.density.base import Density
from mixwell_kernels.density.modes.climb import prepare_climb
from mixwell_kernels.density.start import find_start
from mixwell_kernels.errors import CheckCancelled, InputError, never_cancelled
from mixwell_kernels.vi import approach
from mixwell_kernels.vi.ascent import Climb, climb
from mixwell_kernels.vi.direction import Pair
from mixwell_kernels.vi.evaluator import Evaluator
from mixwell_kernels.vi.family import Approximation, Array
from mixwell_kernels.vi.objective import Evaluation, Objective, matched_noise
from mixwell_kernels.vi.options import GROWTH, Options
from mixwell_kernels.vi.starts import best_point, mixture_start, narrow_start, no_start

Status = Literal["running", "converged", "not_finite", "unbounded", "stalled", "noisy"]

_TOLERANCE = 5e-5  # nats for each parameter: an error of 1% of a standard deviation
_TOLERABLE = 25  # tolerances, once no more draws can be added
_QUIET_RISES = (1e-4, 1e-3)  # nats, at most: in the first stage, whose steps are cheap, and later
_LEAST_DRAWS = 1024
_START_POINTS = 8
_SEARCH_STREAM = _APPROACH_STREAM = 1  # a fit has one or the other
_STAGE_STREAMS = 2  # and on; find_start has stream 0


@dataclass(frozen=True)
class FitState:
    """Everything that decides the next steps, besides the density."""

    options: Options
    seed: int
    team: int
    approximation: Approximation
    trace: tuple[float, ...]  # the ELBO at the start and after each step, on that stage's draws
    warnings: list[str]  # from the start
    status: Status = "running"
    stage: int = 0
    stage_start: float = -math.inf  # the ELBO with which the stage began
    quiet_steps: int = 0
    history: list[Pair] = field(default_factory=list)
    path: str = "fused"

    @property
    def steps(self) -> int:
        return len(self.trace) - 1


def _random(seed: int, stream: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(seed + (stream << 64)))


def _objective(evaluator: Evaluator, options: Options, seed: int, stage: int) -> Objective:
    count = options.draw_counts(evaluator.dim)[stage]
    noise = matched_noise(_random(seed, _STAGE_STREAMS + stage), count, evaluator.dim)
    return Objective(evaluator, noise, options.dense)


class Fit:
    """A seed gives the same bits however the steps are split. A step that is stopped changes nothing."""

    def __init__(self, evaluator: Evaluator, state: FitState) -> None:
        self.evaluator, self.state = evaluator, state
        self.density, self.target = evaluator.density, evaluator.density.target
        self._counts = state.options.draw_counts(evaluator.dim)
        self._tolerance = _TOLERANCE * state.approximation.free_parameters
        self._current: tuple[Objective, Evaluation] | None = None

    @classmethod
    def create(
        cls,
        density: Density,
        options: Options,
        seed: int,
        init: torch.Tensor | None = None,
        check_cancelled: CheckCancelled = never_cancelled,
    ) -> "Fit":
        """`init` is unconstrained: (dim), or for a mixture also (starts, dim), in place of its search."""
        prepare_climb(density.backend)
        evaluator = Evaluator(density)
        evaluator.check_cancelled = check_cancelled
        objective = _objective(evaluator, options, seed, 0)
        if init is None:
            start = find_start(density, _START_POINTS, seed, None)
            points, warnings = best_point(evaluator, start.positions)[None], start.warnings
        else:
            points, warnings = _checked_init(init, density.target.dim, options), []
        with np.errstate(all="ignore"):
            if options.components == 1:
                at = narrow_start(objective, points[0])
            else:
                single = _objective(evaluator, Options("fullrank" if options.dense else "meanfield"), seed, 0)
                random = _random(seed, _SEARCH_STREAM)
                q, found = mixture_start(single, points, init is None, options.components, random)
                at, warnings = objective(q), warnings + found
                while not math.isfinite(at.value) and q.runaway() is None:
                    at = objective(q := replace(q, scales=q.scales / 4))
        if not math.isfinite(at.value):
            raise no_start(evaluator, points[0])
        q, team, path = at.approximation, density.team, density.path
        fit = cls(evaluator, FitState(options, seed, team, q, (at.value,), warnings, path=path))
        fit._current = objective, at
        return fit

    @property
    def draws(self) -> int:
        """For each component, in the present stage."""
        return self._counts[self.state.stage]

    def step(self, check_cancelled: CheckCancelled = never_cancelled) -> None:
        """Does nothing once the fit has stopped."""
        state = self.state
        if state.status != "running":
            return
        self.evaluator.check_cancelled = check_cancelled
        with np.errstate(all="ignore"):
            if self._current is None:
                objective = _objective(self.evaluator, state.options, state.seed, state.stage)
                self._current = objective, objective(state.approximation)
            objective, at = self._current
            if not state.steps and approach.is_worth_it(self.evaluator, state.approximation):
                self._approach(objective, at)
                return
            tolerance, resolution, patience = self._stopping_rule(at)
            step = climb(objective, at, state.history, resolution)
            state = replace(
                state,
                approximation=step.at.approximation,
                history=step.history,
                trace=(*state.trace, step.at.value),
                quiet_steps=(state.quiet_steps + 1) * (max(step.promised, step.rise) < tolerance),
            )
            at = step.at
            if at.approximation.runaway() is not None:
                state = replace(state, status="unbounded")
            elif step.rise <= step.met_wall * self._tolerance or state.quiet_steps >= patience:
                state = replace(state, status=self._verdict(step))
                if state.status == "running":
                    objective = _objective(self.evaluator, state.options, state.seed, state.stage + 1)
                    at = objective(at.approximation)
                    state = replace(state, stage=state.stage + 1, stage_start=at.value, quiet_steps=0)
                    if not math.isfinite(at.value):
                        state = replace(state, status="not_finite")
        running = state.status == "running"
        self.state = state if running else replace(state, history=[])
        self._current = (objective, at) if running else None

    def _approach(self, objective: Objective, at: Evaluation) -> None:
        """Kept only if this stage's own draws agree that it is a gain."""
        state = self.state
        nearer = approach.approach(self.evaluator, at.approximation, _random(state.seed, _APPROACH_STREAM))
        if nearer.runaway() is None and (there := objective(nearer)).value > at.value:
            at = there
        self.state = replace(state, approximation=at.approximation, trace=(*state.trace, at.value))
        self._current = objective, at

    def _stopping_rule(self, at: Evaluation) -> tuple[float, float, int]:
        """The rise below which a step is quiet, the least worth seeking, and how many quiet steps end it."""
        # Along a curved ridge, as in a funnel, steps promise far less than there is to gain.
        tolerance = min(self._tolerance / 10, _QUIET_RISES[self.state.stage > 0])
        if at.curvature is None:
            # A long, narrow ridge shows only once the steep directions have been settled far beyond need.
            return (tolerance, 1e-8 * tolerance, 50) if self.state.stage == 0 else (tolerance, tolerance, 5)
        return tolerance, tolerance, 3 if self.state.options.components > 1 else 1

    def _verdict(self, step: Climb) -> Status:
        """At the end of a stage."""
        state, tolerance = self.state, self._tolerance
        stalled = not (step.rise or abs(step.promised) <= _TOLERABLE * tolerance)
        if step.met_wall and step.promised > tolerance:
            return "not_finite"
        error = (step.at.value - state.stage_start) / (1 + GROWTH)
        if state.stage + 1 < len(self._counts):
            settled = self.draws >= _LEAST_DRAWS and error <= tolerance and not stalled
            return "converged" if settled else "running"
        return "stalled" if stalled else "converged" if error <= _TOLERABLE * tolerance else "noisy"


def _checked_init(init: torch.Tensor, dim: int, options: Options) -> Array:
    several = options.components > 1
    too_many = init.numel() > dim and not (several and init.ndim == 2)
    if init.shape[-1:] != (dim,) or not init.numel() or too_many:
        others = f", or (starts, {dim}) for several" if several else ""
        raise InputError(
            f"init has shape {tuple(init.shape)}; it must have shape ({dim},), one unconstrained "
            f"point{others}"
        )
    points = np.array(init.numpy(force=True), np.float64).reshape(-1, dim)
    if not np.isfinite(points).all():
        check_finite("init", init)
    return points
