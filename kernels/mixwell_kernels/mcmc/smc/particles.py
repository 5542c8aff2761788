"""Groups of particles, behind the interface of chains."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future

import torch

from mixwell_kernels.checks import check_range
from mixwell_kernels.density.base import LEAPFROG_COST, Density
from mixwell_kernels.density.choice import MAX_FUSED_DIM, choose_placement, compile_for_points
from mixwell_kernels.density.modes.search import search_bytes
from mixwell_kernels.density.precision import likely_dtype
from mixwell_kernels.density.standardization import UserCoordinates
from mixwell_kernels.mcmc.adaptation.other_modes import search_for_modes
from mixwell_kernels.mcmc.advice import solver_warnings
from mixwell_kernels.mcmc.chains import MAX_CHAINS, Chains
from mixwell_kernels.mcmc.metric import Metric
from mixwell_kernels.mcmc.samplers.smc import Smc
from mixwell_kernels.mcmc.smc.mover import Mover
from mixwell_kernels.mcmc.smc.path import TemperedPath
from mixwell_kernels.mcmc.smc.tempering import FINAL_MOVES, Tempering
from mixwell_kernels.mcmc.state import ChainState
from mixwell_kernels.mcmc.trace import COLUMN, Trace
from mixwell_kernels.runtime import Kernel

# By default a group has as many particles as these allow, on a GPU and on the CPU.
_INSTRUCTIONS = {True: 5e10, False: 2e8}  # for one gradient of every particle
_ELEMENTS = 1 << 24
_CACHED_TABLE_BYTES = 400 << 10  # as float64
_FEWEST, _MOST = 250, {True: 4000, False: 1000}
_PARTICLE_BYTES, _COORDINATE_BYTES = 256, 96


class Particles(Chains):
    """A chain is a group, and an iteration takes its next particle. When those run out, all move again.

    The warm-up is the tempering, which happens once. Its iterations only measure its progress.
    """

    @property
    def _sampler(self) -> Smc:
        assert isinstance(self.state.sampler, Smc)
        return self.state.sampler

    @property
    def _path(self) -> TemperedPath:
        self.target.instructions(1)  # the graph must grow in the same order after a restart
        return self.target.derived(TemperedPath)

    @functools.cached_property
    def _to_user(self) -> UserCoordinates | None:
        standardization = self._path.standardization
        return UserCoordinates(standardization, self.backend) if standardization else None

    @property
    def _total(self) -> int:
        """With the pilot's."""
        return (self.count + 1) * (self._sampler.particles or 0)

    def _lay_out(self, team: int | None, path: str | None) -> None:
        state, target, gpu = self.state, self.target, self.backend.gpu
        if self._sampler.particles is None:
            affordable = min(_INSTRUCTIONS[gpu] / (1 + target.instructions(1)), _ELEMENTS / target.dim)
            particles = min(max(int(affordable / self.count) // _FEWEST * _FEWEST, _FEWEST), _MOST[gpu])
            state.sampler = dataclasses.replace(self._sampler, particles=particles)
        check_range("the number of particles in all groups", self._total, 1, MAX_CHAINS)
        # Very many fused teams share each read of data that the nearest cache holds.
        is_small = gpu and self._path.target.code(32, gpu).table_bytes <= _CACHED_TABLE_BYTES
        path = path or ("fused" if is_small and target.dim <= MAX_FUSED_DIM else None)
        placement = choose_placement(self._path.target, self._total, self.backend, LEAPFROG_COST, path)
        state.path, state.team = placement.path, team or placement.team

    @functools.cached_property
    def _exact(self) -> Density:
        return compile_for_points(self.target, self.backend)

    def density(self, dtype: torch.dtype) -> Density:
        """The posterior's own, always in float64. Particles move on the tempered path."""
        return self._exact

    def choose_precision(self, tolerance: float, every_chain: bool = False) -> None:
        """The tempering decides."""
        self.state.set_dtype(likely_dtype(self.state.precision, self.backend))

    def precision_warnings(self) -> list[str]:
        return []

    @functools.cached_property
    def _movers(self) -> Chains:
        """One chain for each particle. Its tensors hold memory only while a `Mover` works."""
        point = self.state.positions.new_zeros(1, self.target.dim).expand(self._total, -1)
        chains = Chains(self._path.target, self.backend, self._mover_state(point))
        chains.cancel_flag = self.cancel_flag
        return chains

    def _mover_state(self, points: torch.Tensor) -> ChainState:
        state, metric = self.state, Metric.diagonal(self._path.scales.to(self.backend.device))
        hmc, steps = self._sampler, state.step_sizes[:1]
        return ChainState(
            hmc,
            state.seed,
            state.team,
            state.precision,
            points,
            metric,
            steps,
            warmed_up=True,
            path=state.path,
        )

    def _with_mover(
        self, work: Callable[[Mover], Generator[Trace, None, None]]
    ) -> Generator[Trace, None, None]:
        self.prepare()
        chains = self._movers
        idle, chains.state = chains.state, self._mover_state(chains.state.positions.to(self.dtype))
        try:
            yield from work(Mover(self._path, self._to_user, chains, self._sampler, self.count))
        finally:
            chains.state = idle

    def prepare(self, dtype: torch.dtype | None = None) -> Future[Kernel]:
        chains, dtype = self._movers, likely_dtype(self.state.precision, self.backend)
        compiling = chains.prepare(dtype)
        for each in dict.fromkeys([dtype, torch.float64]):
            chains.density(each).prepare(chains.density(each).evaluate_kernel)
        if self._to_user:
            self._to_user.prepare()
        return compiling

    def warm_up_bytes(self, iterations: int) -> int:
        dim = self.target.dim
        return self._total * (_PARTICLE_BYTES + _COORDINATE_BYTES * dim) + search_bytes(dim)

    def warm_up(self, iterations: int) -> Generator[Trace, None, None]:
        """If it is stopped, the next call begins anew."""
        state, done = self.state, 0

        def temper(mover: Mover) -> Generator[Trace, None, None]:
            nonlocal done
            tempering, gradients = Tempering(mover, self._sampler, self._exact), 0
            for trace in tempering.run():
                due = int(tempering.progress * iterations) - done
                done, gradients, state.iteration = done + due, gradients + trace.steps, state.iteration + due
                yield Trace(due, trace.steps)
            log_evidences = tempering.final_evidences()
            population = mover.population(tempering.last, log_evidences, state.iteration + iterations - done)
            particles, heights = population.particles, population.statistics[..., COLUMN["lp"]]
            scales = particles[0].double().std(0) if self._path.standardization else None
            state.metric = population.metric if scales is None else Metric.diagonal(scales)
            if missed := (yield from search_for_modes(self, particles[1:], heights[1:], gradients)):
                tempering.warnings.append(
                    f"A search found {missed}, which the particles have missed. Raise particles in "
                    "mx.SMC(...), and give the model a prior that covers it."
                )
            state.population, state.warmed_up = population, True
            state.positions = particles[1:, 0].clone()
            state.step_sizes = torch.full_like(state.step_sizes, mover.steps()[1])
            state.warnings += tempering.warnings + mover.chains.precision_warnings()
            state.warnings += solver_warnings(mover.failed_solves)
            if self._path.standardization:
                state.reparameterized = self._path.standardization.names(population.standardizing)

        if state.population is None:
            yield from self._with_mover(temper)
        elif iterations:
            first = state.population.first_iteration + iterations
            state.population = dataclasses.replace(state.population, first_iteration=first)
        state.iteration += iterations - done
        if iterations > done:
            yield Trace(iterations - done)

    def _move_again(self, mover: Mover) -> Generator[Trace, None, None]:
        population = self.state.population
        assert population is not None
        mover.resume(population)
        last = yield from mover.move(FINAL_MOVES * self._sampler.moves, keep=True)
        self.state.population = mover.population(last, population.log_evidences, self.state.iteration)

    def advance(
        self,
        iterations: int,
        thin: int = 0,
        tuners: torch.Tensor | None = None,
        max_depth: int | None = None,
        after_last_launch: Callable[[], None] | None = None,
    ) -> Iterator[Trace]:
        state, size, done = self.state, self._sampler.particles or 0, 0
        yield from self.warm_up(0) if iterations else ()
        while done < iterations:
            assert state.population is not None
            if (first := state.iteration - state.population.first_iteration) == size:
                yield from self._with_mover(self._move_again)
                continue
            length = min(size - first, iterations - done)
            kept = slice(first + (-done - 1) % thin, first + length, thin) if thin else slice(0)
            particles, statistics = state.population.particles[1:], state.population.statistics[1:]
            state.positions.copy_(particles[:, first + length - 1])
            self.accepted.fill_(True)
            state.iteration, done = state.iteration + length, done + length
            if after_last_launch and done == iterations:
                after_last_launch()
                self.backend.synchronize()
            draws, kept_statistics = (
                x[:, kept].contiguous() if len(range(size)[kept]) else None for x in (particles, statistics)
            )
            yield Trace(length, draws=draws, statistics=kept_statistics)
