"""Moves particles by HMC, at any point of the tempered path, and tunes the moves on the pilot."""

import dataclasses
import math
from collections.abc import Generator

import numpy as np
import torch

from mixwell_kernels.density.standardization import UserCoordinates
from mixwell_kernels.mcmc.adaptation.metric_estimate import Scatter, pooled_metric
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.samplers.smc import Smc
from mixwell_kernels.mcmc.smc.jumps import Jumps
from mixwell_kernels.mcmc.smc.path import TemperedPath
from mixwell_kernels.mcmc.state import Population
from mixwell_kernels.mcmc.trace import Trace

MAX_STEPS = 64  # of one move
_PILOT_POINTS, _PILOT_ELEMENTS = 1024, 1 << 20  # that tune the metric
_FEWEST_MOVED = 10
# One particle in this many takes short steps, for the sake of narrow modes that hold few of the pilot's.
_SHORT_PERIOD, _SHORT_STEP = 8, 0.3
_QUARTER_TURN = math.pi / 2  # the time after which a standard normal has forgotten its start
_POWER_ITERATIONS = 4


class Mover:
    """`chains` has one chain for each particle, group after group. The pilot is the first group."""

    def __init__(
        self, path: TemperedPath, to_user: UserCoordinates | None, chains: Chains, sampler: Smc, groups: int
    ) -> None:
        self.path, self.chains, self.state = path, chains, chains.state
        self._to_user = to_user
        self.shape = groups + 1, chains.count // (groups + 1)
        self._target_accept, dim = sampler.target_accept, chains.target.dim
        self.pilot = min(self.shape[1], _PILOT_POINTS, max(_PILOT_ELEMENTS // dim, 2 * _FEWEST_MOVED))
        self._step_size, self._duration = dim**-0.25, _QUARTER_TURN  # the longest step, and a move's time
        self.standardizing: torch.Tensor | None = None  # the tuned values of the path's standardization
        if path.standardization:
            tuned = path.standardization.non_centred()
            self.standardizing = path.standardization.only(~path.in_likelihood, tuned, tuned * 0)
        self.weights = path.reference
        self.failed_solves = 0  # of differential equations, in all moves
        factors = torch.ones(chains.count + _SHORT_PERIOD, dtype=torch.float64, device=chains.backend.device)
        self._factors = factors.index_fill_(
            0, torch.arange(0, len(factors), _SHORT_PERIOD).to(factors.device), _SHORT_STEP
        )

    def _tuned(self, weights: torch.Tensor) -> torch.Tensor:
        return weights if self.standardizing is None else torch.cat([self.standardizing, weights])

    def evaluate(self, weights: torch.Tensor, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.state.tuned = self._tuned(weights)
        return self.chains.density(self.chains.dtype).evaluate(points)

    def choose_precision(self, tolerance: float) -> None:
        self.state.tuned = self._tuned(self.weights)
        self.chains.choose_precision(tolerance)

    def steps(self) -> tuple[int, float]:
        """The number and the size of a move's leapfrog steps."""
        count = min(math.ceil(self._duration / self._step_size), MAX_STEPS)
        return count, min(self._step_size, self._duration / count)

    def move(self, moves: int, keep: bool = False) -> Generator[Trace, None, Trace]:
        """Returns the last trace, which has statistics if `keep`. Those that it yields count only steps."""
        state, (count, size) = self.state, self.steps()
        shift = int(np.random.default_rng([state.seed, state.iteration]).integers(_SHORT_PERIOD))
        state.sampler = dataclasses.replace(state.sampler, num_steps=count)  # type: ignore[call-arg]
        state.step_sizes = self._factors[shift : shift + self.chains.count] * size
        state.tuned, last = self._tuned(self.weights), Trace()
        for last in self.chains.advance(moves, moves * keep):
            self.failed_solves += last.failed_solves
            yield Trace(steps=last.steps)
        return last

    def tuned_move(self, moves: int, thorough: bool) -> Generator[Trace, None, None]:
        """Then tunes the step size, and if `thorough` the metric and the duration."""
        before = self.state.positions[: self.pilot].clone() if thorough else None
        yield from self.move(1)
        moved, (count, size) = self.chains.accepted[: self.pilot].cpu(), self.steps()
        # Rejections go as the square of the step size.
        rejected = max(1 - float(moved.double().mean()), 0.01)
        factor = 0.5 if rejected > 0.7 else math.sqrt((1 - self._target_accept) / rejected)
        self._step_size = math.sqrt(self._step_size * size * min(factor, 2.5)) * min(factor, 1) ** 0.5
        if before is not None and moved.sum() >= _FEWEST_MOVED:
            ends = torch.stack([before, self.state.positions[: self.pilot]], 1)
            gradients = self.evaluate(self.weights, ends.flatten(0, 1))[1].view_as(ends)
            ends, gradients = torch.stack([ends, gradients]).cpu().double()[:, moved]
            self._learn(ends, gradients, count * size)
        if moves > 1:
            yield from self.move(moves - 1)

    def _learn(self, ends: torch.Tensor, gradients: torch.Tensor, duration: float) -> None:
        """From the two ends of each move, so that the distance between modes has no part in the metric."""
        chains, metric = self.chains, self.state.metric.on(torch.device("cpu"))
        if _is_too_short(metric.whiten_offsets(ends), duration):
            self._duration = 1.3 * duration
        else:
            self._duration = max(_QUARTER_TURN, 0.85 * self._duration)
        cost = chains.density(chains.dtype).direction_cost(chains.count, self.state.sampler.step_cost)
        self.state.metric = pooled_metric(Scatter.of(ends, gradients), metric, cost).on(chains.backend.device)

    def to_user(self, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Float64 points in the user's coordinates, and the log Jacobians of the change."""
        if self._to_user is None or self.standardizing is None:
            return points.double(), 0.0
        return self._to_user(points.double(), self.standardizing)

    def to_inner(self, points: torch.Tensor) -> torch.Tensor:
        """From the user's coordinates, in the precision that is in use."""
        if (standardization := self.path.standardization) and self.standardizing is not None:
            tuned = self.standardizing.to(points.device)
            points = standardization.to_inner(points, standardization.effects(points), tuned)
        return points.to(self.chains.dtype, copy=True)

    def propose_jumps(self, jumps: Jumps, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
        """Inner points, and the log of Metropolis's ratio for each."""
        here = self.state.positions
        points, log_jacobians = self.to_user(here)
        proposed, log_ratios = jumps.propose(points, generator)
        there = self.to_inner(proposed)
        log_ratios += self.evaluate(self.weights, there)[0] - self.to_user(there)[1]
        log_ratios -= self.evaluate(self.weights, here)[0] - log_jacobians
        return there, log_ratios.nan_to_num_(-math.inf, -math.inf)

    def jump(self, jumps: Jumps, generator: torch.Generator) -> None:
        there, log_ratios = self.propose_jumps(jumps, generator)
        chances = torch.empty_like(log_ratios).uniform_(generator=generator).log_()
        self.state.positions = there.where((chances < log_ratios)[:, None], self.state.positions)

    def standardize(self) -> None:
        """Fit the change of variables to the likelihood at its present weight."""
        if (standardization := self.path.standardization) is None or self.standardizing is None:
            return
        points, likelihood = self.to_user(self.state.positions)[0], torch.zeros_like(self.weights)
        likelihood[1] = self.weights[1]
        slopes = self.evaluate(likelihood, self.state.positions[: self.pilot])[1].double()
        effects = standardization.effects(points[: self.pilot])
        earlier = self.standardizing.to(points.device)
        fitted = standardization.fit(effects, slopes, earlier, with_prior=False).cpu()
        before = self.state.positions
        if (in_likelihood := self.path.in_likelihood).any():
            # Divided by the likelihood's weight, the density has that term whole, and the rest is stronger.
            slopes = self.evaluate(self.weights, before[: self.pilot])[1].double() / self.weights[1]
            fitted = standardization.only(
                in_likelihood, standardization.fit(effects, slopes, earlier).cpu(), fitted
            )
        self.standardizing = fitted
        self.state.positions = self.to_inner(points)
        if in_likelihood.any():  # the size of their inner coordinates follows the weight
            new, old = (x[: self.pilot].double().std(0) for x in (self.state.positions, before))
            scales = self.state.metric.scales * (new / old).nan_to_num(1.0, 1.0).clamp(min=1e-6)
            self.state.metric = dataclasses.replace(self.state.metric, scales=scales)

    def population(self, last: Trace, log_evidences: list[float], first_iteration: int) -> Population:
        assert last.statistics is not None
        points, log_jacobians = self.to_user(self.state.positions)
        last.statistics[:, 0, 0] -= log_jacobians
        return Population(
            particles=points.to(self.chains.dtype, copy=True).view(*self.shape, -1),
            statistics=last.statistics.view(*self.shape, -1),
            metric=self.state.metric,
            standardizing=self.standardizing,
            step_size=self._step_size,
            duration=self._duration,
            moves=self.state.iteration,
            first_iteration=first_iteration,
            log_evidences=log_evidences,
        )

    def resume(self, population: Population) -> None:
        """At the posterior."""
        saved, own = population.standardizing, self.standardizing
        if saved is not None and own is not None and len(saved) == len(own):  # any values are a bijection
            self.standardizing = saved.cpu()
        self.weights, self.state.metric, self.state.iteration = (
            self.path.posterior,
            population.metric,
            population.moves,
        )
        self._step_size, self._duration = population.step_size, population.duration
        self.state.set_dtype(population.particles.dtype)
        self.state.positions = self.to_inner(population.particles.flatten(0, 1).double())


def _is_too_short(ends: torch.Tensor, duration: float) -> bool:
    """Whether in some direction moves are short beside the spread, and would still grow with more time.

    `ends` are whitened, (moves, 2, dim). The directions are the coordinates, and the widest of all.
    """
    spread, moves = ends[:, 1] - ends[:, 1].mean(0), ends[:, 1] - ends[:, 0]
    widest = spread[spread.square().sum(1).argmax()]
    for _ in range(_POWER_ITERATIONS):
        widest = torch.nn.functional.normalize(spread @ widest @ spread, dim=0)
    variances, squares = (torch.cat([x, x @ widest[:, None]], 1).square().mean(0) for x in (spread, moves))
    variances[-1] /= (1 + math.sqrt(ends.shape[2] / len(ends))) ** 2  # what noise alone would add
    return bool(((squares < variances) & (squares > 0.6 * duration**2)).any())
