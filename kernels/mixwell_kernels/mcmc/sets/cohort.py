"""The chains of some data sets, which move in the same launches."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from mixwell_kernels.compiler import Interpreter, Node
from mixwell_kernels.density.fused.sets import SetDensity
from mixwell_kernels.density.precision import CHAIN_TOLERANCE, SAMPLING_TOLERANCE
from mixwell_kernels.density.start import is_usable
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.mcmc.cancel_flag import CancelFlag
from mixwell_kernels.mcmc.drivers.base import Run
from mixwell_kernels.mcmc.drivers.fused import FusedDriver
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.sampler import Sampler
from mixwell_kernels.mcmc.sets.host_turns import HostTurns
from mixwell_kernels.mcmc.sets.plan import Plan
from mixwell_kernels.mcmc.sets.template import Template
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import Trace, join_traces

_START_RADII = (2, 2, 1, 0.2, 0.02)
_PLATEAU_NATS = 50
_PRECISION_POINTS = 32


class Cohort:
    """Tensors are float64, with a leading axis of `room` data sets. Those past the first `sets` are copies,
    which no launch moves. A thread that moves the chains must have taken one of `turns`."""

    def __init__(
        self,
        template: Template,
        plan: Plan,
        data: dict[Node, torch.Tensor],
        seeds: Sequence[int],
        room: int,
        dtype: torch.dtype,
        turns: HostTurns,
        check_cancelled: CheckCancelled,
    ) -> None:
        backend, dim = template.backend, template.target.dim
        self.template, self.plan, self.dtype, self.sets = template, plan, dtype, len(seeds)
        self.check_cancelled, self._turns = check_cancelled, turns
        self._copies = (torch.arange(room) % self.sets).to(backend.device)
        self._exact = self._density = SetDensity(template.inner, backend, template.team, torch.float64, data)
        self._exact.prepare(self._exact.evaluate_kernel)
        if dtype != torch.float64:
            self._density = SetDensity(template.inner, backend, template.team, dtype, data)
            self._density.prepare(self._density.evaluate_kernel)
        self._driver = FusedDriver(backend, CancelFlag(backend.device))
        self._density.prepare(self._driver.kernel(plan.sampler))
        self._density.share_tables(self._exact)
        self._interpreter = Interpreter(
            backend.device, {x: y.to(backend.device)[self._copies] for x, y in data.items()}
        )
        self._seeds = torch.tensor(seeds, device=backend.device)
        self.positions = torch.zeros(room, plan.chains, dim, dtype=torch.float64, device=backend.device)
        self.step_sizes = torch.full_like(self.positions[..., 0], plan.sampler.step_size)
        self.tuned = self.positions.new_zeros(
            room, template.standardization.size if template.standardization else 0
        )
        none = self.positions.new_zeros(room, 0, dim)
        self.metric = Metric(
            torch.ones_like(self.positions).flatten(0, 1), none, none[..., 0]
        )  # scales by chain
        self.iteration, self.warmed_up = 0, False
        self.failed_solves: list[int] = []  # of each set, in the last `advance`

    def exact_density(self, only: int | None = None) -> SetDensity:
        """Over the inner coordinates as they are now: of all data sets, or of one."""
        density, chosen = self._exact, slice(None) if only is None else slice(only, only + 1)
        if only is not None:
            data = {node: values[chosen] for node, values in density.data.items()}
            density = SetDensity(density.target, density.backend, density.team, density.dtype, data)
        density.tune(self.tuned[chosen])
        return density

    def padded(self, by_item: torch.Tensor) -> torch.Tensor:
        """From a kernel's result, whose first axis has the points or chains of one set after another."""
        return by_item.unflatten(0, (self.sets, -1))[self._copies].double()

    def evaluate(
        self, points: torch.Tensor, tuned: torch.Tensor | None = None, exact: bool = False
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Log densities and gradients at inner points, (room, n, dim)."""
        density = self._exact if exact else self._density
        density.tune(self.tuned if tuned is None else tuned)
        values, gradients = density.evaluate(points[: self.sets].flatten(0, 1))
        return self.padded(values), self.padded(gradients)

    def interpret(self, nodes: Sequence[Node], points: torch.Tensor) -> list[torch.Tensor]:
        """On the CPU one set at a time, since its vector and scalar code can differ in the last bit."""
        return self._interpreter.evaluate_sets(nodes, points, 0 if points.is_cuda else points.shape[1])

    def to_user(self, inner: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Of the first data sets, and the log Jacobians."""
        if not self.template.standardization or not self.tuned.any():
            return inner, 0.0
        return self.template.standardization.to_user(inner, self.tuned[: len(inner)], self.interpret)

    def start(self, origins: torch.Tensor) -> torch.Tensor:
        """Place the chains around each set's origin. Returns which sets have a density at all of them."""
        random, origins = (
            np.random.default_rng(self.plan.seed),
            origins.to(self.positions)[self._copies, None],
        )
        found, at_origins = (
            torch.zeros_like(self.step_sizes, dtype=torch.bool),
            self.evaluate(origins, exact=True)[0],
        )
        for radius in _START_RADII:
            offsets = torch.from_numpy(random.uniform(-radius, radius, self.positions.shape[1:])).to(origins)
            values, slopes = self.evaluate(origins + offsets, exact=True)
            # A clamped likelihood is flat far out: it is low there, with no slope to account for that.
            unexplained = at_origins - values - 10 * (slopes * offsets).abs().sum(2)
            usable = is_usable(values, slopes) & ~(unexplained.nan_to_num(0, 0, 0) > _PLATEAU_NATS)
            self.positions, found = self.positions.where(found[..., None], origins + offsets), found | usable
            if found.all():
                break
        return found.all(1)[: self.sets].cpu()

    def advance(self, sampler: Sampler, iterations: int, tuners: torch.Tensor | None = None) -> Trace:
        """Keeps every draw, of the first `sets` only."""
        positions = self.positions[: self.sets].flatten(0, 1).to(self.dtype, copy=True)
        steps, accepted = self.step_sizes.flatten(), torch.zeros_like(positions[:, 0], dtype=torch.bool)
        state = ChainState(
            sampler, 0, self.template.team, "", positions, self.metric, steps, self.iteration, self.warmed_up
        )
        self._density.tune(self.tuned)
        self._density.take_failed_solves()
        run, traces = Run(state, accepted, sampler, iterations, 1, tuners, None, self._seeds), []
        with self._turns.given_up():
            for trace in self._driver.traces(self._density, run):
                traces.append(trace)
                self.check_cancelled()
        self.positions, self.iteration = self.padded(positions), state.iteration
        self.failed_solves = self._density.take_failed_solves().expand(self.sets).tolist()
        return join_traces(traces)

    def float32_errors(self) -> torch.Tensor:
        """For each set, how far float32 is off near its chains, as a multiple of what is tolerable."""
        room, chains, dim = self.positions.shape
        noise = np.random.default_rng(self.plan.seed).standard_normal(
            (chains, -(-_PRECISION_POINTS // chains), dim)
        )
        white = torch.from_numpy(noise / math.sqrt(dim)).to(self.positions).repeat(room, 1, 1)
        near = self.positions[:, :, None] + self.metric.displace(white).unflatten(0, (room, chains))
        points = torch.cat([self.positions, near.flatten(1, 2)], 1)
        (rough, gradients), exact = self.evaluate(points), self.evaluate(points, exact=True)[0]
        errors = (
            (rough + (gradients * 0).sum(2) - exact)
            .nan_to_num(1e30, 1e30, 1e30)
            .where(exact.isfinite(), math.nan)
        )
        errors = (errors - errors.nanmedian(1, keepdim=True).values).abs()
        shares = (
            errors[:, chains:].nanquantile(0.9, 1) / SAMPLING_TOLERANCE,
            errors[:, :chains].amax(1) / CHAIN_TOLERANCE,
        )
        return torch.maximum(*shares).nan_to_num(math.inf)[: self.sets].cpu()
