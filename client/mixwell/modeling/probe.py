"""The library's own density and gradient at a few points, which the compiled graph must reproduce."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mixwell.modeling.positions import Array
from mixwell.v1 import graph_pb2, target_pb2
from mixwell.wire.transport import Sender


class Point(NamedTuple):
    value: float
    gradient: Array  # a slope that the library lacks is NaN
    variables: dict[str, Array] | None = None  # derived values


Evaluate = Callable[..., Point | None]  # of a position, then any discrete latents. None leaves the point out.
DrawLatents = Callable[[Array], Sequence[Array]]  # from positions to each latent's draw at each of them

# Relative tolerances. A factorisation magnifies rounding by the matrix's condition number.
EXACT = 1e-7
ROUNDED = 1e-4
SINGLE_PRECISION = 1e-3
_SCALES = (0.001, 0.1, 1.0)  # of each point's distance from the start
_SHRINKS = (0.03, 1e-3, 1e-6)
_WIDE_TRIES = 30
_DIVIDING_BY_GAPS = ("eigenvectors", "matrix_exp")  # in the libraries' gradients
_DIFFERENCE_STEP = 1e-5


@dataclass(frozen=True)
class Probe:
    positions: Array
    values: Array
    gradients: Array
    tolerance: float
    variables: dict[str, Array] = field(default_factory=dict)


def make_probe(
    evaluate: Evaluate,
    start: Array,
    random: np.random.Generator,
    tolerance: float,
    retry: bool = True,
    draw: DrawLatents = lambda positions: (),
) -> Probe | None:
    """None if `evaluate` leaves out every point. With `retry`, a point that has no density is replaced."""
    candidates = []
    for offset in random.standard_normal((len(_SCALES), len(start))) * np.array(_SCALES)[:, None]:
        steps = [offset]
        if retry:
            # Where the library overflows, the graph's simpler form may not, so a nearer point says more.
            # If the start itself has no density, chains begin further out, and the comparison must too.
            steps += [offset * share for share in _SHRINKS]
            steps += list(random.uniform(-2, 2, (_WIDE_TRIES, len(start))))
        candidates.append(start + np.array(steps))
    latest: dict[int, tuple[Array, Point | None]] = {}
    pending = list(range(len(_SCALES)))
    for tried in np.stack(candidates, 1):
        tried = tried[pending].astype(np.float32 if tolerance == SINGLE_PRECISION else float).astype(float)
        for at, position, *latents in zip(pending, tried, *draw(tried), strict=True):
            latest[at] = position, evaluate(position, *latents)
        if not (pending := [at for at, (_, x) in latest.items() if not (x and math.isfinite(x.value))]):
            break
    if not (rows := [(position, point) for position, point in latest.values() if point]):
        return None
    positions, points = np.array([row[0] for row in rows]), [row[1] for row in rows]
    variables = {
        name: np.array(
            [(x.variables or {}).get(name, np.full(np.shape(example), np.nan)) for x in points], float
        )
        for name, example in max((x.variables or {} for x in points), key=len).items()
    }
    values, gradients = np.array([x.value for x in points]), np.array([x.gradient for x in points])
    return Probe(positions, values, gradients, tolerance, variables)


def with_checked_slopes(evaluate: Evaluate, graph: graph_pb2.Graph) -> Evaluate:
    """Where eigenvalues nearly repeat, a library's gradient can be finite and still be mere rounding error.

    So in such models it counts only where it agrees with a difference of the library's own values.
    """
    if not any(node.op in _DIVIDING_BY_GAPS for node in graph.nodes):
        return evaluate

    def checked(position: Array, *latents: Array) -> Point | None:
        if not (point := evaluate(position, *latents)) or not math.isfinite(point.value):
            return point
        finite = np.isfinite(point.gradient)
        slopes = np.where(finite, point.gradient, 0.0)
        # Along this direction, the relative errors of all slopes count alike.
        direction = np.random.default_rng(0).normal(size=len(slopes)) * finite / (1 + abs(slopes))
        step = _DIFFERENCE_STEP * direction
        ahead, behind = evaluate(position + step, *latents), evaluate(position - step, *latents)
        difference = (ahead.value - behind.value) / (2 * _DIFFERENCE_STEP) if ahead and behind else math.nan
        agrees = abs(difference - slopes @ direction) <= ROUNDED
        return point if agrees else point._replace(gradient=np.full_like(slopes, np.nan))

    return checked


def encode_probe(probe: Probe | None, send: Sender) -> graph_pb2.Probe | None:
    if probe is None:
        return None
    message = graph_pb2.Probe(
        positions=send("positions", probe.positions),
        values=send("values", probe.values),
        gradients=send("gradients", probe.gradients),
        tolerance=probe.tolerance,
    )
    for name, values in probe.variables.items():
        message.variables.add(name=name, tensor=send(name, values))
    return message


def with_probe(target: target_pb2.Target, probe: graph_pb2.Probe | None) -> target_pb2.Target:
    if probe is not None:
        target.graph.probe.CopyFrom(probe)
    return target
