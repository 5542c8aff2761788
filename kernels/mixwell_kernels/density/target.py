"""A model that is ready to be compiled."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels import compiler
from mixwell_kernels.compiler import Lowered, Model, Statement
from mixwell_kernels.compiler.codegen.tables import Tables
from mixwell_kernels.runtime import Backend
from mixwell_kernels.runtime.loaded import Loaded, LoadedWriter

T = TypeVar("T")


@dataclass(frozen=True)
class DensityCode:
    """C++ that defines `Density` (see vector.cuh), and the tables that it reads."""

    text: str
    scratch: int  # reals for each team, in shared memory
    table_bytes: int
    pack: Callable[[], tuple[torch.Tensor, torch.Tensor]]  # float64 constants, int32 indices
    workspace: int = 0  # more reals for each team, in device memory
    loaded: Loaded | None = None
    tables: Tables | None = None  # for other data of the same shapes


class Target:
    """A model's log density over unconstrained coordinates. The code is generated from its graph."""

    def __init__(self, model: Model) -> None:
        self.model, self.dim = model, model.graph.dim
        self.moments: tuple[torch.Tensor, torch.Tensor] | None = None  # exact means and deviations, if known
        self.start: NDArray[Any] | None = None  # a position that the model's author starts from
        self._derived: dict[Callable[[Target], Any], Any] = {}
        self._codes: dict[tuple[int, bool, int | None], DensityCode] = {}
        self._instructions: dict[int, float] = {}
        self.analysed = functools.cache(lambda analysis: analysis(model))  # runs each analysis of it once

    @functools.cached_property
    def _loops(self) -> tuple[Lowered, list[Statement]]:
        lowered = compiler.lower(self.model, *compiler.rewritten(self.model))
        return lowered, compiler.schedule([lowered.value, lowered.violations, lowered.stored_gradient])

    @functools.cached_property
    def systems(self) -> list[compiler.System]:
        """Of the differential equations that a gradient solves."""
        return compiler.systems_in(term.node for term in self.model.terms)

    def code(self, team: int, gpu: bool, scratch_limit: int | None = None) -> DensityCode:
        """`scratch_limit` is in reals. What does not fit goes to the workspace."""
        if (key := (team, gpu, scratch_limit)) not in self._codes:
            whole = scratch_limit is not None and self.code(team, gpu)
            self._codes[key] = whole if whole and whole.scratch <= (scratch_limit or 0) else self._emit(*key)
        return self._codes[key]

    def _emit(self, team: int, gpu: bool, scratch_limit: int | None) -> DensityCode:
        source = compiler.emit(*self._loops, loaded := LoadedWriter(), team, gpu, scratch_limit)
        tables, memory = source.tables, source.memory.totals
        return DensityCode(
            source.text,
            memory["scratch"],
            tables.bytes,
            tables.pack,
            memory["workspace"],
            loaded.finish(),
            tables,
        )

    def instructions(self, team: int) -> float:
        """Roughly what one member of a team executes for one gradient."""
        if team not in self._instructions:
            self._instructions[team] = compiler.instructions(self._loops[1], team) + 4 * self.dim / team
        return self._instructions[team]

    def initial_points(self, count: int, random: np.random.Generator) -> NDArray[Any]:
        points = random.uniform(-2, 2, (count, self.dim))
        return points if self.start is None else self.start + points / 2

    def derived(self, build: Callable[["Target"], T]) -> T:
        """Built once. It must not refer back to this target, which would then outlive its last user."""
        if build not in self._derived:
            self._derived[build] = build(self)
        return self._derived[build]

    def prepare_outputs(self, names: Sequence[str], backend: Backend) -> None:
        """Start compiling what `outputs` will need for these variables, or for all."""
        nodes = [self.model.variables[name] for name in self.model.chosen_variables(names)]
        for system in compiler.systems_in(nodes):
            compiler.prepare_solver(system, backend)

    def outputs(
        self, names: Sequence[str], positions: torch.Tensor, terms: bool = False
    ) -> list[torch.Tensor]:
        """Named variables, or with `terms` pointwise log-likelihoods, at positions shaped (..., dim)."""
        model, device = self.model, positions.device
        known = model.likelihoods() if terms else model.variables
        nodes = [known[name] for name in names]
        values = model.interpreter(device).evaluate(nodes, positions.reshape(-1, self.dim))
        return [value.reshape((*positions.shape[:-1], *value.shape[1:])) for value in values]
