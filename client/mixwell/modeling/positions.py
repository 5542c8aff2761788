"""A position is a model's unconstrained parameters in order, each row-major, as one vector."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixwell.errors import InvalidArgumentError
from mixwell.wire.arguments import as_array

Shape = tuple[int, ...]
Array = NDArray[np.float64]


def split(positions: Any, layout: Mapping[str, Shape]) -> dict[str, Any]:
    """Positions, with any leading axes, as unconstrained arrays by name."""
    parts, start = {}, 0
    for name, shape in layout.items():
        parts[name] = positions[..., start : start + math.prod(shape)].reshape(positions.shape[:-1] + shape)
        start += math.prod(shape)
    return parts


def join(parts: Iterable[Any]) -> Array:
    return np.concatenate([np.ravel(part) for part in parts], dtype=np.float64)


def from_init(
    init: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    unconstrain: Callable[[dict[str, Array]], Mapping[str, Array]],
    supports: Mapping[str, Any] | None = None,
) -> Array:
    """Positions from constrained values by name, each with or without a leading axis of chains.

    `unconstrain` takes and returns arrays that all have that axis, and gives NaN or an infinity for a
    value outside its support. It returns every parameter: one that it is not given is at the centre of its
    default start. `supports` are only named in the refusal.
    """
    if not init or not set(init) <= set(shapes):
        raise InvalidArgumentError(f"init has the names {list(init)}; it needs some or all of {list(shapes)}")
    arrays = {name: as_array(f"init[{name!r}]", init[name]) for name in shapes if name in init}
    for name, x in arrays.items():
        if shapes[name] not in (x.shape, x.shape[1:]):
            raise InvalidArgumentError(
                f"init[{name!r}] has shape {x.shape}; it must be {shapes[name]}, or that for each chain"
            )
    counts = {len(x) for name, x in arrays.items() if x.shape != shapes[name]}
    if len(counts) > 1 or 0 in counts:
        raise InvalidArgumentError("init's values have different numbers of chains; give each the same")
    chains = max(counts, default=1)
    with np.errstate(all="ignore"):
        free = unconstrain({name: np.full((chains, *shapes[name]), x, float) for name, x in arrays.items()})
    for name in shapes:
        if not np.isfinite(free[name]).all():
            support = f"its support, {supports[name]}" if supports else "its support"
            raise InvalidArgumentError(f"init[{name!r}] is not strictly inside {support}; move it in")
    positions = np.concatenate([free[name].reshape(chains, -1) for name in shapes], 1, dtype=np.float64)
    return positions if counts else positions[0]
