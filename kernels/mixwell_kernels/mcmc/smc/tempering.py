"""Takes particles along the tempered path: weigh, resample and move, at each temperature."""

import math
from collections.abc import Generator

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.density.base import Density
from mixwell_kernels.density.precision import SAMPLING_TOLERANCE
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.samplers.smc import Smc
from mixwell_kernels.mcmc.smc.bridge import MAX_BRIDGE_DIM, FittedNormals, bridged_evidences
from mixwell_kernels.mcmc.smc.evidence import better_evidences, pooled_evidence
from mixwell_kernels.mcmc.smc.jumps import Jumps, find_modes
from mixwell_kernels.mcmc.smc.mover import Mover
from mixwell_kernels.mcmc.trace import COLUMN, Trace, with_empty_traces

MAX_TEMPERATURES = 100_000
FINAL_MOVES = 4  # part the copies that the last resampling made
_LEAST_RISE = 1e-30
_BISECTIONS = 12
_USUAL_TIME = 2.3  # in moves: the autocorrelation time of the log-likelihood on a normal target
_SLOWEST_PACE = 0.1
_MODE_GROWTH, _LEAST_LIMIT = 0.25, 1e-3  # in nats for each rise, and of a leg
_TUNING_LENGTH = 0.33
_PRECISION_PERIOD = 32  # temperatures
_TEMPERING_TOLERANCE = 0.05  # of float32. The last weights come from float64.
_HOPELESS_CHANCE, _MOST_FAILED = 1e-6, 0.025  # of a move's acceptance, and the share of such moves
_STEEP, _LEAST_STEEP_SHARE = 2.0, 0.4  # times the median gradient, and of the failed moves
_USEFUL_JUMPS = 0.4  # their mean chance of acceptance
_FLAT = 1e-12  # of the reference. A proper posterior is reached before so little is left.


