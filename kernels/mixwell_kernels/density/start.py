"""Starting points at which the density and its gradient are finite."""

from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.compiler import Model, gradients
from mixwell_kernels.density.fused.density import Evaluator
from mixwell_kernels.errors import InputError

_ATTEMPTS = 40
_SHRINKS = 9
_INSPECTED = 16
_NAMED = 8


class Start(NamedTuple):
    positions: torch.Tensor
    warnings: list[str]


def find_start(compiled: Evaluator, count: int, seed: int, init: torch.Tensor | None) -> Start:
    """`init` if it is given, else random points. Chains that find none share those of the others."""
    density, model = compiled.density, compiled.density.model
    positions = torch.empty(count, density.dim, dtype=compiled.dtype, device=compiled.backend.device)
    if init is not None:
        finite = _usable(*compiled.evaluate(positions.copy_(init)))
        if not finite.all():
            chain = int((~finite).nonzero()[0])
            raise InputError(
                f"init for chain {chain} has no finite density: {model.explain(positions[chain])}. "
                "Start it inside the support"
            )
        return Start(positions, _ignored(model, []))

    random = np.random.Generator(np.random.Philox(seed))
    found = torch.zeros(count, dtype=torch.bool, device=positions.device)
    origin = torch.as_tensor(np.zeros(density.dim) if density.start is None else density.start).to(positions)
    for attempt in range(_ATTEMPTS):
        pending = (~found).nonzero()[:, 0]
        if not len(pending):
            break
        # Later attempts search a narrower box and a wider one in turn, or close in on the model's own start.
        radius = 2.0 ** (attempt // 8 * (-1) ** attempt if density.start is None else -(attempt // 2))
        points = torch.from_numpy(density.initial_points(len(pending), random)).to(positions)
        positions[pending], found[pending] = _off_plateaus(compiled, origin, (points - origin) * radius)
    donors, pending = found.nonzero()[:, 0], (~found).nonzero()[:, 0]
    if not len(donors):
        raise InputError(
            f"the density is not finite at any of {_ATTEMPTS * count:,} random starting points: "
            f"{model.explain(positions[0])}. Correct the model or its data, declare a narrower support "
            "such as interval(low, high), or pass init"
        )
    positions[pending] = positions[donors[pending % len(donors)]]
    return Start(positions, _ignored(model, _flat_coordinates(compiled, positions[donors[:_INSPECTED]])))


def _usable(values: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
    return values.isfinite() & slopes.isfinite().all(1)


def _off_plateaus(
    compiled: Evaluator, origin: torch.Tensor, offsets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The points, with those on a plateau drawn in towards the origin, and which of them will do.

    A clamped likelihood is flat where a predictor is large, and a chain that starts there never
    leaves. The sign of one is a density far below the origin's, with no slope to account for it.
    """
    at_origin, _ = compiled.evaluate(origin[None])
    for shrinks_left in reversed(range(_SHRINKS)):
        values, slopes = compiled.evaluate(points := origin + offsets)
        usable = _usable(values, slopes)
        unexplained = at_origin - values - 10 * (slopes * offsets).abs().sum(1)
        stranded = usable & unexplained.isfinite() & (unexplained > 50)
        if not shrinks_left or not stranded.any():
            break
        offsets = torch.where(stranded[:, None], offsets / 10, offsets)
    return points, usable


def _flat_coordinates(compiled: Evaluator, points: torch.Tensor) -> list[int]:
    """Those in which nothing but a Jacobian has a slope, at any of the points."""
    model = compiled.density.model
    nodes = gradients(model.log_jacobian(), list(model.parameters.values()), model.host)
    jacobian = torch.cat(
        [x.reshape(len(points), x[0].numel()) for x in model.host.evaluate(nodes, points.cpu())], 1
    )
    slopes = compiled.evaluate(points)[1].cpu()
    return ((slopes - jacobian).abs() <= 1e-14 * jacobian.abs()).all(0).nonzero()[:, 0].tolist()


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
