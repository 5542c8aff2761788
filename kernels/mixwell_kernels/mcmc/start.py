"""Starting points at which the density and its gradient are finite."""

from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.compiler.model import Model
from mixwell_kernels.errors import InputError
from mixwell_kernels.mcmc.launch import CompiledDensity

_ATTEMPTS = 40
_NAMED = 8


class Start(NamedTuple):
    positions: torch.Tensor
    warnings: list[str]


def find_start(compiled: CompiledDensity, count: int, seed: int, init: torch.Tensor | None) -> Start:
    """`init` if it is given, else random points. Chains that find none share those of the others."""
    density, model = compiled.density, compiled.density.model
    positions = torch.empty(count, density.dim, dtype=compiled.dtype, device=compiled.backend.device)
    if init is not None:
        finite, _ = _inspect(compiled, positions.copy_(init))
        if not finite.all():
            chain = int((~finite).nonzero()[0])
            raise InputError(
                f"init for chain {chain} has no finite density: {model.explain(positions[chain])}. "
                "Start it inside the support"
            )
        return Start(positions, _ignored(model, []))

    random = np.random.Generator(np.random.Philox(seed))
    found = torch.zeros(count, dtype=torch.bool, device=positions.device)
    flat = torch.ones(density.dim, dtype=torch.bool, device=positions.device)
    for attempt in range(_ATTEMPTS):
        pending = (~found).nonzero()[:, 0]
        if not len(pending):
            break
        # Later attempts search a narrower box and a wider one in turn.
        radius = 2.0 ** (attempt // 8 * (-1) ** attempt)
        points = torch.from_numpy(density.initial_points(len(pending), random) * radius).to(positions)
        positions[pending] = points
        found[pending], level = _inspect(compiled, points)
        flat &= level
    donors, pending = found.nonzero()[:, 0], (~found).nonzero()[:, 0]
    if not len(donors):
        raise InputError(
            f"the density is not finite at any of {_ATTEMPTS * count:,} random starting points: "
            f"{model.explain(positions[0])}. Correct the model or its data, or pass init"
        )
    positions[pending] = positions[donors[pending % len(donors)]]
    return Start(positions, _ignored(model, flat.nonzero()[:, 0].tolist()))


def _inspect(compiled: CompiledDensity, points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which points will do, and which coordinates have no slope at any of those."""
    values, gradients = compiled.evaluate(points)
    finite = values.isfinite() & gradients.isfinite().all(1)
    return finite, ((gradients == 0) | ~finite[:, None]).all(0)


def _ignored(model: Model, flat: list[int]) -> list[str]:
    names = model.ignored_parameters()
    names += [name for name in map(model.coordinate_name, flat) if name.partition("[")[0] not in names]
    if not names:
        return []
    listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
    return [
        f"The density ignores {listed}. Unless its support is bounded, such a parameter has no proper "
        "posterior and its draws mean nothing: give it a prior, or remove it."
    ]