class Tempering:
    def __init__(self, mover: Mover, sampler: Smc, exact: Density) -> None:
        """`exact` is the posterior's own density, in float64."""
        self._mover, self._sampler, self._exact = mover, sampler, exact
        self._random = np.random.default_rng([mover.state.seed, 0])
        self.generator = torch.Generator(exact.backend.device).manual_seed(
            int(self._random.integers(1 << 62))
        )
        self._places = torch.arange(mover.shape[1], dtype=torch.float64, device=exact.backend.device)
        self.log_evidences = self._places.new_full(mover.shape[:1], mover.path.log_reference_mass)
        self._jumps: Jumps | None = None
        self.temperatures = 0
        self.progress = 0.0  # an estimate, from 0 to 1
        self.warnings: list[str] = []
        self.last = Trace()  # of the last move

    def run(self) -> Generator[Trace, None, None]:
        mover, path, state = self._mover, self._mover.path, self._mover.state
        search = find_modes(self._exact, path.spread, state.seed, mover.chains.count)
        if len(modes := (yield from with_empty_traces(search))) > 1:
            self._jumps = Jumps(modes, self._places.device)
        noise = self._places.new_empty(state.positions.shape).normal_(generator=self.generator)
        centres, scales = (part.to(noise.device) for part in (path.centres, path.scales))
        state.positions = torch.addcmul(centres, noise, scales).to(state.positions.dtype)
        for start, end in path.legs:
            yield from self._leg(start, end, is_last=end is path.posterior)
        mover.choose_precision(SAMPLING_TOLERANCE)
        # So rounding leaves no bias, and the result rests on the density that was checked against the user's.
        points, log_jacobians = mover.to_user(state.positions)
        used = mover.evaluate(path.posterior, state.positions)[0]
        self._resample(_usable(self._exact.evaluate(points)[0] + log_jacobians - used))
        self._require_survivors()
        order = torch.from_numpy(self._random.permutation(mover.shape[1])).to(points.device)
        state.positions = state.positions.view(*mover.shape, -1)[:, order].flatten(0, 1)
        self.last = yield from mover.move(FINAL_MOVES * self._sampler.moves, keep=True)
        self._warn_of_failed_moves()

    def _warn_of_failed_moves(self) -> None:
        """Too few particles enter a region in which moves fail. No error shows that: all groups do alike.

        It does no harm at a hard bound, where the density is not steep, nor in a narrow mode that jumps fill.
        """
        mover, state = self._mover, self._mover.state
        assert self.last.statistics is not None
        failed = self.last.statistics[..., COLUMN["acceptance_rate"]].flatten() < _HOPELESS_CHANCE
        if failed.double().mean() <= _MOST_FAILED:
            return
        steepness = (mover.evaluate(mover.weights, state.positions)[1] * state.metric.scales).norm(dim=1)
        stuck = failed & (steepness > _STEEP * steepness.median())
        if stuck.sum() <= _LEAST_STEEP_SHARE * failed.sum():
            return
        if self._jumps:
            log_ratios = mover.propose_jumps(self._jumps, self.generator)[1]
            if log_ratios[stuck].clamp(max=0).exp().mean() > _USEFUL_JUMPS:
                return
        self.warnings.append(
            f"{float(failed.double().mean()):.0%} of the particles' last moves failed outright, as they do "
            "in a funnel. The draws and the evidence may be biased by more than their errors say. Raise "
            "target_accept and moves in mx.SMC(...), and compare with the default sampler."
        )

    def final_evidences(self) -> list[float]:
        """Of each group but the pilot, after `run`."""
        mover, tempered = self._mover, self.log_evidences[1:].tolist()
        if mover.chains.target.dim > MAX_BRIDGE_DIM:
            return tempered
        particles = mover.state.positions.double().view(*mover.shape, -1)
        pilot = particles[0]
        modes = self._jumps.modes_of(mover.to_user(pilot)[0]) if self._jumps else torch.zeros(len(pilot))
        if not (normals := FittedNormals(pilot.cpu(), modes.cpu())).components:
            return tempered

        def log_posterior(inner: torch.Tensor) -> torch.Tensor:
            points, log_jacobians = mover.to_user(inner)
            return _usable(self._exact.evaluate(points)[0] + log_jacobians)

        guess = pooled_evidence(tempered).log_evidence
        return better_evidences(
            tempered, bridged_evidences(log_posterior, particles[1:], normals, guess, self.generator)
        )

    def _leg(self, start: torch.Tensor, end: torch.Tensor, is_last: bool) -> Generator[Trace, None, None]:
        mover, reached, left, count = self._mover, 0.0, 1.0, 0
        # A length of the path, in standard deviations, narrows a coordinate by about that over sqrt(2 dim).
        period = since_tuning = _TUNING_LENGTH * min(max(math.sqrt(mover.chains.target.dim), 2), 5)
        # A mode that the pilot has not yet reached must not outgrow the jumps that fill it.
        limit = max(_MODE_GROWTH / self._mode_gap(end - start), _LEAST_LIMIT)
        earlier = None  # the pilot's slopes before its last move
        while left:
            slopes = _usable(mover.evaluate(end - start, mover.state.positions)[0])
            pilot = slopes[: mover.shape[1]]
            watched = [pilot] if earlier is None else [pilot, earlier]
            both = torch.stack(watched)[:, :: mover.shape[1] // mover.pilot].cpu().numpy()
            memory = _correlation(*both) if earlier is not None else 0.0
            # Particles lag behind by all the rises that their moves have not yet forgotten. A lag of over
            # a standard deviation would bias every group alike, so slow moves get small rises.
            pace = min(max(_USUAL_TIME * (1 - memory) / (1 + memory), _SLOWEST_PACE), 1) ** 2
            rise = next_rise(both[0], left if left < 1.5 * limit else limit, self._sampler.target_ess**pace)
            if is_last and left - rise < _FLAT and (rise < left) and not self.warnings:
                self.warnings.append(
                    "The particles kept spreading as the reference faded, so the posterior may be improper, "
                    "and then it has no evidence. Give every parameter a proper prior."
                )
                rise = left
            earlier = pilot[self._resample(slopes * rise)[0]]
            if not count:
                self._require_survivors()
            reached, left = reached + rise, left - rise
            mover.weights = start.lerp(end, reached) if reached < left else end.lerp(start, left)
            if count % _PRECISION_PERIOD == 1:
                mover.choose_precision(_TEMPERING_TOLERANCE)
            since_tuning += math.sqrt(-pace * math.log(self._sampler.target_ess))
            if thorough := since_tuning >= period:
                since_tuning = 0
            if is_last and thorough:
                mover.standardize()
            if self._jumps and (thorough or not left or rise == limit):
                mover.jump(self._jumps, self.generator)
            yield from mover.tuned_move(self._sampler.moves, thorough)
            count, self.temperatures = count + 1, self.temperatures + 1
            if is_last:  # temperatures soon rise by a steady ratio
                to_come = -math.log(min(reached, 1)) * reached / rise
                self.progress = max(self.progress, self.temperatures / (self.temperatures + to_come + 10))
            if self.temperatures == MAX_TEMPERATURES:
                raise InputError(
                    f"SMC did not reach the posterior in {MAX_TEMPERATURES:,} temperatures; lower "
                    "target_ess, give the model priors nearer to its posterior, or use the default sampler"
                )

    def _mode_gap(self, direction: torch.Tensor) -> float:
        """How differently the modes' log densities change along a leg."""
        if not self._jumps:
            return 1e-9
        slopes = self._mover.evaluate(direction, self._mover.to_inner(self._jumps.means))[0].cpu().numpy()
        finite = slopes[np.isfinite(slopes)]
        return float(np.ptp(finite) if len(finite) else 0) + 1e-9

    def _resample(self, log_weights: torch.Tensor) -> torch.Tensor:
        """Systematically, in each group, whose mean weight goes into its evidence. Returns the parents."""
        state, (groups, size) = self._mover.state, self._mover.shape
        log_weights = log_weights.view(groups, size)
        highest = log_weights.amax(1, keepdim=True).clamp_(min=-1e300)
        running = (log_weights - highest).exp_().cumsum(1)
        means = running[:, -1:] / size
        self.log_evidences += (means.log() + highest)[:, 0]
        offsets = torch.empty_like(means).uniform_(generator=self.generator)
        parents = torch.searchsorted(running, (self._places + offsets) * means, right=True).clamp_(
            max=size - 1
        )
        points = state.positions.view(groups, size, -1)
        state.positions = points.gather(1, parents[..., None].expand_as(points)).flatten(0, 1)
        return parents

    def _require_survivors(self) -> None:
        if not self.log_evidences.isfinite().all():
            raise InputError(
                f"the density is not finite at any of a group's {self._mover.shape[1]:,} particles, which "
                "SMC drew from the prior. Keep each parameter to values at which the density is defined (by "
                "its prior or its support), raise particles, or use the default sampler"
            )


def _usable(log_weights: torch.Tensor) -> torch.Tensor:
    """Every density of the path is zero wherever one of its parts is not finite."""
    return log_weights.nan_to_num_(-math.inf, -math.inf, -math.inf)


def _correlation(slopes: NDArray[np.float64], earlier: NDArray[np.float64]) -> float:
    """Or 0, if it is negative or undefined."""
    with np.errstate(all="ignore"):
        finite = np.isfinite(slopes + earlier)
        x, y = (each[finite] - each[finite].sum() / finite.sum() for each in (slopes, earlier))
        found = float(x @ y / np.sqrt((x @ x) * (y @ y)))
    return found if found > 0 else 0.0


def next_rise(slopes: NDArray[np.float64], most: float, target_ess: float) -> float:
    """The largest, up to `most`, for which the weights exp(rise * slopes) keep that effective share."""
    finite = slopes[np.isfinite(slopes)]
    if len(finite) < 2:
        return min(_LEAST_RISE, most)
    finite -= finite.max()

    def keeps_enough(rise: float) -> bool:
        weights = np.exp((rise * finite).clip(min=-50))
        return bool(weights.sum() ** 2 >= target_ess * len(weights) * (weights @ weights))

    if keeps_enough(most):
        return most
    low, high = min(max(1e-3 / -finite.min(), _LEAST_RISE), most), most
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if keeps_enough(middle) else (low, middle)
    return low
