"""A density compiled to be evaluated at many points, as fits and importance sampling need it."""

import weakref
from collections.abc import Callable

import torch

from mixwell_kernels.density.batched.density import BatchedDensity
from mixwell_kernels.density.choice import MAX_FUSED_DIM, choose_path
from mixwell_kernels.density.fused.density import CompiledDensity
from mixwell_kernels.density.fused.teams import choose_team
from mixwell_kernels.density.target import Density
from mixwell_kernels.mcmc.chains import compile_density
from mixwell_kernels.runtime import Backend

PointDensity = CompiledDensity | BatchedDensity
Pause = Callable[[], None]  # runs between launches, and may raise to stop the work

_POINTS = {True: 256, False: 64}  # for which the path and the team are chosen, on a GPU and on the CPU
_PAUSE_INSTRUCTIONS = {True: 1 << 35, False: 1 << 30}  # some tens of milliseconds
_BATCHED_INSTRUCTIONS = 1 << 22
_rows: weakref.WeakKeyDictionary[PointDensity, int] = weakref.WeakKeyDictionary()


def no_pause() -> None:
    pass


def compile_for_points(
    density: Density,
    backend: Backend,
    dtype: torch.dtype = torch.float64,
    path_and_team: tuple[str, int] | None = None,
) -> PointDensity:
    """One program serves every number of points."""
    points = _POINTS[backend.gpu]
    path, team = path_and_team or _choose(density, points, backend)
    return compile_density(density, backend, path, team if backend.gpu else 1, points, dtype)


def _choose(density: Density, points: int, backend: Backend) -> tuple[str, int]:
    """The batched path takes few points in a launch, so it pays only where each is much work."""
    if density.dim <= MAX_FUSED_DIM and density.instructions(1) < _BATCHED_INSTRUCTIONS:
        return "fused", choose_team(density, points, backend, nuts=False)
    return choose_path(density, points, backend, nuts=False)


def rows_between_pauses(compiled: PointDensity) -> int:
    """Not by the core count, so that sums over batches have the same bits on any number of cores."""
    if compiled not in _rows:
        gpu, work = compiled.backend.gpu, 1 + compiled.density.instructions(1)
        least = _POINTS[gpu] // (1 if compiled.path == "batched" else 2)
        _rows[compiled] = least * max(1, int(_PAUSE_INSTRUCTIONS[gpu] / work / least))
    return _rows[compiled]
