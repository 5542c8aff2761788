"""Moves chains on the fused path, where one launch makes many whole transitions."""

import operator
import time
from collections.abc import Iterator
from typing import Any

import torch

from mixwell_kernels.density.fused.density import FusedDensity
from mixwell_kernels.mcmc.cancel_flag import CancelFlag
from mixwell_kernels.mcmc.drivers.base import TRACE_SECONDS, Driver, Run
from mixwell_kernels.mcmc.trace import Trace
from mixwell_kernels.runtime import Backend, Mirror

_CHECK_INSTRUCTIONS = 1 << 18  # between two reads of the cancel flag, which a GPU makes over the bus
# A launch waits for its slowest chain, and over few transitions that is several times slower than most.
_EVEN_ITERATIONS = 64
_LONGEST_SECONDS = 0.3  # for their sake
_TOTALS = ("steps", "divergences", "max_depth_hits", "cancelled")  # Totals in fused.cu


def next_launch_length(last: int, iterations: int, seconds: float, wanted_seconds: float) -> int:
    """After `iterations` of an allowed `last` took `seconds`. It grows gradually, since short timings err."""
    fitting = int(iterations * wanted_seconds / max(seconds, 1e-6))
    return max(1, min(fitting, max(16 * iterations, last)))


class FusedDriver(Driver[FusedDensity]):
    source = "mcmc/drivers/fused.cu"

    def __init__(self, backend: Backend, cancel_flag: CancelFlag) -> None:
        super().__init__(backend, cancel_flag)
        self._totals = torch.zeros(len(_TOTALS), dtype=torch.int64, device=backend.device)
        self._host_totals = Mirror(backend)
        self._reported = [0] * len(_TOTALS)
        self._launch_length = 1
        self._is_long = True  # or has never been timed

    def traces(self, density: FusedDensity, run: Run) -> Iterator[Trace]:
        state, sampler, thin = run.state, run.sampler, run.thin
        chains, dim = state.positions.shape
        density.prepare(self.kernel(sampler)).result()
        fixed = run.arguments() | {
            "chains": chains,
            "accepted": run.accepted,
            "totals": self._totals,
            "thin": thin,
            "set_seeds": run.set_seeds,
            "set_ranks": None if run.set_seeds is None else state.metric.ranks(),
            "cancel_period": max(1, int(_CHECK_INSTRUCTIONS // max(density.instructions, 1))),
        }
        most, done = state.longest_trace(thin) or run.iterations, 0
        while done < run.iterations:
            length = min(self._launch_length, run.iterations - done, most)
            kept = (done + length) // thin - done // thin if thin else 0
            draws = statistics = gradients = None
            if kept:
                draws = state.positions.new_empty(chains, kept, dim)
                statistics = draws.new_empty(chains, kept, state.statistics_count, dtype=torch.float64)
                gradients = None if run.tuners is None else torch.empty_like(draws)
            arguments = fixed | {
                "first_iteration": state.iteration,
                "iterations": length,
                "first_kept": (-done - 1) % (thin or 1),
                "kept": kept,
                "draws": draws,
                "statistics": statistics,
                "gradients": gradients,
            }
            began = time.perf_counter()
            if not self._launch(density, run, arguments):
                yield Trace()
                continue
            state.iteration += length
            done += length
            if run.after_last_launch and done == run.iterations:
                run.after_last_launch()
            totals = self._host_totals.read(self._totals).tolist()  # waits for the launch
            seconds, wanted = time.perf_counter() - began, TRACE_SECONDS[self.backend.gpu]
            even = min(_EVEN_ITERATIONS * seconds / length, _LONGEST_SECONDS)
            # The device must have room for others meanwhile, and the flag must be read often enough.
            patient = (
                not sampler.fixed_steps
                and density.is_costly
                and chains <= max(self.backend.processors // 2, 4)
            )
            self._launch_length = next_launch_length(
                self._launch_length, length, seconds, max(wanted, even * patient)
            )
            # An adaptive solver may take a hundred times as long at one point as at the last.
            is_uneven = bool(density.target.systems)
            self._is_long = self._launch_length == 1 or even * patient > wanted or is_uneven
            steps, divergences, max_depth_hits, _ = map(operator.sub, totals, self._reported)
            self._reported = totals
            steps = chains * length * sampler.fixed_steps if sampler.fixed_steps else steps
            yield Trace(length, steps, divergences, max_depth_hits, draws, statistics, gradients)

    def _launch(self, density: FusedDensity, run: Run, arguments: dict[str, Any]) -> bool:
        """False if the launch was cancelled, and so undone."""
        kernel, positions = self.kernel(run.sampler), run.state.inner
        stack = 0 if self.backend.gpu else run.sampler.stack_vectors * density.target.dim * positions.itemsize
        if not self._is_long:
            density.launch(kernel, len(positions), stack, cancel_flag=0, **arguments)
            return True
        with self.cancel_flag.watch(positions, run.accepted, self._totals, run.tuners):
            density.launch(kernel, len(positions), stack, cancel_flag=self.cancel_flag.address, **arguments)
        return not self.cancel_flag.undone
