"""Starting points at which the density and its gradient are finite."""

from typing import NamedTuple

import numpy as np
import torch

from mixwell_kernels.compiler import Model, gradients
from mixwell_kernels.density.base import Density
from mixwell_kernels.errors import InputError

_ATTEMPTS = 40
_WIDE_ATTEMPTS = 48  # if no chain has a start by then. The box doubles at every fourth.
_SHRINKS = 9
_SOLVER_CANDIDATES = 8
_INSPECTED = 16
_NAMED = 8


class Start(NamedTuple):
    positions: torch.Tensor
    warnings: list[str]


def find_start(density: Density, count: int, seed: int, init: torch.Tensor | None) -> Start:
    """`init` if it is given, else random points. Chains that find none share those of the others."""
    target, model = density.target, density.target.model
    positions = torch.empty(count, target.dim, dtype=density.dtype, device=density.backend.device)
    if refused := model.refused_data():
        raise InputError(
            f"the density is zero everywhere, because {refused}. Correct or drop those values, or choose a "
            "distribution that allows them"
        )
    if init is not None:
        finite = is_usable(*density.evaluate(positions.copy_(init)))
        if not finite.all():
            chain = int((~finite).nonzero()[0])
            raise InputError(
                f"init for chain {chain} has no finite density: {model.explain(positions[chain])}. "
                "Start it inside the support"
            )
        return Start(positions, _ignored_warnings(model, []))

    random = np.random.Generator(np.random.Philox(seed))
    found = torch.zeros(count, dtype=torch.bool, device=positions.device)
    origin = torch.as_tensor(np.zeros(target.dim) if target.start is None else target.start).to(positions)
    # Where the density is very low, differential equations are often stiff, and a chain there is slow.
    candidates = _SOLVER_CANDIDATES if target.systems else 1
    for attempt in range(_ATTEMPTS):
        pending = (~found).nonzero()[:, 0]
        if not len(pending):
            break
        # Later attempts search a narrower box and a wider one in turn, or close in on the model's own start.
        radius = 2.0 ** (attempt // 8 * (-1) ** attempt if target.start is None else -(attempt // 2))
        points = torch.from_numpy(target.initial_points(len(pending) * candidates, random)).to(positions)
        offsets = _highest(density, origin, (points - origin) * radius, candidates)
        positions[pending], found[pending] = _off_plateaus(density, origin, offsets)
    for attempt in range(_WIDE_ATTEMPTS):
        if found.any():
            break
        points = torch.from_numpy(target.initial_points(count, random)).to(positions)
        points, found = _off_plateaus(density, origin, (points - origin) * 2.0 ** (1 + attempt / 4))
        positions[found] = points[found]  # a refusal explains a nearer point, where nothing overflows
    if not found.any():
        raise InputError(
            f"the density is not finite at any of {(_ATTEMPTS + _WIDE_ATTEMPTS) * count:,} random starting "
            f"points: {model.explain(positions[0])}. Correct the model or its data, keep each parameter to "
            "values at which the density is defined (by its prior or its support), or pass init"
        )
    replace_unusable(positions, found)
    flat = _flat_coordinates(density, positions[found][:_INSPECTED])
    return Start(positions, _ignored_warnings(model, flat))


def replace_unusable(points: torch.Tensor, usable: torch.Tensor) -> None:
    """By copies of the usable ones, if there are any."""
    donors, pending = usable.nonzero()[:, 0], (~usable).nonzero()[:, 0]
    if len(donors):
        points[pending] = points[donors[pending % len(donors)]]


def is_usable(values: torch.Tensor, slopes: torch.Tensor) -> torch.Tensor:
    return values.isfinite() & slopes.isfinite().all(-1)


def _highest(density: Density, origin: torch.Tensor, offsets: torch.Tensor, among: int) -> torch.Tensor:
    """The offset with the highest density, in each run of so many."""
    if among == 1:
        return offsets
    values, slopes = density.evaluate(origin + offsets)
    best = values.masked_fill(~is_usable(values, slopes), -torch.inf).view(-1, among).argmax(1)
    return offsets.view(len(best), among, -1)[torch.arange(len(best)), best]


def _off_plateaus(
    density: Density, origin: torch.Tensor, offsets: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The points, with those on a plateau drawn in towards the origin, and which of them will do.

    A clamped likelihood is flat where a predictor is large, and a chain that starts there never
    leaves. The sign of one is a density far below the origin's, with no slope to account for it.
    """
    at_origin, _ = density.evaluate(origin[None])
    for shrinks_left in reversed(range(_SHRINKS)):
        values, slopes = density.evaluate(points := origin + offsets)
        usable = is_usable(values, slopes)
        unexplained = at_origin - values - 10 * (slopes * offsets).abs().sum(1)
        stranded = usable & unexplained.isfinite() & (unexplained > 50)
        if not shrinks_left or not stranded.any():
            break
        offsets = torch.where(stranded[:, None], offsets / 10, offsets)
    return points, usable


def _flat_coordinates(density: Density, points: torch.Tensor) -> list[int]:
    """Those in which nothing but a Jacobian has a slope, at any of the points."""
    model = density.target.model
    nodes = gradients(model.log_jacobian(), list(model.parameters.values()), model.host)
    parts = model.host.evaluate(nodes, points.cpu())
    jacobian = torch.cat([x.reshape(len(points), x[0].numel()) for x in parts], 1)
    slopes = density.evaluate(points)[1].cpu()
    return ((slopes - jacobian).abs() <= 1e-14 * jacobian.abs()).all(0).nonzero()[:, 0].tolist()


def _ignored_warnings(model: Model, flat: list[int]) -> list[str]:
    names = model.ignored_parameters()
    names += [name for name in map(model.coordinate_name, flat) if name.partition("[")[0] not in names]
    if not names:
        return []
    listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
    return [
        f"The density ignores {listed}. Unless its support is bounded, such a parameter has no proper "
        "posterior and its draws mean nothing: give it a prior, or remove it."
    ]
