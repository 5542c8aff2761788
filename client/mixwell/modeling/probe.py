"""The library's own density and gradient at a few points, which the compiled graph must reproduce."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mixwell.modeling.positions import Array
from mixwell.v1 import graph_pb2, target_pb2
from mixwell.wire.transport import Sender

# The value and gradient at a position. A slope that the library lacks is NaN. None leaves the point out.
Evaluate = Callable[[Array], tuple[float, Array] | None]

# Relative tolerances. A factorisation magnifies rounding by the matrix's condition number.
EXACT = 1e-7
ROUNDED = 1e-4
SINGLE_PRECISION = 1e-3
_SCALES = (0.001, 0.1, 1.0)  # of each point's distance from the start
_SHRINKS = (0.03, 1e-3, 1e-6)
_WIDE_TRIES = 30


@dataclass(frozen=True)
class Probe:
    positions: Array
    values: Array
    gradients: Array
    tolerance: float


def make_probe(
    evaluate: Evaluate, start: Array, random: np.random.Generator, tolerance: float, retry: bool = True
) -> Probe | None:
    """None if `evaluate` leaves out every point. With `retry`, a point that has no density is replaced."""
    rows = []
    for offset in random.standard_normal((len(_SCALES), len(start))) * np.array(_SCALES)[:, None]:
        steps = [offset]
        if retry:
            # Where the library overflows, the graph's simpler form may not, so a nearer point says more.
            # If the start itself has no density, chains begin further out, and the comparison must too.
            steps += [offset * share for share in _SHRINKS]
            steps += list(random.uniform(-2, 2, (_WIDE_TRIES, len(start))))
        for step in steps:
            position = start + step
            if tolerance == SINGLE_PRECISION:
                position = position.astype(np.float32).astype(float)
            if (result := evaluate(position)) and math.isfinite(result[0]):
                break
        if result:
            rows.append((position, *result))
    if not rows:
        return None
    positions, values, gradients = map(np.array, zip(*rows, strict=True))
    return Probe(positions, values, gradients, tolerance)


def encode_probe(probe: Probe | None, send: Sender) -> graph_pb2.Probe | None:
    if probe is None:
        return None
    tensors = {name: send(name, getattr(probe, name)) for name in ("positions", "values", "gradients")}
    return graph_pb2.Probe(**tensors, tolerance=probe.tolerance)


def with_probe(target: target_pb2.Target, probe: graph_pb2.Probe | None) -> target_pb2.Target:
    if probe is not None:
        target.graph.probe.CopyFrom(probe)
    return target
